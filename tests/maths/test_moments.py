"""Moments that go by the range seen, against NumPy in 64 bits."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from bellmax.maths.moments import Moments, Normalizer

NORMALIZER = Normalizer(limit=10)
updated = jax.jit(Moments.updated)


def measured(values, normalizer=NORMALIZER):
    values = np.float32(values)
    return updated(Moments.empty(values.shape[1:], normalizer), values, np.ones(len(values), bool))


@given(seed=st.integers(0, 2**16), power=st.integers(-28, 28), offset=st.floats(-100, 100))
def test_they_are_those_of_the_valid_rows_at_any_scale(seed, power, offset):
    rng = np.random.default_rng(seed)
    values = np.float32((rng.normal(size=(4, 8, 3)) + offset) * 10.0**power)
    valid = rng.random((4, 8)) < 0.7
    moments = Moments.empty((3,), NORMALIZER)
    for batch, flags in zip(np.where(valid[..., None], values, np.nan), valid, strict=True):
        moments = updated(moments, batch, flags)
    seen = values[valid].astype(np.float64)
    assert_allclose(moments.deviation, seen.std(0), rtol=1e-3)
    assert_allclose(moments.normalize(values[valid], NORMALIZER), (seen - seen.mean(0)) / seen.std(0), atol=1e-3)


def test_a_rare_value_stays_within_the_limit_and_apart_from_the_next():
    moments = measured(np.append(np.zeros(9_998), [1, 2])[:, None])
    assert_allclose(moments.normalize(np.float32([[0], [1], [2]]), NORMALIZER).ravel(), [0, 5, 10], atol=0.01)


def test_a_new_value_saturates_near_the_range():
    moments = measured([[-1], [1]])
    values = np.float32([[1.5], [5], [1000]])
    assert moments.normalize(values, NORMALIZER).ravel().tolist() == [1.5, 2, 2]
    assert moments.clips(values, NORMALIZER).ravel().tolist() == [False, True, True]


def test_pixels_of_a_channel_share_their_moments():
    pixels = np.random.default_rng(0).random((5, 4, 6, 2)) * [1, 1000]
    moments = measured(pixels, Normalizer(shared_axes=(0, 1)))
    assert_allclose(moments.mean.ravel(), pixels.mean((0, 1, 2)), rtol=1e-5)
    assert_allclose(moments.deviation.ravel(), pixels.std((0, 1, 2)), rtol=1e-5)


@pytest.mark.parametrize(("values", "size"), [([0, 0], 1), ([3e-20, 3e-20], 3e-21), ([-1, 1], 1)])
def test_the_magnitude_never_vanishes(values, size):
    assert measured(values).magnitude(NORMALIZER) == pytest.approx(size, abs=0, rel=1e-6)
