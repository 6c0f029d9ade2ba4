"""Tells whether a policy has learned from a log's rows, by a histogram of their hashes that holds no row."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float, Int, Shaped

from bellmax.data.fields import BUCKETS

HALF = BUCKETS // 2
REWARD_BITS, FRACTION_BITS, MOST_FRACTIONS = 6, 3, 8
"""A hash takes so many bits of the mantissas of the reward and of a row's first few fractions."""
MIXER = np.uint64(0x9E3779B97F4A7C15)
ENOUGH_REWARDS = 30
LOYALTY = 1.5
"""How much more often than two strangers a customer who comes again may be taken to respond as before."""
DEVIATIONS = 4.0
"""How far beyond chance the agreement must be, in standard deviations."""
Counts = Shaped[np.ndarray, " buckets"]


def buckets_of(arrays: Iterable[np.ndarray], rewards: Float[np.ndarray, " N"]) -> Int[np.ndarray, " N"]:
    """Hashes each row. Those that pay 0 get the lower half of the buckets, so that the others can be tested alone.

    A file that is saved again may be rounded, so only a row's first few fractions count, and only by their first bits.
    """
    state, fractions = _leading_bits(rewards, REWARD_BITS), np.zeros(len(rewards), int)
    for column in (each for array in arrays for each in array.reshape(len(rewards), -1).T):
        word = _leading_bits(column, 23)
        if (is_fraction := column % 1 != 0).any():
            fractions += is_fraction
            word = np.where(is_fraction, _leading_bits(column, FRACTION_BITS) * (fractions <= MOST_FRACTIONS), word)
        state = (state ^ (state >> np.uint64(32))) * MIXER + word
    state = (state ^ (state >> np.uint64(32))) * MIXER >> np.uint64(32)
    return ((state % np.uint64(HALF)).astype(int) + HALF * (rewards != 0)).astype(np.int32)


def _leading_bits(values: np.ndarray, count: int) -> np.ndarray:
    """Returns the sign, the exponent and the first bits of the mantissa of each value as a 32-bit float."""
    return (values.astype(np.float32) + 0).view(np.uint32).astype(np.uint64) >> np.uint64(23 - count)


def has_learned_from(learned: Counts, buckets: Int[np.ndarray, " N"], rewards: np.ndarray, same_action: float) -> bool:
    """Whether a log's histogram agrees with that of the learned rows more closely than a fresh log's might.

    A fresh log may be about the same customers. Each then repeats a row if the action, with the probability
    `same_action`, and the reward both come out as before.
    """
    old = np.asarray(learned, float).reshape(2, HALF)
    new = np.bincount(buckets, minlength=BUCKETS).astype(float).reshape(2, HALF)
    _, places, counts = np.unique(_leading_bits(rewards, REWARD_BITS), return_inverse=True, return_counts=True)
    repeats = LOYALTY * same_action * (counts[places] - 1) / len(rewards)
    for own, other, rows in zip(old, new, (rewards == 0, rewards != 0), strict=True):
        # Customers who keep their action repeat most rows that pay nothing, so those count only if they must.
        is_needed = rewards[rows].any() or min(old[1].sum(), new[1].sum()) < ENOUGH_REWARDS or 2 * rows.mean() < 1
        if is_needed and min(own.sum(), other.sum()) > 1:
            allowed = min(repeats[rows].mean(), 1) * min(own.sum(), other.sum())
            if _collide_too_often(own, other, allowed) or _fit_too_well(own, other, allowed):
                return True
    return _one_holds_the_other(old.ravel(), new.ravel())


def _one_holds_the_other(old: Counts, new: Counts) -> bool:
    """The test for a part of the learned rows, or for all of them and more, since then one count is always the less."""
    from scipy.special import bdtr, ndtr  # slow to import

    small, large = sorted((old, new), key=np.sum)
    if (small > large).any() or not small[HALF:].any():
        return False
    totals = (small + large)[HALF:].astype(int)  # Rows that pay nothing repeat if the customers do.
    chance = bdtr(totals // 2, totals, small.sum() / (small + large).sum()).prod()
    return bool(chance < ndtr(-DEVIATIONS))


def _collide_too_often(old: Counts, new: Counts, allowed: float) -> bool:
    """The test for rows that are mostly distinct. By Cauchy and Schwarz, the repeats within each of two unrelated logs
    bound how often their rows meet, and each shared row adds one meeting."""

    def unevenness(counts: Counts) -> float:
        repeats, even = counts @ (counts - 1), counts.sum() ** 2 / HALF
        return float(max(repeats - even, 0) + 3 * np.sqrt(2 * max(repeats, even)))

    excess = (old - old.mean()) @ new - np.sqrt(unevenness(old) * unevenness(new)) - allowed
    variance = new @ (old - old.mean()) ** 2 + old @ (new - new.mean()) ** 2
    return bool(excess > DEVIATIONS * np.sqrt(variance / 2))


def _fit_too_well(old: Counts, new: Counts, allowed: float) -> bool:
    """The test for rows that repeat, which is the lower tail of the chi-squared test for one distribution."""
    from scipy.special import chdtr, ndtr  # slow to import

    share = new.sum() / (new.sum() + old.sum())
    variances = (old + new) * share * (1 - share)
    used = variances > 0.4
    if used.sum() < 2 or variances[used].sum() < 0.8 * variances.sum():
        return False
    squares = (new - share * (old + new))[used] ** 2
    statistic = max((squares / variances[used]).sum(), (1 / (12 * variances[used])).sum())  # Counts are whole numbers.
    statistic /= max(1 - 2 * allowed / (old.sum() + new.sum()), 1e-9)
    scale = max((1 + (1 - 6 * share * (1 - share)) / (2 * variances[used])).mean(), 1)
    return bool(chdtr((used.sum() - 1) / scale, statistic / scale) < ndtr(-DEVIATIONS))
