"""Warns of faults that show only over many episodes."""

import difflib
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from bellmax.data.declarations import Declarations
from bellmax.data.experience import TimeStep
from bellmax.data.fields import INFO
from bellmax.data.masks import Warn
from bellmax.errors import BellmaxError, suggest

ENOUGH_ENDS = 20
"""The number of truncations in a row that is unlikely to be a coincidence."""
MAX_ENDS = 200
"""After this many episodes of one length, a change of length is assumed to be a curriculum."""
ENOUGH_BREAKS = 5
WATCHED_COLUMNS = 8
ENDS_TO_WAIT = 1000
"""The number of episodes to wait for a key in info, which may come only with a rare success."""


class TimeLimitWatch:
    """Finds terminations reported as truncations: no episode terminates, yet one environment's lengths vary."""

    def __init__(self, warn_once: Warn, enough: int = ENOUGH_ENDS) -> None:
        self._warn_once = warn_once
        self._enough = enough
        self._settled = False
        self._rows = self._ends = 0
        self._starts: dict[int, int] = {}
        self._lengths: list[list[int]] = [[] for _ in range(WATCHED_COLUMNS)]

    def add(self, arrivals: TimeStep) -> None:
        self._settled = self._settled or self._ends > MAX_ENDS or bool(arrivals.terminated.any())
        if self._settled:
            return
        self._measure(arrivals.first[:, :WATCHED_COLUMNS], arrivals.truncated[:, :WATCHED_COLUMNS])
        changes = (sum(old != new for old, new in itertools.pairwise(lengths)) for lengths in self._lengths)
        if self._ends >= self._enough and max(changes) > 1:
            self._warn_once(
                "Every episode ends as if by a time limit, yet their lengths differ. Learning bootstraps after a time "
                "limit, so a true end must be `terminated`, or have a discount of 0. Fix the environment, or pass "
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


class BrokenOffWatch:
    """Finds episodes that are interrupted again and again, so that learning never sees one end."""

    def __init__(self, warn_once: Warn) -> None:
        self._warn_once = warn_once
        self._in_a_row = 0
        self._was_under_way = False

    def add(self, arrivals: TimeStep) -> None:
        """Takes the next `[T, B]` time steps. Interruptions come between rollouts, to all columns at once."""
        self._in_a_row += bool(self._was_under_way and arrivals.first[0].all())
        self._in_a_row *= not arrivals.last.any()
        self._was_under_way = not (arrivals.first[-1] | arrivals.last[-1]).all()
        if self._in_a_row >= ENOUGH_BREAKS:
            self._warn_once(
                f"{ENOUGH_BREAKS} episodes in a row were broken off before they ended, as happens when evaluation uses "
                "the same simulator. Evaluate less often than episodes end, or in a second environment."
            )


class InfoWatch:
    """Finds keys of `Env(info=)` that yield no metric. `offered` returns the keys that info has had."""

    def __init__(self, declared: Declarations, offered: Callable[[], list[str]], warn_once: Warn) -> None:
        self._keys = declared.info
        self._costs = declared.constraints
        self._missing = list(declared.info)
        self._offered = offered
        self._warn_once = warn_once
        self._ends = 0

    def add(self, arrivals: TimeStep) -> None:
        if not self._keys:
            return
        last = arrivals.last
        for key in self._keys:
            if np.isinf(arrivals.fields[INFO + key][last]).any():
                self._warn_once(
                    f'info["{key}"] is infinite, or too large for float32, at the end of an episode. The log has no '
                    "mean of it for that interval. Give a finite number, or leave the key out of that step's info."
                )
        self._missing = [key for key in self._missing if np.isnan(arrivals.fields[INFO + key]).all()]
        is_first_end = self._ends == 0 and last.any()
        self._ends += int(last.sum())
        if is_first_end or self._ends >= ENDS_TO_WAIT:
            self.report(self._missing, only_misspelt=self._ends < ENDS_TO_WAIT)

    def conclude(self) -> None:
        """Warns after the last step. If no episode has ended, a key may just be one that comes only at the end."""
        self.report(self._missing, only_misspelt=self._ends == 0)

    def report(self, missing: Sequence[str], only_misspelt: bool) -> None:
        if not (missing := [key for key in missing if key in self._missing]):
            return
        others = sorted(set(self._offered()) - set(self._keys))
        for key in missing:
            is_misspelt = difflib.get_close_matches(key.lower(), map(str.lower, others), cutoff=0.75)
            if key in self._costs and is_misspelt:
                raise BellmaxError(
                    f'info["{key}"] has a limit, but no step has given it. {suggest(key, others)} '
                    "If the name is right, give it as 0 on the steps without a cost."
                )
            if not only_misspelt or is_misspelt:
                self._missing.remove(key)
                role = "has a limit" if key in self._costs else "is to be kept"
                self._warn_once(f'info["{key}"] {role}, but no step has given a number for it. {suggest(key, others)}')
