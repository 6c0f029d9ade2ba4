"""Adjusts the price of a limit by feedback, with a PI controller on the Lagrange multiplier (Stooke et al. 2020)."""

import dataclasses
import math
import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bellmax.data.declarations import Constraint

K = lambda n, v: float(os.environ.get(n, v))
INTEGRAL_GAINS = (K("KI0", 15.0), K("KI1", 8.0))
"""The change in the logarithm of the price that an error of 1 would cause over a whole run, at its start and end."""
LARGEST_ERROR = K("LE", 2.0)
SMOOTHING = K("SM", 0.02)
"""The share of a run over which the cost in training is averaged."""
USUAL_LEVEL, HIGHEST_LEVEL = 3.0, 8.0
"""The price is the sinh of a level, so that it moves by factors and yet can reach 0. At the usual level, a cost of
typical size weighs as much as a reward of typical size."""
ERRORS = K("MARGIN", 1.5)
"""Training aims this many standard errors of the closing trial inside the limit, so that the trial can confirm it."""
TIGHTENING = K("TI", 0.25)
"""Where the first policy lies beyond a limit, the aim moves from its cost to the limit over this share of the run. A
price that shot up at once would drive the policy to do nothing, from where it may not find back."""
CAUTION = (0.6, 0.95), (K("C0", 2.0), 1.0)
"""Between these shares of a run, the factor on the margin falls between these values. So the aim nears the limit from
the safe side, and if the last policy fails its trial, a slightly earlier one is likely to pass."""
LEAST_MARGIN, LARGEST_MARGIN = 0.02, 0.5
"""The range of the margin by which the aim lies inside the limit, as shares of `Price.scale`."""


@dataclass
class Spread:
    """The moments and the minimum of all values so far."""

    count: float = 0.0
    mean: float = 0.0
    variance: float = 0.0
    lowest: float = math.inf

    def add(self, values: np.ndarray) -> None:
        if not len(values):
            return
        self.count += len(values)
        share, shift = len(values) / self.count, float(values.mean()) - self.mean
        self.variance = (1 - share) * (self.variance + share * shift**2) + share * float(values.var())
        self.mean += share * shift
        self.lowest = min(self.lowest, float(values.min()))

    @property
    def size(self) -> float:
        """The typical height of a value above the lowest. For an event it is the event's size, however rare that is."""
        height = self.mean - self.lowest
        return height + self.variance / height if self.variance and height > 0 else abs(self.mean) or 1.0


@dataclass
class Price:
    """The price of one limit. Costs are signed here so that the limit is an upper bound.

    Training explores, so its cost differs from that of the greedy policy, which the limit binds. The controller reacts
    to the cost in training, which is plentiful, plus a gap that a Kalman filter estimates from evaluations.
    """

    constraint: Constraint
    costs: Spread = field(default_factory=Spread)
    """The costs of steps or of episodes, whichever the limit is on."""
    step_costs: Spread = field(default_factory=Spread)
    since_check: Spread = field(default_factory=Spread)
    total: float = 0.0
    weight: float = 0.0
    """`total` and `weight` are the sum and the number of the recent costs, in which older ones fade."""
    gap: float = 0.0
    gap_variance: float = math.inf
    noise: float = 0.0
    """The variance of the cost between the greedy policy's episodes."""
    trial_variance: float = 0.0
    first_excess: float | None = None
    last_cost: float = -math.inf
    integral: float = 0.0
    level: float = 0.0

    @property
    def scale(self) -> float:
        """The excess that counts as an error of 1: the distance from the lowest cost to the limit, within reason."""
        deviation = math.sqrt(self.costs.variance)
        room = abs(self.constraint.sign * self.constraint.limit - self.costs.lowest)
        room = room if self.constraint.per_step is None or not deviation else min(room, deviation)
        return (room if room > 1e-3 * deviation else 0.05 * deviation) or 1.0

    def add(self, costs: np.ndarray, step_costs: np.ndarray) -> None:
        costs = self.constraint.sign * costs[~np.isnan(costs)]
        self.costs.add(costs)
        self.since_check.add(costs)
        self.step_costs.add(self.constraint.sign * step_costs)
        self.total += float(costs.sum())
        self.weight += len(costs)

    def compare(self, scores: np.ndarray, trial_episodes: int) -> None:
        """Takes the greedy policy's cost in each episode of a check, and the episodes that a closing trial will have."""
        since, self.since_check = self.since_check, Spread()
        if not since.count:
            return
        # A check that happens to see few violations also sees a small variance, and must not count more for that.
        is_first = math.isinf(self.gap_variance)
        self.noise += (float(scores.var(ddof=1)) - self.noise) * (1 if is_first else 0.25)
        self.trial_variance = self.noise / trial_episodes
        noise = self.noise / len(scores) + since.variance / since.count
        surprise = self.constraint.sign * float(scores.mean()) - since.mean - self.gap
        drift = (K("Q", 0.01) * self.scale) ** 2 + (K("G", 0.15) * self.gap) ** 2
        # A surprise that noise cannot explain shows that the gap has moved.
        before = max(self.scale**2 / 4 if is_first else self.gap_variance + drift, surprise**2 / 9 - noise)
        gain = before / (before + noise)
        self.gap += gain * surprise
        self.gap_variance = (1 - gain) * before

    def adjust(self, share: float, progress: float, damping: float, binds_training: bool) -> None:
        """Moves the price after a further `share` of the run. `binds_training` also keeps exploration near the limit."""
        if not self.weight:
            return
        scale, limit = self.scale, self.constraint.sign * self.constraint.limit
        cost = self.total / self.weight + max(self.gap, -scale if binds_training else -math.inf)
        if self.first_excess is None:
            self.first_excess = 0.0 if binds_training else max(cost - limit, 0)
            self.integral = USUAL_LEVEL * (self.first_excess > 0)
        allowed = self.first_excess * max(1 - progress / TIGHTENING, 0) ** 2
        error = float(np.clip((cost - limit - allowed + self._margin(progress)) / (scale + allowed), -1, LARGEST_ERROR))
        # A cost that is far beyond its limit but falling needs time, and a higher price would only overshoot.
        is_responding = error > 1 and cost < self.last_cost
        gain, self.last_cost = np.interp(progress, (0, 1), INTEGRAL_GAINS) * (not is_responding), cost
        self.integral = float(np.clip(self.integral + min(gain * share, 1) * error, 0, HIGHEST_LEVEL))
        self.level = float(np.clip(self.integral + damping * error, 0, HIGHEST_LEVEL))
        fading = max(math.exp(-share / SMOOTHING), 1 / max(self.weight, 1))
        self.total, self.weight = fading * self.total, fading * self.weight

    def _margin(self, progress: float) -> float:
        """Returns how far inside the limit training aims. That is 0 where no cost so far has been inside it."""
        if self.costs.lowest >= self.constraint.sign * self.constraint.limit:
            return 0.0
        variance = ERRORS**2 * self.trial_variance + self.gap_variance / 2 + (LEAST_MARGIN * self.scale) ** 2
        return min(math.sqrt(variance) * float(np.interp(progress, *CAUTION)), LARGEST_MARGIN * self.scale)

    def value(self, rewards: Spread) -> float:
        """Returns the reward that one unit of cost is worth."""
        return rewards.size / self.step_costs.size * math.sinh(self.level) / math.sinh(USUAL_LEVEL)

    def snapshot(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if name != "constraint"}

    def restore(self, snapshot: dict[str, Any]) -> None:
        for name, value in snapshot.items():
            setattr(self, name, Spread(**value) if isinstance(value, dict) else value)
