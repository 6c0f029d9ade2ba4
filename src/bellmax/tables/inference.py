"""Decides the type of a column from its cells."""

import collections
import re
from collections.abc import Callable
from typing import Literal

import numpy as np
from jaxtyping import Float

from bellmax.tables.cells import (
    OTHER_MARK,
    TRUTHS,
    CellError,
    Cells,
    date_in,
    is_blank,
    is_gap,
    key_of,
    number_in,
    require_finite,
    zone_in,
)
from bellmax.tables.columns import CALENDAR, Column, DateColumn, LabelColumn, NumberColumn
from bellmax.tables.frames import Frame

ColumnType = Literal["number", "label", "date"]
FEW_LABELS = 254
"""Among more labels than this, one that occurs only once counts as unknown."""
MOST_LABELS = 2**16
FEW_CODES = 32
"""So few whole numbers always count as codes too. More do so only if the rewards show that they are."""
ROWS_FOR_A_CODE = 3
ENOUGH_ROWS = 64
"""The fewest rows that can show that a column holds ids, or that a number is an outlier."""
SAMPLE = 30
"""The number of commonest cells that show whether a column holds dates."""
OUTLIER_GAP = 3
"""An outlier lies more than this many widths of all nearer values beyond them."""
CodeTest = Callable[[Float[np.ndarray, " N"]], bool]


class Inference:
    """Decides one column of a table. What the user should know about the decision is gathered in `notices`."""

    def __init__(self, frame: Frame, name: str, are_codes: CodeTest) -> None:
        self._frame = frame
        self._name = name
        self._are_codes = are_codes
        self.notices: list[str] = []

    def column(self, given: ColumnType | None, is_named: bool) -> Column | None:
        """Returns the column, or None to leave it out. One that `is_named` in the context is never a running id."""
        with self._frame.cells(self._name) as cells:
            match given or self._type_of(cells):
                case "number":
                    return self._numbers(cells, is_given=given is not None, is_named=is_named)
                case "date":
                    return self._dates(cells)
                case _:
                    return self._labels(cells)

    def _say(self, text: str) -> None:
        self.notices.append(f"{self._frame.name}: {self._name!r} {text}")

    def _type_of(self, cells: Cells) -> ColumnType:
        counts = cells.counts
        common = [place for place in np.argsort(-counts, kind="stable")[:SAMPLE] if not is_blank(cells.distinct[place])]
        is_date = [any(date_in(cells.distinct[place], order) for order in (True, False)) for place in common]
        if counts[common] @ is_date > 0.8 * counts[common].sum():
            is_time = not any((date_in(cells.distinct[place], True) or (1,))[0] for place in common)
            return "label" if is_time and len(counts) <= FEW_CODES else "date"
        if self._frame.rows[self._name].dtype == "category" or re.search(r"(?m)^0\d+$", "\n".join(cells.texts)):
            return "label"
        if cells.plain_numbers() is not None or not (is_other := _others(cells)).any():
            return "number" if common or not cells.texts else "label"
        is_number = ~is_other & ~np.array([is_blank(cell) or key_of(cell) in TRUTHS for cell in cells.distinct])
        share, is_varied = counts[is_number].sum() / counts[is_number | is_other].sum(), is_number.sum() > FEW_CODES
        if (_gap_word(cells) and (share > 0.5 or is_varied)) or share > (0.8 if is_varied else 0.95):
            return "number"
        if share > 0.5:
            error = CellError(is_other[cells.places], "holds mostly numbers", "So the column is read as labels.")
            self.notices.append(self._frame.in_words(error, self._name))
        return "label"

    def _labels(self, cells: Cells) -> Column | None:
        counts: collections.Counter[str] = collections.Counter()
        for cell, count in zip(cells.distinct, cells.counts.tolist(), strict=True):
            if not is_gap(cell):
                counts[key_of(cell)] += count
        kept = list(counts)
        if len(counts) > FEW_LABELS or len(counts) == counts.total() > ENOUGH_ROWS:
            kept = [key for key in sorted(counts, key=lambda key: (-counts[key], key))[:MOST_LABELS] if counts[key] > 1]
            if 2 * sum(counts[key] for key in kept) < counts.total():
                self._say(
                    f"has {len(counts):,} different labels, such as {next(iter(counts))!r:.40}, and most occur too "
                    "seldom to learn from. So it is left out. If it matters, turn it into numbers or fewer labels."
                )
                return None
        if twin := next((key for key in counts if re.fullmatch(r"0\d+", key) and key.lstrip("0") in counts), None):
            self._say(
                f"has both {twin!r} and {twin.lstrip('0')!r}, which count as two labels. If they are one, rename it."
            )
        if len(counts) > FEW_LABELS and all(re.fullmatch(r"-?[\d.,]+ ?\D{1,8}", key) for key in counts):
            self._say(f"is read as labels, such as {next(iter(counts))!r:.40}. If they are numbers, remove their unit.")
        had_gaps = counts.total() < len(cells.places)
        return LabelColumn(self._name, tuple(sorted(kept)), had_gaps=had_gaps) if kept else None

    def _dates(self, cells: Cells) -> Column | None:
        parts = zip(CALENDAR, cells.dates(None).T, strict=True)
        seen = ((part, tuple(np.unique(values[values > 0]).tolist())) for part, values in parts)
        # Two years are only the turn of one, which the months show.
        varied = tuple((part, values) for part, values in seen if len(values) > 1 + (part == "year"))
        offsets = collections.Counter(map(zone_in, cells.distinct[:: len(cells.distinct) // 10_000 + 1]))
        zones = tuple(zone for zone, _ in offsets.most_common() if zone is not None)
        return DateColumn(self._name, seen=varied, day_first=cells.day_first(), zones=zones) if varied else None

    def _numbers(self, cells: Cells, is_given: bool, is_named: bool) -> Column | None:
        words = _gap_word(cells)
        try:
            numbers, mark = cells.numbers(self._frame.decimal, gaps=words)
        except CellError as error:
            error.advice = error.advice or f"If the column holds labels, say so with types={{{self._name!r}: 'label'}}."
            raise
        require_finite(numbers)
        if words:
            self._say(f"is read as numbers, and {words[0]!r:.40} as a missing one.")
        known = numbers[~np.isnan(numbers)]
        if not (is_given or is_named) and _is_running_id(known):
            self._say("has another whole number in each row, like an id. So it is left out, unless context= names it.")
            return None
        tamed = without_outliers(known)
        codes = self._codes(numbers, known, tamed, may_be_codes=not is_given)
        if len(codes) > 2 and np.abs(codes).min() >= 2**24:  # 32 bits cannot tell such codes apart.
            return self._labels(cells)
        return NumberColumn(
            self._name,
            fill=float(tamed.mean()) if len(known) else 0.0,
            flags_gaps=len(known) < len(numbers),
            codes=tuple(np.unique(codes.astype(np.float32)).tolist()),
            decimal="," if mark == "," and any(cells.numbers_with(mark)) else ".",
            thousands=OTHER_MARK[mark] * any(cells.numbers_with(OTHER_MARK[mark])),
            gap_words=words,
        )

    def _codes(self, numbers: np.ndarray, known: np.ndarray, tamed: np.ndarray, may_be_codes: bool) -> np.ndarray:
        """Returns the whole numbers that may be codes, or else the outliers that recur, such as 999 for no answer."""
        values, counts = np.unique(known, return_counts=True)
        if may_be_codes and len(values) > 2 and not (values % 1).any():
            if len(values) <= FEW_CODES:
                return values
            recurs = counts >= ROWS_FOR_A_CODE
            if 2 * counts[recurs].sum() > len(known) and recurs.sum() <= MOST_LABELS and self._are_codes(numbers):
                return values[recurs]
        values, counts = np.unique(known[known != tamed], return_counts=True)
        return values[counts >= ROWS_FOR_A_CODE]


def without_outliers(numbers: Float[np.ndarray, " N"]) -> Float[np.ndarray, " N"]:
    """Replaces the few values that a wide gap parts from all others by the nearest of those others."""
    values = np.unique(numbers)
    few = max(len(values) // 100, min(len(values) // 4, 3))
    if len(numbers) < ENOUGH_ROWS or not few:
        return numbers

    def last_inlier(rising: np.ndarray) -> float:
        tail = rising[-few - 1 :]
        is_cut = np.diff(tail) > OUTLIER_GAP * (tail[:-1] - rising[few])
        return float(tail[is_cut.argmax() if is_cut.any() else -1])

    clipped: np.ndarray = numbers.clip(-last_inlier(-values[::-1]), last_inlier(values))
    return clipped


def _others(cells: Cells) -> np.ndarray:
    """Returns which distinct cells are neither a number, under either decimal mark, nor a gap."""
    return np.array([number_in(cell) is None and number_in(cell, ",") is None for cell in cells.distinct], bool)


def _gap_word(cells: Cells) -> tuple[str, ...]:
    """Returns the one word that recurs among numbers, such as "not given", if there is nothing else."""
    if cells.plain_numbers() is not None:
        return ()
    is_other = _others(cells)
    words = tuple({key_of(cells.distinct[place]) for place in np.flatnonzero(is_other)})
    is_one_word = len(words) == 1 and not re.search(r"\d", words[0])
    return words if is_one_word and cells.counts[is_other].sum() >= ROWS_FOR_A_CODE else ()


def _is_running_id(numbers: Float[np.ndarray, " N"]) -> bool:
    """Whether whole numbers count the rows: they repeat far less than chance would have it, or rise from far out."""
    count, repeats = len(numbers), len(numbers) - len(np.unique(numbers))
    if count < ENOUGH_ROWS or (numbers % 1).any() or repeats > count / 10:
        return False
    expected_repeats = count**2 / (2 * np.ptp(numbers))
    is_sorted = abs(np.sign(np.diff(numbers)).sum()) == count - 1
    return bool(expected_repeats > 10 * (repeats + 1) or (is_sorted and numbers.min() > 3 * np.ptp(numbers)))
