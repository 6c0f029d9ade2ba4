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
NONE, TUPLE, ITEMS = "<none>", "<tuple>", "<items>"
"""Stand for what TOML lacks: None, tuples, and keys that are not text."""


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(dataclasses.field,))
class Settings:
    """Subclasses are frozen, keyword-only dataclasses that convert and check every field."""

    def __init_subclass__(cls, without: tuple[str, ...] = ()) -> None:
        """`without` names inherited settings that have no meaning here. They become constants."""
        cls.__annotations__.update(dict.fromkeys(without, typing.ClassVar))
        dataclasses.dataclass(cls, frozen=True, kw_only=True)

    def __new__(cls, *_: Any, **given: Any) -> Self:
        check_names(given, hints(cls), cls.__name__)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, hint in hints(type(self)).items():
            label = f"{type(self).__name__}'s {name}"
            value = checked(getattr(self, name), hint, label, default(type(self), name))
            if isinstance(value, Settings):
                value._check_in_place_of(alternatives(hint)[0], label)
            object.__setattr__(self, name, value)

    def _check_in_place_of(self, hint: Any, name: str) -> None:
        """For settings that can stand where a plain value of the type `hint` would."""

    def _changed(self, table: Mapping[str, Any]) -> Self:
        """These default settings after a file or flags have given some of them."""
        return type(self)(**{**vars(self), **table})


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
    for option in sorted(options, key=lambda option: typing.get_origin(option) is not Literal):  # Set words first.
        try:
            return _convert(value, option, name, base)
        except (TypeError, ValueError, OverflowError):
            continue
    require_data(value, name)
    raise BellmaxError(f"{name} must be {' or '.join(map(_words, options))}, but is {value!r}.")


def require_data(value: Any, name: str) -> None:
    if isinstance(value, str | list | dict) and CODE in str(value):
        raise BellmaxError(f"{name} was Python code, which no file holds. Run the Python program that gave it.")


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
    """The inverse of `_tagged`. What has no tag stays the very same object."""
    if isinstance(value, str) and value == CODE:
        raise TypeError
    if not isinstance(value, str | list | dict) or not any(tag in str(value) for tag in (CODE, NONE, TUPLE, ITEMS)):
        return value
    if isinstance(value, list):
        return [_free(part) for part in value]
    if isinstance(value, dict):
        parts = {key: _free(part) for key, part in value.items()}
        return tuple(parts[TUPLE]) if TUPLE in parts else dict(parts.get(ITEMS, parts))
    return None if value == NONE else value


def _tagged(value: Any) -> Any:
    """A value of no declared type, in a form that comes back from TOML as it was."""
    if type(value) in (list, tuple):
        parts = [_tagged(part) for part in value]
        return {TUPLE: parts} if type(value) is tuple else parts
    if type(value) is dict:
        if all(type(key) is str for key in value):
            return {key: _tagged(part) for key, part in value.items()}
        return {ITEMS: [[_tagged(key), _tagged(part)] for key, part in value.items()]}
    if isinstance(value, Settings):
        return to_table(value)
    return value if type(value) in (bool, int, float, str) else NONE if value is None else CODE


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
        return base._changed(table)
    for name in hints(cls):
        if name not in table and default(cls, name) is dataclasses.MISSING:
            raise BellmaxError(f"{cls.__name__} needs a value for {name!r}.")
    return cls(**table)


def to_table(value: Any) -> Any:
    """Settings as plain data that TOML and JSON can both hold."""
    if isinstance(value, Settings):
        free = (Any, dict[str, Any])
        return {
            name: (_tagged if hint in free else to_table)(getattr(value, name))
            for name, hint in hints(type(value)).items()
        }
    if type(value) is tuple:
        return [to_table(part) for part in value]
    return "none" if value is None else str(value) if isinstance(value, Path) else _tagged(value)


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
