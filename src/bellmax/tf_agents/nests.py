"""Nests of dicts, tuples and lists, walked by their specs, since a value may hold a list in place of an array."""

from collections.abc import Callable, Mapping
from typing import Any

from bellmax.errors import BellmaxError


def map_specs(function: Callable[..., Any], specs: Any, *values: Any, name: str = "", plain: bool = False) -> Any:
    """`function(name, spec, *values)` of every leaf, in the containers of `specs`, or with `plain` ones for lists."""
    if isinstance(specs, Mapping):
        names: dict[Any, str] = {key: f'{name}["{key}"]' for key in specs}
    elif isinstance(specs, tuple | list):
        names = {index: f"{name}[{index}]" for index in range(len(specs))}
    else:
        return function(name, specs, *values)
    parts = {}
    for key, part_name in names.items():
        own = [_part(value, key, part_name) for value in values]
        parts[key] = map_specs(function, specs[key], *own, name=part_name, plain=plain)
    if isinstance(specs, Mapping):
        return parts
    if hasattr(specs, "_fields"):
        return type(specs)(*parts.values())
    return (tuple if plain else type(specs))(parts.values())


def leaves(specs: Any) -> list[Any]:
    found: list[Any] = []
    map_specs(lambda _, spec: found.append(spec), specs)
    return found


def _part(value: Any, key: Any, name: str) -> Any:
    try:
        return value[key]
    except (LookupError, TypeError):
        raise BellmaxError(f"{name} is in the spec, but is missing from {value!r:.80}.") from None
