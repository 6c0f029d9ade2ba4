"""An integer Box is learned as a quantity."""

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from helpers import SMALL, saved

import bellmax as bx
from bellmax.data.specs import EnvSpec
from bellmax.maths.distributions import ILLEGAL, Categorical
from bellmax.networks.rules import with_rules


def whole_numbers(high, shape=(1,)):
    return Box(0, high, shape, np.int64)


class Portion(gym.Env):
    """The best portion is 1,000 times the observation. With `step`, only its multiples are legal."""

    observation_space, action_space = Box(0, 1, (1,)), whole_numbers(1_000)

    def __init__(self, step=1):
        self.mask = np.arange(1_001) % step == 0

    def action_masks(self):
        return self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.need = np.float32([self.np_random.uniform(0.1, 0.9)])
        return self.need, {}

    def step(self, action):
        assert self.mask[action[0]]
        return self.need, -abs(float(action[0] - 1_000 * self.need[0])), True, False, {}


class Labels(gym.Env):
    """Each of 300 values has a reward that is unrelated to its neighbours'."""

    observation_space, action_space = Discrete(2), whole_numbers(299)
    rewards = np.random.default_rng(0).random((2, 300))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.cue, {}

    def step(self, action):
        return self.cue, self.rewards[self.cue, action[0]], True, False, {}


@pytest.mark.parametrize("agent", [bx.PPO, bx.DQN, bx.SAC])
def test_the_networks_grow_with_the_labels_but_not_with_a_range(agent):
    def weights(action):
        learner = bx.Learner(agent(network=SMALL), EnvSpec.of(Box(0, 1, (1,)), action))
        return sum(each.size for each in saved(learner.policy).values())

    assert weights(whole_numbers(500)) == weights(whole_numbers(50_000)) < weights(Discrete(501))


def test_scores_follow_the_formula_and_labels_keep_their_own_outputs():
    action = Dict([("a", whole_numbers(299, (2,))), ("b", MultiDiscrete([40])), ("c", whole_numbers(19))])
    outputs = with_rules(EnvSpec.of(Box(0, 1, (1,)), action), SMALL).outputs
    given = np.random.default_rng(0).normal(size=outputs.size).astype(np.float32)

    def naive(own, values):
        for value in range(values):
            place = value / (values - 1)
            curve = -np.exp(4 * own[1] - 3) * (2 * place - 1 - own[0]) ** 2
            curve += 0.3 * sum(own[1 + wave] * np.cos(np.pi * wave * place) for wave in range(1, 9))
            yield curve + (own[10 + value] if values < 256 else own[10 + value % 127] + own[137 + value % 128])

    first, second, labels, last = np.split(given, [265, 530, 570])
    expected = [*naive(first, 300), *naive(second, 300), *labels, *naive(last, 20)]
    np.testing.assert_allclose(outputs.scores(jnp.asarray(given)), expected, rtol=1e-4, atol=1e-4)


def test_a_broad_peak_gives_its_median_and_anything_else_its_mode():
    values = np.arange(200)
    bell = -(((values - 80) / 15) ** 2) / 2
    rows = {
        80: bell + 0.5 * (values == 90),
        150: bell + 4 * (values == 150) - bell[150] * (values == 150),
        75: np.where(values == 0, np.log(0.25 * np.exp(bell).sum()), bell),
        31: np.where(np.isin(values, (30, 31, 170)), 0.3 * (values == 31), ILLEGAL),
        170: np.maximum(*(-(((values - peak) / 5) ** 2) / 2 + 1e-7 * peak for peak in (30, 170))).clip(-3),
    }
    assert Categorical(jnp.array(list(rows.values()))[:, None]).typical(np.array([20]))[:, 0].tolist() == list(rows)


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(("agent", "steps", "step"), [(bx.PPO(), 24_000, 7), (bx.SAC(), 4_000, 1)])
def test_a_portion_follows_the_need_in_small_steps(agent, steps, step, optimized):
    policy = bx.train(agent, lambda: Portion(step), steps=steps, progress=False, verdict=False).policy
    needs, mask = np.linspace(0.15, 0.85, 50, dtype=np.float32)[:, None], Portion(step).mask
    portions = policy.act_batch(needs, mask=np.tile(mask, (50, 1)))[0]
    assert np.abs(portions - 1_000 * needs).mean() < 10 and mask[portions].all()
    if isinstance(agent, bx.PPO):
        probabilities = policy.probabilities(needs[0], mask=mask)[0]
        assert probabilities[mask].sum() == pytest.approx(1, abs=1e-4) and not probabilities[~mask].any()


def test_a_wide_box_of_labels_is_still_learned(optimized):
    policy = bx.train(bx.PPO(), Labels, steps=24_000, progress=False, verdict=False).policy
    assert min(Labels.rewards[cue, policy.act(cue)[0][0]] for cue in (0, 1)) > 0.97
