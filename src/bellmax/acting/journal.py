"""Keeps the actions of the episodes under way, for as long as all episodes have begun with the same observation."""

from typing import Any, NamedTuple

import jax
import numpy as np

from bellmax.data.experience import Rollout, TimeStep
from bellmax.data.spaces import Space

ACTIONS = "actions"
"""The name of the sample that holds the actions of each episode that ended, in the order of the returns."""
MOST_STEPS = 100_000


class Entries(NamedTuple):
    """What a journal needs of `[T, B]` steps. It is small, so that a compiled loop can record it."""

    action: Any
    """The action that led to each step."""
    checksum: Any
    """A checksum of each step's observation."""


def entries_of(rollout: Rollout, xp: Any) -> Entries:
    return Entries(rollout.action, _checksums(rollout.steps[1:], xp))


def _checksums(steps: TimeStep, xp: Any) -> Any:
    checksum = xp.zeros(steps.first.shape, np.uint32)
    for leaf in jax.tree.leaves(steps.observation):
        words = xp.asarray(leaf, np.float32).reshape(*checksum.shape, -1).view(np.uint32)
        weights = np.arange(1, 2 * words.shape[-1], 2, dtype=np.uint32) * np.uint32(0x9E3779B1)
        checksum = 31 * checksum + ((words ^ words >> 16) * weights).sum(-1, dtype=np.uint32)
    return checksum


class ActionJournal:
    """An episode's actions are an array of rows, with a column for each number in the action."""

    def __init__(self, space: Space, first: TimeStep, is_on: bool) -> None:
        self._space = space
        starts = set(_checksums(first, np).tolist()) if is_on else set()
        self.is_on = len(starts) == 1
        self._start = max(starts, default=0)
        self._is_odd = np.zeros(len(first.first), bool)
        """Whether each column's newest row is first, and has another observation than the start."""
        self._pieces: list[list[np.ndarray]] = [[] for _ in range(len(first.first) * self.is_on)]

    def add(self, arrivals: TimeStep, entries: Entries | None) -> dict[str, np.ndarray]:
        if entries is None or not self.is_on:
            return {}
        first, ended = arrivals.first, arrivals.last & ~arrivals.first
        # A row that idles is first too, so a start counts only once a step follows it.
        is_odd = np.concatenate([self._is_odd[None], first & (entries.checksum != self._start)])
        self._is_odd = is_odd[-1]
        if (is_odd[:-1] & ~first).any() or self._longest() > MOST_STEPS:
            self.restore(None)
            return {}
        leaves = self._space.flatten(entries.action)
        rows = np.concatenate([np.reshape(leaf, (*first.shape, -1)) for leaf in leaves], -1, dtype=np.float64)
        begun, episodes = [0] * len(self._pieces), []
        for row, column in np.argwhere(first | ended).tolist():
            if ended[row, column]:
                episodes.append(np.concatenate([*self._pieces[column], rows[begun[column] : row + 1, column]]))
            self._pieces[column], begun[column] = [], row + 1
        for column, pieces in enumerate(self._pieces):
            pieces.append(rows[begun[column] :, column])
        return {ACTIONS: np.fromiter(episodes, object, len(episodes))}

    def _longest(self) -> int:
        return max(sum(map(len, pieces)) for pieces in self._pieces)

    def snapshot(self) -> Any:
        if not self.is_on:
            return None
        actions = [[np.concatenate(each)] if each else [] for each in self._pieces]
        return {"start": self._start, "odd": self._is_odd, "actions": actions}

    def restore(self, snapshot: Any) -> None:
        self.is_on = snapshot is not None
        self._pieces = snapshot["actions"] if snapshot else []
        if snapshot:
            self._start, self._is_odd = snapshot["start"], snapshot["odd"]


def actions_in(rows: np.ndarray, space: Space) -> list[Any]:
    """Returns an episode's actions as the environment takes them."""
    columns = np.split(rows, np.cumsum([leaf.size for leaf in space.leaves])[:-1], axis=1)
    arrays = [
        each.reshape(-1, *leaf.shape).astype(leaf.dtype) for leaf, each in zip(space.leaves, columns, strict=True)
    ]
    return [
        space.unflatten([leaf.member(array[step, ...]) for leaf, array in zip(space.leaves, arrays, strict=True)])
        for step in range(len(rows))
    ]
