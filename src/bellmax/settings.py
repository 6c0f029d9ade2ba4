"""Frozen settings whose annotations are their validation. Python, TOML and flags all come through here."""

import dataclasses
import functools
import math
import numbers
import os
import types
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, dataclass_transform

from bellmax.errors import BellmaxError, suggest


@dataclasses.dataclass(frozen=True)
class Range:
    words: str
    holds: Callable[[float], bool]


Count = Annotated[int, Range("a whole number of 1 or more", lambda value: value >= 1)]
Natural = Annotated[int, Range("a whole number of 0 or more", lambda value: value >= 0)]
Positive = Annotated[float, Range("a number above 0", lambda value: value > 0)]
NonNegative = Annotated[float, Range("a number of 0 or more", lambda value: value >= 0)]
Share = Annotated[float, Range("a number from 0 to 1", lambda value: 0 <= value <= 1)]

CODE = "<python>"
"""Stands in a file for a value that is code, since files hold data only."""
NONE = "<none>"
"""Stands for None among free values, where "none" could be meant as text. TOML has no null."""


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(dataclasses.field,))
class Settings:
    """Subclasses are frozen, keyword-only dataclasses that convert and check every field."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True, kw_only=True)

    def __new__(cls, *_: Any, **given: Any) -> Self:
        check_names(given, hints(cls), cls.__name__)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, hint in hints(type(self)).items():
            value = checked(getattr(self, name), hint, f"{type(self).__name__}'s {name}", default(type(self), name))
            object.__setattr__(self, name, value)


def hints(cls: Any) -> dict[str, Any]:
    annotations = _annotations(cls, include_extras=True)
    return {field.name: annotations[field.name] for field in dataclasses.fields(cls)}


_annotations = functools.cache(typing.get_type_hints)


def default(cls: Any, name: str) -> Any:
    field = cls.__dataclass_fields__[name]
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def check_names(given: Mapping[str, Any], known: Mapping[str, Any], owner: str) -> None:
    for name in given:
        if name not in known:
            raise BellmaxError(f"{owner} has no setting {name!r}. {suggest(name, known)}")


def alternatives(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def is_settings(hint: Any) -> bool:
    return isinstance(hint, type) and not typing.get_origin(hint) and issubclass(hint, Settings)


def checked(value: Any, hint: Any, name: str, base: Any = None) -> Any:
    """`value` as the type `hint`. A table stands for nested settings, and changes `base` where that is one."""
    options = alternatives(hint)
    if type(None) in options and (value is None or (isinstance(value, str) and value.lower() in ("none", NONE))):
        return None
    for option in options:
        try:
            return _convert(value, option, name, base)
        except (TypeError, ValueError, OverflowError):
            continue
    if isinstance(value, str | list | dict) and CODE in str(value):
        raise BellmaxError(f"{name} was Python code, which no file holds. Run the Python program that gave it.")
    raise BellmaxError(f"{name} must be {' or '.join(map(_words, options))}, but is {value!r}.")


def _convert(value: Any, hint: Any, name: str, base: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        value = _convert(value, arguments[0], name, base)
        if arguments[1].holds(value):
            return value
    elif origin is Literal:
        if isinstance(value, str) and value in arguments:
            return value
    elif origin is tuple:
        parts = value if isinstance(value, list | tuple) else [value]
        return tuple(checked(part, arguments[0], f"each of {name}") for part in parts)
    elif origin is dict:
        if isinstance(value, Mapping):
            return {key: checked(part, arguments[1], f"{name}[{key!r}]") for key, part in value.items()}
    elif hint in (int, float):
        if isinstance(value, numbers.Real | str) and not isinstance(value, bool) and math.isfinite(float(value)):
            number: Any = value if isinstance(value, numbers.Integral) else float(value)
            if hint is float or number == int(number):
                return hint(number)
    elif hint is Path and isinstance(value, str | os.PathLike):
        return Path(value).expanduser()
    elif is_settings(hint) and isinstance(value, Mapping):
        return from_table(hint, value, base)
    elif hint is Any:
        return _free(value)
    elif isinstance(value, origin or hint):
        return value
    raise TypeError


def _free(value: Any) -> Any:
    if type(value) is dict:
        return {key: _free(part) for key, part in value.items()}
    if type(value) is list:
        return [_free(part) for part in value]
    if isinstance(value, str) and value == CODE:
        raise TypeError
    return None if isinstance(value, str) and value == NONE else value


def _words(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return str(arguments[1].words)
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    plain = {type(None): "None", bool: "true or false", int: "a whole number", float: "a number", str: "text"}
    plain |= {dict: "a table", Callable: "a function"}  # type: ignore[dict-item]
    return plain.get(origin or hint) or f"a {hint.__name__}"


def from_table(cls: Any, table: Mapping[str, Any], base: Any = None) -> Any:
    check_names(table, hints(cls), cls.__name__)
    if isinstance(base, cls):
        return dataclasses.replace(base, **table)
    for name in hints(cls):
        if name not in table and default(cls, name) is dataclasses.MISSING:
            raise BellmaxError(f"{cls.__name__} needs a value for {name!r}.")
    return cls(**table)


def to_table(value: Any) -> Any:
    """Settings as plain data that TOML and JSON can both hold."""
    if isinstance(value, Settings):
        fields = {name: getattr(value, name) for name in hints(type(value))}
        free = [name for name, hint in hints(type(value)).items() if hint is Any]
        return {name: "none" if part is None and name not in free else to_table(part) for name, part in fields.items()}
    if isinstance(value, Mapping):
        return {str(key): to_table(part) for key, part in value.items()}
    if type(value) in (tuple, list):
        return [to_table(part) for part in value]
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return NONE if value is None else CODE


def differences(before: Any, after: Any, path: str = "") -> list[str]:
    """One phrase for each value in which two tables differ."""
    if isinstance(before, dict) and isinstance(after, dict):
        keys = {**before, **after}
        return [
            phrase
            for key in keys
            for phrase in differences(before.get(key, "absent"), after.get(key, "absent"), f"{path}{key}.")
        ]
    return [] if before == after else [f"{path[:-1]} was {before!r} and is now {after!r}"]
