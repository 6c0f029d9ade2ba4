"""A table from a file or a data frame, as pandas holds it. Its index is the number by which the user finds a row."""

import csv
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bellmax.errors import BellmaxError, FileError, import_extra, suggest, warn
from bellmax.tables.schema import key_of

SEPARATORS = ",;\t|"
TITLE_ROWS = 50
AS_TEXT = {"header": None, "dtype": str, "na_values": "", "keep_default_na": False, "skip_blank_lines": False}
PARQUET = (".parquet", ".pq")


class Frame(NamedTuple):
    rows: Any
    name: str
    separator: str | None = None
    """Of a CSV file."""

    @property
    def is_text(self) -> bool:
        """Whether it has no types, so that numbers must be told from labels."""
        return self.separator is not None

    def column(self, name: str) -> str:
        """As the table spells it."""
        for spelling in self.rows.columns:
            if key_of(spelling) == key_of(name):
                return str(spelling)
        raise BellmaxError(f"{self.name} has no column {name!r}. {suggest(name, self.rows.columns)}")

    def refusal(self, wrong: Any, values: Any, rule: str) -> BellmaxError:
        """For the first of the rows that are `wrong`."""
        place = wrong.argmax()
        value = values.iloc[place : place + 1].fillna("").tolist()[0]
        found = "is empty" if value == "" else f"is {value!r:.60}"
        others = f" So it is in {int(wrong.sum()) - 1:,} more." if wrong.sum() > 1 else ""
        return BellmaxError(f"{self.name}, row {values.index[place]}: {values.name!r} {rule}, but {found}.{others}")


def frame_of(table: Any, known: Sequence[str]) -> Frame:
    """The header of a CSV file is the first row with the `known` names."""
    pandas = import_extra("pandas", "tables")
    import_extra("pyarrow", "tables")
    if not isinstance(table, str | os.PathLike):
        try:
            is_foreign = hasattr(table, "__arrow_c_stream__") and not isinstance(table, pandas.DataFrame)
            return _tidied(
                Frame(pandas.DataFrame.from_arrow(table) if is_foreign else pandas.DataFrame(table), "The log")
            )
        except (TypeError, ValueError) as error:
            raise BellmaxError(f"A log must be a file, a data frame or a list of rows ({error}).") from None
    path = Path(table).expanduser()
    try:
        if path.suffix.lower() in PARQUET:
            return _tidied(Frame(pandas.read_parquet(path).reset_index(drop=True), str(table)))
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
    return _tidied(Frame(rows.iloc[1:].set_axis(rows.iloc[0].fillna(""), axis=1), str(table), separator))


def _header(path: Path, lines: list[str], known: Sequence[str]) -> tuple[str, int]:
    """Its separator, and the rows above it."""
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


def _tidied(frame: Frame) -> Frame:
    """Without empty rows, and without columns that have no name."""
    rows = frame.rows.dropna(how="all").rename(columns=lambda name: str(name).strip())
    if rows.loc[:, rows.columns == ""].notna().any(axis=None):
        warn(f"{frame.name} has a column without a name, which is left out.")
    rows = rows.loc[:, rows.columns != ""]
    if (repeated := rows.columns.map(key_of).duplicated()).any():
        raise BellmaxError(f"{frame.name} has two columns named {rows.columns[repeated][0]!r}. Rename one.")
    if rows.empty:
        raise BellmaxError(f"{frame.name} has no rows.")
    return frame._replace(rows=rows)
