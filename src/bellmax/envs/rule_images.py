"""Records a rule's state, in order to copy it and to see whether it changes."""

import collections
import contextlib
import dis
import functools
import gc
import io
import pickle
import sys
import threading
import types
from collections.abc import Container, Iterable
from typing import Any

import cloudpickle
import numpy as np

from bellmax.envs.adapters.interfaces import interface_of
from bellmax.envs.copies import ATOMS, GENERATORS, MAX_PARTS, SHARED_PACKAGES, package_of
from bellmax.envs.layers import is_simulator
from bellmax.envs.stored_names import is_installed

LOCKS = (type(threading.Lock()), type(threading.RLock()))
TABLE_BYTES = 2**26
"""An array of this size is taken for a table that the rule only reads."""


class RuleImage:
    """A rule at one moment: its attributes, its closure, and the globals that it uses in the user's own modules."""

    def __init__(self, function: Any, live: Container[int] = (), is_for_comparing: bool = False) -> None:
        """`live` has the ids of the parts of the environments that are being played, which copies must share.

        An image `is_for_comparing` if it is never copied. It then also holds what copies would share against their
        will: the attributes of the user's classes, and the globals that their methods use.
        """
        self._function, self._live = function, live
        self._shared: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._closures: dict[int, dict[int, bool]] = {}
        self.uncopyable: str | None = None
        """A part that a copy would lack or lose touch with, such as a solver's handle or a generator."""
        self.holds_another_environment = False
        stream = io.BytesIO()
        pickler = cloudpickle.Pickler(stream, protocol=4)  # With 5, the data of arrays would be objects of their own.
        pickler.persistent_id = self._number_if_shared
        with contextlib.ExitStack() as self._registered:
            pickler.dump(function)
            for each in self._shared if is_for_comparing else ():  # The list grows with the classes that it leads to.
                if isinstance(each, type) and _is_own(each.__module__):
                    pickler.dump([_members_of(base) for base in each.__mro__ if _is_own(base.__module__)])
        self.data = stream.getvalue()

    def copy(self) -> Any:
        unpickler = pickle.Unpickler(io.BytesIO(self.data))
        unpickler.persistent_load = self._shared.__getitem__  # type: ignore[method-assign]
        return unpickler.load()

    def generators(self) -> bytes:
        """Returns the present state of the rule's random generators."""
        return pickle.dumps([each for each in self._shared if isinstance(each, GENERATORS)])

    def _number_if_shared(self, value: Any) -> int | None:
        if id(value) not in self._numbers:
            if not self._is_shared(value):
                return None
            self._numbers[id(value)] = len(self._shared)
            self._shared.append(value)
        return self._numbers[id(value)]

    def _is_shared(self, value: Any) -> bool:
        """Returns whether the copies should share an object. Copies of a generator would draw the same numbers."""
        if isinstance(value, ATOMS) or type(value) in (tuple, types.CodeType, types.CellType):
            return False
        if isinstance(value, types.FunctionType):
            self._note_closure(value)
            self._takes_by_value(value.__module__)
            return False
        if id(value) in self._live and value is not getattr(self._function, "__self__", self._function):
            return True
        if isinstance(value, types.ModuleType):
            return not self._takes_by_value(value.__name__)
        if isinstance(value, np.ndarray):
            return value.nbytes >= TABLE_BYTES
        if is_environment(value):
            self.holds_another_environment |= id(value) not in self._live
            return True
        if isinstance(value, (type, *GENERATORS, *LOCKS)) or package_of(value) in SHARED_PACKAGES:
            return True
        try:
            value.__reduce_ex__(4)
        except Exception:  # Any exception means that it stands for something outside Python.
            self.uncopyable = f"a {type(value).__name__}"
            return True
        return False

    def _note_closure(self, function: types.FunctionType) -> None:
        """Copies of two functions no longer share a variable that one of them assigns with `nonlocal`."""
        if not function.__closure__:
            return
        assigned = {each.argval for each in dis.get_instructions(function) if each.opname == "STORE_DEREF"}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True):
            users = self._closures.setdefault(id(cell), {})
            users[id(function)] = name in assigned
            if len(users) > 1 and any(users.values()):
                self.uncopyable = "functions that share a variable"

    def _takes_by_value(self, name: str) -> bool:
        """Makes cloudpickle copy what belongs to one of the user's modules, where it would store only the name."""
        if name not in sys.modules or name == "__main__" or not _is_own(name):
            return False
        if name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            self._registered.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return True


def _members_of(cls: type) -> list[Any]:
    """Returns a class's data and the functions of its methods, without Python's own entries."""
    members = (
        getattr(each, "__func__", each) for name, each in vars(cls).items() if name == "__call__" or name[:2] != "__"
    )
    return [
        each
        for each in members
        if isinstance(each, (types.FunctionType, np.ndarray, list, dict, set, *ATOMS)) or hasattr(each, "__dict__")
    ]


def parts_within(simulators: Iterable[Any]) -> dict[int, Any]:
    """Returns the simulators, and the objects that their attributes lead to, by their ids.

    Holding the objects keeps Python from giving those ids to others, once a simulator has dropped them.
    """
    waiting = collections.deque(simulators)
    found = {id(each): each for each in waiting}
    while waiting and len(found) < MAX_PARTS:
        holder = waiting.popleft()
        is_code = isinstance(holder, type | types.ModuleType | types.FunctionType)
        for part in () if is_code else gc.get_referents(holder)[:MAX_PARTS]:  # This runs none of their code.
            if not isinstance(part, ATOMS) and id(part) not in found:
                found[id(part)] = part
                waiting.append(part)
    return found


@functools.cache
def _is_own(module: str) -> bool:
    return not is_installed(module)


def is_environment(value: Any) -> bool:
    """A controller may have `step` and `reset` too, but has no spaces."""
    return is_simulator(value) and interface_of(value) is not None
