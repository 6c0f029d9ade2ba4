"""Attributes that a program sets on running environments, and how a checkpoint holds them."""

import copy
import inspect
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from bellmax.envs.adapters.base import ForeignEnv
from bellmax.envs.layers import layers
from bellmax.errors import BellmaxError, suggest
from bellmax.settings.tables import tagged
from bellmax.settings.tags import is_code, untagged


class Steerable(Protocol):
    """Running environments whose attributes can be set and read, whichever process holds them."""

    def set_attr(self, name: str, value: Any) -> None: ...

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]: ...


def set_on(env: Any, name: str, value: Any) -> None:
    """Sets the attribute to a copy of the value, which is also what an environment in a worker gets."""
    setattr(_owner(env, name), name, copy.deepcopy(value))


def call_on(env: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    found = found_on(env, name)
    return found(*args, **kwargs) if callable(found) else found


def found_on(env: Any, name: str) -> Any:
    return getattr(_owner(env, name), name)


def is_method(env: Any, name: str) -> bool:
    return any(callable(inspect.getattr_static(owner, name)) for owner in owners(env, name))


def owners(env: Any, name: str) -> list[Any]:
    """Returns the layers that have the attribute, outermost first.

    A wrapper that only forwards names does not count, because a value set on it would not reach the environment.
    """
    missing = object()
    return [layer for layer in _reachable(env, name) if inspect.getattr_static(layer, name, missing) is not missing]


def _reachable(env: Any, name: str) -> list[Any]:
    """Returns the layers on which a program may look the name up."""
    return [layer for layer in layers(env) if name == "reset_options" or not isinstance(layer, ForeignEnv)]


def _owner(env: Any, name: str) -> Any:
    if found := owners(env, name):
        return found[0]
    known = sorted({each for layer in _reachable(env, name) for each in dir(layer) if not each.startswith("__")})
    raise BellmaxError(f"Neither the environment nor a wrapper has the attribute {name!r}. {suggest(name, known):.200}")


def to_data(attributes: Iterable[tuple[str, Any]]) -> list[list[Any]]:
    return [[name, tagged(value, keeps_arrays=True)] for name, value in attributes]


def from_data(stored: Iterable[Sequence[Any]]) -> list[tuple[str, Any]]:
    """Reverses `to_data`, leaving out the values that a file could not hold."""
    return [(name, untagged(value)) for name, value in stored if not is_code(value)]


def is_data(value: Any) -> bool:
    return not is_code(tagged(value, keeps_arrays=True))
