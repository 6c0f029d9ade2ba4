"""Reaching running environments."""

import functools
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from environments import CompiledCounter, Counter, Mishap
from helpers import SMALL, assert_same, random_steps

import bellmax as bx
from bellmax.cli import main


def limited():
    return gym.wrappers.TimeLimit(Counter(), 100)


@pytest.mark.parametrize(
    ("env", "workers"), [(limited, 0), (limited, 2), (lambda: gym.vector.SyncVectorEnv([limited] * 2), 0)]
)
def test_attributes_reach_the_simulator_inside_its_wrappers(env, workers):
    with bx.make_envs(env, num_envs=2, workers=workers) as envs:
        envs.set_attr("length", 2)
        with pytest.raises(bx.BellmaxError, match="has the attribute 'lenght'"):
            envs.set_attr("lenght", 2)
        assert random_steps(envs, 2).truncated[2].all()
        assert envs.call("count") == [2, 2] and envs.call("get_wrapper_attr", "length") == [2, 2]


def test_each_environment_gets_a_copy():
    with bx.make_envs(Counter, num_envs=2) as envs:
        envs.set_attr("length", [])
        first, second = envs.call("length")
    assert first is not second


def test_an_attribute_outlives_its_worker():
    marker = Path("died").absolute()
    with bx.make_envs(lambda: Mishap(Counter(), at=3, marker=marker), workers=1) as envs:
        envs.set_attr("length", 9)
        with pytest.warns(bx.BellmaxWarning, match="Restart 1"):
            random_steps(envs, 5)
        assert envs.call("length") == [9]


def test_what_cannot_travel_is_named_and_costs_nothing():
    class Locked(Counter):
        def lock(self):
            return threading.Lock()

    with bx.make_envs(Locked, workers=1) as envs:
        with pytest.raises(bx.BellmaxError, match="cannot leave its worker"):
            envs.call("lock")
        with pytest.raises(bx.BellmaxError, match="length cannot be sent to a worker"):
            envs.set_attr("length", threading.Lock())
        with pytest.warns(bx.BellmaxWarning, match="no checkpoint holds"):
            envs.set_attr("terminates", print)
        assert envs.call("length") == [4]
    with pytest.raises(bx.BellmaxError, match="constants of its program"):
        bx.make_envs(CompiledCounter).set_attr("length", 2)


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("workers", [0, 2])
def test_a_curriculum_that_changes_physics_in_mid_episode_resumes_exactly(workers):
    def heavier(run):
        run.envs.set_attr("g", np.float64(run.steps / 20))
        run.envs.set_attr("reset_options", {"x_init": run.steps / 1000, "unused": (None, np.arange(3))})

    env = bx.Env("Pendulum-v1", args={"max_episode_steps": 70}, reset_options={"x_init": 0.1})
    agent = bx.PPO(network=SMALL, rollout_steps=16, epochs=2)
    train = functools.partial(bx.train, agent, env, steps=500, num_envs=2, resume=True, progress=False)
    whole = train(run_dir="whole", triggers=[bx.Every(30, heavier)])
    train(run_dir="cut", triggers=[bx.Every(30, heavier), bx.Every(250, lambda run: run.stop())], workers=workers)
    assert_same(train(run_dir="cut", triggers=[bx.Every(30, heavier)], workers=workers).policy, whole.policy)


def test_every_reset_gets_the_options_also_from_flags_and_files():
    options = {"low": 0.04, "high": 0.04}
    with bx.make_envs(bx.Env("CartPole-v1", reset_options=options), num_envs=2) as envs:
        steps = random_steps(envs, 80)
    assert steps.first.sum() > 4 and (steps.observation[steps.first] == np.float32(0.04)).all()
    words = "train linucb CartPole-v1 --steps 4 --workers 0 --run-dir run --env.reset-options low=0.04 high=0.04"
    assert main(words.split()) == 0 and "[env.reset_options]\nlow = 0.04" in Path("run/config.toml").read_text()
    with pytest.raises(bx.BellmaxError, match="reset_options need a single Gymnasium environment"):
        bx.make_envs(bx.Env(CompiledCounter, reset_options=options))
