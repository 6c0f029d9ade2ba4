"""A discount that suits the length of the episodes.

Values that look far past a time limit hold mostly the noise of a future that never comes, and it drowns the
difference between two actions. The rule is that of Hansen et al. (2024), kept to tasks where it cannot hide a goal.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from bellmax.data.experience import Rollout
from bellmax.data.naming import stored_as
from bellmax.settings import Count, Positive, Settings, Share


class Horizon(Settings):
    """The constants of the rule. Files state them."""

    share: Positive = 0.2
    """Of an episode's length."""
    shortest: Positive = 20.0
    trace_share: Positive = 0.1
    """Of an episode's length, over which advantages sum real rewards before they trust a value."""
    shortest_trace: Positive = 5.0
    density: Share = 0.5
    """The least share of steps whose reward differs from the one before. Rarer rewards may need all of gamma."""
    episodes: Count = 100
    """After these the length is known, and counting stops."""


@stored_as("steps", "changes", "truncations", "ruled_out")
class Tally(NamedTuple):
    steps: Float[Array, ""]
    changes: Float[Array, ""]
    """Steps whose reward differs from the one before."""
    truncations: Float[Array, ""]
    ruled_out: Bool[Array, ""]
    """By the settings, by an episode that terminated, or by a step with a discount of its own."""

    @classmethod
    def empty(cls, is_wanted: Any) -> "Tally":
        return cls(jnp.zeros(()), jnp.zeros(()), jnp.zeros(()), jnp.logical_not(is_wanted))

    def updated(self, rollout: Rollout, horizon: Horizon) -> "Tally":
        steps = rollout.steps
        counted = rollout.valid & (self.truncations < horizon.episodes)
        return Tally(
            self.steps + counted.sum(),
            self.changes + (counted & ~steps.first[:-1] & (steps.reward[1:] != steps.reward[:-1])).sum(),
            self.truncations + (counted & steps.truncated[1:]).sum(),
            self.ruled_out | (rollout.valid & (steps.terminated[1:] | (steps[1:].discount != 1))).any(),
        )

    def gamma(self, horizon: Horizon, most: float) -> Float[Array, ""]:
        return self._decay(horizon, horizon.share, horizon.shortest, most)

    def trace_decay(self, horizon: Horizon) -> Float[Array, ""]:
        return self._decay(horizon, horizon.trace_share, horizon.shortest_trace, most=1.0)

    def _decay(self, horizon: Horizon, share: float, shortest: float, most: float) -> Float[Array, ""]:
        """1 - 1 / (share * length), if only time limits end episodes and rewards are dense."""
        length = self.steps / jnp.maximum(self.truncations, 1)
        fitted = 1 - 1 / jnp.maximum(share * length, shortest)
        applies = (self.truncations > 0) & ~self.ruled_out & (self.changes > horizon.density * self.steps)
        return jnp.where(applies, jnp.minimum(fitted, most), most)
