"""Adjusts the price of a limit by feedback, with a PI controller on the Lagrange multiplier (Stooke et al. 2020)."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bellmax.constraints.estimates import GreedyCost, Spread
from bellmax.data.declarations import Constraint

USUAL_LEVEL, SAFE_LEVEL, HIGHEST_LEVEL = 3.0, 4.0, 8.0
"""The price follows the sinh of a level, so that it moves by factors and yet can reach 0. At the usual level, a cost of
typical size weighs as much as a reward of typical size."""
LARGEST_ERROR = 2.0
INTEGRAL_GAINS = (0, 1), (15.0, 8.0)
"""From a run's start to its end, the change in level that an error of 1 would cause over a whole run."""
PROPORTIONAL_GAINS = np.log([100, 1_000]), (1.5, 0.4)
"""The gain by the logarithm of a run's updates, of which an on-policy round counts as one. A policy that gets few lags
behind the price, and would swing around the limit without much damping. One that gets many would follow its noise."""
TIGHTENING = 0.25
"""Where the first policy lies beyond a limit, the aim moves from its cost to the limit over this share of the run. A
price that shot up at once would drive the policy to do nothing, from where it may not find back."""
ALARM = 5.0
"""After a start from a rule, a sudden rise of the error by this much raises the level by 1 at once."""
TOLERATED_DEBT, LARGEST_DEBT = 0.05, 0.5
"""A debt of 1 is the excess cost of a whole run at an error of 1."""
CEILING = (0.15, 0.75), (USUAL_LEVEL, HIGHEST_LEVEL)
"""The highest level in each part of a run from scratch whose episodes differ in length. A beginner often breaks a
limit that an expert meets with ease, and a high price would teach it to end its episodes before it learns the task."""
TRIAL_ERRORS = 1.5
"""Training aims this many standard errors of the closing trial inside the limit, so that the trial can confirm it."""
LEAST_MARGIN, LARGEST_MARGIN = 0.02, 0.5
"""The range of that margin, as shares of `Price.scale`."""
CAUTION = (0.5, 0.85), (1.75, 1.0)
"""A factor on the margin, by the share of the run that has passed. The aim nears the limit from the safe side, so if
the last policy fails its trial, a slightly earlier one is likely to pass."""


@dataclass
class Price:
    """The price of one limit. Costs are signed here so that the limit is an upper bound."""

    constraint: Constraint
    binds_training: bool
    """Whether the cost of exploring must also stay near the limit, from the first step on."""
    costs: Spread = field(default_factory=Spread)
    """The costs of steps or of episodes, whichever the limit is on."""
    step_costs: Spread = field(default_factory=Spread)
    greedy: GreedyCost = field(default_factory=GreedyCost)
    trial_episodes: int = 1
    first_excess: float | None = None
    usual_value: float = 0.0
    debt: float = 0.0
    last_excess: float = 0.0
    integral: float = 0.0
    level: float = 0.0

    @property
    def limit(self) -> float:
        return self.constraint.sign * self.constraint.limit

    @property
    def scale(self) -> float:
        """The excess that counts as an error of 1: the distance from the lowest cost to the limit, within reason."""
        deviation, room = math.sqrt(self.costs.variance), abs(self.limit - self.costs.lowest)
        room = room if self.constraint.per_step is None or not deviation else min(room, deviation)
        return (room if room > 1e-3 * deviation else 0.05 * deviation) or 1.0

    @property
    def value(self) -> float:
        """The reward that one unit of cost is worth."""
        return self.usual_value * self.weight

    @property
    def weight(self) -> float:
        """The weight of a typical cost, as a multiple of a typical reward."""
        return math.sinh(self.level) / math.sinh(USUAL_LEVEL)

    @property
    def is_exceeded_in_training(self) -> bool:
        return bool(self.greedy.weight) and self.greedy.in_training > self.limit

    def add(self, costs: np.ndarray, step_costs: np.ndarray) -> None:
        self.costs.add(self.constraint.sign * costs)
        self.greedy.add(self.constraint.sign * costs)
        self.step_costs.add(self.constraint.sign * step_costs)

    def add_check(self, scores: np.ndarray, trial_episodes: int) -> None:
        """Takes the greedy policy's cost in each episode of a check, and the episodes that a trial would now have."""
        self.greedy.add_check(self.constraint.sign * scores, self.scale)
        self.trial_episodes = trial_episodes

    def adjust(self, share: float, progress: float, planned_updates: float, rewards: Spread, can_give_up: bool) -> None:
        """Moves the price after a further `share` of the run, which has now come as far as `progress`."""
        if not self.greedy.weight:
            return
        if progress < TIGHTENING or not self.level or self.binds_training:  # Later changes would disturb the control.
            self.usual_value = rewards.size / self.step_costs.size
        gap = max(self.greedy.gap, -self.scale) if self.binds_training else self.greedy.gap
        excess = self.greedy.in_training + gap - self.limit
        aimed = excess + self._margin(progress)
        error = (
            self._error_from_rule(aimed, share) if self.binds_training else self._error_from_scratch(aimed, progress)
        )
        ceiling = np.interp(progress, *CEILING) if can_give_up and not self.binds_training else HIGHEST_LEVEL
        # A cost that is far beyond its limit but falling needs time, and a higher price would only overshoot.
        if not (error > 1 and excess < self.last_excess):
            self.integral += min(np.interp(progress, *INTEGRAL_GAINS) * share, 1) * error
        self.integral = float(np.clip(self.integral, 0, ceiling))
        proportional = np.interp(math.log(planned_updates), *PROPORTIONAL_GAINS) * error
        self.level = float(np.clip(self.integral + proportional, 0, ceiling))
        self.last_excess = excess
        self.greedy.fade(share)

    def _error_from_scratch(self, excess: float, progress: float) -> float:
        """If the first policy lies beyond the limit, the price begins at the usual level and the aim moves slowly."""
        if self.first_excess is None:
            self.first_excess = max(excess, 0)
            self.integral = USUAL_LEVEL * (excess > 0)
        allowed = self.first_excess * max(1 - progress / TIGHTENING, 0) ** 2
        return float(np.clip((excess - allowed) / (self.scale + allowed), -1, LARGEST_ERROR))

    def _error_from_rule(self, excess: float, share: float) -> float:
        """The first violation makes the price high at once, and it falls only when training has made up for all."""
        error = excess / self.scale
        if self.first_excess is None and excess > 0:
            self.first_excess, self.integral = excess, SAFE_LEVEL
        if excess > self.last_excess + ALARM * self.scale:
            self.integral = max(self.integral + 1, SAFE_LEVEL)
        self.debt = float(np.clip(self.debt + share * error, 0, LARGEST_DEBT))
        return float(np.clip(error, 0 if self.debt > TOLERATED_DEBT else -1, LARGEST_ERROR))

    def _margin(self, progress: float) -> float:
        """Returns how far inside the limit training aims. That is 0 where no cost so far has been inside it."""
        greedy, largest = self.greedy, LARGEST_MARGIN * self.scale * (self.costs.lowest < self.limit)
        if greedy.gap_variance is None:
            return largest
        variance = TRIAL_ERRORS**2 * greedy.episode_variance / self.trial_episodes + greedy.gap_variance / 2
        margin = math.sqrt(variance + (LEAST_MARGIN * self.scale) ** 2)
        return min(margin * float(np.interp(progress, *CAUTION)), largest)

    def snapshot(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if name != "constraint"}

    def restored(self, snapshot: dict[str, Any]) -> "Price":
        greedy = GreedyCost(**snapshot["greedy"] | {"since_check": Spread(**snapshot["greedy"]["since_check"])})
        parts: dict[str, Any] = {name: Spread(**snapshot[name]) for name in ("costs", "step_costs")}
        return dataclasses.replace(Price(self.constraint, **snapshot | parts), greedy=greedy)
