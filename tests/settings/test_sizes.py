"""A size past its limit is refused at once, by name."""

import pytest

import bellmax as bx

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
    ],
)
def test_a_size_past_its_limit_is_named(kind, name, others):
    with pytest.raises(bx.BellmaxError, match=rf"{name} must be .* to [\d,]+"):
        kind(**{name: 1e9}, **others)


def test_a_size_that_costs_nothing_has_no_limit():
    assert bx.PPO(batch_size=10**9, sequence_length=10**9).batch_shape == (10**9, 1, 0)
