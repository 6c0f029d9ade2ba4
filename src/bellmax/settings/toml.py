"""Reads TOML files and values that users write, within limits of size and depth."""

import io
import itertools
import re
import sys
import tomllib
from pathlib import Path
from typing import Any

from bellmax.errors import BellmaxError, FileError
from bellmax.settings.tables import SETTINGS_BY_PATH, USERS_KEYS

MAX_BYTES = 2**20
MAX_DEPTH = 64
"""The deepest nesting of arrays and tables. Each part of a dotted key counts as a level."""

_STRINGS_AND_COMMENTS = re.compile(
    r"""
      "{3} (?: \\. | [^"\\] | "(?!"") )* "{0,5}
    | '{3} (?: [^'] | '(?!'') )* '{0,5}
    | " (?: \\. | [^"\\\n] )* "?
    | ' [^'\n]* '?
    | \# [^\n]*
    """,
    re.VERBOSE | re.DOTALL,
)
"""Matches strings and comments. Closing quotes are optional, so that an unclosed string is skipped in one pass."""


class LimitError(BellmaxError):
    """A TOML text exceeds a limit. The message is written to follow the name of the file or flag."""


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise LimitError(f"is larger than {MAX_BYTES:,} bytes, which is the limit")
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
        table = _parse(text)
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise FileError(f"{path} is not text in UTF-8. Save it as UTF-8.") from None
    except LimitError as error:
        raise FileError(f"{path} {error}.") from None
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1 if number else -1]
        hint = " Put a Windows path in 'single quotes'." if "\\" in line else " Save it as UTF-8." * ("\0" in line)
        raise FileError(f"{path} is not valid TOML: {error}, in {line!a:.120}.{hint}") from None
    return _with_underscores(table)


def value_or_text(text: str) -> Any:
    """Parses the whole text as one TOML value, or returns it unchanged if it is not one."""
    if text.count(".") > 1 and not text.lstrip().startswith(("[", "{", '"', "'")):  # It is no dotted key.
        return text
    try:
        table = _parse(f"v = [{text},]")  # A comment or a second line would break the list.
    except tomllib.TOMLDecodeError:
        return text
    return table["v"][0] if len(table) == len(table["v"]) == 1 else text


def _parse(text: str) -> dict[str, Any]:
    _require_depth(_depth_of_syntax(text))  # The parser recurses for brackets, and is quadratic in a key's parts.
    try:
        table = tomllib.loads(text)
        _require_depth(_depth_of_content(table))
        str(table)  # The parser checks the length of decimal numbers only.
    except tomllib.TOMLDecodeError:
        raise
    except ValueError:
        digits = sys.get_int_max_str_digits()
        raise LimitError(f"has a number of more than {digits:,} digits, which is the limit") from None
    return table


def _require_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise LimitError(f"has more than {MAX_DEPTH} levels of arrays, tables or dotted keys, which is the limit")


def _depth_of_syntax(text: str) -> int:
    bare = _STRINGS_AND_COMMENTS.sub("", text)
    brackets = itertools.accumulate(1 if mark in "[{" else -1 for mark in re.findall(r"[][{}]", bare))
    dots = (key.count(".") for key in re.split(r"[][{},=\n]", bare))
    return max(itertools.chain(brackets, dots), default=0)


def _depth_of_content(table: dict[str, Any]) -> int:
    depth = 0
    level: list[Any] = list(table.values())
    while level := [each.values() if isinstance(each, dict) else each for each in level if type(each) in (dict, list)]:
        depth += 1
        level = list(itertools.chain.from_iterable(level))
    return depth


def _with_underscores(table: Any) -> Any:
    """Replaces dashes in keys, so that they may be spelt like flags. Keys that the user chose stay unchanged."""
    if isinstance(table, list):
        return list(map(_with_underscores, table))
    if not isinstance(table, dict):
        return table
    result = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) in result:
            raise BellmaxError(f"{name} is set twice, with dashes and with underscores.")
        if name in SETTINGS_BY_PATH and isinstance(value, dict):
            result[name] = {path: _with_underscores(each) for path, each in value.items()}
        else:
            result[name] = value if name in USERS_KEYS else _with_underscores(value)
    return result
