"""A warning that fires on healthy runs teaches people to ignore all. Here each one is an error."""

import contextlib
import importlib.util

import pytest
from helpers import random_steps
from suites import TASKS

import bellmax as bx
from bellmax.runs import presets

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("error::bellmax.errors.BellmaxWarning")]
SUITES = {"dqn-ALE": "ALE/Breakout-v5", "ppo-2017": "Hopper-v5"}
OPTIONAL = {"LunarLander": "Box2D", "Minitaur": "pybullet", "dm_control": "dm_control"}


def require_installed(name):
    for start, module in OPTIONAL.items():
        if name.startswith(start) and importlib.util.find_spec(module) is None:
            pytest.skip(f"{module} is not installed")


@pytest.mark.parametrize("name", [name for name in presets.names() if not bx.preset(name)["agent"].offline])
def test_a_preset_raises_no_warning(name):
    table = presets.table(name)
    usual = "Pendulum-v1" if table["agent"] in ("sac", "td3", "ddpg") else "CartPole-v1"
    env = SUITES.get(name) or table.get("env", {}).get("make", usual)
    require_installed(env)
    small_replay = {"replay": {"capacity": 10_000}} if "replay" in table else {}
    arguments = bx.preset(name, env=env, steps=500, **small_replay)
    assert bx.train(**arguments, run_dir="run", progress=False).steps >= 500


@pytest.mark.parametrize(
    ("agent", "env"),
    [
        (bx.DDPG(), "Pendulum-v1"),
        (bx.DQN(), "MinAtar/Breakout-v1"),
        (bx.PPO(), "LunarLander-v3"),
        (bx.PPO(), "Walker2d-v5"),
        (bx.SAC(), "MinitaurBulletEnv-v0"),
    ],
)
def test_default_settings_raise_no_warning(agent, env):
    require_installed(env)
    ignores_its_seed = env.startswith("Minitaur")
    with pytest.warns(bx.BellmaxWarning, match="for the same seed") if ignores_its_seed else contextlib.nullcontext():
        assert bx.train(agent, env, steps=500, run_dir="run", progress=False).steps >= 500


@pytest.mark.parametrize("name", [*TASKS, "Taxi-v4", "FrozenLake-v1", "MountainCar-v0", "bellmax.envs:Pendulum"])
def test_random_play_in_a_suite_raises_no_warning(name):
    require_installed(name)
    with bx.make_envs(name) as envs:
        steps = random_steps(envs, 3000)
        envs.watch(steps)
    assert steps.last.any()
