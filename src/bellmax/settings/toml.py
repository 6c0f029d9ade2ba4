"""TOML files and values, as people write them."""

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
"""Of arrays and tables in each other. Each part of a dotted key is a level."""

_TEXTS_AND_COMMENTS = re.compile(
    r"""
      "{3} (?: \\. | [^"\\] | "(?!"") )* "{0,5}
    | '{3} (?: [^'] | '(?!'') )* '{0,5}
    | " (?: \\. | [^"\\\n] )* "?
    | ' [^'\n]* '?
    | \# [^\n]*
    """,
    re.VERBOSE | re.DOTALL,
)
"""Closing quotes are optional, so that a text without them is still passed in one sweep."""


class LimitError(BellmaxError):
    """Its message goes after the name of the file or flag."""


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
        hint = " Put a Windows path in 'single quotes'." if "\\" in line else ""
        raise FileError(f"{path} is not valid TOML: {error}, in {line!a:.120}.{hint}") from None
    return _with_underscores(table)


def value_or_text(text: str) -> Any:
    """The TOML value that all of `text` spells, or else the text itself."""
    if text.count(".") > 1 and not text.lstrip().startswith(("[", "{", '"', "'")):  # Its dots are no key's.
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
    bare = _TEXTS_AND_COMMENTS.sub("", text)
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
    """Keys may be spelt like their flags, except the user's own."""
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
