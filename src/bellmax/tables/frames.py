"""Opens a table from a file or a data frame, and names its rows in messages."""

import contextlib
import csv
import io
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from bellmax.errors import BellmaxError, FileError, import_extra, suggest, warn
from bellmax.tables.cells import CellError, Cells, is_gap, key_of

SEPARATORS = ",;\t|"
TITLE_ROWS = 50
AS_WRITTEN = {"header": None, "na_values": "", "keep_default_na": False}
AS_TEXT = {**AS_WRITTEN, "dtype": str, "skip_blank_lines": False}
ENOUGH_TO_SHOW_MARKS = 10_000
SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq", ".xlsx")


@dataclass(frozen=True, eq=False)
class Frame:
    """A pandas data frame, with the name that messages call it by."""

    rows: Any
    name: str
    separator: str | None = None
    """The separator of the CSV file that it was read from, if any."""

    def column(self, name: str) -> str:
        """Returns the column's name as the table spells it."""
        if key_of(name) not in self._spellings:
            raise BellmaxError(f"{self.name} has no column {name!r}. {suggest(name, self.rows.columns):.300}")
        return self._spellings[key_of(name)]

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return {key_of(name): name for name in self.rows.columns}

    @contextlib.contextmanager
    def cells(self, name: str) -> Iterator[Cells]:
        """Yields a column's cells. A `CellError` in reading them becomes an error that names the row."""
        values = self.rows[self.column(name)]
        try:
            cells = Cells.of(values)
        except (TypeError, NotImplementedError):
            raise BellmaxError(
                f"{self.name}: {name!r} holds arrays. Name the other columns with context=, or pass train an "
                "environment whose observation has these arrays."
            ) from None
        if self.separator:  # Only in a data frame may NaN stand for a label that pandas lost.
            cells = cells._replace(distinct=[cell if isinstance(cell, str) else None for cell in cells.distinct])
        try:
            yield cells
        except CellError as error:
            raise BellmaxError(self.in_words(error, name)) from None

    def in_words(self, error: CellError, name: str) -> str:
        values, place, count = self.rows[self.column(name)], error.wrong.argmax(), int(error.wrong.sum())
        (value,) = values.iloc[place : place + 1].tolist()
        found = "is empty" if is_gap(value) else f"is {value!r:.60}"
        others = f" {count:,} rows have this problem." if count > 1 else ""
        where = f"{self.name}, row {values.index[place]}"
        return f"{where}: {values.name!r} {error.rule}, but {found}.{others} {error.advice}".rstrip()

    @cached_property
    def decimal(self) -> str | None:
        """The decimal mark of the table's unambiguous numbers, or else a point. Among semicolons it may be unknown."""
        top = self.rows.head(ENOUGH_TO_SHOW_MARKS).items()
        texts = ([cell for cell in values.tolist() if isinstance(cell, str)] for _, values in top)
        marks = {Cells.of(each).decimal_mark() for each in texts} - {None}
        return marks.pop() if len(marks) == 1 else None if self.separator == ";" else "."


def frame_of(table: Any, known: Sequence[str]) -> Frame:
    """Reads a file or converts a data frame. The header of a sheet is the first row with the `known` names."""
    pandas = import_extra("pandas", "tables")
    import_extra("pyarrow", "tables")
    if not isinstance(table, str | os.PathLike):
        try:
            is_foreign = hasattr(table, "__arrow_c_stream__") and not isinstance(table, pandas.DataFrame)
            rows = pandas.DataFrame.from_arrow(table) if is_foreign else pandas.DataFrame(table)
        except (TypeError, ValueError) as error:
            raise BellmaxError(f"A log must be a file, a data frame or a list of rows ({error}).") from None
        return _tidied(_with_named_index(rows).set_axis(rows.index), "The log")
    path = Path(table).expanduser()
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            return _tidied(_with_named_index(pandas.read_parquet(path)), str(table))
        if path.suffix.lower() == ".xlsx":
            import_extra("openpyxl", "tables")
            sheet = pandas.read_excel(path, dtype=object, engine="openpyxl", **AS_WRITTEN)
            _, above = _header(path, {"": sheet.head(TITLE_ROWS).to_numpy()}, known)
            return _below_header(sheet.iloc[above:], str(table))
        return _from_text(pandas, path, str(table), known)
    except BellmaxError:
        raise
    except UnicodeDecodeError:
        raise FileError(f'{table} is not text in UTF-8. Save it as "CSV UTF-8", .xlsx or Parquet.') from None
    except OSError as error:
        raise FileError(f"Cannot read {table}: {error.strerror or error}.") from None
    except Exception as error:  # Each format and compression has errors of its own.
        raise FileError(f"{table} is no whole table: {str(error).strip().rstrip('.')}.") from None


def _from_text(pandas: Any, path: Path, name: str, known: Sequence[str]) -> Frame:
    with pandas.io.common.get_handle(path, "rb", compression="infer", is_text=False) as opened:
        file = io.TextIOWrapper(opened.handle, encoding="utf-8-sig")
        lines = list(itertools.islice(file, TITLE_ROWS))
        tops = {each: csv.reader(lines, delimiter=each, skipinitialspace=True) for each in SEPARATORS}
        separator, above = _header(path, tops, known)
        file.seek(0)
        rows = pandas.read_csv(file, sep=separator, skiprows=above, skipinitialspace=True, **AS_TEXT)
    frame = _below_header(rows.set_axis(rows.index + above), name, separator)
    for column, values in frame.rows.items():
        broken = values[values.str.contains("\n", regex=False)]
        holds_rows = broken.str.count(f"[{separator}]") >= max(rows.shape[1] - 1, 1)
        if holds_rows.any():
            raise FileError(
                f"{name}, row {holds_rows.idxmax()}: {column!r} opens a quotation mark that takes in the next rows. "
                'Remove that mark, or write it as "" inside a quoted cell.'
            )
    return frame


def _header(path: Path, tops: Mapping[str, Iterable[Any]], known: Sequence[str]) -> tuple[str, int]:
    """Takes the first rows as each separator splits them. Returns the separator, and the rows above the header."""
    wanted = set(map(key_of, known))

    def likeness(row: Iterable[Any]) -> tuple[int, bool]:
        names = {key_of(cell) for cell in row if not is_gap(cell)}
        words = {name for name in names if name[0].isalpha()}
        return len(names & wanted if wanted else words), len(names) > 1

    found = ((likeness(row), -above, key) for key, rows in tops.items() for above, row in enumerate(rows))
    (matches, _), above, separator = max(found, default=((0, False), 0, ""))
    if not matches:
        names = f" with {' or '.join(map(repr, known))}" if known else ""
        raise FileError(f"{path} has no header{names} in its first {TITLE_ROWS} rows.")
    return separator, -above


def _below_header(sheet: Any, name: str, separator: str | None = None) -> Frame:
    """Takes the first row as the header, and numbers the others as a spreadsheet does."""
    if separator:
        sheet = sheet.apply(lambda column: column.str.strip().replace("", None))
    rows = sheet.iloc[1:].set_axis(sheet.index[1:] + 1)
    return _tidied(rows.set_axis(["" if is_gap(each) else each for each in sheet.iloc[0]], axis=1), name, separator)


def _with_named_index(rows: Any) -> Any:
    """Makes a column of each level of the index that has a name."""
    named = [name for name in rows.index.names if name is not None and name not in rows.columns]
    return (rows.reset_index(named) if named else rows).reset_index(drop=True)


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
