"""How many updates experience has earned. It counts in integers, so that no share of one is ever rounded away."""

from fractions import Fraction
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from bellmax.maths.schedules import Clock, split_count

Owed = Int[Array, "2"]
"""The number of whole updates that are due, and the numerator of a remaining fraction of one."""


def nothing_owed() -> Owed:
    return jnp.zeros(2, jnp.int32)


class Pace(NamedTuple):
    """A rate as a fraction: this many `updates` for every `per` steps."""

    updates: Any
    per: Any

    @classmethod
    def of(cls, rate: float) -> "Pace":
        finest = int((2**30 / max(rate, 1e-9)) ** 0.5)  # keeps the products in `earned` within 32 bits
        return cls(*Fraction(rate).limit_denominator(finest).as_integer_ratio())


def earned(owed: Owed, before: Clock, after: Clock, warmup_steps: int, rate: float | Pace) -> Owed:
    """Adds `rate` updates for each step between the clocks that comes after the warm-up."""
    warmup = split_count(warmup_steps)
    since = jnp.where(before.reached(warmup), before.words[0], warmup[0])
    steps = jnp.where(after.reached(warmup), after.words[0] - since, 0).astype(jnp.int32)
    updates, per = map(jnp.int32, rate if isinstance(rate, Pace) else Pace.of(rate))
    part = owed[1] + steps % per * updates
    return jnp.stack([owed[0] + steps // per * updates + part // per, part % per])


def paid(owed: Owed, updates: Array | int) -> Owed:
    return owed.at[0].set(jnp.maximum(owed[0] - updates, 0))
