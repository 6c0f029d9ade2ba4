"""TOML files, as people save them."""

import codecs
import re
import tomllib
from pathlib import Path
from typing import Any

from bellmax.errors import BellmaxError, FileError

MAX_BYTES = 2**20


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise FileError(f"{path} is larger than {MAX_BYTES:,} bytes, so it is not a configuration.")
        text = _decode(data).replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
        table = tomllib.loads(text)
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from None
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1 if number else -1]
        hint = " Put a Windows path in 'single quotes'." if "\\" in line else ""
        raise FileError(f"{path} is not valid TOML: {error}, in {line!a:.120}.{hint}") from None
    if "\ufffd" in str(table):  # Such bytes do no harm in comments.
        raise FileError(f"{path} has a value that is neither UTF-8 nor UTF-16. Save it as UTF-8.")
    return _with_underscores(table)


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    else:
        encoding = {0: "utf-16-be", 1: "utf-16-le"}.get(data[:2].find(0), "utf-8")
    return data.decode(encoding, errors="replace").lstrip("\ufeff")


def _with_underscores(table: dict[str, Any]) -> dict[str, Any]:
    """Keys may be spelt like their flags, except the user's own."""
    result = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) in result:
            raise BellmaxError(f"{name} is set twice, with dashes and with underscores.")
        result[name] = (
            _with_underscores(value) if isinstance(value, dict) and key not in ("args", "encoders") else value
        )
    return result
