"""Stock settings learn a task in whatever units it is written."""

import functools
import importlib.util

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from helpers import SMALL, small
from tasks import LatePay, OtherUnits, Quiz

import bellmax as bx
from bellmax.envs import CartPole
from bellmax.learning.setup import final_agent

train = functools.partial(bx.train, progress=False)
thorough = pytest.mark.thorough
QUICK = {"network": SMALL, "warmup_steps": 64, "batch_size": 16}
ODD = {"scale": 2.0 ** np.array([-40, 40, 10, -10]), "reward": 2.0**-50, "action": 2.0**33}
"""Powers of two scale floats exactly, so any difference comes from an absolute constant."""


def in_units(name, scale=1.0, **units):
    env = gym.make(name, max_episode_steps=30) if isinstance(name, str) else name()
    return OtherUnits(env, np.resize(scale, env.observation_space.shape), **units)


def halves():
    return Quiz(show=lambda answer: [0.1 * answer - 0.15], action_space=Discrete(2), pay=lambda a, b: a == b // 2)


def decisions(policy, env):
    seen = np.random.default_rng(0).normal(0, 0.1, (100, *env.observation_space.shape))
    return policy.act_batch(seen * env.scale)[0] / env.action


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(
    ("agent", "name"),
    [
        (bx.PPO(network=SMALL, rollout_steps=8), "Pendulum-v1"),
        (bx.DQN(**QUICK | {"network": small("gru")}), "CartPole-v1"),
        (bx.SAC(**QUICK), "Pendulum-v1"),
        (bx.LinUCB(), halves),
        pytest.param(bx.REINFORCE(network=SMALL), "Pendulum-v1", marks=thorough),
        pytest.param(bx.C51(**QUICK, learning_rate=0.01), halves, marks=thorough),
        pytest.param(bx.TD3(**QUICK), "Pendulum-v1", marks=thorough),
        pytest.param(bx.DDPG(**QUICK), "Pendulum-v1", marks=thorough),
        pytest.param(bx.LinearThompson(), halves, marks=thorough),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_change_of_units_changes_no_decision(agent, name):
    replay = bx.Replay(capacity=500, prioritized=True) if isinstance(agent, bx.agents.OffPolicyAgent) else None
    makes = [functools.partial(in_units, name, **units) for units in ({}, ODD)]
    usual, odd = (decisions(train(agent, make, steps=400, replay=replay).policy, make()) for make in makes)
    np.testing.assert_allclose(odd, usual, atol=1e-5)
    assert len(np.unique(usual)) > 1


@thorough
@pytest.mark.parametrize("kind", [bx.BC, bx.CQL, bx.IQL])
def test_nor_does_it_in_logged_data(kind):
    def learned(folder, units):
        make = functools.partial(in_units, "Pendulum-v1", **units)
        with bx.make_envs(make, num_envs=2) as envs, bx.DatasetWriter(folder, envs.spec) as writer:
            bx.Actor(envs, observers=[writer]).run(bx.Learner(bx.PPO(), envs.spec).collect_policy, episodes=4)
        return decisions(train(kind(network=SMALL, batch_size=16), dataset=folder, steps=100).policy, make())

    np.testing.assert_allclose(learned("data/odd-v0", ODD), learned("data/usual-v0", {}), atol=1e-5)


def quiz_policy(make):
    return train(bx.PPO(rollout_steps=64), make, steps=8_000).policy


def score(policy, make):
    return bx.evaluate(policy, make, episodes=50).returns.mean()


@pytest.mark.thorough
@pytest.mark.parametrize(
    "make",
    [
        lambda: Quiz(Box(0, 10_000, (1,), np.int32)),
        lambda: Quiz(Box(0, 1, (1,)), lambda answer: [answer * 1e-9]),
        lambda: Quiz(Box(0, 1e9, (1,)), lambda answer: [1e6 + answer], pay=lambda *pair: 1e-9 * np.equal(*pair)),
    ],
    ids=["loose bounds", "tiny", "far from zero"],
)
def test_a_count_names_the_action(make):
    policy, env = quiz_policy(make), make()
    assert policy.act_batch([env.show(answer) for answer in range(4)])[0].tolist() == [0, 1, 2, 3]


def quiz_beside(usual, jitter=0):
    env = Quiz(Box(0, 3, (9,)), lambda answer: [answer, *usual + jitter * env.np_random.normal(size=8)])
    return env


@pytest.mark.thorough
def test_features_that_never_varied_are_ignored_later():
    assert score(quiz_policy(lambda: quiz_beside(0.5)), lambda: quiz_beside(0.501)) == 1


@thorough
def test_features_that_hardly_varied_saturate_later_and_are_named():
    policy = quiz_policy(lambda: quiz_beside(0.5, jitter=1e-7))
    assert score(policy, lambda: quiz_beside(0.5, jitter=1e-7)) == 1
    near, far = ([2, *[value] * 8] for value in (0.501, 3))
    np.testing.assert_array_equal(policy.probabilities(near), policy.probabilities(far))
    assert "observation[1]" in policy.out_of_range(near)


@pytest.mark.thorough
def test_an_amount_far_from_zero_is_found():
    def quiz():
        return Quiz(action_space=Box(1e9, 3e9, ()), pay=lambda action, _: -abs(action - 2.4e9))

    assert quiz_policy(quiz).act([0])[0] == pytest.approx(2.4e9, rel=0.02)


@thorough
@pytest.mark.long
def test_c51_tells_apart_two_late_rewards(optimized):
    def make():
        return LatePay(200, deciding=200, otherwise=0.8)

    run = train(bx.C51(), make, steps=40_000)
    assert score(run.policy, make) == 1 and run.metrics["clipped_targets"] == 0


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"show": lambda answer: [np.finfo(np.float32).max * (answer == 3)]}, r"observation has reached 3\.4e\+38"),
        ({"pay": lambda action, answer: -1e30 * (action != answer)}, r"rewards has reached -1e\+30"),
    ],
)
def test_a_value_that_stands_for_infinity_is_named(options, words):
    with pytest.raises(bx.BellmaxError, match=words):
        train(bx.PPO(network=SMALL, rollout_steps=8), lambda: Quiz(Box(0, np.inf, (1,)), **options), steps=500)


@pytest.mark.parametrize(
    ("agent", "normalizes"),
    [
        (bx.DQN(), True),
        (bx.DQN(temperature=0.5), False),
        (bx.C51(min_return=0, max_return=9), False),
        (bx.C51(reward_scale=10), False),
        (bx.C51(temperature=0.5), False),
        (bx.SAC(reward_scale=10), False),
        (bx.SAC(learn_temperature=False), False),
        (bx.CQL(penalty=5), False),
        (bx.CQL(penalty=5, normalize_rewards=True), True),
    ],
)
def test_a_setting_in_units_of_reward_keeps_its_meaning(agent, normalizes):
    assert final_agent(agent).normalize_rewards is normalizes


@thorough
@pytest.mark.long
def test_dqn_solves_cartpole_from_every_seed(optimized):
    runs = [train(bx.DQN(), CartPole, steps=100_000, seed=seed) for seed in range(5)]
    scores = [score(run.policy, "CartPole-v1") for run in runs]
    assert min(scores) >= 475


@thorough
@pytest.mark.long
def test_sac_swings_up_a_pendulum_in_other_units(optimized):
    def make():
        return OtherUnits(gym.make("Pendulum-v1"), [300, 0.02, 5], [-900, 0, 70], reward=1e4, action=250)

    run = train(bx.SAC(), make, steps=10_000)
    assert score(run.policy, make) / 1e4 > -250 and not run.findings


@thorough
@pytest.mark.long
@pytest.mark.skipif(not importlib.util.find_spec("dm_control"), reason="dm_control is not installed")
def test_ppo_balances_a_pole_that_never_ends_an_episode(optimized):
    name = "dm_control/cartpole-balance-v0"
    policy = train(bx.PPO(), name, steps=300_000).policy
    assert bx.evaluate(policy, name, episodes=5).returns.min() > 900  # The best is 1,000, and random play gets 330.
