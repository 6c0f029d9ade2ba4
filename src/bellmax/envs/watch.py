"""Faults that no single step shows, and many episodes do."""

import difflib
import itertools
from collections.abc import Callable

import numpy as np

from bellmax.data.experience import TimeStep
from bellmax.data.masks import Warn
from bellmax.errors import suggest

ENOUGH_ENDS = 20
"""So many time limits in a row are no chance."""
MOST_ENDS = 200
"""After so many of one length, a change is taken for a curriculum."""
ENOUGH_BREAKS = 5
WATCHED_COLUMNS = 8
PATIENT_ENDS = 1000
"""A key may come only with a rare success."""


class TimeLimitWatch:
    """Finds true ends that are sent as time limits: none terminates, yet one environment's lengths keep changing."""

    def __init__(self, warn_once: Warn, enough: int = ENOUGH_ENDS) -> None:
        self._warn_once = warn_once
        self._enough = enough
        self._settled = False
        self._rows = self._ends = 0
        self._starts: dict[int, int] = {}
        self._lengths: list[list[int]] = [[] for _ in range(WATCHED_COLUMNS)]

    def add(self, arrivals: TimeStep) -> None:
        """Takes the next `[T, B]` time steps."""
        self._settled = self._settled or self._ends > MOST_ENDS or bool(arrivals.terminated.any())
        if self._settled:
            return
        self._measure(arrivals.first[:, :WATCHED_COLUMNS], arrivals.truncated[:, :WATCHED_COLUMNS])
        if self._ends >= self._enough and any(_changes(lengths) > 1 for lengths in self._lengths):
            self._warn_once(
                "Every episode ends as if by a time limit, yet their lengths differ. Learning bootstraps after a time "
                "limit, so a true end must be `terminated`, or have a discount of 0. Mend the environment, or pass "
                "Env(truncation_is_terminal=True). If they really are time limits, set that to False."
            )

    def _measure(self, first: np.ndarray, truncated: np.ndarray) -> None:
        for row, column in np.argwhere(first | truncated).tolist():
            if first[row, column]:
                self._starts[column] = self._rows + row
                continue
            self._ends += 1
            if column in self._starts:
                self._lengths[column].append(self._rows + row - self._starts[column])
        self._rows += len(first)


def _changes(lengths: list[int]) -> int:
    return sum(before != after for before, after in itertools.pairwise(lengths))


class BrokenOffWatch:
    """Finds episodes that are broken off again and again, so that learning never sees one end."""

    def __init__(self, warn_once: Warn) -> None:
        self._warn_once = warn_once
        self._in_a_row = 0
        self._was_under_way = False

    def add(self, arrivals: TimeStep) -> None:
        """Takes the next `[T, B]` time steps. Breaks come between rollouts, and to every column alike."""
        self._in_a_row += bool(self._was_under_way and arrivals.first[0].all())
        self._in_a_row *= not arrivals.last.any()
        self._was_under_way = not (arrivals.first[-1] | arrivals.last[-1]).all()
        if self._in_a_row >= ENOUGH_BREAKS:
            self._warn_once(
                f"{ENOUGH_BREAKS} episodes in a row were broken off before they ended, as happens when evaluation uses "
                "the same simulator. Evaluate less often than episodes end, or in a second environment."
            )


class InfoWatch:
    """Finds kept keys that give no metric. `offered` gives the keys that have come."""

    def __init__(self, keys: tuple[str, ...], offered: Callable[[], list[str]], warn_once: Warn) -> None:
        self._keys = keys
        self._awaited = list(keys)
        self._offered = offered
        self._warn_once = warn_once
        self._ends = 0

    def add(self, arrivals: TimeStep) -> None:
        """Takes the next `[T, B]` time steps."""
        if not self._keys:
            return
        last = arrivals.last
        for key in self._keys:
            if np.isinf(arrivals.info[key][last]).any():
                self._warn_once(
                    f'info["{key}"] is infinite, or too large for float32, at the end of an episode. The log has no '
                    "mean of it for such a stretch. Give a finite number, or leave the key out of that step's info."
                )
        self._awaited = [key for key in self._awaited if np.isnan(arrivals.info[key]).all()]
        is_first_end = self._ends == 0 and last.any()
        self._ends += int(last.sum())
        if is_first_end or self._ends >= PATIENT_ENDS:
            self._give_up(only_misspelt=self._ends < PATIENT_ENDS)

    def conclude(self) -> None:
        """After the last step. Until an episode has ended, a key may be one that comes only then."""
        self._give_up(only_misspelt=self._ends == 0)

    def _give_up(self, only_misspelt: bool) -> None:
        if not self._awaited:
            return
        others = sorted(set(self._offered()) - set(self._keys))
        for key in list(self._awaited):
            if not only_misspelt or difflib.get_close_matches(key.lower(), map(str.lower, others), cutoff=0.75):
                self._awaited.remove(key)
                self._warn_once(
                    f'info["{key}"] is to be kept, but no step has given a number for it. {suggest(key, others)}'
                )
