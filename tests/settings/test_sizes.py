"""A size past its limit is refused at once, by name, and the manual states that limit."""

import re
from pathlib import Path

import pytest

import bellmax as bx

PAGE = Path(__file__).parents[2] / "docs/limits.md"
MEMORY = bx.Network(memory="gru")


@pytest.mark.parametrize(
    ("kind", "name", "others"),
    [
        (bx.PPO, "rollout_steps", {}),
        (bx.PPO, "epochs", {}),
        (bx.PPO, "sequence_length", {"network": MEMORY}),
        (bx.DQN, "burn_in", {"network": MEMORY}),
        (bx.DQN, "batch_size", {}),
        (bx.DQN, "n_step", {}),
        (bx.DQN, "updates_per_step", {}),
        (bx.C51, "atoms", {}),
        (bx.TD3, "critics", {}),
        (bx.CQL, "action_samples", {}),
        (bx.REINFORCE, "episodes", {}),
        (bx.LinUCB, "rollout_steps", {}),
        (bx.Network, "hidden", {}),
        (bx.Network, "memory_size", {}),
        (bx.Actors, "count", {}),
        (bx.Env, "timeout", {"make": "CartPole-v1"}),
        (bx.Evaluate, "episodes", {"every": 1}),
        (bx.make_envs, "num_envs", {"env": "CartPole-v1"}),
        (bx.make_envs, "workers", {"env": "CartPole-v1"}),
    ],
)
def test_a_size_past_its_limit_is_named(kind, name, others):
    with pytest.raises(bx.BellmaxError, match=rf"{name} must be .* to [\d,]+") as caught:
        kind(**{name: 1e9}, **others)
    limit = re.search(r" to ([\d,]+\d)", str(caught.value))[1]
    assert any(name in row and f" {limit} " in row for row in PAGE.read_text().splitlines())


def test_a_size_that_costs_nothing_has_no_limit():
    assert bx.PPO(batch_size=10**9, sequence_length=10**9).batch_shape == (10**9, 1, 0)
