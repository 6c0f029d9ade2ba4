"""Values that change over a run, and the clock that they read."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from bellmax.compute.keys import branch
from bellmax.data.naming import stored_as
from bellmax.errors import BellmaxError
from bellmax.settings import Count, NonNegative, Positive, Settings, checked
from bellmax.settings.tables import with_one_length


class Schedule(Settings):
    """A value that moves from `start` to `end`, and then stays at `end`."""

    start: NonNegative
    end: NonNegative = 0.0
    share: Positive = 1.0
    """The fraction of the run that the move takes. In a run of unknown length, the value stays at the start."""
    steps: Count | None = None
    """The number of steps that the move takes. Give either this or `share`."""
    shape: Literal["linear", "cosine"] = "linear"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps is not None and self.share != 1:
            raise BellmaxError("A Schedule takes its length as share or as steps, but has both.")

    def check_in_place_of(self, hint: Any, name: str) -> None:
        if hint is not Schedule and (highest := max(self.start, self.end)):  # Anything may decay to 0.
            checked(highest, hint, f"Each end of {name}")

    def adjusted_by(self, table: Mapping[str, Any]) -> Self:
        """A table with both ends is a new schedule, as in Python. Any other table adjusts this one."""
        if "start" in table and "end" in table:
            return type(self)(**table)
        return super().adjusted_by(with_one_length(table))


class Ramp(NamedTuple):
    """A constant or a schedule as numbers, which may be arguments of a compiled program."""

    start: Any
    end: Any
    share: Any
    steps: Any
    """It is 0 where `share` gives the length."""
    shape: str

    @classmethod
    def of(cls, value: float | Schedule) -> "Ramp":
        if isinstance(value, Schedule):
            return cls(value.start, value.end, value.share, float(value.steps or 0), value.shape)
        return cls(value, 0.0, math.inf, 0.0, "linear")


@stored_as("total", "updates", "key", "pace", words="steps")
class Clock(NamedTuple):
    """How far a run has come."""

    words: UInt32[Array, "2"]
    """The number of steps so far, as two 32-bit words with the low one first. JAX has no 64-bit integers."""
    total: Float[Array, ""]
    """The number of steps in the whole run, or infinity if that is unknown."""
    updates: UInt32[Array, ""]
    """The number of replay batches or on-policy rollouts learned from so far. It wraps after 2**32."""
    key: PRNGKeyArray | None = None
    """The key for modules in training mode, during an update. It is here since each optimizer step gets the clock."""
    pace: Float[Array, ""] | None = None
    """A factor on each optimizer step during an update. None takes whole steps."""

    @classmethod
    def at(cls, steps: int, total: int | None = None) -> "Clock":
        parts = (split_count(steps), np.float32(np.inf if total is None else total), np.uint32(0))
        return cls(*jax.device_put(parts))

    @property
    def steps(self) -> int:
        low, high = np.asarray(self.words).tolist()
        return int(high << 32 | low)

    def advanced(self, steps: Int[Array, ""]) -> "Clock":
        low = self.words[0] + steps.astype(jnp.uint32)
        return self._replace(words=jnp.stack([low, self.words[1] + (low < self.words[0])]))

    def branched(self, index: Any) -> "Clock":
        """Returns the clock with a key of its own, for one of several optimizer steps in an update."""
        return self if self.key is None else self._replace(key=branch(self.key, index))

    def reached(self, words: UInt32[Array | np.ndarray, "2"]) -> Array:
        return (self.words[1] > words[1]) | ((self.words[1] == words[1]) & (self.words[0] >= words[0]))

    def read(self, value: float | Schedule | Ramp) -> Float[Array, ""]:
        """Returns the current value of a constant or a schedule."""
        if not isinstance(value, Schedule | Ramp):
            return jnp.float32(value)
        ramp = value if isinstance(value, Ramp) else Ramp.of(value)
        span = jnp.where(ramp.steps > 0, ramp.steps, self.total * ramp.share)
        left = 1 - jnp.minimum(float_count(self.words) / span, 1)
        if ramp.shape == "cosine":
            left = jnp.sin(left * jnp.pi / 2) ** 2
        return ramp.start * left + ramp.end * (1 - left)


def float_count(words: UInt32[Array, "2"]) -> Float[Array, ""]:
    return words[1] * 2.0**32 + words[0]


def split_count(count: int) -> UInt32[np.ndarray, "2"]:
    return np.array([count % 2**32, count >> 32], np.uint32)
