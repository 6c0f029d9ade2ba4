"""How a game's steps say whose turn they are. It is no part of the observation that the game declares."""

from typing import Any

import numpy as np

from bellmax.data.experience import TimeStep, with_fields, without_fields
from bellmax.data.spaces import ArraySpec

SEAT = "seat"
"""The extra that holds a seat's position in the policy's own list of seats, or `UNKNOWN`."""
GENERAL_SUM = "general_sum"
"""The extra that is 1 where the games have shown that the sum of the seats' returns varies."""
UNKNOWN = -1

SEAT_PATH = "<seat>"
SEAT_INPUT = ArraySpec("the seat", (2,), np.dtype(np.float32), (-np.inf,), (np.inf,), categorical=False)
"""Both extras side by side, as one more array of the observation that replay holds and networks take."""


def with_seats(step: TimeStep, seat: Any, general_sum: Any, xp: Any) -> TimeStep:
    """The two values may be single numbers, or one for each row."""
    blank = xp.zeros(step.first.shape, np.float32)
    values = {SEAT: seat, GENERAL_SUM: general_sum}
    extras = {name: blank + xp.asarray(value, np.float32) for name, value in values.items()}
    return with_fields(step, extras)


def without_seats(step: TimeStep) -> TimeStep:
    return without_fields(step, (SEAT, GENERAL_SUM))


def with_seats_of(source: TimeStep, step: TimeStep) -> TimeStep:
    """Copies the two extras from `source`, if it has them."""
    extras = source.extras or {}
    return with_seats(step, extras[SEAT], extras[GENERAL_SUM], np) if SEAT in extras else step


def seat_input(rows: Any, seat: int) -> Any:
    """The same seat for every element of `rows`. It is derived from that array so that exports keep a free batch."""
    return rows[..., None].astype(np.float32) * np.float32(0) + np.array([seat, 0], np.float32)
