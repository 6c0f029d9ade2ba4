"""Records a rule's state, in order to copy it and to see whether it changes."""

import contextlib
import functools
import io
import pickle
import sys
import threading
import types
from typing import Any

import cloudpickle
import numpy as np

from bellmax.envs.adapters.interfaces import interface_of
from bellmax.envs.copies import ATOMS, GENERATORS, LARGE_BYTES, SHARED_PACKAGES, package_of
from bellmax.envs.layers import is_simulator
from bellmax.envs.stored_names import is_installed

LOCKS = (type(threading.Lock()), type(threading.RLock()))


class RuleImage:
    """A rule at one moment: its attributes, its closure, and the globals that it uses in the user's own modules."""

    def __init__(self, function: Any) -> None:
        self._shared: list[Any] = []
        self.opaque: str | None = None
        """The type of a part that can be neither copied nor read, such as a solver's handle or a generator."""
        stream = io.BytesIO()
        pickler = cloudpickle.Pickler(stream)
        pickler.persistent_id = self._number_if_shared
        with contextlib.ExitStack() as self._registered:
            pickler.dump(function)
        self.data = stream.getvalue()

    def copy(self) -> Any:
        unpickler = pickle.Unpickler(io.BytesIO(self.data))
        unpickler.persistent_load = self._shared.__getitem__  # type: ignore[method-assign]
        return unpickler.load()

    def generators(self) -> bytes:
        """Returns the present state of the rule's random generators."""
        return pickle.dumps([each for each in self._shared if isinstance(each, GENERATORS)])

    def _number_if_shared(self, value: Any) -> int | None:
        if not self._is_shared(value):
            return None
        self._shared.append(value)
        return len(self._shared) - 1

    def _is_shared(self, value: Any) -> bool:
        """Returns whether the copies should share an object. Copies of a generator would draw the same numbers."""
        if isinstance(value, ATOMS) or type(value) in (tuple, list, dict, set, types.CodeType, types.CellType):
            return False
        if isinstance(value, types.ModuleType):
            return not self._takes_by_value(value.__name__)
        if isinstance(value, types.FunctionType):
            self._takes_by_value(value.__module__)
            return False
        if isinstance(value, np.ndarray):
            return value.nbytes >= LARGE_BYTES
        if (
            isinstance(value, (type, *GENERATORS, *LOCKS))
            or is_environment(value)
            or package_of(value) in SHARED_PACKAGES
        ):
            return True
        try:
            value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:  # Any exception means that it stands for something outside Python.
            self.opaque = type(value).__name__
            return True
        return False

    def _takes_by_value(self, name: str) -> bool:
        """Makes cloudpickle copy what belongs to one of the user's modules, where it would store only the name."""
        if name not in sys.modules or name == "__main__" or not _is_own(name):
            return False
        if name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            self._registered.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return True


@functools.cache
def _is_own(module: str) -> bool:
    return not is_installed(module)


def is_environment(value: Any) -> bool:
    """A controller may have `step` and `reset` too, but has no spaces."""
    return is_simulator(value) and interface_of(value) is not None
