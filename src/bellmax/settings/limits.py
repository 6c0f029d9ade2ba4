"""Sizes have limits, far above what people bring, so that a slip of the hand gets one line and no grinding."""

from typing import Annotated

from bellmax.settings.schema import Range


def at_most(limit: int, least: int = 1) -> Range:
    return Range(f"a whole number from {least} to {limit:,}", lambda value: least <= value <= limit)


Width = Annotated[int, at_most(65_536)]
"""The units of a layer or a memory."""
Rows = Annotated[int, at_most(10_000_000)]
"""The steps of a rollout, or the transitions of a batch."""
Repeats = Annotated[int, at_most(1_000_000)]
"""Epochs, or episodes."""
Copies = Annotated[int, at_most(1_024)]
"""Of a network or a process."""
Period = Annotated[int, at_most(2**31 - 1)]
"""A count of updates, which compiled code holds in 32 bits."""
