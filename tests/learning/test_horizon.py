"""The discount follows short time limits, and only those."""

import jax
import numpy as np
import pytest
from helpers import SMALL, learner_and_actor, random_steps
from tasks import Shift

import bellmax as bx
from bellmax.learning.setup import Setup, final_agent
from bellmax.learning.updates import update_for


def discounts(agent, make, length):
    learner, actor = learner_and_actor(agent, make, num_envs=3)
    rollout = actor.run(learner.collect_policy, length=length)
    statistics = learner._engine.state.statistics
    update = learner._engine.update
    learned = jax.jit(lambda rollout: update.measured(statistics, rollout).transitions(update.agent, rollout))
    transitions = learned(update.prepare(rollout))
    return np.asarray(transitions.discount).max()


@pytest.mark.parametrize(
    ("make", "length", "gamma"),
    [
        (lambda: Shift(200), 201, 1 - 5 / 200),
        (lambda: Shift(10), 201, 0.95),
        (lambda: Shift(600), 601, 0.99),
        (lambda: Shift(300), 201, 0.99),
        (lambda: Shift(10, terminates=True), 201, 0.99),
        (lambda: Shift(10, pay=lambda time, _: time == 10), 201, 0.99),
        (lambda: Shift(10, pay=lambda *_: -1), 201, 0.99),
    ],
    ids=["a fifth", "the shortest", "long", "no end yet", "terminated", "rare rewards", "a constant cost"],
)
def test_the_discount(make, length, gamma):
    assert discounts(bx.DQN(network=SMALL), make, length) == pytest.approx(gamma)


@pytest.mark.parametrize(
    ("options", "gamma"),
    [({"gamma": 0.99}, 0.99), ({"fit_gamma": False}, 0.99), ({"gamma": 0.9, "fit_gamma": True}, 0.9)],
)
def test_a_given_gamma_is_never_lowered_unasked_or_raised(options, gamma):
    assert discounts(bx.DQN(network=SMALL, **options), lambda: Shift(10), 201) == pytest.approx(gamma)


def test_a_run_logs_it_and_values_come_to_what_was_earned():
    agent = bx.PPO(network=SMALL, rollout_steps=22, learning_rate=0.02, gae_lambda=1)
    metrics = bx.train(agent, lambda: Shift(10), steps=6_000, log_every=2_000, progress=False).metrics
    assert metrics["gamma"] == pytest.approx(0.95)
    assert metrics["earned_value"] == pytest.approx(0.5 / 0.05, rel=0.05)
    assert metrics["value"] == pytest.approx(0.5 / 0.05, rel=0.1)


@pytest.mark.parametrize(
    ("length", "given", "decay"), [(50, None, 0.8), (100, None, 0.9), (400, None, 0.95), (50, 1, 1)]
)
def test_ppo_trusts_values_sooner_in_short_episodes(length, given, decay):
    agent = bx.PPO(gae_lambda=given)
    update = update_for(Setup.chosen_for(final_agent(agent), (envs := bx.make_envs(lambda: Shift(length))).spec))
    steps = random_steps(envs, length)
    rollout = bx.Rollout(steps, np.zeros((length, 1), np.int32))

    @jax.jit
    def chosen(rollout):
        return agent._decay(update.trajectories(update.measured(update.fresh_statistics(), rollout), rollout))

    assert chosen(rollout) == pytest.approx(decay)
