"""A run on one fixed instance keeps the best episode that training saw."""

import json
from pathlib import Path

import jax.numpy as jnp
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from helpers import small
from ladders import Bet, FixedLadder, Ladder, played

import bellmax as bx
from bellmax.cli import main

AGENTS = {
    "ppo": bx.PPO(network=small(), rollout_steps=8, epochs=1),
    "reinforce": bx.REINFORCE(network=small(), episodes=3),
    "dqn": bx.DQN(network=small(), warmup_steps=50),
}


class Noted(FixedLadder):
    def __init__(self, note):
        super().__init__(length=14)
        self.note = note

    def reset(self, **arguments):
        self.total = self.wear = 0
        return super().reset(**arguments)

    def step(self, action):
        result = super().step(action)
        self.total, self.wear = self.total + result[1], self.wear + action
        if result[2]:
            self.note((self.total, self.wear))
        return result


def train(env, agent="ppo", steps=1_000, **options):
    return bx.train(AGENTS[agent], env, steps=steps, progress=False, **options)


@pytest.mark.parametrize("agent", AGENTS)
def test_it_is_the_best_of_all_that_ended(agent):
    episodes, in_training = [], []
    at_the_end = bx.Every(1_000, lambda run: in_training.extend(episodes))
    best = train(lambda: Noted(episodes.append), agent, 1_000, num_envs=2, triggers=[at_the_end]).best_episode
    assert best.episode_return == pytest.approx(max(in_training)[0]) == played(FixedLadder(14), best.actions)


@pytest.mark.thorough
def test_it_meets_the_limits():
    limits = {"wear": bx.Constraint(per_episode=12)}
    best = train(bx.Env(FixedLadder, args={"length": 14}, constraints=limits), steps=1_000).best_episode
    assert sum(best.actions) <= 12 < sum(train(lambda: FixedLadder(14), steps=1_000).best_episode.actions)


class Pushes(bx.CompiledEnv):
    observation_space, action_space = Box(0, 9, ()), Dict(side=Discrete(2, start=1), force=Box(-1, 1, (2,)))

    def reset(self, key):
        return 0, 0.0

    def step(self, time, action, key):
        return time + 1, time + 1.0, action["side"] * jnp.sum(action["force"]) * time, time == 4, False


def test_a_compiled_environment_keeps_it_too():
    best = train(Pushes).best_episode
    rewards = [Pushes().step(time, action, None)[2] for time, action in enumerate(best.actions)]
    assert len(rewards) == 5 and best.episode_return == pytest.approx(float(sum(rewards)), rel=1e-5)


class SameStart(Bet):
    def reset(self, **arguments):
        observation, info = super().reset(**arguments)
        return 0 * observation, info


@pytest.mark.parametrize("env", [Bet, SameStart, Ladder])
def test_there_is_none_where_episodes_differ(env):
    assert train(env, "dqn", steps=2_000, run_dir="run").best_episode is None
    assert not Path("run/best-episode.json").exists()


def test_it_survives_a_resume_and_solve_starts_from_it(capsys):
    env = bx.Env("ladders:FixedLadder", args={"length": 14})
    whole = train(env, steps=1_000)
    train(env, steps=1_000, run_dir="run", triggers=[bx.Every(900, lambda run: run.stop())])
    assert train(env, steps=1_000, run_dir="run", resume=True).best_episode == whole.best_episode
    assert json.loads(Path("run/best-episode.json").read_text())["actions"] == whole.best_episode.actions
    best = pytest.approx(whole.best_episode.episode_return)
    assert bx.solve(whole, env, steps=42).episode_return == best != bx.solve(whole.policy, env, steps=42).episode_return
    assert main(["solve", "run", "--steps", "42"]) == 0
    assert json.loads(capsys.readouterr().out)["episode_return"] == best
    assert len(bx.solve(whole, bx.Env(Ladder, args={"length": 5}), steps=100).actions) == 5
