"""A run takes the steps that it was given, and at most one step of its batch more."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from environments import CompiledCounter, Counter
from helpers import SMALL, assert_same, read_rows
from pettingzoo import ParallelEnv

import bellmax as bx

train = functools.partial(bx.train, progress=False)
PPO = bx.PPO(network=SMALL, epochs=1)
DQN = bx.DQN(network=SMALL, warmup_steps=16, batch_size=8)
AGENTS = {"ppo": PPO, "dqn": DQN, "reinforce": bx.REINFORCE(network=SMALL), "linucb": bx.LinUCB(rollout_steps=16)}


class Counted(Counter):
    def __init__(self):
        super().__init__(length=37)
        self.calls = 0

    def step(self, action):
        self.calls += 1
        return super().step(action)


@pytest.mark.mostly_thorough
@pytest.mark.every_case
@pytest.mark.parametrize("name", AGENTS)
def test_the_simulator_is_not_stepped_beyond_the_budget(name):
    with bx.make_envs(Counted, num_envs=3) as envs:
        for steps in (1, 50, 1_001):
            before = sum(envs.call("calls"))
            run = train(AGENTS[name], envs, steps=steps)
            assert steps <= run.steps == sum(envs.call("calls")) - before < steps + 3


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("name", AGENTS)
@pytest.mark.parametrize(
    "place",
    [
        {"env": bx.Env(CompiledCounter, args={"length": 37}), "num_envs": 3},
        {"env": Counted, "num_envs": 3, "workers": 1},
        {"env": lambda: gym.vector.SyncVectorEnv([Counted] * 3)},
    ],
    ids=["compiled", "workers", "vector"],
)
def test_so_it_is_in_every_place_and_no_episode_is_miscounted(name, place):
    run = train(AGENTS[name], steps=1_001, **place)
    assert 1_001 <= run.steps < 1_004
    assert {row["return"] for row in run.history if "return" in row} == {37}


class Crowd(ParallelEnv):
    metadata = {"name": "crowd"}
    possible_agents = tuple(f"seat {number}" for number in range(100))

    def observation_space(self, agent):
        return Counter.observation_space

    def action_space(self, agent):
        return Counter.action_space

    def reset(self, seed=None, options=None):
        self.agents, self.moves = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, np.float32([0])), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.moves += 1
        is_over, seats = self.moves == 7, self.agents
        self.agents = [] if is_over else seats
        parts = (np.float32([self.moves]), 1.0, is_over, False, {})
        return tuple(dict.fromkeys(seats, part) for part in parts)


@pytest.mark.thorough
@pytest.mark.long
@pytest.mark.parametrize("name", ["ppo", "dqn", "reinforce"])
@pytest.mark.parametrize(
    ("game", "columns"), [(Crowd, 200), ("pgx/tic_tac_toe", 4), ("pettingzoo/classic/tictactoe-v3", 4)]
)
def test_a_game_keeps_to_its_budget_and_can_be_extended(name, game, columns):
    for steps in (700, 1_700):
        run = train(AGENTS[name], game, steps=steps, num_envs=2, run_dir="run", resume=True)
        assert steps <= run.steps < steps + columns
    assert game is not Crowd or {row["return"] for row in run.history if "return" in row} <= {7}


@pytest.mark.mostly_thorough
@pytest.mark.every_case
@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_an_extended_run_goes_on_inside_its_episodes(name):
    for steps in (50, 60, 74):
        run = train(AGENTS[name], Counted, steps=steps, num_envs=1, run_dir="run", resume=True)
    assert run.steps == 74 and run.metrics["episodes"] == 2
    assert {row["return"] for row in read_rows("run") if "return" in row} == {37}


def test_a_few_last_steps_hardly_move_the_policy():
    agent = bx.PPO(network=SMALL, learning_rate=0.003)

    def chance(steps):
        return train(agent, "CartPole-v1", steps=steps, num_envs=2).policy.probabilities([0, 0, 0.05, 0.5])[1]

    ends = []
    train(agent, "CartPole-v1", steps=1_000, num_envs=2, triggers=[bx.Every(1, lambda run: ends.append(run.steps))])
    assert abs(chance(ends[0] + 2) - chance(ends[0])) < 0.1 * abs(chance(ends[0]) - 0.5)


@pytest.mark.mostly_thorough
@pytest.mark.every_case
@pytest.mark.parametrize("agent", [bx.LinUCB(), bx.NeuralBandit(network=SMALL, batch_size=4)], ids=["rows", "updates"])
def test_a_run_on_a_log_stops_at_its_steps(agent):
    rng = np.random.default_rng(0)
    rows = [{"x": rng.normal(), "offer": "ab"[number % 2], "paid": rng.normal()} for number in range(200)]
    log = bx.Log(rows, action="offer", reward="paid")
    for steps in (7, 130):
        run = train(agent, dataset=log, steps=steps, run_dir="run", resume=True)
        assert run.steps == steps
    assert_same(run.policy, bx.load_policy("run"))
