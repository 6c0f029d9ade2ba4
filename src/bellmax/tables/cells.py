"""Reads cells as labels, numbers or dates. Files, data frames and single rows all pass through here, without pandas."""

import functools
import math
import re
import unicodedata
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Bool, Float, Int

Label = str | int | float | bool
Convention = TypeVar("Convention")

GAP_WORDS = frozenset(
    ("na", "n/a", "n.a.", "nan", "null", "none", "unknown", "missing", "-", "--", "\N{EM DASH}", "?", "<na>", "nat")
) | {"#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
"""The texts that mean a missing value. They do so only among numbers and dates, since each may also be a label."""
TRUTHS = {"true": 1.0, "false": 0.0}
LARGEST = 1e30
OTHER_MARK = {".": ",", ",": "."}
NUMBER = {
    mark: re.compile(
        rf"(?P<sign>[-+]?)(?P<whole>\d*|[1-9]\d{{0,2}}(?:,\d\d(?=,)|[{other} ']\d{{3}})+)"
        rf"(?:[{mark}](?P<fraction>\d*))?(?P<power>e[-+]?\d+)? ?(?P<percent>%?)"
    )
    for mark, other in OTHER_MARK.items()
}
"""The pattern of a number, for each decimal mark."""
CURRENCY = re.compile(" ?([$€£¥₹]|eur|usd|gbp|chf) ?")
SIGNS = str.maketrans("\N{MINUS SIGN}\N{EN DASH}\N{RIGHT SINGLE QUOTATION MARK}", "--'")
DATE = re.compile(
    r"(?P<day>(?:19|20)\d{6}|\d{1,4}[-/]\d\d?[-/]\d{1,4}|\d\d?\.\d\d?\.\d{4}|\d\d(?:\d\d)?\.\d\d\.\d\d"
    r"|(?:\d\d?\W+[a-z]{3,9}|[a-z]{3,9}\W+\d\d?)\W+\d\d(?:\d\d)?)?"
    r"(?:(?(day)[ t,]+)(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)[\d:.,]* ?(?P<half>[ap]m)?"
    r"(?P<zone>z|utc|[-+]\d\d(?::?\d\d)?)?(?: ?[a-z]{3,4})?)?"
)
"""The pattern of a day, a time of day, or both."""
FIRST_YEAR = 1900
FEW_GROUPED = 3
CLEAR_DAYS = ("%Y %m %d", "%Y%m%d", "%d %b %Y", "%d %b %y", "%d %B %Y", "%b %d %Y", "%B %d %Y")


class CellError(Exception):
    """Some cells break a rule. Whoever knows where they came from turns this into a message."""

    def __init__(self, wrong: Bool[np.ndarray, " N"], rule: str, advice: str = "") -> None:
        self.wrong = wrong
        self.rule = rule
        self.advice = advice


def require_finite(numbers: Float[np.ndarray, " N"]) -> None:
    """Refuses a number that is too large to learn from. NaN is a gap, and passes."""
    if (is_huge := np.abs(numbers) >= LARGEST).any():
        raise CellError(is_huge, "must be finite or empty")


def is_gap(cell: Any) -> bool:
    return cell is None or str(cell).strip() in (("",) if isinstance(cell, str) else ("nan", "NaN", "<NA>", "NaT"))


def is_blank(cell: Any) -> bool:
    """Whether a cell means a gap among numbers or dates."""
    return is_gap(cell) or key_of(cell) in GAP_WORDS


def key_of(label: Any) -> str:
    """Returns the key that names and labels are compared by. It ignores case, outer spaces and the Unicode form."""
    is_whole = isinstance(label, (float, np.floating)) and label.is_integer()
    return unicodedata.normalize("NFKC", str(int(label) if is_whole else label)).strip().casefold()


def number_in(cell: Any, decimal: str = ".") -> float | None:
    """Returns the number that a cell holds if this is its decimal mark, NaN for a gap, or else None."""
    if isinstance(cell, timedelta):
        return cell.total_seconds()
    if not isinstance(cell, str):
        return float(cell) if isinstance(cell, Real | Decimal | np.bool_) else math.nan if is_gap(cell) else None
    if OTHER_MARK[decimal] not in cell and "_" not in cell:
        try:
            return float(cell.replace(",", "."))
        except ValueError:
            pass
    text = key_of(cell).translate(SIGNS)
    if not text or text in GAP_WORDS or text in TRUTHS:
        return TRUTHS.get(text, math.nan)
    text = re.sub(r"^\((.*)\)$", r"-\1", CURRENCY.sub("", text))  # Accountants put negative numbers in brackets.
    parts = NUMBER[decimal].fullmatch(text)
    if parts is None or not (parts["whole"] or parts["fraction"]):
        return None
    whole = re.sub(r"\D", "", parts["whole"])
    number = float(f"{parts['sign']}{whole}.{parts['fraction'] or 0}{parts['power'] or ''}")
    return number / 100 if parts["percent"] else number


def date_in(cell: Any, day_first: bool, zones: Sequence[int] = ()) -> tuple[int, int, int, int] | None:
    """Returns a date's weekday, hour, month and year, each counted from 1. A gap gives zeros, and anything else None.

    A time whose offset from UTC is not among the `zones` is converted to the first of them.
    """
    if is_blank(cell):
        return 0, 0, 0, 0
    parts = DATE.fullmatch(key_of(cell))
    if parts is None or (time := _day(parts["day"] or "2000-01-01", day_first)) is None:
        return None
    hour = int(parts["hour"] or 0)
    hour = hour % 12 + 12 * (parts["half"] == "pm") if parts["half"] else hour
    zone = zone_in(cell) if zones and parts["zone"] else None
    time += timedelta(
        minutes=60 * hour + int(parts["minute"] or 0) + (0 if zone is None or zone in zones else zones[0] - zone)
    )
    year = min(max(time.year - FIRST_YEAR, 0), 254) + 1
    return (time.isoweekday(), time.hour + 1, time.month, year) if parts["day"] else (0, time.hour + 1, 0, 0)


def zone_in(cell: Any) -> int | None:
    """Returns the minutes by which a date says that it is ahead of UTC, if it does."""
    if (parts := DATE.fullmatch(key_of(cell))) is None or not parts["zone"]:
        return None
    digits = re.sub(r"\D", "", parts["zone"]).ljust(4, "0")
    return (60 * int(digits[:2]) + int(digits[2:])) * (-1 if parts["zone"][0] == "-" else 1)


@functools.lru_cache(2**14)
def _day(text: str, day_first: bool) -> datetime | None:
    order = "%d %m" if day_first or "." in text else "%m %d"  # No country puts the month first between points.
    for form in (*CLEAR_DAYS, f"{order} %Y", f"{order} %y"):
        try:
            return datetime.strptime(re.sub(r"\W+", " ", text), form)
        except ValueError:
            continue
    return None


class Cells(NamedTuple):
    """A column as its distinct values, so that each is read only once."""

    distinct: Any
    """A list, or an array if all the values are numbers."""
    places: Int[np.ndarray, " N"]
    """The index of each row's value."""

    @classmethod
    def of(cls, values: Any) -> "Cells":
        """Takes a pandas column, an array or a list. Cells that hold arrays raise a `TypeError`."""
        if hasattr(values, "factorize"):
            places, distinct = values.factorize(use_na_sentinel=False)
            values = np.asarray(distinct)
            return cls(values if values.dtype.kind in "biuf" else distinct.tolist(), places)
        if isinstance(values, np.ndarray) and values.dtype.kind in "biuf" and values.ndim == 1:
            return cls(*np.unique(values, return_inverse=True))
        seen: dict[Any, int] = {}
        places = np.array([seen.setdefault(value, len(seen)) for value in values], int)
        return cls(list(seen), places)

    @property
    def counts(self) -> Int[np.ndarray, " D"]:
        return np.bincount(self.places, minlength=len(self.distinct))

    @property
    def texts(self) -> list[str]:
        return (
            [] if isinstance(self.distinct, np.ndarray) else [cell for cell in self.distinct if isinstance(cell, str)]
        )

    def require(self, holds: Iterable[Any], rule: str, advice: str = "") -> None:
        """Raises a `CellError` unless the rule holds for each distinct value."""
        if not (fine := np.fromiter(holds, bool)).all():
            raise CellError(~fine[self.places], rule, advice)

    def decimal_mark(self) -> str | None:
        """Returns the decimal mark that the first unambiguous number shows."""
        return _shown_by((text for text in self.texts if "." in text or "," in text), number_in, ".", ",")

    def day_first(self) -> bool | None:
        """Returns whether the day comes before the month, if any date shows that."""
        return _shown_by(self.texts, date_in, True, False)

    def numbers(
        self, usual: str | None, thousands: str = "", gaps: Container[str] = ()
    ) -> tuple[Float[np.ndarray, " N"], str]:
        """Returns each row's number, with NaN for a gap, and the one decimal mark that they were all read with.

        Where no cell shows the mark, `1,250` is read by the mark of `thousands`, or else by the `usual` one.
        One or two such cells that lack the usual mark may be slips, and are refused.
        """
        decimal = self.decimal_mark()
        if decimal is None:
            decimal = OTHER_MARK[thousands] if thousands else usual or "."
            unclear = {text for mark in OTHER_MARK if mark != usual for text in self.numbers_with(mark)}
            if unclear and not thousands and (usual is None or len(unclear) < FEW_GROUPED):
                advice = "That may be thousands or a fraction. Save it without grouping digits."
                self.require((cell not in unclear for cell in self.distinct), "must be a plain number", advice)
        if decimal == "." and (plain := self.plain_numbers()) is not None:
            return plain[self.places], decimal
        found = [number_in(cell, decimal) for cell in self.distinct]
        is_read = (each is not None or key_of(cell) in gaps for each, cell in zip(found, self.distinct, strict=True))
        self.require(is_read, "must be a number like the rest of its column")
        return np.array(found, float)[self.places], decimal

    def plain_numbers(self) -> Float[np.ndarray, " D"] | None:
        """Returns the distinct values if `float` reads them all, as it does in most columns of numbers."""
        try:
            return None if "_" in "".join(self.texts) else np.fromiter(self.distinct, float)
        except (TypeError, ValueError):
            return None

    def numbers_with(self, mark: str) -> Iterator[str]:
        """Yields the numbers that are written as text with this mark."""
        return (text for text in self.texts if mark in text and _exact_number(text) is not None)

    def dates(self, usual: bool | None, zones: Sequence[int] = ()) -> Int[np.ndarray, "N 4"]:
        """Returns `date_in` for each row. Where no cell shows whether the day is first, `usual` must say."""
        day_first = usual if (shown := self.day_first()) is None else shown
        found = [date_in(cell, bool(day_first), zones) for cell in self.distinct]
        self.require((each is not None for each in found), "must be a date like the rest of its column")
        if day_first is None:
            is_clear = (each == date_in(cell, True, zones) for each, cell in zip(found, self.distinct, strict=True))
            self.require(is_clear, "must show its day and month", "Save it in the form 2024-02-01.")
        return np.array(found, np.int32).reshape(-1, 4)[self.places]


def _shown_by(
    texts: Iterable[str], read: Callable[[str, Convention], Any], one: Convention, other: Convention
) -> Convention | None:
    """Returns the convention of the first text that can be read by only one of the two."""
    for text in texts:
        if (fails := read(text, one) is None) != (read(text, other) is None):
            return other if fails else one
    return None


class Vocabulary:
    """Finds cells among labels. One that matches no label's text may match its number, as 1067 does `01067`."""

    def __init__(self, labels: Sequence[Label]) -> None:
        self._by_key = {key_of(label): place for place, label in enumerate(labels)}
        self._by_number: dict[float | None, int] = {None: -1}
        for place, number in enumerate(map(_exact_number, labels)):
            self._by_number[number] = -1 if number in self._by_number else place

    def places(self, cells: Cells) -> Int[np.ndarray, " N"]:
        """Returns the index of each row's label, or -1 for a gap or an unknown one."""
        return np.array([self._place(cell) for cell in cells.distinct], np.int32)[cells.places]

    def _place(self, cell: Any) -> int:
        if is_gap(cell):
            return -1
        place = self._by_key.get(key_of(cell))
        return self._by_number.get(_exact_number(cell), -1) if place is None else place


def _exact_number(cell: Any) -> float | None:
    number = number_in(cell)
    number = number_in(cell, ",") if number is None else number
    return number if number is not None and abs(number) < 2**53 else None
