"""The tags that replace values which TOML and JSON cannot hold."""

from typing import Any

from bellmax.errors import BellmaxError

CODE = "<python>"
"""Replaces a value that is code, since files hold only data."""
NONE = "<none>"
TUPLE = "<tuple>"
ITEMS = "<items>"
"""Marks a dict whose keys are not all strings."""


class Resolved(str):
    """A name together with the value that it referred to when it was looked up. A file holds only the name."""

    value: Any


def is_code(value: Any) -> bool:
    return isinstance(value, str | list | dict) and CODE in str(value)


def require_data(value: Any, name: str) -> None:
    if is_code(value):
        raise BellmaxError(f"{name} was Python code, which no file holds. Run the Python program that gave it.")


def untagged(value: Any) -> Any:
    """Reverses `tagged`. A value that contains no tag is returned itself, without a copy."""
    if isinstance(value, str) and value == CODE:
        raise TypeError
    if not isinstance(value, str | list | dict) or not any(tag in str(value) for tag in (CODE, NONE, TUPLE, ITEMS)):
        return value
    if isinstance(value, list):
        return [untagged(part) for part in value]
    if isinstance(value, dict):
        parts = {key: untagged(part) for key, part in value.items()}
        return tuple(parts[TUPLE]) if TUPLE in parts else dict(parts.get(ITEMS, parts))
    return None if value == NONE else value
