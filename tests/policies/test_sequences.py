"""A Sequence keeps its order, unless the action chooses among it or the user says that it has none."""

import gymnasium as gym
import numpy as np
import pytest
import stored
from gymnasium.spaces import Discrete, Sequence
from helpers import runner, scrambled

import bellmax as bx


class Stops(gym.Env):
    """Name the stop at one place of the route."""

    observation_space = Sequence(Discrete(6), stack=True)
    action_space = Discrete(6)

    def __init__(self, place=-1):
        self.place = place

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.route = self.np_random.integers(6, size=self.np_random.integers(3, 7))
        return self.route, {}

    def step(self, action):
        return self.route, float(action == self.route[self.place]), True, False, {}


def stops(place=-1, choices=(), **declared):
    return bx.Env(
        Stops, args={"place": place}, sets={"observation": bx.Set(limit=6, **declared)}, choices=dict(choices)
    )


def random_policy(env):
    return scrambled(bx.Learner(bx.PPO(), bx.make_envs(env).spec).policy, 0.2)


@pytest.mark.thorough
@pytest.mark.long
@pytest.mark.parametrize("place", [-1, 1])
def test_the_stop_at_a_place_is_learned(place, optimized):
    policy = bx.train(bx.PPO(), stops(place), steps=12_000, progress=False).policy
    assert bx.evaluate(policy, stops(place), episodes=100).returns.mean() > 0.95


@pytest.mark.mostly_thorough
@pytest.mark.every_case
@pytest.mark.parametrize(
    ("env", "is_ordered"),
    [
        (stops(), True),
        (stops(ordered=False), False),
        (stops(choices={"action": bx.Choice(among="observation")}), False),
        (stops(choices={"action": bx.Choice(among="observation")}, ordered=True), True),
    ],
)
def test_order_matters_as_declared_also_after_loading(env, is_ordered):
    random_policy(env).save("p.policy")
    policy = bx.load_policy("p.policy")
    answers = [np.sort(policy.probabilities(np.array(route))) for route in ([0, 1, 2, 3], [0, 2, 1, 3])]
    assert np.allclose(*answers, atol=1e-6) != is_ordered


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("suffix", ["stablehlo", "onnx", "tflite"])
def test_an_export_keeps_the_order_with_any_padding(suffix):
    policy, rng = random_policy(stops()), np.random.default_rng(0)
    policy.export(f"p.{suffix}")
    room = 6 if suffix == "tflite" else 9
    rows, sizes = rng.integers(6, size=(20, room), dtype=np.int32), rng.integers(1, 7, 20)
    inputs = {"observation.rows": rows, "observation.present": np.int8(np.arange(room) < sizes[:, None])}
    expected = [policy.act(row[:size])[0] for row, size in zip(rows, sizes, strict=True)]
    assert runner(f"p.{suffix}")[0](inputs)["action"].tolist() == expected and len(set(expected)) > 1


@pytest.mark.parametrize("declared", [{}, {"ordered": False}])
def test_a_policy_of_version_2_still_has_no_order_and_fits_its_environment(declared):
    policy = bx.load_policy(stored.FORMATS / "2/interrupted/sequence")
    np.testing.assert_allclose(policy.act([[1], [7], [4]])[0], policy.act([[4], [1], [7]])[0], rtol=1e-6)
    env = bx.Env("interrupted:stops", sets={"observation": bx.Set(limit=4, **declared)})
    assert len(bx.evaluate(policy, env, episodes=1, max_episode_steps=2).returns) == 1
