"""Sets back the counters by which a simulator may choose its next episode, such as the day of a back-test."""

import contextlib
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np

from bellmax.envs.copies import GENERATORS, package_of
from bellmax.envs.python.carried import HANDLE
from bellmax.envs.python.variables import Reading, Variable, assign, attributes_of


def counters_of(simulators: Iterable[Any]) -> list[Variable]:
    """Returns the simulators' own whole numbers. Those of wrappers number recordings, which must not be overwritten."""
    found = (each for simulator in simulators for each in attributes_of(simulator) if each.holder is each.layer)
    own = (
        each for each in found if not isinstance(each.layer, gymnasium.Wrapper) and package_of(each.layer) != "bellmax"
    )
    return list(filter(_is_counter, own))


def read_again(counters: Iterable[Variable]) -> list[Variable]:
    return [each._replace(data=getattr(each.holder, each.key, each.data)) for each in counters]


def _is_counter(variable: Variable) -> bool:
    is_whole = type(variable.value) is int or isinstance(variable.value, np.integer)
    return is_whole and not HANDLE.search(str(variable.key))


def set_back(variables: Iterable[Variable]) -> None:
    """Gives counters and generators the values that they had when they were read."""
    for variable in variables:
        name, holder, key, value, data, _ = variable
        if isinstance(value, GENERATORS):
            assign(variable, data)
        elif not isinstance(holder, types.FunctionType):
            if getattr(holder, str(key), data) != data:
                (setattr if isinstance(holder, type) else object.__setattr__)(holder, key, data)
        elif key in holder.__code__.co_freevars and holder.__closure__:
            holder.__closure__[holder.__code__.co_freevars.index(key)].cell_contents = data
        elif name == key and key in holder.__globals__:
            holder.__globals__[key] = data


@contextlib.contextmanager
def keeping_shared_state(simulators: Sequence[Any], factory: Any) -> Iterator[None]:
    """Sets back the counters and random generators that all copies of an environment share, the global ones too."""
    shared = Reading.of(simulators[0], factory).shared.values() if simulators else ()
    try:
        yield
    finally:
        set_back(each for each in shared if _is_counter(each) or (isinstance(each.value, GENERATORS) and each.data))
