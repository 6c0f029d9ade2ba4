import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from helpers import learner_and_actor

import bellmax as bx
from bellmax.envs import RandomEnv

TRUTH = np.random.default_rng(0).normal(size=(4, 3))


class Linear(gym.Env):
    """Noisy linear rewards, for arms numbered from 1 of which one at random is masked out."""

    observation_space, action_space = Box(-1, 1, (3,)), Discrete(4, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.context, self.legal = self.np_random.uniform(-1, 1, 3), np.arange(4) != self.np_random.integers(4)
        return self.context, {"action_mask": self.legal}

    def step(self, action):
        assert self.legal[action - 1]
        rewards = TRUTH @ self.context + 0.1 * self.np_random.normal()
        return self.context, rewards[action - 1], True, False, {"best_reward": rewards[self.legal].max()}


def fitted_with_closed_form(agent):
    learner, actor = learner_and_actor(agent, Linear, num_envs=3)
    precision, moment = np.tile(agent.ridge * np.eye(4), (4, 1, 1)), np.zeros((4, 4))
    for _ in range(10):
        learner.learn(rollout := actor.run(learner.collect_policy, length=3))
        for row, column in np.argwhere(rollout.valid):
            arm, features = rollout.action[row, column] - 1, np.append(rollout.steps.observation[row, column], 1)
            precision[arm] += np.outer(features, features)
            moment[arm] += features * rollout.steps.reward[row + 1, column]

    def posterior(contexts):
        features, covariance = np.column_stack([contexts, np.ones(len(contexts))]), np.linalg.inv(precision)
        means = features @ np.einsum("kij,kj->ki", covariance, moment).T
        return means, np.sqrt(np.einsum("ni,kij,nj->nk", features, covariance, features))

    return learner, posterior


def test_linucb_is_ridge_regression_plus_its_confidence_bound():
    learner, posterior = fitted_with_closed_form(bx.LinUCB(ridge=2, exploration_scale=1.5, standardize=False))
    contexts = np.random.default_rng(1).uniform(-1, 1, (200, 3)).astype(np.float32)
    (means, deviations), model, legal = (
        posterior(contexts),
        learner._engine.state.agent,
        np.tile([1, 0, 1, 1], (200, 1)),
    )
    np.testing.assert_allclose(model.means(contexts), means, atol=1e-5)
    np.testing.assert_allclose(model.deviations(contexts), deviations, atol=1e-5)
    learner.collect_policy.save("exploring.policy")
    for policy, scores in ((learner.policy, means), (bx.load_policy("exploring.policy"), means + 1.5 * deviations)):
        assert (policy.act_batch(contexts, mask=legal)[0] == 1 + np.where(legal, scores, -np.inf).argmax(1)).all()


def test_standardizing_gives_the_regression_on_all_rows_in_the_newest_units():
    learner, actor = learner_and_actor(bx.LinUCB(ridge=2), Linear, num_envs=3)
    rows, arms = [], []
    for _ in range(20):
        learner.learn(rollout := actor.run(learner.collect_policy, length=2))
        valid = rollout.valid
        rows += [*np.column_stack([rollout.steps.observation[:-1][valid], rollout.steps.reward[1:][valid]])]
        arms += [*rollout.action[valid] - 1]
    model = learner._engine.state.agent
    standard = (np.array(rows) - model.scales.basis.mean) / model.scales.basis.deviation
    features, targets = np.column_stack([standard[:, :3], np.ones(len(rows))]), standard[:, 3]
    for arm in range(4):
        own = np.equal(arms, arm)
        weights = np.linalg.solve(2 * np.eye(4) + features[own].T @ features[own], features[own].T @ targets[own])
        np.testing.assert_allclose(model.fit.weights[arm], weights, atol=1e-3)


def test_thompson_sampling_takes_each_arm_as_often_as_it_is_best_under_the_posterior():
    learner, posterior = fitted_with_closed_form(bx.LinearThompson(exploration_scale=2, standardize=False))
    contexts = np.tile(np.float32([0.1, -0.2, 0.1]), (20_000, 1))
    means, deviations = posterior(contexts)
    expected = np.bincount(np.random.default_rng(0).normal(means, 2 * deviations).argmax(1)) / 20_000
    chosen, _ = learner.collect_policy.act_batch(contexts, mask=np.ones((20_000, 4)), seed=0)
    np.testing.assert_allclose(np.bincount(chosen - 1) / 20_000, expected, atol=0.015)
    assert expected.min() > 0.05


def test_regret_is_the_best_reward_less_the_one_received_and_it_falls():
    regrets = []

    class Watched(Linear):
        def step(self, action):
            result = super().step(action)
            regrets.append(result[4]["best_reward"] - result[1])
            return result

    run = bx.train(bx.LinUCB(), bx.Env(Watched, info=("best_reward",)), steps=600, log_every=200, progress=False)
    assert run.metrics["total_regret"] == pytest.approx(sum(regrets), rel=1e-4)
    assert run.metrics["regret"] == pytest.approx(np.mean(regrets[400:]), abs=1e-5)
    assert run.metrics["regret"] < np.mean(regrets[:200]) / 5


def test_a_long_run_on_labels_stays_finite():
    env = lambda: RandomEnv(Discrete(3), Discrete(2))  # noqa: E731
    assert bx.train(bx.LinUCB(ridge=1e-5, rollout_steps=64), env, steps=5000, num_envs=8, progress=False).steps >= 5000


def test_settings_without_meaning_are_refused():
    with pytest.raises(bx.BellmaxError, match="LinUCB has no setting 'learning_rate'"):
        bx.LinUCB(learning_rate=1e-3)
    with pytest.raises(bx.BellmaxError, match=r"no network\.memory"):
        bx.LinearThompson(network=bx.Network(memory="lstm"))
