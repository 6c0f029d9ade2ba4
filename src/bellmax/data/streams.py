"""Cuts consecutive episodes into rollouts of one length, since each new length would cost a compilation."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from bellmax.data import experience, spaces
from bellmax.data.experience import Rollout, TimeStep, map_arrays
from bellmax.data.naming import stored_as
from bellmax.data.specs import EnvSpec


@stored_as("steps", "action", "carry", "extras")
class Stretch(NamedTuple):
    """Consecutive rows of one stream."""

    steps: TimeStep
    action: Any
    """The action that led to each row."""
    carry: Any = None
    extras: Any = None
    """The policy's fields for that action."""

    @classmethod
    def idle(cls, spec: EnvSpec, rows: int, carry: Any = None) -> "Stretch":
        """Returns blank rows. `carry` gives the shapes of one row of the recurrent states."""
        carry = map_arrays(lambda leaf: np.zeros((rows, *leaf.shape), leaf.dtype), carry)
        return cls(spec.blank_step((rows,)), spaces.zeros(spec.action, (rows,)), carry, spec.extras((rows,)))

    @classmethod
    def of(cls, rollout: Rollout, column: int) -> "Stretch":
        """Returns one column of a rollout. The action that led to its first row is unknown, and is a placeholder."""
        action, extras = map_arrays(lambda leaf: np.concatenate([leaf[:1], leaf]), (rollout.action, rollout.extras))
        return cls(rollout.steps, action, rollout.carry, extras).at((slice(None), column))

    @property
    def rows(self) -> int:
        return len(self.steps.first)

    def at(self, index: Any) -> "Stretch":
        return map_arrays(lambda leaf: leaf[index], self)

    def rollout(self) -> Rollout:
        steps, action, carry, extras = self.at((slice(None), None))
        action, extras = map_arrays(lambda leaf: leaf[1:], (action, extras))
        return Rollout(steps, action, carry=carry, extras=extras)


class Stream:
    """Holds rows back until they fill a rollout of `length` transitions. It begins with one `idle` row."""

    def __init__(self, idle: Stretch, length: int) -> None:
        self._length = length
        self.go_to(experience.new_streams(1), 0, idle)

    def go_to(self, name: np.ndarray, position: int, held: Stretch) -> None:
        self.name = name
        self.position = position
        self._held = [held]
        self._rows = held.rows

    @property
    def held(self) -> Stretch:
        return experience.concatenated(self._held) if len(self._held) > 1 else self._held[0]

    def add(self, stretch: Stretch) -> Iterator[Rollout]:
        self._held.append(stretch)
        self._rows += stretch.rows
        while self._rows > self._length:
            held = self.held
            rollout = held.at(slice(self._length + 1)).rollout()
            rollout.stream = self.name
            rollout.position = np.array([self.position])
            self.go_to(self.name, self.position + self._length, held.at(slice(self._length, None)))
            yield rollout
