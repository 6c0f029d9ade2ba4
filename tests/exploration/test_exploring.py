"""Runs that explore: what they find, and what the bonus must leave alone."""

import asyncio
import dataclasses

import equinox as eqx
import numpy as np
import pytest
from courier import courier
from helpers import SMALL, assert_same, learner_and_actor, read_rows, saved, small
from munchausen import MunchausenDQN
from sparse import Band, CompiledStairs, Field, Stairs
from workshop import workshop

import bellmax as bx
from bellmax.distributed.table import ServerSettings, ServerTable
from bellmax.learning.learner import ServedReplay
from bellmax.learning.setup import final_agent
from bellmax.learning.sources import Server

MEDIUM = bx.Network(hidden=(32, 32))
PPO = bx.PPO(network=MEDIUM, rollout_steps=64, learning_rate=1e-3)
DQN = bx.DQN(network=MEDIUM, epsilon=0.05)


def train(agent, env, steps, **options):
    return bx.train(agent, env, **{"steps": steps, "progress": False, "verdict": False, "run_dir": "run"} | options)


def score(run, env):
    return bx.evaluate(run.policy, env, episodes=10).returns.mean()


def bonuses(folder="run"):
    return {row["steps"]: row["novelty_bonus"] for row in read_rows(folder) if "novelty_bonus" in row}


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(
    ("agent", "env", "steps"),
    [
        (PPO, bx.Env(Stairs, args={"length": 16, "has_noise": True}), 60_000),
        (DQN, bx.Env(Stairs, args={"length": 16, "has_noise": True}), 20_000),
        (PPO, CompiledStairs, 40_000),
        (PPO, Field, 40_000),
        (bx.SAC(network=MEDIUM, updates_per_step=0.5), Field, 12_000),
        (bx.TD3(network=MEDIUM, updates_per_step=0.5), Field, 12_000),
    ],
)
def test_a_rare_reward_is_found_and_the_bonus_then_ends(agent, env, steps, optimized):
    assert score(train(agent, env, steps), env) > 0.9
    assert 0 < max(bonuses()) < 0.5 * steps


def test_penalties_end_the_bonus_too():
    assert score(train(PPO, Band, 30_000), Band) > -0.05
    assert 0 < max(bonuses()) < 5_000


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(("length", "bonus"), [(500, None), (500, 1), (1, 1)])
def test_the_decision_does_not_wait_for_a_sample_that_comes_too_late(length, bonus):
    """Long episodes end only after half the run, and episodes of one step never give a pair of steps."""
    agent = bx.PPO(network=SMALL, rollout_steps=16, epochs=1, novelty_bonus=bonus)
    train(agent, bx.Env(Stairs, args={"length": length}), 8_000)
    assert 2_000 < min(bonuses()) < 2_500 and max(bonuses().values()) == 1


def test_without_the_bonus_the_reward_is_missed():
    env = bx.Env(Stairs, args={"length": 16})
    assert score(train(dataclasses.replace(PPO, novelty_bonus=0), env, 30_000), env) <= 0 and not bonuses()


class StuckTD3(bx.TD3):
    def init(self, spec, key):
        state = super().init(spec, key)
        return eqx.tree_at(lambda state: state.actor.model.head.output.bias, state, replace_fn=lambda bias: bias - 15)


@pytest.mark.thorough
@pytest.mark.parametrize(("bonus", "is_stuck"), [(0, True), (1, False)])
def test_exploring_frees_an_action_that_is_far_out_on_its_tanh(bonus, is_stuck, optimized):
    policy = train(StuckTD3(network=MEDIUM, novelty_bonus=bonus), Field, 4_000).policy
    assert (policy.act([0])[0] < -0.999) == is_stuck


@pytest.mark.parametrize("agent", [PPO, DQN])
def test_no_value_and_no_return_holds_the_bonus(agent):
    """Nothing ever pays, so every value must stay near 0, however large the bonus is."""
    env = bx.Env(Stairs, args={"length": 40, "pay": 0, "cost": 0})
    learner, actor = learner_and_actor(dataclasses.replace(agent, novelty_bonus=100), env, num_envs=8)
    rounds = [learner.learn(actor.run(learner.collect_policy, length=64)) for _ in range(16)]
    seen = [{"stair": stair, "noise": np.zeros(4, np.float32)} for stair in range(8)]
    assert all(each["novelty_bonus"] == 100 and abs(each["value"]) < 0.2 for each in rounds[6:])
    assert max(abs(learner.policy.state_value(each)) for each in seen) < 0.3
    if agent is DQN:
        assert np.abs([learner.policy.values(each) for each in seen]).max() < 0.3
        with pytest.raises(bx.BellmaxError, match="novelty bonus"):
            learner.collect_policy.values(seen[0])


@pytest.mark.parametrize("agent", [bx.PPO(network=SMALL, rollout_steps=32), bx.DQN(network=SMALL)])
def test_a_dense_task_learns_as_without_the_bonus(agent):
    first = train(agent, "CartPole-v1", 4_000)
    assert saved(first)["state/wrappers.phase.is_decided"]
    second = train(dataclasses.replace(agent, novelty_bonus=0), "CartPole-v1", 4_000, run_dir=None)
    for one, other in zip(saved(first.policy).values(), saved(second.policy).values(), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-5)


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(
    ("agent", "env", "options"),
    [
        (bx.PPO(network=small("gru"), rollout_steps=32, epochs=2), Field, {}),
        (bx.DQN(network=SMALL, rollout_steps=1), Stairs, {"num_envs": 4}),
        (bx.DQN(network=SMALL), CompiledStairs, {}),
        (bx.SAC(network=SMALL, updates_per_step=0.1), Field, {"replay": bx.Replay(host=True, prioritized=True)}),
    ],
)
def test_a_run_resumes_exactly_before_during_and_after_exploring(agent, env, options):
    whole = train(agent, env, 4_000, run_dir="whole", **options)
    for stop in (500, 1_800, 3_000):
        stopper = bx.Every(100, lambda run, stop=stop: run.steps >= stop and run.stop())
        assert train(agent, env, 4_000, resume=True, triggers=[stopper], **options).steps < 4_000
    assert min(bonuses("whole")) < 1_800 < max(bonuses("whole")) < 3_000
    assert_same(saved(whole), saved(train(agent, env, 4_000, resume=True, **options)))


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(
    ("kind", "settings", "env", "options"),
    [
        (MunchausenDQN, {"network": small("lstm", frames=2)}, "environments:Masked", {}),
        (bx.PPO, {"network": SMALL, "rollout_steps": 32}, "MinAtar/Freeway-v1", {"devices": 2}),
        (bx.C51, {"network": SMALL}, "CartPole-v1", {}),
        (bx.REINFORCE, {"network": SMALL}, "CartPole-v1", {}),
        (bx.DDPG, {"network": SMALL, "updates_per_step": 0.1}, Field, {"workers": 2, "num_envs": 2}),
        (bx.DQN, {"network": SMALL}, workshop(), {}),
        (bx.SAC, {"network": SMALL, "updates_per_step": 0.1}, courier(), {"replay": bx.Replay(hindsight=True)}),
        (bx.PPO, {"network": SMALL, "rollout_steps": 16}, "pgx/tic_tac_toe", {}),
        (bx.DQN, {"network": SMALL}, bx.Env("pettingzoo/classic/tictactoe-v3", opponent="random"), {}),
    ],
)
def test_a_given_bonus_works_with_other_features_whatever_the_rewards_say(kind, settings, env, options):
    train(kind(novelty_bonus=2, **settings), env, 10_000, **options)
    assert max(bonuses().values()) == 2 and max(bonuses()) < 7_000


def test_the_bonus_yields_to_a_limit():
    """The pay is out of reach, so nothing but the bonus would draw the explorer up the stairs."""
    heights = {}
    for limit in (0.3, 30):
        env = bx.Env(Stairs, args={"length": 40, "cost": 0}, constraints={"height": bx.Constraint(per_step=limit)})
        train(PPO, env, 40_000, run_dir=f"run{limit}")
        heights[limit] = np.mean([row["cost/height"] for row in read_rows(f"run{limit}") if 8e3 < row["steps"] < 2e4])
    assert heights[0.3] < 0.3 and heights[30] > 3


def test_a_run_from_a_rule_or_a_policy_or_a_textbook_preset_has_no_bonus():
    def stay_down(observation):
        return 0

    first = train(PPO, Stairs, 6_000, start_from=stay_down)
    train(PPO, Stairs, 6_000, start_from=first.policy, run_dir="second")
    assert not bonuses() and not bonuses("second")
    with pytest.raises(bx.BellmaxError, match="takes no novelty_bonus"):
        train(bx.PPO(novelty_bonus=1), Stairs, 6_000, start_from=stay_down, run_dir=None)
    for name in ("ppo", "reinforce", "dqn", "c51", "sac", "td3", "ddpg"):
        assert bx.preset(f"{name}-textbook")["agent"].novelty_bonus == 0


def test_a_learner_on_a_server_explores_by_the_windows_that_it_draws():
    agent, envs = final_agent(DQN), bx.make_envs(Stairs)
    unset = dict.fromkeys(("queue", "checkpoint"))
    table = ServerTable(
        ServerSettings(
            name="t",
            spec=envs.spec,
            agent=agent,
            replay=bx.Replay(),
            length=1,
            min_size=0,
            samples_per_insert=0,
            slack=0,
            checkpoint_seconds=1,
            **unset,
        )
    )

    class Direct(ServedReplay):
        def _server(self):
            return Server("t", table.settings.setup(), lambda *sizes: asyncio.run(table.sample(*sizes, 0)), None)

    learner, actor, weights = bx.Learner(agent, envs.spec, replay=Direct()), bx.Actor(envs), []
    for _ in range(150):
        asyncio.run(table.add(actor.run(learner.collect_policy, length=64), 0))
        weights.append(learner.update(16).get("novelty_bonus", 0))
    assert max(weights) == 1 and weights[-1] == 0
    assert bx.evaluate(learner.policy, Stairs, episodes=1).returns.mean() > 0.9
