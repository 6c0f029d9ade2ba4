"""Going on from a good policy keeps it good."""

import functools

import jax
import numpy as np
import pytest
from helpers import SMALL, assert_same, learner_and_actor, saved, scrambled

import bellmax as bx
from bellmax.agents import OffPolicyAgent, QModel
from bellmax.envs import CartPole, Pendulum
from bellmax.learning.wrappers import WarmStart

train = functools.partial(bx.train, progress=False)
NARROW = bx.Network(hidden=(64, 64))
EXPERTS = {
    "sac": (bx.SAC(network=NARROW), Pendulum, 10_000),
    "td3": (bx.TD3(network=NARROW), Pendulum, 10_000),
    "ppo": (bx.PPO(), Pendulum, 200_000),
    "reinforce": (bx.REINFORCE(), CartPole, 300_000),
    "dqn": (bx.DQN(), CartPole, 60_000),
}
GOOD = {Pendulum: -300, CartPole: 400}
"""Random play gets -1,200 and 22."""


def score(policy, env):
    return bx.evaluate(policy, env, episodes=20, num_envs=20).returns.mean()


@functools.cache
def expert(name):
    if name in EXPERTS:
        agent, env, steps = EXPERTS[name]
        return train(agent, env, steps=steps).policy, env
    teacher, env = expert("sac")
    with bx.make_envs(env, num_envs=10) as envs, bx.DatasetWriter("data/expert-v0", envs.spec) as writer:
        bx.Actor(envs, observers=[writer]).run(teacher, episodes=100)
    return train(bx.BC(network=NARROW), dataset="data/expert-v0", steps=5_000).policy, env


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("source", "kind", "steps"),
    [
        ("sac", bx.SAC, 12_000),
        ("bc", bx.SAC, 12_000),
        ("bc", bx.PPO, 60_000),
        ("td3", bx.TD3, 12_000),
        ("td3", bx.DDPG, 12_000),
        ("ppo", bx.PPO, 60_000),
        ("reinforce", bx.REINFORCE, 100_000),
        ("dqn", bx.DQN, 50_000),
    ],
)
@pytest.mark.long
def test_a_good_policy_stays_good_throughout(source, kind, steps, optimized):
    policy, env = expert(source)
    scores = [score(policy, env)]
    watch = bx.Every(steps // 20, lambda run: scores.append(score(run.policy, env)))
    run = train(kind(), env, steps=steps, seed=1, start_from=policy, triggers=[watch])
    assert min(scores) > GOOD[env] and not run.findings
    first, last = (saved(each, "model.").values() for each in (policy, run.policy))
    assert any(np.abs(a - b).max(initial=0) > 1e-3 for a, b in zip(first, last, strict=True))


@pytest.mark.thorough
@pytest.mark.long
@pytest.mark.parametrize(("kind", "steps"), [(bx.DQN, 8_000), (bx.PPO, 5_000)])
def test_a_short_run_from_a_poor_policy_learns(kind, steps, optimized):
    poor = train(kind(learning_rate=0), CartPole, steps=1_100, seed=1).policy
    run = train(kind(), CartPole, steps=steps, start_from=poor)
    assert score(poor, CartPole) < 30 and score(run.policy, CartPole) > 120 and not run.findings


@pytest.mark.thorough
@pytest.mark.long
def test_a_run_that_is_too_short_for_a_critic_leaves_a_good_policy_good(optimized):
    policy, env = expert("bc")
    assert score(train(bx.SAC(), env, steps=3_000, start_from=policy).policy, env) > GOOD[env]


@pytest.mark.thorough
def test_at_first_only_the_critics_learn_and_the_policy_does_most_of_the_warm_up():
    agent = bx.SAC(network=SMALL, warmup_steps=8, batch_size=8)
    fresh, actor = learner_and_actor(agent, "Pendulum-v1")
    fresh.learn(actor.run(fresh.collect_policy, length=8))
    learner, actor = learner_and_actor(agent, "Pendulum-v1", start_from=fresh.policy, seed=1)
    assert saved(learner)["state/exploration.epsilon"] == 0.25
    name = "state/agent.critic.model.heads.0.output.weight"
    critic = saved(learner)[name]
    assert learner.learn(actor.run(learner.collect_policy, length=16))["updates"] > 0
    for part in ("model.", "observation."):
        assert_same(*(saved(each.policy, part) for each in (fresh, learner)))
    assert (critic != saved(learner)[name]).any()


@pytest.mark.parametrize(
    ("easing", "planned", "expected"),
    [
        (WarmStart(), np.inf, [0, 0, 0.25, 1, 1]),
        (WarmStart(), 55, [0, 0, 1, 1, 1]),
        (WarmStart(earliest=9), 55, [0, 0, 0.0625, 0.25, 1]),
    ],
)
def test_the_share_rises_from_nothing_to_all_within_the_run(easing, planned, expected):
    assert [float(easing.share(float(done), planned, 10)) for done in (0, 10, 30, 50, 2**32 - 1)] == expected


class TwoModels(OffPolicyAgent):
    def init(self, spec, key):
        acting, other = (QModel(self.network, spec, own) for own in jax.random.split(key))
        return {"acting": self.trainable(acting), "target": acting, "other": self.trainable(other)}

    def model(self, state):
        return state["acting"].model

    def update(self, state, batch, clock, key):
        return state, {}, batch.reward


def test_only_the_acting_model_and_its_copies_are_replaced():
    fresh, _ = learner_and_actor(TwoModels(network=SMALL), "CartPole-v1")
    policy = scrambled(fresh.policy)
    started = bx.Learner(TwoModels(network=SMALL), policy.spec, start_from=policy)
    for copy in ("acting.model", "target"):
        assert_same(saved(started, f"state/agent.{copy}."), saved(policy, "model."))
    assert_same(*(saved(each, "state/agent.other.") for each in (started, fresh)))
