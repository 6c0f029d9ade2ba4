"""The variables in which an environment can keep state: its own attributes, and those that its copies share."""

import collections
import contextlib
import enum
import functools
import io
import itertools
import pickle
import random
import sys
import types
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bellmax.envs.copies import ATOMS, GENERATORS, LARGE_BYTES, package_of, parts_of
from bellmax.envs.layers import is_simulator, layers

MAX_VARIABLES = 2_000
MAX_ITEMS = 5_000
"""A container with more items is assumed to be a dataset or a log, and is skipped."""
SAMPLED_ELEMENTS = 2**16
"""The checksum of a large array covers this many elements at each end, and as many spread over the rest."""
CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
LIBRARIES = sys.stdlib_module_names | {"bellmax", "gym", "gymnasium", "jax", "numpy", "pandas", "scipy", "torch"}
"""The globals and class attributes of these packages are not an environment's state."""
OUTSIDE_EPISODES = ("render", "close")
VALUE_PACKAGES = ("datetime", "decimal", "fractions", "itertools")
"""Objects from these packages have no attributes to inspect, and are compared by their pickles."""
GLOBAL_GENERATORS = {
    "the global generator of numpy.random": np.random.mtrand._rand,  # noqa: SLF001 (it has no public name)
    "the global generator of the module random": random.random.__self__,  # type: ignore[attr-defined]
}
OBJECT, TOO_LARGE = "<object>", "<too large>"


class Variable(NamedTuple):
    name: str
    holder: Any
    key: Any
    """The name of the attribute, or the key of the item, under which the holder keeps the value."""
    value: Any
    data: Any
    """A copy of the value as plain data. It is `OBJECT` where the value's parts are variables instead."""
    layer: Any
    """The wrapper or simulator that it belongs to, if any."""

    @property
    def has_data(self) -> bool:
        return self.data is not OBJECT and self.data is not TOO_LARGE


class Checksum(NamedTuple):
    """Stands for a value that can be compared, but is not copied."""

    crc: int


class Reading(NamedTuple):
    """An environment's variables at one moment, by name."""

    own: dict[str, Variable]
    shared: dict[str, Variable]

    @classmethod
    def of(cls, env: Any, factory: Any) -> "Reading":
        attributes = attributes_of(env)
        outside = outside_of(env, factory, attributes)
        ids = ids_of(outside)
        own: dict[str, Variable] = {}
        shared: dict[str, Variable] = {}
        for each in attributes:
            (shared if id(each.value) in ids or id(each.holder) in ids else own)[each.name] = each
        shared = {each.name: each for each in reversed(outside)} | shared
        for name, generator in GLOBAL_GENERATORS.items():
            shared[name] = Variable(name, None, None, generator, as_data(generator), None)
        return cls(own, shared)

    @property
    def generators(self) -> dict[str, Variable]:
        return {name: each for name, each in (self.own | self.shared).items() if isinstance(each.value, GENERATORS)}


def attributes_of(env: Any) -> list[Variable]:
    """Returns the variables that can be reached from the attributes of an environment and its wrappers."""
    found = layers(env)
    counts = collections.Counter[str]()
    roots = []
    for layer in reversed(found):
        name = type(layer).__name__
        counts[name] += 1
        roots.append((name if counts[name] == 1 else f"{name} {counts[name]}", layer, layer))
    return _walk(roots, packages=None)


def outside_of(env: Any, factory: Any, attributes: list[Variable] | None = None) -> list[Variable]:
    """Returns the variables that all copies share: class attributes, globals, defaults, and the factory's closure."""
    objects = [*layers(env), *(each.value for each in attributes or attributes_of(env))]
    packages = set(map(package_of, layers(env)))
    code = [each if isinstance(each, types.FunctionType) else type(each) for each in objects]
    return _walk([(getattr(each, "__name__", "factory"), each, None) for each in (*code, factory)], packages)


def ids_of(variables: Sequence[Variable]) -> set[int]:
    """Returns the ids of the mutable values and their parts. Equal numbers or strings may happen to be one object."""
    values = [each.value for each in variables]
    waiting = [each.value for each in variables if each.has_data]
    while waiting:
        if isinstance(container := waiting.pop(), dict | list | tuple):
            parts = [part for _, part in parts_of(container) if not isinstance(part, ATOMS)]
            values += parts
            waiting += parts
    return {id(value) for value in values if not isinstance(value, (*ATOMS, tuple, frozenset, enum.Enum))}


def _walk(roots: Iterable[tuple[str, Any, Any]], packages: set[str] | None) -> list[Variable]:
    """Searches breadth first. Given the `packages` that define the environment, it enters classes and functions too."""
    waiting = collections.deque({id(root[1]): root for root in roots}.values())
    seen = {id(root[1]) for root in waiting}
    found: list[Variable] = []
    while waiting and len(found) < MAX_VARIABLES:
        path, holder, layer = waiting.popleft()
        # Proxies and extension types may raise anything when they are inspected. Such values are skipped.
        with contextlib.suppress(Exception):
            for name, key, value in itertools.islice(_members(path, holder, packages), MAX_VARIABLES):
                with contextlib.suppress(Exception):
                    if id(value) not in seen and not _is_whole_environment(value):
                        found.append(Variable(name, holder, key, value, as_data(value), layer))
                        if found[-1].data is OBJECT:
                            seen.add(id(value))
                            waiting.append((name, value, layer))
    return found


def _is_whole_environment(value: Any) -> bool:
    """Whether a value is a layer of this environment or of another copy. A bare simulator is an ordinary part."""
    return is_simulator(value) and any(hasattr(value, name) for name in ("action_space", "action_spec"))


def _members(path: str, holder: Any, packages: set[str] | None) -> Iterator[tuple[str, Any, Any]]:
    """Yields the name, key and value of each variable that an object holds."""
    if isinstance(holder, types.FunctionType | types.MethodType | functools.partial | type | types.ModuleType):
        yield from () if packages is None else _members_of_code(holder, packages)
    elif isinstance(holder, CONTAINERS):
        yield from ((f"{path}[{key!r}]", key, part) for key, part in list(parts_of(holder)))
    elif package_of(holder) not in ("logging", "threading", "jax", "pandas"):
        yield from ((f"{path}.{key}", key, part) for key, part in parts_of(holder))


def _is_user_code(package: str, packages: set[str]) -> bool:
    """Whether code is the environment's own or the program's, and not that of an installed library."""
    is_installed = "-packages" in str(getattr(sys.modules.get(package), "__file__", ""))
    return package not in LIBRARIES and (package in packages or not is_installed)


def _members_of_code(code: Any, packages: set[str]) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(code, type):
        for base in (base for base in code.__mro__ if _is_user_code(package_of(base), packages)):
            for key, value in list(vars(base).items()):
                function = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
                if key not in OUTSIDE_EPISODES and (key[:2] != "__" or isinstance(function, types.FunctionType)):
                    yield f"{base.__name__}.{key}", key, function
    elif isinstance(code, functools.partial):
        parts = (*enumerate((code.func, *code.args)), *code.keywords.items())
        yield from ((str(key), key, part) for key, part in parts)
    elif isinstance(code, types.MethodType):
        yield type(code.__self__).__name__, "__self__", code.__self__
        yield code.__name__, "__func__", code.__func__
    elif isinstance(code, types.FunctionType):
        for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is empty.
                yield name, name, cell.cell_contents
        if _is_user_code(package_of(code), packages):
            defaults = [*(code.__defaults__ or ()), *(code.__kwdefaults__ or {}).values()]
            yield from ((f"default {key} of {code.__qualname__}", key, part) for key, part in enumerate(defaults))
            yield from _globals_of(code, packages)


def _globals_of(function: types.FunctionType, packages: set[str]) -> Iterator[tuple[str, Any, Any]]:
    names = names_in(function.__code__)
    for name in (name for name in names if name in function.__globals__):
        value = function.__globals__[name]
        if not isinstance(value, types.ModuleType):
            yield name, name, value
        elif _is_user_code(value.__name__.partition(".")[0], packages):
            yield from ((f"{name}.{key}", key, vars(value)[key]) for key in names if key in vars(value))


def names_in(code: types.CodeType) -> list[str]:
    """Returns the names of the globals and attributes that a function mentions."""
    inner = (name for part in code.co_consts if isinstance(part, types.CodeType) for name in names_in(part))
    return list(filter(str.isidentifier, dict.fromkeys([*code.co_names, *inner])))


def as_data(value: Any) -> Any:
    """Returns a copy in plain containers, a generator's state, a `Checksum`, `OBJECT` or `TOO_LARGE`."""
    if isinstance(value, GENERATORS):
        return generator_state(value)
    try:
        return _plain(value, itertools.count())
    except (OverflowError, RecursionError):
        return TOO_LARGE
    except TypeError:
        return OBJECT


def is_plain(value: Any) -> bool:
    """Whether a value is a generator, or data of a size that is quick to copy."""
    if isinstance(value, np.ndarray):
        return True
    data = as_data(value)
    return data is not OBJECT and data is not TOO_LARGE


def _plain(value: Any, count: Iterator[int]) -> Any:
    if next(count) > MAX_ITEMS or (isinstance(value, CONTAINERS) and len(value) > MAX_ITEMS):
        raise OverflowError
    if isinstance(value, ATOMS):
        return value
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        if isinstance(value, np.memmap):
            raise OverflowError
        return np.array(value) if value.nbytes < LARGE_BYTES else _checksum_of_sample(value)
    if isinstance(value, dict):
        return {_plain_key(key): _plain(part, count) for key, part in value.items()}
    if isinstance(value, set | frozenset):
        return dict.fromkeys(sorted(map(_plain_key, value)))
    if isinstance(value, (*CONTAINERS, bytearray)):
        return [_plain(part, count) for part in value]
    if isinstance(value, enum.Enum):
        return Checksum(zlib.crc32(repr(value).encode()))
    if package_of(value) == "pandas" and hasattr(type(value), "to_csv"):
        if value.size > MAX_ITEMS:
            raise OverflowError
        return Checksum(zlib.crc32(value.to_csv().encode()))
    if package_of(value) in VALUE_PACKAGES or type(value).__name__.endswith("_iterator"):
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):  # Not all can be pickled.
            return Checksum(zlib.crc32(pickle.dumps(value)))
    raise TypeError


def _checksum_of_sample(array: np.ndarray) -> Checksum:
    flat: Any = array.ravel("K") if array.flags.forc else array.flat
    count = SAMPLED_ELEMENTS
    parts = (flat[:count], flat[-count:], flat[:: array.size // count + 1])
    return Checksum(zlib.crc32(b"".join(part.tobytes() for part in parts)))


def _plain_key(key: Any) -> str:
    """Returns a key as text that is the same in every process."""
    if isinstance(key, tuple):
        return repr(list(map(_plain_key, key)))
    if not isinstance(key, ATOMS):
        raise TypeError
    return repr(key)


def checksum(data: Any) -> int:
    """Returns a checksum of a result of `as_data`. Equal data has the same checksum in every process."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, protocol=4)
    pickler.fast = True  # Otherwise the bytes would depend on which equal objects are one object.
    pickler.dump(data)
    return zlib.crc32(file.getbuffer())


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return None if isinstance(generator, random.SystemRandom) else generator.getstate()


def assign(variable: Variable, data: Any) -> None:
    """Gives a variable a value. Generators, arrays and containers change in place, since others may refer to them."""
    value = variable.value
    if isinstance(value, GENERATORS):
        set_generator(value, data)
    elif data is None or _refilled(value, data) is not value:  # An attribute that is absent has the value None too.
        data = type(value)(data) if isinstance(value, np.generic) and isinstance(data, int | float) else data
        if isinstance(variable.holder, CONTAINERS):
            variable.holder[variable.key] = data  # type: ignore[index]
        else:
            object.__setattr__(variable.holder, variable.key, data)


def set_generator(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif not isinstance(generator, random.SystemRandom):
        generator.setstate(state)


def _refilled(old: Any, new: Any) -> Any:
    """Returns the old array or container filled with the new content, or the new value if that is not possible."""
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        if not old.flags.writeable or (old.shape, old.dtype) != (new.shape, new.dtype):
            return new
        old[...] = new
    elif isinstance(old, dict) and isinstance(new, dict):
        items = {key: _refilled(old.get(key), part) for key, part in new.items()}
        old.clear()
        old.update(items)
    elif isinstance(old, set | list | collections.deque) and isinstance(new, list):
        parts = list(map(_refilled, itertools.chain(old, itertools.repeat(None)), new))
        old.clear()
        old.update(parts) if isinstance(old, set) else old.extend(parts)
    else:
        return new
    return old
