"""Whether reaching the goal ends an episode, as the real episodes show it.

A step's shortfall is what it would have paid with the achieved goal as the desired one, less what it pays for its own
goal. It is 0 at the goal, whatever the scale of the rewards and whatever else they pay for.
"""

import numpy as np
from jaxtyping import Bool, Float

NEAR_SHARE = 0.25
"""An end counts as an arrival only if its shortfall is at most this share of the largest. A pit may lie on the way."""


class GoalEnds:
    """Finds the shortfall up to which episodes end. Every further episode can revise it."""

    def __init__(self) -> None:
        self.shortfalls = np.array([np.inf, -np.inf, -np.inf])
        """The least and the most of the steps that went on, and the most of the ends that were nearer than those."""

    def add(self, shortfall: Float[np.ndarray, " N"], ended: Bool[np.ndarray, " N"], went_on: np.ndarray) -> None:
        """Takes real steps. `ended` marks the terminations that the environment's own function does not explain."""
        least, most, arrival = self.shortfalls
        least, most = shortfall[went_on].min(initial=least), shortfall[went_on].max(initial=most)
        ends = np.append(shortfall[ended], arrival)
        is_near = (ends < least) & (ends <= NEAR_SHARE * max(most, 0))
        self.shortfalls = np.array([least, most, ends[is_near].max(initial=-np.inf)])

    def limit(self, has_function: bool) -> float | None:
        """The largest shortfall that ends an episode, or None where reaching the goal ends none.

        Before any real arrival, a sparse reward is taken to end its episode. If that is wrong, values are too low
        until the first arrival. The opposite mistake would let them grow without bound.
        """
        least, most, arrival = self.shortfalls
        if least <= 0:
            return None
        if arrival > -np.inf:
            return max(float(arrival), 0.0) if arrival <= 0 or not has_function else None
        is_sparse = np.isfinite(least) and np.isclose(least, most, rtol=1e-3)
        return 0.0 if is_sparse and not has_function else None
