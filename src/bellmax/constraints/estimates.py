"""What a run's steps and checks show about the size of a cost, and about its mean under the greedy policy."""

import math
from dataclasses import dataclass, field

import numpy as np

SMOOTHING = 0.02
"""The share of a run over which the cost in training is averaged."""
DRIFT, RELATIVE_DRIFT = 0.01, 0.15
"""How far the gap is expected to move between two checks, as shares of the cost's scale and of the gap itself."""


@dataclass
class Spread:
    """The moments and the minimum of all values so far."""

    count: float = 0.0
    mean: float = 0.0
    variance: float = 0.0
    lowest: float = 0.0

    def add(self, values: np.ndarray) -> None:
        if not len(values):
            return
        self.lowest = min(float(values.min()), self.lowest if self.count else math.inf)
        self.count += len(values)
        share, shift = len(values) / self.count, float(values.mean()) - self.mean
        self.variance = (1 - share) * (self.variance + share * shift**2) + share * float(values.var())
        self.mean += share * shift

    @property
    def size(self) -> float:
        """The typical height of a value above the lowest. For an event it is the event's size, however rare that is."""
        height = self.mean - self.lowest
        return height + self.variance / height if self.variance and height > 0 else abs(self.mean) or 1.0


@dataclass
class GreedyCost:
    """Estimates the greedy policy's cost as the recent cost in training, which is plentiful, plus a gap.

    The gap comes from exploration. It changes slowly, and a Kalman filter follows it through the noise of the checks.
    """

    total: float = 0.0
    weight: float = 0.0
    """`total` and `weight` are the sum and the number of the costs in training, in which older ones fade."""
    since_check: Spread = field(default_factory=Spread)
    gap: float = 0.0
    gap_variance: float | None = None
    episode_variance: float = 0.0
    """The variance of the cost between the greedy policy's episodes."""

    @property
    def in_training(self) -> float:
        return self.total / self.weight

    def add(self, costs: np.ndarray) -> None:
        self.since_check.add(costs)
        self.total += float(costs.sum())
        self.weight += len(costs)

    def fade(self, share_of_run: float) -> None:
        factor = max(math.exp(-share_of_run / SMOOTHING), 1 / max(self.weight, 1))
        self.total, self.weight = factor * self.total, factor * self.weight

    def add_check(self, scores: np.ndarray, scale: float) -> None:
        """Takes the greedy policy's cost in each episode of a check."""
        trained, self.since_check = self.since_check, Spread()
        if not trained.count:
            return
        # A check that happens to see few violations also sees a small variance, and must not count more for that.
        rate = 1 if self.gap_variance is None else 0.25
        self.episode_variance += rate * (float(scores.var(ddof=1)) - self.episode_variance)
        noise = self.episode_variance / len(scores) + trained.variance / trained.count
        drift = (DRIFT * scale) ** 2 + (RELATIVE_DRIFT * self.gap) ** 2
        expected = scale**2 / 4 if self.gap_variance is None else self.gap_variance + drift
        surprise = float(scores.mean()) - trained.mean - self.gap
        expected = max(expected, surprise**2 / 9 - noise)  # More than three deviations show that the gap has jumped.
        gain = expected / (expected + noise)
        self.gap += gain * surprise
        self.gap_variance = (1 - gain) * expected
