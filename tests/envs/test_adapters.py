"""Environments of TF-Agents, dm_env and the old Gym; wrappers; and the suites."""

import dataclasses
import importlib.util
import re
import subprocess
import sys
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
from environments import Counter
from helpers import SMALL, assert_same, random_steps

import bellmax as bx
from bellmax.envs import CartPole
from bellmax.tf_agents import array_spec, py_environment
from bellmax.tf_agents import time_step as ts


class Move(NamedTuple):
    gear: object
    pedals: object


class Counting(py_environment.PyEnvironment):
    """Like `Counter`, and like many real ones it never calls its base's `__init__`."""

    def __init__(self, ending=ts.truncation, discount=1.0):
        self.ending, self.discount = ending, discount

    def observation_spec(self):
        return array_spec.ArraySpec((1,), np.float32)

    def action_spec(self):
        gear = array_spec.BoundedArraySpec((), np.int32, -1, 5)
        return Move(gear, [array_spec.BoundedArraySpec((2,), np.float32, 0, [1, 2])])

    def _reset(self):
        self.count = 0
        return ts.restart([0])

    def _step(self, action):
        assert action.gear.dtype == np.int32 and -1 <= action.gear <= 5 and type(action.pedals) is list
        assert self.current_time_step().observation == [self.count]
        self.count += 1
        return self.ending([4], 1.0) if self.count == 4 else ts.transition([self.count], 1.0, self.discount)


def dm_counting(ending):
    import dm_env

    class Counting(dm_env.Environment):
        def observation_spec(self):
            return dm_env.specs.Array((1,), np.float64)

        def action_spec(self):
            return dm_env.specs.DiscreteArray(3)

        def reset(self):
            self.count = 0
            return dm_env.restart([0])

        def step(self, action):
            self.count += 1
            return (getattr(dm_env, ending) if self.count == 4 else dm_env.transition)(1.0, [self.count])

    return Counting()


class OldCounting:
    observation_space, action_space = Counter.observation_space, Counter.action_space

    def __init__(self, by_time):
        self.by_time = by_time

    def reset(self):
        self.count = 0
        return [0]

    def step(self, action):
        self.count += 1
        return [self.count], 1, self.count == 4, {"TimeLimit.truncated": self.by_time}


@pytest.mark.parametrize(
    ("make", "terminates"),
    [
        (Counting, False),
        (lambda: Counting(lambda observation, reward: ts.truncation(observation, reward, discount=0.5)), False),
        (lambda: Counting(lambda observation, reward: ts.truncation(observation, reward, discount=0)), True),
        (lambda: Counting(ts.termination), True),
        (lambda: dm_counting("truncation"), False),
        (lambda: dm_counting("termination"), True),
        (lambda: OldCounting(by_time=True), False),
        (lambda: OldCounting(by_time=False), True),
    ],
)
def test_every_kind_gives_the_steps_of_its_gymnasium_twin(make, terminates):
    with bx.make_envs(make, num_envs=2) as envs, bx.make_envs(lambda: Counter(4, terminates), num_envs=2) as twins:
        assert_same(dataclasses.replace(random_steps(envs, 12), fields={}), random_steps(twins, 12))


@pytest.mark.parametrize("discount", [0.5, 0])
@pytest.mark.parametrize("vector", [False, True])
def test_a_discount_inside_an_episode_is_kept(discount, vector):
    source = bx.Env(Counting, args={"discount": discount}, wrappers=["TimeLimit(3)"])
    steps = random_steps(bx.make_envs(gym.vector.SyncVectorEnv([source.builder()]) if vector else source), 4)
    assert steps.discount[:, 0].tolist() == [1, discount, discount, discount, 1]
    assert steps.truncated[:, 0].tolist() == [False, False, False, True, False]


@pytest.mark.parametrize("discount", [1.5, np.nan, [1, 1]])
def test_an_impossible_discount_is_refused(discount):
    with pytest.raises(bx.BellmaxError, match=r"Environment 0, step 1.*The discount must be"):
        random_steps(bx.make_envs(lambda: Counting(discount=discount)), 1)


def test_what_cannot_work_is_refused():
    shared = Counting()
    with pytest.raises(bx.BellmaxError, match="same environment object"):
        bx.make_envs(lambda: shared, num_envs=2)
    with pytest.raises(bx.BellmaxError, match="Parallel is batched, so its batch_size must be"):
        bx.make_envs(type("Parallel", (Counting,), {"batched": True}))
    with pytest.raises(bx.BellmaxError, match=r'spec of observation\["text"\] must be'):
        bx.make_envs(type("Text", (Counting,), {"observation_spec": lambda _: {"text": array_spec.ArraySpec((), str)}}))
    with pytest.raises(bx.BellmaxError, match="minimum of"):
        array_spec.BoundedArraySpec((2,), np.int32, 3, [4, 2])


def test_a_tf_agents_environment_with_a_seed_repeats_in_workers_and_resumes():
    from tf_agents_environment import Nim

    env = bx.Env(Nim, mask_key="legal_moves")
    with bx.make_envs(env, num_envs=2) as here, bx.make_envs(env, num_envs=2, workers=1) as there:
        assert_same(random_steps(here, 30), random_steps(there, 30))
        there.restore(here.snapshot())  # It would warn, which the tests take for an error.


def test_the_edge_needs_neither_tensorflow_nor_jax():
    script = "import sys, bellmax.tf_agents; sys.exit(bool({'jax', 'tensorflow'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_wrappers_apply_in_order_by_name_or_as_functions():
    wrappers = ("TimeLimit(2)", lambda env: gym.wrappers.TransformReward(env, lambda reward: 5 * reward))
    wrappers += ("gymnasium.wrappers:ClipReward(min_reward=-1, max_reward=3)",)
    with bx.make_envs(bx.Env(Counting, wrappers=wrappers), workers=1) as envs:
        steps = random_steps(envs, 3)
    assert steps.reward.ravel().tolist() == [0, 3, 3, 0] and steps.truncated.ravel().tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize(
    ("env", "wrapper", "message"),
    [
        (Counter, "TimeLimt(2)", "Did you mean 'TimeLimit'"),
        (Counter, "TimeLimit(print(1))", "plain values"),
        (Counter, "TimeLimit(2", "plain values"),
        (Counter, "TimeLimit", "max_episode_steps"),
        (CartPole, "TimeLimit(2)", "cannot wrap a compiled"),
    ],
)
def test_a_wrong_wrapper_is_named(env, wrapper, message):
    with pytest.raises(bx.BellmaxError, match=message):
        bx.make_envs(bx.Env(env, wrappers=(wrapper,)))


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(
    ("name", "module", "shape"),
    [
        ("ALE/Breakout-v5", "ale_py", (84, 84)),
        ("dm_control/cartpole-balance-v0", "dm_control", (3,)),
        ("MinAtar/Breakout-v1", "minatar", (10, 10, 4)),
        ("popgym-RepeatPreviousEasy-v0", "popgym", ()),
        ("MiniGrid-Empty-5x5-v0", "minigrid", (7, 7, 3)),
        ("MinitaurBulletEnv-v0", "pybullet", (28,)),
    ],
)
def test_a_suite_steps_in_a_worker(name, module, shape):
    if not importlib.util.find_spec(module):
        pytest.skip(f"{module} is not installed.")
    with bx.make_envs(name, workers=1) as envs:
        assert shape in [leaf.shape for leaf in envs.spec.observation.leaves]
        assert not random_steps(envs, 5).first[1:].any()


def test_atari_gives_whole_games_with_their_own_rewards():
    with bx.make_envs(bx.Env("ALE/SpaceInvaders-v5", info=("lives",))) as envs:
        steps = random_steps(envs, 1000)
    assert steps.observation.dtype == np.uint8 and steps.reward.max() >= 5
    assert set(steps.info["lives"][steps.last]) == {0} and set(steps.info["lives"].ravel()) == {0, 1, 2, 3}


def test_clipped_rewards_are_for_learning_alone():
    def train(reward, **options):
        env = bx.Env(Counter, wrappers=(lambda env: gym.wrappers.TransformReward(env, lambda _: reward),))
        return bx.train(bx.PPO(network=SMALL, rollout_steps=8, **options), env, steps=100, progress=False)

    clipped = train(25.0, reward_clip=1)
    assert clipped.metrics["return"] == 100
    assert_same(clipped.policy, train(1.0, reward_clip=1).policy)


def test_gymnax_keeps_the_final_observation_and_tells_a_time_limit_from_an_end():
    with bx.make_envs(bx.Env("gymnax/CartPole-v1", args={"max_steps_in_episode": 15}), num_envs=16) as envs:
        steps = random_steps(envs, 15)
    fallen = np.abs(steps.observation[..., 2]) > 0.2094
    assert (steps.terminated == fallen).all() and fallen.any()
    assert (steps.truncated[15] == ~fallen.any(0)).all() and steps.truncated.any() and not steps.truncated[:15].any()
    with bx.make_envs(bx.Env("gymnax/Breakout-MinAtar", args={"max_steps_in_episode": 2})) as envs:
        assert random_steps(envs, 2).truncated[2]  # This game keeps the time limit in its state.


def test_a_mission_that_varies_is_not_dropped_in_silence():
    with pytest.warns(bx.BellmaxWarning, match="mission of MiniGrid-Fetch-5x5-N2-v0 changes") as caught:
        bx.make_envs("MiniGrid-Fetch-5x5-N2-v0")
    advised = eval(re.search(r"Env\(.*\)", str(caught[0].message))[0], {"Env": bx.Env})
    assert random_steps(bx.make_envs(advised), 2).observation["mission"].any()
