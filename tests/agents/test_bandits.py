import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from helpers import SMALL, learner_and_actor, saved

import bellmax as bx
from bellmax.data.experience import join
from bellmax.envs import RandomEnv
from bellmax.models.effects import STANDARD
from bellmax.networks.entities import Features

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
    np.testing.assert_allclose(model.means(Features(contexts, {})), means, atol=1e-5)
    np.testing.assert_allclose(model.deviations(Features(contexts, {})), deviations, atol=1e-5)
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
    basis = model.scales.basis
    reach = np.maximum(basis.high - basis.mean, basis.mean - basis.low)
    standard = (np.array(rows) - basis.mean) / np.maximum(basis.deviation, reach / 3)
    features, targets = np.column_stack([standard[:, :3], np.ones(len(rows))]), standard[:, 3]
    design = np.column_stack([features, *(features * np.equal(arms, arm)[:, None] for arm in range(4))])
    penalty = model.scales.penalty * np.diag([2] * 4 + [1] * 16)
    shared, *own = np.linalg.solve(penalty + design.T @ design, design.T @ targets).reshape(5, 4)
    np.testing.assert_allclose(model.weights, shared + own, atol=1e-3)
    assert 0.5 <= model.scales.penalty / (2 * 4 * model.scales.noise) <= 2.5


def test_the_noise_is_measured():
    learner, actor = learner_and_actor(bx.LinUCB(), Linear, num_envs=3)
    for _ in range(30):
        learner.learn(actor.run(learner.collect_policy, length=40))
    scales = learner._engine.state.agent.scales
    assert scales.noise**0.5 * scales.basis.scale(STANDARD, scales.basis.mean)[-1] == pytest.approx(0.1, rel=0.15)


def test_first_decisions_are_spread_over_the_arms():
    policy = learner_and_actor(bx.LinUCB(), Linear)[0].collect_policy
    assert set(policy.act_batch(np.zeros((50, 3)), mask=np.tile([1, 0, 1, 1], (50, 1)), seed=0)[0]) == {1, 3, 4}
    np.testing.assert_allclose(policy.probabilities([0, 0, 0], mask=[1, 0, 1, 1]), np.divide([1, 0, 1, 1], 3))


def test_thompson_sampling_takes_each_arm_as_often_as_it_is_best_under_the_posterior():
    learner, posterior = fitted_with_closed_form(bx.LinearThompson(exploration_scale=2, standardize=False))
    contexts = np.tile(np.float32([0.1, -0.2, 0.1]), (20_000, 1))
    means, deviations = posterior(contexts)
    expected = np.bincount(np.random.default_rng(0).normal(means, 2 * deviations).argmax(1)) / 20_000
    chosen, _ = learner.collect_policy.act_batch(contexts, mask=np.ones((20_000, 4)), seed=0)
    np.testing.assert_allclose(np.bincount(chosen - 1) / 20_000, expected, atol=0.015)
    np.testing.assert_allclose(learner.collect_policy.probabilities(contexts[0], mask=[1] * 4), expected, atol=0.015)
    assert expected.min() > 0.05


def test_regret_is_the_best_reward_less_the_one_received_and_it_falls():
    regrets = []

    class Watched(Linear):
        def step(self, action):
            result = super().step(action)
            regrets.append(result[4]["best_reward"] - result[1])
            return result

    run = bx.train(bx.LinUCB(), bx.Env(Watched, info=("best_reward",)), steps=600, log_every=200, verdict=False)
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
    with pytest.raises(bx.BellmaxError, match="by epsilon or at a temperature, but has both"):
        bx.NeuralBandit(epsilon=0.1, temperature=1)


@pytest.mark.parametrize("length", [2, 140])
def test_a_window_weighs_each_row_by_its_age(length):
    learner, actor = learner_and_actor(bx.LinUCB(window=40, standardize=False), Linear, num_envs=1)
    rollouts = []
    for _ in range(280 // length):
        rollouts.append(actor.run(learner.collect_policy, length=length))
        learner.learn(rollouts[-1])
    whole = join(rollouts)
    features = np.column_stack([whole.steps.observation[:-1][whole.valid], np.ones(140)])
    for arm in range(4):
        weighted = features.T * np.exp(-np.arange(140)[::-1] / 40) * (whole.action[whole.valid] == arm + 1)
        weights = np.linalg.solve(np.eye(4) + weighted @ features, weighted @ whole.steps.reward[1:][whole.valid])
        np.testing.assert_allclose(saved(learner.policy)["model.weights"][arm], weights, atol=1e-3)


class Shelf(gym.Env):
    """Offers come and go. A warm day pays for much ice, and a cold one for little. Neither is in handy units."""

    def __init__(self, room=6, flips_after=np.inf):
        offers = {"ice": Box(0, 1e3, (room, 1)), "stocked": MultiBinary(room)}
        self.observation_space, self.action_space = Dict(kelvin=Box(280, 300, (1,)), **offers), Discrete(room)
        self.room, self.steps_to_flip = room, flips_after

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        random = self.np_random
        stocked = random.permutation(self.room) < random.integers(2, self.room + 1)
        self.shown = {"kelvin": random.uniform(280, 300, 1), "ice": random.uniform(500, 900, (self.room, 1))}
        self.shown["stocked"] = stocked
        return self.shown, {}

    def step(self, action):
        self.steps_to_flip -= 1
        paid = (self.shown["kelvin"] - 290) * (self.shown["ice"][:, 0] - 700) * (1 if self.steps_to_flip > 0 else -1)
        assert self.shown["stocked"][action]
        return self.shown, paid[action], True, False, {"best_reward": paid[self.shown["stocked"]].max()}


def shelf(**args):
    declared = {"sets": {"ice": bx.Set(present="stocked")}, "choices": {"action": bx.Choice(among="ice")}}
    return bx.Env(Shelf, args=args, info=["best_reward"], **declared)


def share_of_the_best(policy, env):
    result = bx.evaluate(policy, env, episodes=200, num_envs=50)
    return result.returns.mean() / result.info["best_reward"].mean()


@pytest.mark.parametrize("agent", [bx.LinUCB(), pytest.param(bx.NeuralBandit(), marks=pytest.mark.thorough)], ids=type)
def test_arms_may_be_things_that_come_and_go(agent, optimized):
    bx.train(agent, shelf(), steps=1_000, progress=False).policy.save("shelf.policy")
    assert share_of_the_best(bx.load_policy("shelf.policy"), shelf(room=9)) > 0.95


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [bx.LinearThompson, bx.NeuralBandit])
@pytest.mark.long
def test_only_a_bandit_with_a_window_follows_a_world_that_has_changed(kind, optimized):
    def share(agent):
        policy = bx.train(agent, shelf(flips_after=2_000), steps=2_800, progress=False).policy
        return share_of_the_best(policy, shelf(flips_after=0))

    assert share(kind(window=200)) > 0.9 > 0.5 > share(kind())


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("options", [{}, {"uncertainty": "ucb"}, {"epsilon": 0.3}, {"temperature": 0.5}], ids=str)
def test_a_neural_bandit_acts_by_the_chances_that_it_tells(options):
    learner, actor = learner_and_actor(bx.NeuralBandit(network=SMALL, warmup_steps=10, **options), Linear)
    learner.learn(actor.run(learner.collect_policy, length=20))
    learner.collect_policy.save("exploring.policy")
    context, legal = np.float32([0.1, -0.2, 0.1]), [1, 0, 1, 1]
    chances = bx.load_policy("exploring.policy").probabilities(context, mask=legal)
    chosen, _ = learner.collect_policy.act_batch(np.tile(context, (9_000, 1)), mask=np.tile(legal, (9_000, 1)), seed=0)
    np.testing.assert_allclose(np.bincount(chosen - 1, minlength=4) / 9_000, chances, atol=0.02)
    assert chances[1] == 0 and (chances.max() == 1) == ("uncertainty" in options)


@pytest.mark.thorough
def test_a_neural_bandits_uncertainty_is_that_of_a_regression_on_its_last_layer():
    agent = bx.NeuralBandit(network=SMALL, learning_rate=0, warmup_steps=1_000, batch_size=512)
    learner, actor = learner_and_actor(agent, Linear)
    learner.learn(rollout := actor.run(learner.collect_policy, length=100))
    learner.update(49)
    function = learner.policy._engine.function
    seen = rollout.steps.observation[:-1][rollout.valid]
    features, _ = function.perceive(seen, np.ones(100, bool), function.blank_state(100))
    layer = np.asarray(function.model.last_layer(features))[:, 0]
    for arm, whitener in enumerate(function.model.whitener):
        own = layer[rollout.action[rollout.valid] == arm + 1]
        variances = np.einsum("ni,ij,nj->n", layer, np.linalg.inv(agent.ridge * np.eye(17) + own.T @ own), layer)
        np.testing.assert_allclose(((layer @ whitener.T) ** 2).sum(1), variances, rtol=0.1)


class Matching(gym.Env):
    """An item pays the product of its features with the customer's, which no sum of the two can learn."""

    action_space = Discrete(5)

    def __init__(self, size):
        self.observation_space = Dict(customer=Box(-1, 1, (size,)), items=Box(-1, 1, (5, size)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        shown = {key: self.np_random.uniform(-1, 1, space.shape) for key, space in self.observation_space.items()}
        self.shown, self.paid = shown, shown["items"] @ shown["customer"]
        return shown, {}

    def step(self, action):
        return self.shown, self.paid[action], True, False, {"best_reward": self.paid.max()}


def matching(size):
    declared = {"sets": {"items": bx.Set()}, "choices": {"action": bx.Choice(among="items")}}
    return bx.Env(Matching, args={"size": size}, info=["best_reward"], **declared)


@pytest.mark.thorough
@pytest.mark.long
def test_a_linear_bandit_learns_the_products_of_many_features(optimized):
    policy = bx.train(bx.LinUCB(), matching(32), steps=2_000, num_envs=1_000, progress=False).policy
    assert share_of_the_best(policy, matching(32)) > 0.9


@pytest.mark.parametrize(
    ("env", "words"),
    [(matching(64), "4,225 terms"), (lambda: RandomEnv(Box(0, 255, (48, 48, 3), np.uint8), Discrete(2)), "too many")],
    ids=["products", "image"],
)
def test_what_a_linear_bandit_cannot_learn_is_refused_with_the_agent_to_use(env, words):
    with pytest.raises(bx.BellmaxError, match=f"{words}.*Use NeuralBandit"):
        bx.train(bx.LinUCB(), env, steps=10, progress=False)


@pytest.mark.thorough
def test_a_regression_on_labels_that_are_mostly_unseen_stays_finite():
    spec = bx.make_envs(lambda: RandomEnv(Discrete(200), Discrete(5))).spec
    for seed in range(8):
        rng = np.random.default_rng(seed)
        rows = {"label": rng.integers(200, size=2_000), "arm": rng.integers(5, size=2_000), "paid": rng.random(2_000)}
        learner = bx.Learner(bx.LinUCB(), spec)
        learner.learn(bx.Log(rows, action="arm", reward="paid"))
        assert learner.policy.values(0) == pytest.approx([0.5] * 5, abs=0.4)
