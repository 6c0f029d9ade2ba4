"""The base of all settings, and the conversion of a value to the type that its annotation names."""

import dataclasses
import functools
import math
import numbers
import os
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, dataclass_transform

from bellmax.errors import BellmaxError, suggest
from bellmax.settings.tags import NONE, require_data, untagged


@dataclasses.dataclass(frozen=True)
class Range:
    words: str
    holds: Callable[[float], bool]


Count = Annotated[int, Range("a whole number of 1 or more", lambda value: value >= 1)]
Natural = Annotated[int, Range("a whole number of 0 or more", lambda value: value >= 0)]
Positive = Annotated[float, Range("a number above 0", lambda value: value > 0)]
NonNegative = Annotated[float, Range("a number of 0 or more", lambda value: value >= 0)]
Share = Annotated[float, Range("a number from 0 to 1", lambda value: 0 <= value <= 1)]


class Default(int):
    """A number that stands in a call although the user did not give it, such as a preset's."""


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(dataclasses.field,))
class Settings:
    """Subclasses are frozen, keyword-only dataclasses that convert and check every field."""

    __slots__ = ("given_names",)  # Outside `vars`, which programs use to copy settings.
    given_names: frozenset[str]
    """The settings that the user gave. A stored run decides the others, whatever their defaults have become."""

    def __init_subclass__(cls, without: tuple[str, ...] = ()) -> None:
        """`without` names inherited settings that have no meaning here. They become constants."""
        cls.__annotations__.update(dict.fromkeys(without, typing.ClassVar))
        dataclasses.dataclass(cls, frozen=True, kw_only=True)

    def __new__(cls, *positional: Any, **values: Any) -> Self:
        check_names(values, hints(cls), cls.__name__)
        given = [name for name, value in values.items() if not isinstance(value, Default)]
        if len(values) == len(hints(cls)):  # A copy, as from `dataclasses.replace`, passes the defaults too.
            given = [name for name in given if not _is_default(cls, name, values[name])]
        return with_given_names(super().__new__(cls), [*list(hints(cls))[: len(positional)], *given])

    def __post_init__(self) -> None:
        for name, hint in hints(type(self)).items():
            label = f"{type(self).__name__}'s {name}"
            value = checked(getattr(self, name), hint, label, default(type(self), name))
            if isinstance(value, Settings):
                value.check_in_place_of(alternatives(hint)[0], label)
            object.__setattr__(self, name, value)

    def __setstate__(self, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
        """Copying and pickling would assign to the slot, which a frozen class forbids."""
        fields, slots = state
        for name, value in {**(fields or {}), **slots}.items():
            object.__setattr__(self, name, value)

    def check_in_place_of(self, hint: Any, name: str) -> None:
        """For settings that can stand where a plain value of the type `hint` would."""

    def adjusted_by(self, table: Mapping[str, Any]) -> Self:
        """These default settings after a file or flags have given some of them."""
        return type(self)(**{**vars(self), **table})


SomeSettings = TypeVar("SomeSettings", bound=Settings)


def with_given_names(fresh: SomeSettings, names: Iterable[str]) -> SomeSettings:
    """Completes settings that nobody else holds yet."""
    object.__setattr__(fresh, "given_names", frozenset(names))
    return fresh


def _is_default(cls: Any, name: str, value: Any) -> bool:
    usual = default(cls, name)
    return value is usual or (isinstance(value, str | int | float | tuple | dict | Settings) and value == usual)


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
    raise BellmaxError(
        f"{name} must be {' or '.join(map(_words, options))}, but is {value!r}.{_advice(value, options)}"
    )


def _advice(value: Any, options: tuple[Any, ...]) -> str:
    if not any(map(is_settings, options)):
        return ""
    if is_settings(value):
        return f" Call it: {value.__name__}()."
    return ' Text inside braces needs quotes, as in {key="text"}.' if str(value).startswith("{") else ""


def _convert(value: Any, hint: Any, name: str, base: Any) -> Any:
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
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
        return untagged(value)
    elif isinstance(value, origin or hint):
        return value
    raise TypeError


def _words(hint: Any) -> str:
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin is Annotated:
        return str(arguments[1].words)
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    plain = {type(None): "None", bool: "true or false", int: "a whole number", float: "a number", str: "text"}
    plain |= {dict: "a table", Callable: "a function"}  # type: ignore[dict-item]
    return plain.get(origin or hint) or f"{'an' if hint.__name__[0] in 'AEIO' else 'a'} {hint.__name__}"


def from_table(cls: Any, table: Mapping[str, Any], base: Any = None) -> Any:
    """The settings that a file or flags give. What they leave out comes from `base`, or from the defaults."""
    check_names(table, hints(cls), cls.__name__)
    if isinstance(base, cls):
        return with_given_names(base.adjusted_by(table), table)
    for name in hints(cls):
        if name not in table and default(cls, name) is dataclasses.MISSING:
            raise BellmaxError(f"{cls.__name__} needs a value for {name!r}.")
    return with_given_names(cls(**table), table)
