"""Telling a column's numbers from its labels, as people write them."""

from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from bellmax.errors import BellmaxError
from bellmax.tables.frames import Frame
from bellmax.tables.schema import TRUTHS

NUMBER = r"(?i)[-+]?(((0|[1-9]\d*)([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|inf|infinity) ?%?"
"""With a leading zero it is a code."""
GROUPED = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
CURRENCY = "[ \N{NO-BREAK SPACE}]?[$€£¥] ?"
CLEARLY_GROUPED = {
    ",": r"[-+]?[1-9]\d{0,2}((,\d{3})+\.\d+|(,\d{3}){2,})",
    ".": r"[-+]?[1-9]\d{0,2}((\.\d{3})+,\d+|(\.\d{3}){2,})",
    **{mark: rf"[-+]?[1-9]\d{{0,2}}({mark}\d{{3}})+([.,]\d+)?" for mark in " '\N{NO-BREAK SPACE}"},
}
GAPS = ("na", "n/a", "#n/a", "nan", "null", "none", "unknown", "-", "?")
"""Only among numbers, since each may also be a label."""
FEW_LABELS = 30
NUMERIC = ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty")


class Cells:
    def __init__(self, frame: Frame) -> None:
        self._frame = frame

    def numbers(self, name: str) -> Float[np.ndarray, " N"] | None:
        """With NaN for a gap, or None if the column holds something else."""
        column = self._frame.rows[name]
        if not self._frame.is_text:
            from pandas.api.types import infer_dtype

            return column.to_numpy(float, na_value=np.nan) if infer_dtype(column) in NUMERIC else None
        column = _plain(column)
        is_number, is_other = _kinds(column)
        if not is_other.any():
            return self._parsed(column.where(is_number)) if is_number.any() or column.isna().all() else None
        if is_number.sum() > 4 * is_other.sum() and column.nunique() > FEW_LABELS and not _are_codes(column[is_other]):
            raise self._frame.refusal(is_other, column, "must be a number like the rest of its column")
        return None

    def required_numbers(self, name: str) -> Float[np.ndarray, " N"]:
        """With NaN for all that is none, whatever the column's type."""
        if not self._frame.is_text and (numbers := self.numbers(name)) is not None:
            return numbers
        text = _plain(self._frame.rows[name].astype(str).str.strip())
        return self._parsed(text.where(_kinds(text)[0]))

    def _parsed(self, text: Any) -> Float[np.ndarray, " N"]:
        for mark in ".,":
            if mark not in self._decimal_marks and (marked := text.str.contains(mark, regex=False)).any():
                self._refuse_thousands(text, marked)
        digits = text.str.replace(",", ".").str.rstrip(" %")
        numbers: np.ndarray = digits.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
        return np.where(text.str.endswith("%"), numbers / 100, numbers)

    def _refuse_thousands(self, text: Any, marked: Any) -> None:
        if (doubtful := marked & text.str.fullmatch(GROUPED)).any():
            error = self._frame.refusal(doubtful, text, "must be a plain number")
            raise BellmaxError(f"{error} That may be thousands or a fraction. Save it without grouping digits.")

    @cached_property
    def _decimal_marks(self) -> str:
        """The one that the file's numbers use where it cannot group thousands. Without one, it may be the point."""
        columns = (_plain(column.head(10_000)) for _, column in self._frame.rows.items()) if self._frame.is_text else ()
        clear = [text[_kinds(text)[0] & ~text.str.fullmatch(GROUPED)] for text in columns]
        marks = [mark for mark in ".," if any(text.str.contains(mark, regex=False).any() for text in clear)]
        return marks[0] if len(marks) == 1 else "" if self._frame.separator == ";" else "."


def _kinds(text: Any) -> tuple[Any, Any]:
    """Which cells are numbers, and which are neither that nor a gap."""
    is_number = text.str.fullmatch(NUMBER)
    return is_number, ~(is_number | text.isna() | text.str.lower().isin(GAPS))


def _plain(text: Any) -> Any:
    """Without what a spreadsheet adds to numbers for show. Truth values become digits."""
    if not text.str.contains(r"[^-\d.,]|[.,].*[.,]").any():  # as in most columns of numbers
        return text
    words = text.str.lower()
    if (words.isin(TRUTHS) | words.isna()).all():
        return words.replace(TRUTHS)
    text = text.str.replace(CURRENCY, "", regex=True)
    for mark, pattern in CLEARLY_GROUPED.items():
        if (is_grouped := text.str.fullmatch(pattern)).any():
            text = text.mask(is_grouped, text.str.replace(mark, ""))
    return text


def _are_codes(text: Any) -> bool:
    return bool(text.str.fullmatch(r"0\d+").any())
