"""Converts turns, which come whenever a game gives them, to rollouts, in which all columns have equally many rows.

Each column queues its own turns. One that falls behind gets idle rows, which are `first`, and so no transitions.
The methods work both in compiled code and on NumPy arrays, which they change in place.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from bellmax.compute import trees
from bellmax.data.experience import Rollout, TimeStep
from bellmax.data.naming import stored_as
from bellmax.policies.function import Decision

MAX_LEAD = 128
"""A column that is this far behind gets idle rows even inside an episode. It bounds how stale the others become."""
ROWS_PER_LAG = 16
"""Between episodes, a column may be behind by one row for this many rows of a rollout. Less would waste rows."""


@stored_as("step", "carry", "decision")
class QueuedTurn(NamedTuple):
    step: TimeStep
    carry: dict[str, Any]
    """The recurrent state before the step."""
    decision: Decision


@stored_as("rows", "is_turn", "filled", "playing", "history")
class Backlog(NamedTuple):
    rows: QueuedTurn
    """The queued turns, `[capacity, B]`. The first row is the last row of the previous rollout."""
    is_turn: Bool[Array | np.ndarray, "capacity B"]
    filled: Int[Array | np.ndarray, " B"]
    playing: Bool[Array | np.ndarray, " B"]
    history: Any
    """The frame history before the first row."""

    @classmethod
    def starting_at(cls, row: QueuedTurn, history: Any) -> "Backlog":
        columns = len(row.step.first)
        rows = jax.tree.map(lambda leaf: np.repeat(leaf[None], MAX_LEAD + 1, axis=0), row)
        is_turn = np.ones((MAX_LEAD + 1, columns), bool)
        return cls(rows, is_turn, np.ones(columns, np.int32), np.zeros(columns, bool), history)

    def with_room_for(self, length: int, xp: Any) -> "Backlog":
        def widened(leaf: Any) -> Any:
            return xp.concatenate([leaf, xp.zeros((length, *leaf.shape[1:]), leaf.dtype)])

        return self._replace(rows=jax.tree.map(widened, self.rows), is_turn=widened(self.is_turn))

    def holds(self, length: int) -> Any:
        return self.filled.min() > length

    def is_ready(self, length: int, budget: Any, xp: Any) -> Any:
        """Whether every column can fill a rollout, or the run's last steps have been taken."""
        if xp is np and budget > length * len(self.filled):  # Counting would cost more than a move.
            return self.holds(length)
        numbers, rows = xp.arange(1, length + 1)[:, None], slice(1, length + 1)
        is_transition = (numbers < self.filled) & self.is_turn[rows] & ~self.rows.step.first[rows]
        return self.holds(length) | (is_transition.sum() >= budget)

    def added(self, row: QueuedTurn, has_turn: Any, length: int, xp: Any) -> "Backlog":
        place = (self.filled, xp.arange(len(self.filled)))

        def written(table: Any, values: Any) -> Any:
            if xp is not np:
                return table.at[place].set(values.astype(table.dtype))
            table[place] = values
            return table

        filled = self.filled + has_turn
        playing = xp.where(has_turn, ~row.step.last, self.playing)
        lag = xp.where(playing, MAX_LEAD, min(length // ROWS_PER_LAG + 2, MAX_LEAD))
        idles = ~has_turn & (filled < filled.max() - lag)
        rows, is_turn = jax.tree.map(written, (self.rows, self.is_turn), (row, has_turn))
        return Backlog(rows, is_turn, filled + idles, playing, self.history)

    def taken(self, length: int, xp: Any) -> tuple[Rollout, "Backlog"]:
        """Returns a rollout and the rest. Short columns get idle rows, which repeat a turn that may yet be answered."""
        numbers = xp.arange(len(self.is_turn))[:, None]
        is_turn = self.is_turn & (numbers < self.filled)
        source = xp.maximum.accumulate(xp.where(is_turn, numbers, 0), axis=0)
        rows = trees.rows(self.rows, (source, xp.arange(len(self.filled))))
        steps = dataclasses.replace(
            rows.step,
            reward=xp.where(is_turn, rows.step.reward, 0),
            first=rows.step.first | ~is_turn,
            terminated=rows.step.terminated & is_turn,
            truncated=rows.step.truncated & is_turn,
        )
        decisions = trees.rows(rows.decision, slice(length))
        carry = trees.rows(rows.carry, slice(length + 1))
        rollout = Rollout(steps[: length + 1], **decisions._asdict(), carry=carry, history=self.history)
        rest = trees.rows(rows._replace(step=steps), slice(length, None))
        filled = xp.maximum(self.filled - length, 1)
        return rollout, Backlog(rest, xp.ones_like(is_turn[length:]), filled, self.playing, self.history)
