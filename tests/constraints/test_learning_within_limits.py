"""A run learns the best policy within its limits, whatever their units, and says what they cost."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
from courier import courier
from helpers import SMALL, assert_same, small
from limited import LENGTH, CompiledPump, Pump, Switch, TwoSwitches, limited, wear_and_pay

import bellmax as bx

QUICK = bx.PPO(network=SMALL, rollout_steps=32, epochs=4, learning_rate=bx.Schedule(start=3e-3))


def train(env, steps=2_000, agent=QUICK, **options):
    return bx.train(agent, env, steps=steps, progress=False, **options)


def test_it_finds_the_best_policy_within_the_limit_and_the_price_of_that():
    run = train(limited(), 60_000)
    wear, pay = wear_and_pay(run.policy)
    best = np.sqrt(3 * 0.25 / 4)
    assert wear <= 0.255 and pay >= 0.94 * 4 * best / 3
    prices = [row["price/wear"] for row in run.history if row["steps"] > 45_000]
    assert np.mean(prices) == pytest.approx(LENGTH / (2 * best), rel=0.2)
    assert run.meets_limits and not run.findings
    assert run.evaluation_steps <= 30_000


@pytest.mark.parametrize(
    ("unit", "limit"), [(2.0**20, {"per_step": 2.0**18}), (-(2.0**-20), {"per_step": -(2.0**-22), "at_least": True})]
)
def test_the_unit_and_sign_of_a_cost_change_nothing(unit, limit):
    other = train(bx.Env(Pump, args={"unit": unit}, constraints={"wear": bx.Constraint(**limit)}))
    usual = train(limited())
    assert usual.metrics["price/wear"] == pytest.approx(other.metrics["price/wear"] * abs(unit)) != 0
    assert_same(usual.policy, other.policy)


def test_the_offset_of_a_cost_hardly_matters():
    usual, other = (wear_and_pay(train(limited(limit=0.25 + each, args={"offset": each})).policy) for each in (0, 300))
    assert other == pytest.approx(usual, rel=0.02)


def test_a_limit_that_never_binds_leaves_learning_as_it_is():
    free, limited_run = train(Pump), train(limited(limit=100))
    assert [row["return"] for row in free.history] == [row["return"] for row in limited_run.history]
    assert limited_run.metrics["price/wear"] == 0 == limited_run.metrics["violation/wear"]


def test_a_limit_that_cannot_be_met_is_named_with_the_nearest_value():
    run = train(limited(limit=-1), 10_000)
    assert run.meets_limits is False
    assert run.findings[0].startswith("No policy met the limit on wear. Under the nearest one, wear is ")
    assert wear_and_pay(run.policy)[0] < 0.05


def test_a_misspelt_cost_stops_the_run():
    with pytest.raises(bx.BellmaxError, match=r"has a limit, but no step has given it.*wear"):
        train(bx.Env(Pump, constraints={"waer": bx.Constraint(per_step=1)}))


def test_a_cost_that_never_comes_does_not_count_as_met():
    with pytest.warns(bx.BellmaxWarning, match="no step has given"):
        run = train(bx.Env(Pump, constraints={"noise": bx.Constraint(per_step=1)}))
    assert run.meets_limits is False and run.findings[0].startswith('No step has given info["noise"]')


def test_a_loss_to_a_baseline_that_breaks_the_limit_is_no_finding():
    run = train(limited(), 10_000, baseline=lambda observation: [2.0])
    assert run.comparison.difference("policy", "baseline").high < 0 and not run.findings
    assert "Under the baseline, wear is 4 per step, which breaks its limit" in run.verdict


class Heater(Pump):
    """It never ends, and grows too hot only after longer than an evaluation lasts."""

    def step(self, action):
        observation, reward, *_ = super().step(action)
        return observation, reward, False, False, {"wear": self.time > 1_200}


def test_where_episodes_never_end_the_limit_must_hold_in_training_too():
    run = train(limited(Heater, 0.05), 4_000, num_envs=1)
    assert run.meets_limits is False and "Late in training, wear was 1 per step" in run.findings[0]


def test_what_cannot_keep_to_a_limit_refuses_it():
    with bx.make_envs(limited()) as envs, pytest.raises(bx.BellmaxError, match="A Learner cannot keep to constraints"):
        bx.Learner(bx.PPO(), envs.spec)
    with pytest.raises(bx.BellmaxError, match="BC ignores rewards"):
        train(limited(), agent=bx.BC(), dataset=recorded(limited(), 2))
    with pytest.raises(bx.BellmaxError, match=r"does not hold info\['wear'\]"):
        train(limited(), agent=bx.IQL(), dataset=recorded(Pump, 2, "data/plain-v0"))


def recorded(env, episodes, path="data/pump-v0"):
    with bx.make_envs(env, num_envs=2) as envs, bx.DatasetWriter(path, envs.spec) as writer:
        bx.Actor(envs, observers=[writer]).run("random", episodes=episodes)
    return path


class OneStep(Switch):
    def step(self, action):
        observation, reward, *_, info = super().step(action)
        return observation, reward, True, False, info


CASES = {
    "compiled": (bx.PPO(), CompiledPump, 100_000, {}),
    "memory": (bx.PPO(network=small("gru")), Pump, 100_000, {}),
    "game": (bx.PPO(), TwoSwitches, 150_000, {}),
    "reinforce": (bx.REINFORCE(), Switch, 100_000, {}),
    "priorities": (bx.DQN(), Switch, 20_000, {"replay": bx.Replay(prioritized=True)}),
    "c51": (bx.C51(), Switch, 20_000, {}),
    "ddpg": (bx.DDPG(), Pump, 8_000, {}),
    "linucb": (bx.LinUCB(), OneStep, 20_000, {}),
    "dataset": (bx.IQL(), Pump, 6_000, {}),
}


@pytest.mark.thorough
@pytest.mark.parametrize("case", CASES)
def test_it_combines(case, optimized):
    """Constant actions at the limit earn 0.5 with a pump, where the best is 0.577, and 0.25 of 0.437 with a switch."""
    agent, env, steps, options = CASES[case]
    options |= {"dataset": recorded(limited(), 500)} if case == "dataset" else {}
    run = train(limited(env), steps, agent, **options)
    result = bx.evaluate(run.policy, limited(env), episodes=4_000 if env is OneStep else 400)
    assert run.meets_limits and result.cost("wear").low <= 0.25
    assert result.returns.sum() / result.lengths.sum() > (0.5 if env in (Pump, CompiledPump) else 0.35)


class Centred(gym.Wrapper):
    def step(self, action):
        observation, *rest, _ = self.env.step(action)
        return observation, *rest, {"centred": abs(observation[0]) < 0.2}


@pytest.mark.thorough
def test_a_limit_that_only_beginners_break_does_not_teach_the_policy_to_give_up(optimized):
    env = bx.Env(
        "CartPole-v1", wrappers=[Centred], constraints={"centred": bx.Constraint(per_step=0.95, at_least=True)}
    )
    run = train(env, 100_000, bx.PPO())
    assert run.meets_limits and bx.evaluate(run.policy, env).returns.mean() > 450


@pytest.mark.thorough
def test_it_combines_with_sets_and_masks():
    """The shortest way has a delay of 1, and the others less."""
    env = dataclasses.replace(courier(), constraints={"delay": bx.Constraint(per_step=0.87)})
    run = train(env, 20_000)
    assert run.meets_limits and bx.evaluate(run.policy, env, episodes=200).cost("delay").low <= 0.87
