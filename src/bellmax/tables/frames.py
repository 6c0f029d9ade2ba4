"""Reads a table from a file or a data frame, and tells its numbers from its labels."""

import csv
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from bellmax.errors import BellmaxError, FileError, import_extra, suggest, warn
from bellmax.tables.schema import TRUTHS, key_of

SEPARATORS = ",;\t|"
TITLE_ROWS = 50
AS_TEXT = {"header": None, "dtype": str, "na_values": "", "keep_default_na": False, "skip_blank_lines": False}
PARQUET = (".parquet", ".pq")
NUMBER = r"(?i)[-+]?(((0|[1-9]\d*)([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|inf|infinity) ?%?"
"""The pattern of a number. Digits with a leading zero are a code, such as a postcode, and do not match."""
GROUPED = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
CURRENCY = "[ \N{NO-BREAK SPACE}]?[$€£¥] ?"
CLEARLY_GROUPED = {
    ",": r"[-+]?[1-9]\d{0,2}((,\d{3})+\.\d+|(,\d{3}){2,})",
    ".": r"[-+]?[1-9]\d{0,2}((\.\d{3})+,\d+|(\.\d{3}){2,})",
    **{mark: rf"[-+]?[1-9]\d{{0,2}}({mark}\d{{3}})+([.,]\d+)?" for mark in " '\N{NO-BREAK SPACE}"},
}
GAPS = ("na", "n/a", "#n/a", "nan", "null", "none", "unknown", "-", "?")
"""The texts that mean a missing value. They do so only among numbers, since each may also be a label."""
FEW_LABELS = 30
NUMERIC = ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty")


@dataclass(frozen=True, eq=False)
class Frame:
    """A pandas data frame, with the name that messages call it by."""

    rows: Any
    name: str
    separator: str | None = None
    """The separator of the CSV file that it was read from, if any."""

    @property
    def is_text(self) -> bool:
        """Whether its cells have no types, so that numbers must be told from labels."""
        return self.separator is not None

    def column(self, name: str) -> str:
        """Returns the column's name as the table spells it."""
        for spelling in self.rows.columns:
            if key_of(spelling) == key_of(name):
                return str(spelling)
        raise BellmaxError(f"{self.name} has no column {name!r}. {suggest(name, self.rows.columns)}")

    def refusal(self, wrong: Any, values: Any, rule: str) -> BellmaxError:
        """Returns an error about the first of the rows that are `wrong`."""
        place = wrong.argmax()
        value = values.iloc[place : place + 1].fillna("").tolist()[0]
        found = "is empty" if value == "" else f"is {value!r:.60}"
        others = f" So it is in {int(wrong.sum()) - 1:,} more." if wrong.sum() > 1 else ""
        return BellmaxError(f"{self.name}, row {values.index[place]}: {values.name!r} {rule}, but {found}.{others}")

    def numbers(self, name: str) -> Float[np.ndarray, " N"] | None:
        """Returns a column as numbers, with NaN for missing values, or None if it holds something else."""
        column = self.rows[name]
        if not self.is_text:
            from pandas.api.types import infer_dtype

            return column.to_numpy(float, na_value=np.nan) if infer_dtype(column) in NUMERIC else None
        column = _plain(column)
        is_number, is_other = _kinds(column)
        if not is_other.any():
            return self._parsed(column.where(is_number)) if is_number.any() or column.isna().all() else None
        if is_number.sum() > 4 * is_other.sum() and column.nunique() > FEW_LABELS:
            has_codes = column[is_other].str.fullmatch(r"0\d+").any()
            if not has_codes:
                raise self.refusal(is_other, column, "must be a number like the rest of its column")
        return None

    def required_numbers(self, name: str) -> Float[np.ndarray, " N"]:
        """Returns a column of any type as numbers, with NaN for every cell that is not one."""
        if not self.is_text and (numbers := self.numbers(name)) is not None:
            return numbers
        text = _plain(self.rows[name].astype(str).str.strip())
        return self._parsed(text.where(_kinds(text)[0]))

    def _parsed(self, text: Any) -> Float[np.ndarray, " N"]:
        for mark in ".,":
            if mark in self._decimal_marks or not (marked := text.str.contains(mark, regex=False)).any():
                continue
            if (ambiguous := marked & text.str.fullmatch(GROUPED)).any():
                error = self.refusal(ambiguous, text, "must be a plain number")
                raise BellmaxError(f"{error} That may be thousands or a fraction. Save it without grouping digits.")
        digits = text.str.replace(",", ".").str.rstrip(" %")
        numbers: np.ndarray = digits.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
        return np.where(text.str.endswith("%"), numbers / 100, numbers)

    @cached_property
    def _decimal_marks(self) -> str:
        """The decimal mark that the file's unambiguous numbers use. Failing that, the separator suggests it."""
        columns = (_plain(column.head(10_000)) for _, column in self.rows.items()) if self.is_text else ()
        clear = [text[_kinds(text)[0] & ~text.str.fullmatch(GROUPED)] for text in columns]
        marks = [mark for mark in ".," if any(text.str.contains(mark, regex=False).any() for text in clear)]
        return marks[0] if len(marks) == 1 else "" if self.separator == ";" else "."


def frame_of(table: Any, known: Sequence[str]) -> Frame:
    """Reads a file or converts a data frame. The header of a CSV file is the first row with the `known` names."""
    pandas = import_extra("pandas", "tables")
    import_extra("pyarrow", "tables")
    if not isinstance(table, str | os.PathLike):
        try:
            is_foreign = hasattr(table, "__arrow_c_stream__") and not isinstance(table, pandas.DataFrame)
            return _tidied(pandas.DataFrame.from_arrow(table) if is_foreign else pandas.DataFrame(table), "The log")
        except (TypeError, ValueError) as error:
            raise BellmaxError(f"A log must be a file, a data frame or a list of rows ({error}).") from None
    path = Path(table).expanduser()
    try:
        if path.suffix.lower() in PARQUET:
            return _tidied(pandas.read_parquet(path).reset_index(drop=True), str(table))
        with path.open(encoding="utf-8-sig") as file:
            separator, above = _header(path, list(itertools.islice(file, TITLE_ROWS)), known)
            file.seek(0)
            rows = pandas.read_csv(file, sep=separator, skiprows=above, skipinitialspace=True, **AS_TEXT)
    except UnicodeDecodeError:
        raise FileError(f'{table} is not text in UTF-8. Save it as "CSV UTF-8", or as Parquet.') from None
    except OSError as error:
        raise FileError(f"Cannot read {table}: {error.strerror or error}.") from None
    except (ValueError, csv.Error) as error:
        raise FileError(f"{table} is no whole table: {str(error).strip().rstrip('.')}.") from None
    rows = rows.apply(lambda column: column.str.strip()).replace("", None).set_axis(rows.index + above + 1)
    return _tidied(rows.iloc[1:].set_axis(rows.iloc[0].fillna(""), axis=1), str(table), separator)


def _header(path: Path, lines: list[str], known: Sequence[str]) -> tuple[str, int]:
    """Finds the header, and returns its separator and the number of rows above it."""
    wanted = set(map(key_of, known))
    likeness, _, separator, above = max(
        (
            ((len(wanted & set(map(key_of, row))), len(row) > 1), -above, separator, above)
            for separator in SEPARATORS
            for above, row in enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True))
        ),
        default=((0, False), 0, ",", 0),
    )
    if not likeness[0]:
        raise FileError(f"{path} has no header with {' or '.join(map(repr, known))} in its first {TITLE_ROWS} rows.")
    return separator, above


def _tidied(rows: Any, name: str, separator: str | None = None) -> Frame:
    """Returns a frame without empty rows, and without columns that have no name."""
    rows = rows.dropna(how="all").rename(columns=lambda column: str(column).strip())
    if rows.loc[:, rows.columns == ""].notna().any(axis=None):
        warn(f"{name} has a column without a name, which is left out.")
    rows = rows.loc[:, rows.columns != ""]
    if (repeated := rows.columns.map(key_of).duplicated()).any():
        raise BellmaxError(f"{name} has two columns named {rows.columns[repeated][0]!r}. Rename one.")
    if rows.empty:
        raise BellmaxError(f"{name} has no rows.")
    return Frame(rows, name, separator)


def _kinds(text: Any) -> tuple[Any, Any]:
    """Returns which cells are numbers, and which are neither numbers nor missing."""
    is_number = text.str.fullmatch(NUMBER)
    return is_number, ~(is_number | text.isna() | text.str.lower().isin(GAPS))


def _plain(text: Any) -> Any:
    """Removes the currency signs and digit grouping that spreadsheets add, and turns true and false into digits."""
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
