"""The counts behind the novelty bonus, and the noise that is held for several steps."""

import collections

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from bellmax.compute.keys import held_key, next_key, seed_key
from bellmax.data import spaces
from bellmax.data.experience import Rollout, TimeStep
from bellmax.exploration.visits import Visits


def visited(space, observation, length=50):
    space = spaces.from_gymnasium(space, "observation")
    first = np.broadcast_to((np.arange(len(observation)) % length == 0)[:, None], observation.shape[:2])
    rollout = Rollout(TimeStep(observation, None, first, first & False, first & False), None)
    visits = Visits.empty(space).updated(space, rollout, 1.0)
    return visits, np.asarray(visits.novelty(space, rollout)), rollout.valid


@pytest.mark.parametrize("seed", range(3))
def test_novelty_is_one_over_the_root_of_the_visits_for_a_state_that_is_new_to_its_episode(seed):
    states = np.random.default_rng(seed).integers(-1, 2, (300, 3)).cumsum(0) % 1000
    _, novelty, valid = visited(Discrete(1000), states)
    counts = collections.Counter(states[1:][valid])
    for row, column in np.argwhere(valid):
        state, earlier = states[row + 1, column], states[(row + 1) // 50 * 50 : row + 1, column]
        assert novelty[row, column] == pytest.approx((state not in earlier) / counts[state] ** 0.5, abs=0.02)


@pytest.mark.parametrize(("scale", "shift"), [(2.0**-70, 0), (1000, 3e4), (2.0**70, 0)])
def test_novelty_does_not_depend_on_units(scale, shift):
    walk = np.random.default_rng(0).normal(size=(300, 3, 2)).cumsum(0)
    plain, other = (visited(Box(-np.inf, np.inf, (2,)), np.float32(each))[1] for each in (walk, walk * scale + shift))
    assert plain.std() > 0.1 and np.isclose(plain, other, atol=0.02).mean() > 0.97


def test_only_inputs_that_are_drawn_anew_are_noise():
    rng, shape = np.random.default_rng(0), (600, 4)
    walk = rng.normal(size=shape).cumsum(0)
    time = np.broadcast_to(np.arange(600)[:, None], shape)
    noise = [rng.normal(size=shape), rng.random(shape) < 0.5, rng.random(shape) * (np.sin(walk / 3) > 0)]
    signals = [walk, time % 2, time % 10 == 0, time % 7, walk > 0, 0 * walk]
    visits, _, _ = visited(Box(-np.inf, np.inf, (9,)), np.stack([*noise, *signals], -1, dtype=np.float32))
    assert visits.grid.is_noise.tolist() == [True] * 3 + [False] * 6


def test_visits_are_exhausted_once_no_state_is_rare():
    states = np.arange(6_000)[:, None] % 5
    assert visited(Discrete(9), states)[0].are_exhausted and not visited(Discrete(9), states[:3_000])[0].are_exhausted
    assert not visited(Discrete(9), np.concatenate([states[2:], [[0], [8]]]))[0].are_exhausted


@pytest.mark.parametrize("longest", [1, 32])
def test_held_noise_keeps_its_distribution_and_has_the_correlation_of_its_holds(longest):
    def step(data, _):
        return next_key(data)[0], jax.random.normal(held_key(data, longest), (2,))

    noise = np.asarray(jax.lax.scan(step, seed_key(0, "test"), length=100_000)[1])
    holds = 2 ** np.arange(int(np.log2(longest)) + 1)
    assert abs(noise.mean()) < 0.03 and abs(noise.std() - 1) < 0.03 and abs(np.corrcoef(noise.T)[0, 1]) < 0.03
    for lag in (1, 4, 16, 32):
        expected = np.maximum(1 - lag / holds, 0).mean()
        assert np.mean(noise[lag:] * noise[:-lag]) == pytest.approx(expected, abs=0.04)
