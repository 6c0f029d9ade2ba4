"""The three types of column. Each is decided once, stored with the policy, and reads every later cell."""

import abc
import calendar
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from bellmax.data.spaces import ArraySpec
from bellmax.tables.cells import FIRST_YEAR, Cells, Vocabulary, is_blank, is_gap, require_finite

CALENDAR = {"weekday": 7, "hour": 24, "month": 12, "year": 255}
"""The parts of a date, with the number of values of each."""
LOST_BY_PANDAS = ("na", "n/a", "none", "null", "nan")
"""The labels that `pandas.read_csv` turns into NaN."""
Inputs = dict[str, Any]
"""Arrays with a row for each decision, by their keys in the observation."""


@dataclass(frozen=True)
class Column(abc.ABC):
    """A column of a log's context, as a policy sees it."""

    name: str
    labels: tuple[str, ...] | None = None
    """The labels, which are numbered from 1. A missing or unknown label is 0. Numbers and dates have None."""
    fill: float = 0.0
    """The value that replaces a missing number."""
    flags_gaps: bool = False
    """Whether a second number is 1 where the first was missing."""

    type: ClassVar[str]
    """One of "number", "label" and "date"."""

    @property
    @abc.abstractmethod
    def spaces(self) -> dict[str, ArraySpec]:
        """The arrays that the column adds to the observation."""

    @abc.abstractmethod
    def read(self, cells: Cells, decimal: str | None) -> Inputs:
        """Returns the arrays that an export takes. `decimal` is the mark that the rest of the file shows."""

    def derived(self, inputs: Inputs, xp: Any) -> Inputs:
        """Returns the arrays that follow from those of `read`. An export computes them too."""
        return {}

    def unfamiliar(self, cells: Cells, inputs: Inputs) -> list[int]:
        """Returns the places of the distinct cells that were read as gaps, although the log had nothing like them."""
        return []

    @abc.abstractmethod
    def in_words(self) -> str: ...

    def meaning(self, inputs: Inputs, row: int) -> str:
        """Returns the words that follow a cell to say what it was read as."""
        return ""


def _label_space(key: str, count: int) -> ArraySpec:
    return ArraySpec(f'observation["{key}"]', (), np.dtype(np.int32), (0,), (count,), categorical=True)


@dataclass(frozen=True)
class LabelColumn(Column):
    had_gaps: bool = True

    type = "label"

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.labels or ())

    @cached_property
    def _nan_label(self) -> str | None:
        """The label that NaN stands for, in a column that had no gaps and one label that pandas reads as NaN."""
        lost = [label for label in self.labels or () if label in LOST_BY_PANDAS]
        return lost[0] if len(lost) == 1 and not self.had_gaps else None

    @property
    def spaces(self) -> dict[str, ArraySpec]:
        return {self.name: _label_space(self.name, len(self.labels or ()))}

    def read(self, cells: Cells, decimal: str | None) -> Inputs:
        if self._nan_label:
            is_nan = (isinstance(cell, float) and math.isnan(cell) for cell in cells.distinct)
            restored = [self._nan_label if lost else cell for lost, cell in zip(is_nan, cells.distinct, strict=True)]
            cells = cells._replace(distinct=restored)
        return {self.name: self._vocabulary.places(cells) + 1}

    def unfamiliar(self, cells: Cells, inputs: Inputs) -> list[int]:
        places = set(cells.places[inputs[self.name] == 0].tolist())
        return [place for place in places if not (self.had_gaps and is_gap(cells.distinct[place]))]

    def in_words(self) -> str:
        return f"{len(self.labels or ()):,} labels"


@dataclass(frozen=True)
class NumberColumn(Column):
    codes: tuple[float, ...] = ()
    """The values that also count as labels, in rising order, since a number such as a shop's may be no quantity."""
    decimal: str = "."
    """The decimal mark that its cells had, which decides a cell such as `1,250`."""
    thousands: str = ""
    """The comma or point that grouped its digits, if any."""
    gap_words: tuple[str, ...] = ()
    """The words that stood for a missing number, besides the usual ones."""

    type = "number"

    @property
    def code_key(self) -> str:
        return f"<code of {self.name}>"

    @property
    def spaces(self) -> dict[str, ArraySpec]:
        shape, bounds = (1 + self.flags_gaps,), ((-math.inf,), (math.inf,))
        number = {self.name: ArraySpec(f'observation["{self.name}"]', shape, np.dtype(np.float64), *bounds)}
        return number | ({self.code_key: _label_space(self.code_key, len(self.codes))} if self.codes else {})

    def read(self, cells: Cells, decimal: str | None) -> Inputs:
        usual = decimal or ("," if self.decimal == "," else None)
        numbers, _ = cells.numbers(usual, self.thousands, self.gap_words)
        require_finite(numbers)
        gaps = np.isnan(numbers)
        return {self.name: np.stack([np.where(gaps, self.fill, numbers), gaps][: 1 + self.flags_gaps], -1)}

    def derived(self, inputs: Inputs, xp: Any) -> Inputs:
        if not self.codes:
            return {}
        codes, numbers = np.array(self.codes, np.float32), inputs[self.name][:, 0].astype(np.float32)
        if xp is np:
            place = np.searchsorted(codes[:-1], numbers)
        else:  # ONNX and LiteRT have no search.
            place = (codes[:-1] < numbers[:, None]).astype(np.float32).sum(1).astype(np.int32)
        is_code = xp.asarray(codes)[place] == numbers
        is_code &= inputs[self.name][:, -1] == 0 if self.flags_gaps else True
        return {self.code_key: xp.where(is_code, place + 1, 0).astype(np.int32)}

    def unfamiliar(self, cells: Cells, inputs: Inputs) -> list[int]:
        places = () if self.flags_gaps else set(cells.places[inputs[self.name][:, 0] == self.fill].tolist())
        return [place for place in places if is_blank(cells.distinct[place])]

    def in_words(self) -> str:
        return "numbers" + f", which may also be {len(self.codes):,} codes" * bool(self.codes)

    def meaning(self, inputs: Inputs, row: int) -> str:
        number, *flag = inputs[self.name][row]
        return " is a gap" if any(flag) else f" is {number:.10g}"


@dataclass(frozen=True)
class DateColumn(Column):
    seen: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """The parts of `CALENDAR` that varied, each with the values that it took."""
    day_first: bool | None = None
    zones: tuple[int, ...] = ()
    """The offsets from UTC that its times had, in minutes and the commonest first. Any other is converted to that."""

    type = "date"

    @property
    def spaces(self) -> dict[str, ArraySpec]:
        return {f"{self.name}.{part}": _label_space(f"{self.name}.{part}", CALENDAR[part]) for part, _ in self.seen}

    def read(self, cells: Cells, decimal: str | None) -> Inputs:
        parts = dict(zip(CALENDAR, cells.dates(self.day_first, self.zones).T, strict=True))
        return {f"{self.name}.{part}": parts[part] for part, _ in self.seen}

    def derived(self, inputs: Inputs, xp: Any) -> Inputs:
        """A value that the log never had, such as a later month, counts as the nearest one that it had."""
        return {key: xp.asarray(nearest)[inputs[key]] for key, nearest in zip(self.spaces, self._nearest, strict=True)}

    @cached_property
    def _nearest(self) -> list[np.ndarray]:
        tables = []
        for part, values in self.seen:
            ahead = (np.arange(1, CALENDAR[part] + 1)[:, None] - values) % CALENDAR[part]
            nearest = np.take(values, np.minimum(ahead, CALENDAR[part] - ahead).argmin(1))
            tables.append(np.array([0, *nearest], np.int32))
        return tables

    def in_words(self) -> str:
        return f"dates, by their {' and '.join(part for part, _ in self.seen)}"

    def meaning(self, inputs: Inputs, row: int) -> str:
        values = {part: int(inputs[f"{self.name}.{part}"][row]) for part, _ in self.seen}
        names: dict[str, Any] = {"weekday": ["", *calendar.day_name], "month": calendar.month_name}
        names["year"] = list(map(str, range(FIRST_YEAR - 1, FIRST_YEAR + CALENDAR["year"])))
        words = (names[part][value] if part in names else f"{value - 1} h" for part, value in values.items())
        return f" is {' '.join(words)}" if any(values.values()) else " is a gap"


TYPES: dict[str, Any] = {each.type: each for each in (NumberColumn, LabelColumn, DateColumn)}
