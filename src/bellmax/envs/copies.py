"""Copies of the values that are given to environments, so that no environment changes another's."""

import collections
import copy
import random
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from bellmax.envs.layers import is_simulator

LARGE_BYTES = 2**20
MAX_PARTS = 50_000
"""A value with more bytes or more objects than this is assumed to be a data set that environments only read."""
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
ATOMS = (bool, int, float, complex, str, bytes, type(None), np.generic)
SHARED_PACKAGES = ("bellmax", "jax", "jaxlib", "multiprocessing")
"""The packages whose objects are immutable, or are made for sharing."""


def private_copy(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """Returns a deep copy that still shares data sets, connections, and whatever else should not or cannot be copied.

    `copies` holds the copies that have been made already, by the id of their original.
    """
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, ATOMS) or _stays_shared(value):
        return value
    if type(value) is dict:
        result: dict[Any, Any] = {}
        copies[id(value)] = result
        result.update((key, private_copy(part, copies)) for key, part in value.items())
        return result
    shared = _shared_parts(value)
    if shared is None:
        return value
    attempt = shared | copies
    try:
        copied = copy.deepcopy(value, attempt)
    except Exception:  # Copying can raise anything, such as a lock's TypeError.
        return type(value)(private_copy(part, copies) for part in value) if type(value) in (list, tuple) else value
    copies.update(attempt)
    return copied


def parts_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """Returns the keys and items of a container, or the names and attributes of any other object."""
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple | collections.deque):
        return enumerate(value)
    slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()) if name[0] != "_"]
    # Asking a proxy for its attributes would reach its server.
    attributes = getattr(value, "__dict__", {}) if type(value).__dictoffset__ else {}
    return [*attributes.items(), *((name, getattr(value, name, None)) for name in slots)]


def package_of(value: Any) -> str:
    """Returns the top-level package that defines a class or function, or the class of any other object."""
    owner = value if isinstance(value, type) or type(value).__name__ == "function" else type(value)
    return str(getattr(owner, "__module__", "")).partition(".")[0]  # SWIG's types have none.


def is_connection(value: Any) -> bool:
    """Returns whether an object stands for something outside Python, such as a socket, a file or a process."""
    return hasattr(type(value), "close") or hasattr(type(value), "__del__")


def _stays_shared(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.nbytes >= LARGE_BYTES or not value.flags.writeable or isinstance(value, np.memmap)
    # Copies of a generator would all draw the same numbers. A bare object and a method are known by their identity.
    if isinstance(value, (*GENERATORS, type)) or type(value).__name__ in ("object", "function", "method", "module"):
        return True
    if is_simulator(value) or is_connection(value) or package_of(value) in SHARED_PACKAGES:
        return True
    size = value.nbytes if hasattr(type(value), "nbytes") else None
    return (size if isinstance(size, int) else sys.getsizeof(value)) >= LARGE_BYTES


def _shared_parts(value: Any) -> dict[int, Any] | None:
    """Returns the objects inside a value that stay shared, by id, or None if the value is a data set."""
    shared, seen, waiting, count = {}, {id(value)}, [value], 0
    while waiting:
        for _, part in parts_of(waiting.pop()):
            count += 1
            if count > MAX_PARTS:
                return None
            if isinstance(part, ATOMS) or id(part) in seen:
                continue
            seen.add(id(part))
            if not _stays_shared(part):
                waiting.append(part)
            elif type(part).__name__ != "method":  # A method inside an object must follow the copy of that object.
                shared[id(part)] = part
    return shared
