import numpy as np
import pytest

from bellmax.maths.intervals import interval


@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
def test_the_interval_holds_the_true_mean_95_times_in_100(seeds):
    low, high = interval(np.random.default_rng(0).normal(7, 3, (seeds, 10_000)))
    assert np.mean((low <= 7) & (high >= 7)) == pytest.approx(0.95, abs=0.007)


def test_the_interval_is_students():
    assert interval(np.array([1.0, 3.0])) == pytest.approx((2 - 12.7062, 2 + 12.7062), abs=1e-4)
    assert interval(np.array([500, 500, 500])) == (500, 500)
