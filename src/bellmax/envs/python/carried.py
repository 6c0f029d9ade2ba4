"""State that an environment carries from one episode to the next, such as a count of days.

Replaying an episode restores everything that the episode itself produced. Whatever still differs was carried into it.
"""

import base64
import collections
import datetime
import json
import re
from collections.abc import Container
from pathlib import PurePath
from typing import Any

import gymnasium
import numpy as np

from bellmax.envs.copies import GENERATORS, LARGE_BYTES, package_of
from bellmax.envs.layers import layers
from bellmax.envs.python.variables import CONTAINERS, Variable, assign, attributes_of, checksum, generator_state
from bellmax.settings.tables import tagged
from bellmax.settings.tags import CODE, is_code, untagged

HANDLE = re.compile(r"(^|_)(pid|port|fd|handle|uid|uuid)s?$")
"""Matches the names of handles, which are valid only in the process that saved them."""
GYMNASIUM_RNG = ("_np_random", "_np_random_seed")
"""Gymnasium's own generator and its seed. The runner restores them when it replays the episode."""
NUMBERS = (int, float, np.number)
ARRAY = "<array>"

Entries = dict[str, dict[str, Any]]
"""Maps the name of each changed variable to its `checksum` and its `value`. If the value that it had before the last
reset is known, that is stored as `before`."""


class CarriedState:
    """Tracks the variables of one environment that have changed since it was made."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._layers = list(filter(_is_tracked, layers(env)))
        self._initial = {name: _checksum_of(each) for name, each in self._variables().items()}
        self._before_reset: dict[int, dict[str, Any]] = {}

    def note_reset(self) -> None:
        """Records the values before a reset. Episodes may be one step long, so it keeps only what is quick to copy."""
        for layer in self._layers:
            self._before_reset[id(layer)] = {
                key: each if issubclass(type(each), NUMBERS) else generator_state(each)
                for key, each in vars(layer).items()
                if issubclass(type(each), NUMBERS + GENERATORS) and key not in GYMNASIUM_RNG
            }

    def snapshot(self, shared: Container[int]) -> np.ndarray:
        """Returns the entries as JSON bytes, since a file's header has no room for the entries of many copies.

        `shared` has the ids of the objects that do not belong to this copy.
        """
        entries: Entries = {}
        for name, each in self._variables().items():
            is_own = id(each.value) not in shared and id(each.holder) not in shared
            if is_own and (found := _checksum_of(each)) != self._initial.get(name):
                entries[name] = {"checksum": found, "value": _storable(each)}
                before = self._before_reset.get(id(each.holder), {})
                if each.key in before and not is_code(entries[name]["value"]):
                    entries[name]["before"] = tagged(before[each.key], keeps_arrays=True)
        return np.frombuffer(json.dumps(entries, default=_array_as_text).encode(), np.uint8)

    def _differing(self, entries: Entries) -> dict[str, Variable | None]:
        """Returns the variables that differ. A missing one is None, unless it can be made as a layer's attribute."""
        found = self._variables()
        same = {name for name in entries.keys() & found if _checksum_of(found[name]) == entries[name]["checksum"]}
        owners = {name.partition(".")[0]: each.layer for name, each in found.items()}

        def not_yet_made(name: str) -> Variable | None:
            owner, _, key = name.partition(".")
            is_attribute = owner in owners and key.isidentifier() and not key.startswith("__")
            return Variable(name, owners[owner], key, None, None, owners[owner]) if is_attribute else None

        return {name: found.get(name) or not_yet_made(name) for name in entries if name not in same}

    def rewindable(self, entries: Entries) -> list[Variable]:
        """Returns the variables that differ from their stored values, and whose value before the reset is known."""
        found = filter(None, self._differing(entries).values())
        return [each for each in found if each.data is not None and "before" in entries[each.name]]

    def rewind(self, variables: list[Variable], entries: Entries) -> None:
        """Gives these variables the values that they had before the reset of the stored episode."""
        found = self._variables()  # A reset may have replaced a generator since they were listed.
        for name in found.keys() & {each.name for each in variables}:
            assign(found[name], untagged(entries[name]["before"]))

    def restore(self, entries: Entries) -> list[str]:
        """Sets the variables that differ from their stored values. Returns the names of those that it cannot set.

        A simulator gets all of its values or none, since an index without its list would break it. A wrapper gets none.
        Its variables often drive something outside the run that starts afresh, such as a recording.
        """
        differing = self._differing(entries)
        own = {
            name: each for name, each in differing.items() if not (each and isinstance(each.layer, gymnasium.Wrapper))
        }
        wrappers = [name for name in differing if name not in own]
        if lost := [name for name, each in own.items() if each is None or is_code(entries[name]["value"])]:
            return lost + wrappers
        for name, each in own.items():
            assert each is not None
            try:
                assign(each, untagged(entries[name]["value"]))
            except (TypeError, ValueError):  # It has another type by now, or its holder cannot change.
                lost.append(name)
        return lost + wrappers

    def _variables(self) -> dict[str, Variable]:
        found = (each for each in attributes_of(self._env) if each.has_data or isinstance(each.value, CONTAINERS))
        return {each.name: each for each in found if _is_tracked(each.layer) and not _belongs_to_process(each)}


def entries_in(snapshot: np.ndarray | None) -> Entries:
    return {} if snapshot is None else dict(json.loads(snapshot.tobytes(), object_hook=_array_from_text))


def _array_as_text(array: np.ndarray | np.generic) -> dict[str, Any]:
    shape = array.shape if isinstance(array, np.ndarray) else None
    return {ARRAY: [array.dtype.str, shape, base64.b64encode(array.tobytes()).decode()]}


def _array_from_text(table: dict[str, Any]) -> Any:
    if ARRAY not in table:
        return table
    dtype, shape, text = table[ARRAY]
    flat = np.frombuffer(base64.b64decode(text), dtype)
    return flat[0] if shape is None else flat.reshape(shape).copy()


def _checksum_of(variable: Variable) -> int:
    """Returns a checksum of the value. For a container that is large or holds objects, it covers only the length."""
    return checksum(variable.data if variable.has_data else len(variable.value))


def _is_tracked(layer: Any) -> bool:
    """Whether a layer may carry state. Bellmax's adapters and Gymnasium's wrappers keep only their own records."""
    is_builtin_wrapper = package_of(layer) in ("gym", "gymnasium") and ".wrappers" in type(layer).__module__
    return hasattr(layer, "__dict__") and not is_builtin_wrapper and package_of(layer) != "bellmax"


def _belongs_to_process(variable: Variable) -> bool:
    """Whether a variable is a handle, a path or a recent timestamp, or is named by an address in memory."""
    value = variable.value
    if isinstance(value, datetime.datetime):
        return abs(datetime.datetime.now(value.tzinfo) - value).days < 1
    is_path = isinstance(value, str) and PurePath(value).is_absolute()
    is_gymnasium_rng = variable.holder is variable.layer and variable.key in GYMNASIUM_RNG
    return is_path or is_gymnasium_rng or " at 0x" in variable.name or bool(HANDLE.search(str(variable.key)))


def _storable(variable: Variable) -> Any:
    value = variable.value
    if isinstance(value, GENERATORS):
        value = variable.data
    elif isinstance(value, dict):
        value = dict(value)
    elif isinstance(value, set | collections.deque):
        value = list(value)
    if not variable.has_data or _bytes_in(value) >= LARGE_BYTES:
        return CODE
    stored = tagged(value, keeps_arrays=True)
    return CODE if is_code(stored) else stored


def _bytes_in(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_bytes_in, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, np.ndarray) else 0
