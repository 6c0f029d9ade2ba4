"""The base of all settings, and the conversion of a value to the type that its annotation names."""

import dataclasses
import functools
import itertools
import math
import numbers
import os
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, dataclass_transform

import numpy as np

from bellmax.errors import BellmaxError, suggest
from bellmax.settings.tags import NONE, require_data, untagged


@dataclasses.dataclass(frozen=True)
class Range:
    description: str
    holds: Callable[[float], bool]


Count = Annotated[int, Range("a whole number of 1 or more", lambda value: value >= 1)]
Natural = Annotated[int, Range("a whole number of 0 or more", lambda value: value >= 0)]
Positive = Annotated[float, Range("a number above 0", lambda value: value > 0)]
NonNegative = Annotated[float, Range("a number of 0 or more", lambda value: value >= 0)]
Share = Annotated[float, Range("a number from 0 to 1", lambda value: 0 <= value <= 1)]


def at_most(limit: int, least: int = 1) -> Range:
    """Returns the range of a size. Limits are far above any real use, so that only a typing error exceeds them."""
    return Range(f"a whole number from {least} to {limit:,}", lambda value: least <= value <= limit)


Width = Annotated[int, at_most(65_536)]
"""The number of units in a layer or a recurrent state."""
Rows = Annotated[int, at_most(10_000_000)]
"""The number of steps in a rollout, or of transitions in a batch."""
Repeats = Annotated[int, at_most(1_000_000)]
"""A number of epochs or episodes."""
Copies = Annotated[int, at_most(1_024)]
"""A number of networks or processes."""
Period = Annotated[int, at_most(2**31 - 1)]
"""A number of updates, which compiled code holds in 32 bits."""


@dataclasses.dataclass(frozen=True)
class Traced:
    """Declares, in a setting's annotation, when its value is an argument of the compiled programs.

    Changing a traced value does not recompile. Without this mark, floats and schedules are traced and nothing else is.
    """

    when: Callable[[Any], bool] = lambda value: True
    as_fraction: bool = False


NOT_TRACED = Traced(when=lambda value: False)
"""Marks a number that is part of a model's structure."""
LossWeight = Annotated[NonNegative, Traced(when=lambda value: value != 0)]
"""The weight of a term, which is left out of the program at 0."""


class Default(int):
    """A number that is passed as an argument but was not given by the user, such as a preset's value."""


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(dataclasses.field,))
class Settings:
    """Subclasses are frozen, keyword-only dataclasses that convert and check every field.

    They remember which settings the user gave, because only the others may follow the task or a stored run.
    """

    __slots__ = ("given_names",)  # This keeps it out of `vars`.
    given_names: frozenset[str]
    __signature__: ClassVar[Signature]

    def __init_subclass__(cls, without: tuple[str, ...] = ()) -> None:
        """`without` names inherited settings that have no meaning here. They become constants."""
        own = cls.__annotations__ | dict.fromkeys(without, typing.ClassVar)
        cls.__annotations__ = {"_original": dataclasses.InitVar, **own}
        dataclasses.dataclass(cls, frozen=True, kw_only=True, init=False, eq=False, repr=False)
        cls.__signature__ = Signature(sorted((_parameter(cls, each) for each in _fields(cls)), key=lambda p: p.kind))

    @property
    def _original(self) -> Self:
        """Marks a copy: `dataclasses.replace` passes the changes first, then this, then the unchanged fields."""
        return self

    def __init__(self, *positional: Any, **values: Any) -> None:
        cls = type(self)
        named = list(itertools.takewhile(lambda name: name != "_original", values))
        original = values.pop("_original", None)
        check_names(values, hints(cls), cls.__name__)
        values = cls.__signature__.bind(*positional, **values).arguments
        given = {name for name in (named if original else values) if not isinstance(values[name], Default)}
        with_given_names(self, given.union(original.given_names if original else ()))
        for name, hint in hints(cls).items():
            label = f"{cls.__name__}'s {name}"
            fallback = default(cls, name)
            value = checked(values.get(name, fallback), hint, label, fallback)
            if isinstance(value, Settings):
                value.check_in_place_of(alternatives(hint)[0], label)
            object.__setattr__(self, name, value)
        self.__post_init__()

    def __post_init__(self) -> None:
        """A subclass checks here what depends on several settings."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(getattr(self, each.name) for each in _fields(self) if each.hash is not False))

    def __repr__(self) -> str:
        """Shows the settings that were given, and those that differ from their defaults."""
        values = {name: getattr(self, name) for name in hints(type(self))}
        shown = (name for name in values if name in self.given_names or values[name] != default(type(self), name))
        return f"{type(self).__name__}({', '.join(f'{name}={values[name]!r}' for name in shown)})"

    def __setstate__(self, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
        """Restores the state directly, because the default would assign to the slot, which a frozen class forbids."""
        fields, slots = state
        for name, value in {**(fields or {}), **slots}.items():
            object.__setattr__(self, name, value)

    def derived_defaults(self) -> dict[str, Any]:
        """Returns the defaults that depend on other settings. They replace the settings that are None."""
        return {}

    def check_in_place_of(self, hint: Any, name: str) -> None:
        """Checks settings, such as a schedule, that are given instead of a plain value of the type `hint`."""

    def adjusted_by(self, table: Mapping[str, Any]) -> Self:
        """Returns these default settings with the values that a file or flags give."""
        return dataclasses.replace(self, **table)  # type: ignore[type-var]


SomeSettings = TypeVar("SomeSettings", bound=Settings)


def with_given_names(fresh: SomeSettings, names: Iterable[str]) -> SomeSettings:
    """Sets `given_names` in place, so call it only on settings that were just created."""
    object.__setattr__(fresh, "given_names", frozenset(names))
    return fresh


def _parameter(cls: type, field: dataclasses.Field[Any]) -> Parameter:
    kind = Parameter.KEYWORD_ONLY if field.kw_only else Parameter.POSITIONAL_OR_KEYWORD
    value = default(cls, field.name)
    return Parameter(field.name, kind, default=Parameter.empty if value is dataclasses.MISSING else value)


def hints(cls: Any) -> dict[str, Any]:
    annotations = _annotations(cls, include_extras=True)
    return {field.name: annotations[field.name] for field in _fields(cls)}


_annotations = functools.cache(typing.get_type_hints)
_fields: Callable[[Any], tuple[dataclasses.Field[Any], ...]] = dataclasses.fields


def default(cls: Any, name: str) -> Any:
    field = cls.__dataclass_fields__[name]
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def check_names(given: Mapping[str, Any], known: Mapping[str, Any], owner: str) -> None:
    for name in given:
        if name not in known:
            raise BellmaxError(f"{owner} has no setting {name!r}. {suggest(name, known)}")


def alternatives(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def traced_mark(hint: Any) -> Traced | None:
    marks = (mark for option in alternatives(hint) for mark in getattr(option, "__metadata__", ()))
    return next((mark for mark in marks if isinstance(mark, Traced)), None)


def is_settings(hint: Any) -> bool:
    return isinstance(hint, type) and not typing.get_origin(hint) and issubclass(hint, Settings)


def checked(value: Any, hint: Any, name: str, base: Any = None) -> Any:
    """Converts a value to the type `hint`. A table becomes nested settings, whose defaults come from `base`."""
    options = alternatives(hint)
    if type(None) in options and (value is None or (isinstance(value, str) and value.lower() in ("none", NONE))):
        return None
    for option in sorted(options, key=lambda option: typing.get_origin(option) is not Literal):  # Keywords first.
        try:
            return _convert(value, option, name, base)
        except (TypeError, ValueError, OverflowError):
            continue
    require_data(value, name)
    expected = " or ".join(map(_description, options))
    raise BellmaxError(f"{name} must be {expected}, but is {value!r}.{_advice(value, options)}")


def _advice(value: Any, options: tuple[Any, ...]) -> str:
    if not any(map(is_settings, options)):
        return ""
    if is_settings(value):
        return f" Call it: {value.__name__}()."
    if isinstance(value, numbers.Real) and len(options) == 1:
        return f" Name the setting that this is for, as in {{{next(iter(hints(options[0])))}={value!r}}}."
    return ' Text inside braces needs quotes, as in {key="text"}.' if str(value).startswith("{") else ""


def _convert(value: Any, hint: Any, name: str, base: Any) -> Any:
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin is Annotated:
        value = _convert(value, arguments[0], name, base)
        if all(mark.holds(value) for mark in arguments if isinstance(mark, Range)):
            return value
    elif origin is Literal:
        if isinstance(value, str) and value in arguments:
            return value
    elif origin is tuple:
        value = value.tolist() if isinstance(value, np.ndarray) else value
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


def _description(hint: Any) -> str:
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin is Annotated:
        return arguments[1].description if isinstance(arguments[1], Range) else _description(arguments[0])
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    plain = {type(None): "None", bool: "true or false", int: "a whole number", float: "a number", str: "text"}
    plain |= {dict: "a table", Callable: "a function"}  # type: ignore[dict-item]
    return plain.get(origin or hint) or f"{'an' if hint.__name__[0] in 'AEIO' else 'a'} {hint.__name__}"


def from_table(cls: Any, table: Mapping[str, Any], base: Any = None) -> Any:
    """Returns the settings that a file or flags give. What they leave out comes from `base` or the defaults."""
    check_names(table, hints(cls), cls.__name__)
    if isinstance(base, cls):
        return with_given_names(base.adjusted_by(table), table)
    for name in hints(cls):
        if name not in table and default(cls, name) is dataclasses.MISSING:
            raise BellmaxError(f"{cls.__name__} needs a value for {name!r}.")
    return cls(**table)
