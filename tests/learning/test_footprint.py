"""What plainly cannot fit in memory is refused by its setting, and nothing that fits is."""

import resource
from unittest import mock

import jax
import psutil
import pytest
from environments import Counter
from gymnasium.spaces import Box, Discrete
from helpers import SMALL

import bellmax as bx
from bellmax.compute import memory
from bellmax.data.specs import EnvSpec
from bellmax.learning import footprint
from bellmax.runs.loop import Loop

SPEC = EnvSpec.of(Box(0, 1, (4,)), Discrete(2))
WIDE = bx.Network(hidden=(256, 256))
REMEMBERING = bx.Network(memory="gru")


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    """So little that a check which fails to refuse does no harm."""
    monkeypatch.setattr(footprint, "available_bytes", lambda *_, **__: 2**26)


@pytest.mark.mostly_thorough
@pytest.mark.every_case
@pytest.mark.parametrize(
    ("agent", "num_envs", "message"),
    [
        (bx.PPO(network=bx.Network(hidden=(2000, 2000))), 1, r"networks .*network.hidden \(2,000 2,000\)"),
        (bx.PPO(rollout_steps=500_000), 8, r"A rollout .*rollout_steps \(500,000\)"),
        (bx.PPO(network=WIDE), 1000, r"Learning from a rollout .*num_envs \(1,000\)"),
        (bx.PPO(network=REMEMBERING, sequence_length=60_000), 8, r"sequence_length \(60,000\)"),
        (bx.DQN(rollout_steps=500_000), 8, r"A rollout .*rollout_steps \(500,000\)"),
        (bx.DQN(batch_size=100_000), 1, r"Learning from a batch .*batch_size \(100,000\)"),
    ],
)
def test_a_run_that_cannot_fit_names_its_setting(agent, num_envs, message, monkeypatch):
    monkeypatch.setattr(Loop, "go", lambda *_: pytest.fail("The run began."))
    with pytest.raises(bx.BellmaxError, match=message) as caught:
        bx.train(agent, bx.envs.CartPole, steps=1, num_envs=num_envs)
    assert "\n" not in str(caught.value) and "0.1 GiB are free" in str(caught.value)


@pytest.mark.thorough
def test_a_learner_of_ones_own_is_checked_too():
    with pytest.raises(bx.BellmaxError, match=r"A batch needs .*batch_size \(1,000,000\)"):
        bx.Learner(bx.DQN(batch_size=1_000_000), SPEC)
    with bx.make_envs(bx.envs.CartPole, num_envs=1000) as envs:
        learner = bx.Learner(bx.PPO(network=WIDE), envs.spec)
        with pytest.raises(bx.BellmaxError, match=r"the rollout's length \(100\)"):
            learner.learn(bx.Actor(envs).run(learner.collect_policy, length=100))


def test_a_small_run_is_not_compiled_for_this(monkeypatch):
    monkeypatch.setattr(Loop, "go", mock.Mock())
    monkeypatch.setattr(footprint, "available_bytes", lambda *_, **__: 2**30)
    monkeypatch.setattr(footprint, "_rollout_shapes", mock.Mock(side_effect=AssertionError))
    for agent in (bx.PPO(network=SMALL), bx.DQN(network=SMALL)):
        bx.train(agent, Counter, steps=1)


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="The system has no such limit.")
def test_a_limit_on_the_address_space_counts():
    device = jax.local_devices(backend="cpu")[0]
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28, limits[1]))
    try:
        assert 0 < memory.available_bytes(device) < 2**29
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
