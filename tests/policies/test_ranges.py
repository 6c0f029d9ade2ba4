"""Outside the inputs that it was trained on, a policy saturates, and says so."""

import functools
import json
import re
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import pytest
import stored
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from helpers import SMALL, runner, small
from workshop import Shows

import bellmax as bx
from bellmax.envs import RandomEnv

pytestmark = pytest.mark.filterwarnings("error::bellmax.errors.OutOfRangeWarning")
FORMATS = ("stablehlo", "onnx", "tflite")
NORMAL, FULL = 0, 1
AGENTS = {
    "ppo": bx.PPO(network=SMALL, rollout_steps=32, learning_rate=0.01),
    "dqn": bx.DQN(network=SMALL, warmup_steps=100),
    "linucb": bx.LinUCB(),
}


class Reactor(gym.Env):
    """Full cooling pays above 327 K. The pressure and the mode never vary."""

    observation_space = Dict(readings=Box(0, 1e4, (2,)), mode=Discrete(2))
    action_space = Discrete(2)

    def __init__(self, offset=0):
        self.offset = offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = reading(self.np_random.uniform(321, 333) + self.offset)
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == (self.seen["readings"][0] > 327)), True, False, {}


def reading(temperature, pressure=5, mode=0):
    return {"readings": np.float32([temperature, pressure]), "mode": mode}


@functools.cache
def trained(name):
    return bx.train(AGENTS[name], Reactor, steps=1_500, progress=False).policy


def cooling(name):
    """A policy that has not warned of anything yet."""
    trained(name).save("cooling.policy")
    return bx.load_policy("cooling.policy")


def stored_ranges(path):
    if path.endswith(".onnx"):
        return json.loads(runner(path)[1].get_modelmeta().custom_metadata_map["training_ranges"])
    if path.endswith(".stablehlo"):
        text = jax.export.deserialize(bytearray(Path(path).read_bytes())).mlir_module()
        return json.loads(re.search(r'training_ranges = "(.*?)"', text)[1].replace(r"\22", '"'))
    from ai_edge_litert.schema_py_generated import ModelT

    model = ModelT.InitFromPackedBuf(Path(path).read_bytes())
    (entry,) = (each for each in model.metadata if each.name == b"training_ranges")
    return json.loads(model.buffers[entry.buffer].data.tobytes())


@pytest.mark.thorough
@pytest.mark.parametrize("name", AGENTS)
def test_a_runaway_reactor_gets_full_cooling_and_one_warning(name):
    policy = cooling(name)
    assert [policy.act(reading(each))[0] for each in (322, 332, 345)] == [NORMAL, FULL, FULL]
    with pytest.warns(bx.OutOfRangeWarning, match=r'\["readings"\]\[0\] is 390, and lay between 321.* and 33') as said:
        assert [policy.act(reading(each))[0] for each in (390, 400, 1e4, 1e30, 0)] == [FULL] * 4 + [NORMAL]
    assert len(said) == 1 and said[0].filename == __file__
    assert policy.out_of_range(reading(400)) == ['observation["readings"][0]'] and not policy.out_of_range(reading(330))


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("name", AGENTS)
def test_a_number_or_label_that_never_varied_is_ignored_with_a_warning(name):
    policy = cooling(name)
    ask = policy.probabilities if name == "ppo" else policy.values
    for change, words in (({"pressure": 5.5}, "is 5.5, and was always 5 "), ({"mode": 1}, "is 1, and was always 0 ")):
        with pytest.warns(bx.OutOfRangeWarning, match=words):
            np.testing.assert_array_equal(ask(reading(327, **change)), ask(reading(327)))


def test_evaluate_warns_once_and_a_trigger_in_training_does_not():
    hot = bx.Env(Reactor, args={"offset": 100})
    bx.evaluate(cooling("ppo"), Reactor)
    with pytest.warns(bx.OutOfRangeWarning, match=r"\[0\] is 4[23]") as said:
        assert bx.evaluate(cooling("ppo"), hot, episodes=50).returns.mean() == 1
    assert len(said) == 1
    bx.train(AGENTS["ppo"], Reactor, steps=128, triggers=[bx.Evaluate(128, env=hot)], progress=False)


def test_a_policy_of_version_2_saturates_too():
    policy = bx.load_policy(stored.FORMATS / "2/interrupted/stock")
    with pytest.warns(bx.OutOfRangeWarning):
        near, far, inside = (policy.act([0.5, 0.5, speed])[0] for speed in (20, 2_000, 0))
    assert near == far != inside


@pytest.mark.parametrize(
    "suffix", [FORMATS[0], *(pytest.param(each, marks=pytest.mark.thorough) for each in FORMATS[1:])]
)
def test_an_export_saturates_flags_what_it_cannot_trust_and_holds_the_ranges(suffix):
    path = f"cooling.{suffix}"
    cooling("ppo").export(path)
    readings = np.float32([[322, 5], [332, 5], [400, 5], [np.inf, 5], [332, np.nan], [332, 6], [332, 5]])
    outputs = runner(path)[0]({"observation.readings": readings, "observation.mode": np.int32([0] * 6 + [1])})
    assert list(outputs) == ["action", "untrusted"]
    assert np.ravel(outputs["action"]).tolist() == [NORMAL] + [FULL] * 6
    assert np.ravel(outputs["untrusted"]).tolist() == [False] * 2 + [True] * 5
    ranges = stored_ranges(path)
    assert ranges["observation.mode"] == {"low": 0, "high": 0}
    np.testing.assert_allclose(list(ranges["observation.readings"].values()), [[321, 5], [333, 5]], atol=0.1)
    assert str(Path(bx.__file__).parent).encode() not in Path(path).read_bytes()


def test_nan_reaches_neither_the_action_nor_the_memory_of_an_export():
    with bx.make_envs("Pendulum-v1") as envs:
        bx.Learner(bx.PPO(network=small("gru"), normalize_observations=False), envs.spec).policy.export("p.stablehlo")
    inputs = {"first": np.ones(2, bool), "state.0": np.zeros((2, 8), np.float32)}
    outputs = runner("p.stablehlo")[0](inputs | {"observation": np.float32([[0, np.nan, 1], [0, 1, 1]])})
    assert outputs["untrusted"].tolist() == [True, False] and all(np.isfinite(each).all() for each in outputs.values())


def test_one_of_many_joined_arrays_is_named():
    space = Dict({f"sensor {number}": Box(-1, 1, (2,)) for number in range(20)})
    agent = bx.PPO(network=SMALL, rollout_steps=8, epochs=1)
    policy = bx.train(agent, lambda: RandomEnv(space, Discrete(2)), steps=64, progress=False).policy
    observation = dict.fromkeys(space, np.zeros(2)) | {"sensor 7": [0, 50]}
    assert policy.out_of_range(observation) == ['observation["sensor 7"][1]']
    policy.export("p.stablehlo")
    assert stored_ranges("p.stablehlo").keys() == {f"observation.{key}" for key in space}


def test_the_size_of_a_set_saturates_and_its_padding_is_no_input():
    space, rows = Sequence(Box(0, 9, (1,)), stack=True), np.float32([[5], [6]])
    env = bx.Env(lambda: Shows(space, Discrete(2), rows), sets={"observation": bx.Set(limit=4, ordered=False)})
    policy = bx.train(bx.PPO(network=SMALL, rollout_steps=8, epochs=1), env, steps=64, progress=False).policy
    assert policy.out_of_range(rows) == []
    at_the_limit = policy.probabilities(np.full((4, 1), 5))
    with pytest.warns(bx.OutOfRangeWarning, match="has 100 rows, and had at most 4"):
        np.testing.assert_allclose(policy.probabilities(np.full((100, 1), 5)), at_the_limit, rtol=1e-6)
