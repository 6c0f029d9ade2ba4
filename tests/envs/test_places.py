"""Where environments run: in one shared simulator, in workers alone, and on other people's machines."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import dm_env
import gymnasium as gym
import jax
import numpy as np
import pytest
from environments import CompiledCounter, Counter, Mishap
from gymnasium.vector import SyncVectorEnv
from helpers import SMALL, assert_same, random_steps, read_rows

import bellmax as bx
from bellmax.envs.python import pool

PPO = bx.PPO(network=SMALL, rollout_steps=17, epochs=1)


class Rig(Counter):
    """Remembers how its episodes began, and whether it was closed."""

    def __init__(self, length=10):
        super().__init__(length)
        self.draws, self.closed = [], False

    def reset(self, **options):
        result = super().reset(**options)
        self.draws.append(self.np_random.random())
        return result

    def close(self):
        self.closed = True


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(
    "trigger",
    [
        lambda rig: bx.Evaluate(34, episodes=1),
        lambda rig: bx.Evaluate(34, episodes=1, env=gym.Wrapper(rig)),
        lambda rig: bx.Every(34, lambda run: bx.evaluate(run.policy, rig, episodes=1)),
        lambda rig: bx.Every(34, lambda run: bx.evaluate(run.policy, lambda: rig, episodes=1)),
    ],
)
@pytest.mark.parametrize("vector", [False, True])
def test_evaluating_in_the_training_rig_leaves_whole_episodes(trigger, vector):
    rig = Rig()
    env = SyncVectorEnv([lambda: rig]) if vector else rig
    bx.train(PPO, env, steps=200, triggers=[trigger(rig)], run_dir="run", log_every=1, progress=False)
    rows = read_rows("run")
    assert {row["length"] for row in rows if "length" in row} == {10} and not rig.closed
    assert {row.get("eval_length", 10) for row in rows} == {10}
    assert len(set(rig.draws)) > 15  # Training does not go on from the evaluation's seed.


def test_a_run_that_evaluates_in_its_rig_resumes_exactly():
    def train(folder, until):
        triggers = [bx.Evaluate(50, episodes=1), bx.Every(until, lambda run: run.stop())]
        options = {"steps": 160, "triggers": triggers, "resume": True, "progress": False}
        return bx.train(PPO, gym.make("CartPole-v1"), run_dir=folder, **options).policy

    train("parts", 50)
    train("parts", 70)
    assert_same(train("parts", 160), train("whole", 160))


def test_evaluating_so_often_that_no_episode_ends_is_doubted():
    with pytest.warns(bx.BellmaxWarning, match="Evaluate less often"):
        bx.train(PPO, Rig(30), steps=150, triggers=[bx.Evaluate(1, episodes=1)], progress=False)


def test_with_workers_no_environment_is_made_here():
    def make():
        Path(f"{os.getpid()}.pid").touch()
        return Counter()

    bx.train(PPO, make, steps=1, num_envs=2, workers=2, triggers=[bx.Evaluate(1, episodes=1)], progress=False)
    assert list(Path().glob("*.pid")) and not Path(f"{os.getpid()}.pid").exists()


@pytest.mark.parametrize(("hangs", "fate"), [(False, "died with exit code -11"), (True, "gave no answer in 1 s")])
def test_a_first_reset_that_fails_is_an_error(hangs, fate, monkeypatch):
    class Failing(Counter):
        def reset(self, **options):
            time.sleep(1000) if hangs else os.kill(os.getpid(), signal.SIGSEGV)

    monkeypatch.setattr(pool, "FIRST_RESET_SECONDS", 0)
    with pytest.raises(bx.BellmaxError, match=f"{fate} while starting"):
        bx.make_envs(bx.Env(Failing, timeout=1), workers=1)


@pytest.mark.parametrize("make", [CompiledCounter, lambda: CompiledCounter(), lambda: SyncVectorEnv([Counter])])
def test_a_batch_needs_no_workers_however_it_is_made(make):
    with bx.make_envs(make, workers=1) as envs:
        assert envs.workers == 0 and random_steps(envs, 4).truncated[4]


def test_a_timeout_that_was_given_holds_or_is_doubted():
    env = bx.Env(lambda: Mishap(Counter(), 2, hangs=True), timeout=0.5, restarts=0)
    with bx.make_envs(env, workers="auto") as envs, pytest.raises(bx.BellmaxError, match=r"no answer in 0\.5 s"):
        random_steps(envs, 3)
    with pytest.warns(bx.BellmaxWarning, match="Give the environments workers"):
        bx.train(PPO, bx.Env(Counter, timeout=1), steps=1, progress=False)


@pytest.mark.thorough
def test_a_second_sigterm_ends_a_run_that_hangs():
    Path("script.py").write_text("""
import bellmax as bx
from environments import Counter, Mishap
bx.train(bx.DQN(), Mishap(Counter(), 1, "hanging", hangs=True), steps=10, progress=False)
""")
    with subprocess.Popen([sys.executable, "script.py"]) as process:
        try:
            while not Path("hanging").exists() and process.poll() is None:
                time.sleep(0.05)
            process.terminate()
            time.sleep(0.5)
            assert process.poll() is None
            process.terminate()
            assert process.wait(10) == -signal.SIGTERM
        finally:
            process.kill()


def test_workers_need_no_memfd(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with bx.make_envs(Counter, workers=1) as envs:
        assert random_steps(envs, 4).truncated[4]


class Arrivals(CompiledCounter):
    def step(self, state, action, key):
        state, observation, _, *ends = super().step(state, action, key)
        return state, observation, jax.random.poisson(key, 3.0), *ends


@pytest.mark.thorough
@pytest.mark.parametrize("wide", [False, True])
def test_a_compiled_environment_may_use_all_of_jax_random(wide):
    with jax.enable_x64(wide):
        steps = random_steps(bx.make_envs(Arrivals, num_envs=200), 4)
        assert steps.reward[1:].mean() == pytest.approx(3, abs=0.3) == steps.reward[1:].var()
        assert bx.train(PPO, Arrivals, steps=500, progress=False).metrics["return"] == pytest.approx(12, abs=3)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("CartPole", "Type it with its version: CartPole-v1"),
        ("PhoenixNoFrameskip-v5", "type ALE/Phoenix-v5"),
        ("BabyAI-GoToNothing-v0", "Type minigrid:BabyAI-GoToNothing-v0"),
        ("tracks-fast-v0", "tracks_env:tracks-fast-v0"),
    ],
)
def test_an_unknown_id_says_what_to_type(name, words, tmp_path, monkeypatch):
    (tmp_path / "tracks_env.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(bx.BellmaxError, match=words):
        bx.make_envs(name)


def test_an_id_of_the_old_gym_works():
    old = pytest.importorskip("gym")
    old.register("OldPole-v0", entry_point="gym.envs.classic_control:CartPoleEnv", max_episode_steps=3)
    assert random_steps(bx.make_envs("OldPole-v0"), 3).truncated[3]


def test_a_game_with_no_idle_action_works():
    assert random_steps(bx.make_envs("ALE/Backgammon-v5"), 1).observation.shape == (2, 1, 84, 84)


def test_an_array_may_be_empty():
    class Bare(dm_env.Environment):
        def observation_spec(self):
            return {"x": dm_env.specs.Array((1,), float), "sensors": dm_env.specs.Array((1, 0), float)}

        def action_spec(self):
            return dm_env.specs.DiscreteArray(2)

        def reset(self):
            return dm_env.restart({"x": np.ones(1), "sensors": np.zeros((1, 0))})

        def step(self, action):
            return dm_env.termination(1.0, self.reset().observation)

    assert bx.train(PPO, Bare, steps=10, progress=False).metrics["return"] == 1
