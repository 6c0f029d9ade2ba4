"""Confidence intervals for a mean."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class Interval(NamedTuple):
    """A mean, and from `low` to `high` its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        if not math.isfinite(self.low):
            return f"{self.value:,.5g} (one episode gives no interval)"
        if not (width := self.high - self.low):
            return in_digits(self.value, 6)
        digits = int(np.clip(math.log10(abs(self.value) / width) + 2.5, 4, 9)) if self.value else 4
        value, low, high = (in_digits(number, digits) for number in self)
        return f"{value} (95% interval {low} to {high})"


def in_digits(number: float, digits: int = 4) -> str:
    """Rounds to significant digits, and writes ordinary sizes without an exponent."""
    return f"{float(f'{number:.{digits}g}') + 0.0:,.12g}"


def interval(scores: np.ndarray, level: float = 0.975) -> tuple[np.ndarray, np.ndarray]:
    """Returns Student's 95% interval, mean ± t * s / sqrt(n), over the first axis. It needs two scores or more.

    `level` is the confidence that each end has by itself.
    """
    from scipy.special import stdtrit  # Importing it at the top would slow down every command.

    count = len(scores)
    mean = scores.mean(axis=0)
    margin = stdtrit(count - 1, level) * scores.std(axis=0, ddof=1) / np.sqrt(count)
    return mean - margin, mean + margin


def bounded_interval(scores: np.ndarray, lowest: float, highest: float, level: float = 0.975) -> tuple[float, float]:
    """Returns Gaffke's 95% interval for a mean, which allows for one more score at each of the two extremes.

    Each end is a quantile of the scores' mean under uniformly random weights (Gaffke 2005; Learned-Miller and Thomas
    2019). For scores of 0 and 1 that is the interval of Clopper and Pearson, and for many normal ones it is Student's.
    The quantile is that of the gamma distribution with the same three moments.
    """
    from scipy.special import gammaincinv

    def upper_end(values: np.ndarray) -> float:
        count, unit = len(values), np.ptp(values)
        if not unit:
            return float(values[0])
        deviations = (values - values.mean()) / unit
        variance = (deviations**2).mean() / (count + 1)
        skew = 2 * (deviations**3).mean() / ((count + 1) * (count + 2)) / variance**1.5
        skew = np.copysign(max(abs(skew), 1e-3), skew)
        shape = 4 / skew**2
        quantile = (gammaincinv(shape, level if skew > 0 else 1 - level) - shape) * skew / 2
        return float(values.mean() + unit * np.sqrt(variance) * quantile)

    return -upper_end(-np.append(scores, lowest)), upper_end(np.append(scores, highest))


def episode_interval(
    scores: np.ndarray, unseen: Iterable[float] = (), is_deterministic: bool = False, level: float = 0.975
) -> Interval:
    """Returns the mean of episodes' scores, with an interval that also holds for few, skewed or mostly equal ones.

    It is the wider, at each end, of Student's and Gaffke's. The second also allows for one more episode with any of
    the `unseen` scores. If the episodes were all the same one, the mean is exact.
    """
    scores = np.asarray(scores, np.float64)
    mean = float(scores.mean())
    if len(scores) < 2:
        return Interval(mean, -math.inf, math.inf)
    if is_deterministic:
        return Interval(mean, mean, mean)
    extremes = [scores.min(), scores.max(), *unseen]
    ends = np.array([interval(scores, level), bounded_interval(scores, min(extremes), max(extremes), level)], float)
    return Interval(mean, float(ends[:, 0].min()), float(ends[:, 1].max()))


def are_mostly_equal(scores: np.ndarray) -> bool:
    """Whether over half of the scores are equal, so that their spread says nothing of how far a rare one may lie."""
    return bool(2 * np.unique(scores, return_counts=True)[1].max(initial=0) > len(scores))
