"""State that an environment carries from one episode to the next, such as a count of days.

Stepping an episode again restores all that the episode itself made. What then still differs was carried into it.
"""

import collections
import copy
import datetime
import os
import re
from collections.abc import Container, Iterator
from typing import Any

import gymnasium
import numpy as np

from bellmax.envs.copies import GENERATORS, LARGE_BYTES, package_of
from bellmax.envs.python.layers import layers
from bellmax.envs.python.variables import OBJECT, TOO_LARGE, Variable, assign, attributes_of, checksum
from bellmax.settings.tables import tagged
from bellmax.settings.tags import CODE, is_code, untagged

HANDLE = re.compile(r"(^|_)(pid|port|fd|handle|uid|uuid)s?$")
"""Such a number names something in the process that saved it, and would name something else now."""
NUMBERS = (int, float, np.number)

Entry = dict[str, Any]
"""One stored variable: its `checksum`, its `value`, and for a number also its value `before` the episode's reset."""


class CarriedState:
    """Follows the variables of one environment that have changed since it was made."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._layers = list(filter(_is_followed, layers(env)))
        self._initial = {each.name: checksum(each.data) for each in self._variables(())}
        self._before_reset: dict[int, dict[str, Any]] = {}

    def note_reset(self) -> None:
        """Call it before every reset. It keeps only the layers' own numbers, since episodes may be one step long."""
        for layer in self._layers:
            self._before_reset[id(layer)] = {
                key: each for key, each in vars(layer).items() if issubclass(type(each), NUMBERS)
            }

    def snapshot(self, shared: Container[int]) -> dict[str, Entry]:
        """`shared` has the ids of the objects that do not belong to this copy."""
        entries = {}
        for each in self._variables(shared):
            entry = {"checksum": checksum(each.data)}
            if entry["checksum"] != self._initial.get(each.name):
                before = self._before_reset.get(id(each.holder), {})
                entry |= {"before": before[each.key]} if each.key in before else {}
                entries[each.name] = entry | {"value": _storable(each)}
        return entries

    def differing(self, entries: dict[str, Entry]) -> list[Variable]:
        found = (each for each in self._variables(()) if each.name in entries)
        return [each for each in found if checksum(each.data) != entries[each.name]["checksum"]]

    def rewind(self, variables: list[Variable], entries: dict[str, Entry]) -> None:
        """Gives these variables the values that they had before the reset of the stored episode."""
        for each in variables:
            assign(each, entries[each.name]["before"])

    def restore(self, entries: dict[str, Entry]) -> list[str]:
        """Sets the variables that differ from their stored values. Returns the names of those that it leaves.

        It leaves a wrapper's. Those often drive something outside the run, such as a recording, that starts anew.
        """
        left = []
        for each in self.differing(entries):
            value = entries[each.name]["value"]
            if is_code(value) or isinstance(each.layer, gymnasium.Wrapper):
                left.append(each.name)
                continue
            try:
                assign(each, untagged(copy.deepcopy(value)))
            except (TypeError, ValueError):  # It has another type by now, or its holder cannot change.
                left.append(each.name)
        return left

    def _variables(self, shared: Container[int]) -> Iterator[Variable]:
        for each in attributes_of(self._env):
            is_own = id(each.value) not in shared and id(each.holder) not in shared
            is_data = each.data is not OBJECT and each.data is not TOO_LARGE
            if is_own and is_data and _is_followed(each.layer) and not _belongs_to_process(each):
                yield each


def _is_followed(layer: Any) -> bool:
    """Bellmax's adapters and Gymnasium's wrappers carry nothing but records of their own."""
    is_stock = package_of(layer) in ("gym", "gymnasium") and ".wrappers" in type(layer).__module__
    return hasattr(layer, "__dict__") and not is_stock and package_of(layer) != "bellmax"


def _belongs_to_process(variable: Variable) -> bool:
    """Whether it is a handle, a path or a reading of the clock. `np_random` is restored with the episode."""
    value = variable.value
    if isinstance(value, datetime.datetime):
        return abs(datetime.datetime.now(value.tzinfo) - value).days < 1
    is_path = isinstance(value, str) and os.sep in value
    is_gymnasiums = variable.holder is variable.layer and variable.key in ("_np_random", "_np_random_seed")
    return is_path or is_gymnasiums or bool(HANDLE.search(str(variable.key)))


def _storable(variable: Variable) -> Any:
    value = variable.value
    if isinstance(value, GENERATORS):
        value = variable.data
    elif isinstance(value, dict):
        value = dict(value)
    elif isinstance(value, set | collections.deque):
        value = list(value)
    if _bytes_in(value) >= LARGE_BYTES:
        return CODE
    stored = tagged(value, keeps_arrays=True)
    return CODE if is_code(stored) else copy.deepcopy(stored)


def _bytes_in(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_bytes_in, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, np.ndarray) else 0
