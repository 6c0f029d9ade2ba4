"""Heuristics that look in an environment's variables for reasons why it might not repeat. None of them is proof."""

import itertools
import random
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bellmax.envs.copies import GENERATORS, is_connection, package_of, parts_of
from bellmax.envs.python.variables import LIBRARIES, OBJECT, Reading, Variable, checksum, names_in

HIDDEN_SOURCES = {"default_rng", "RandomState", "Random", "SystemRandom", "urandom", "secrets", "uuid4", "torch"}
"""The names through which code can reach randomness that no variable shows."""


def changed(before: dict[str, Variable], after: dict[str, Variable]) -> list[str]:
    return [name for name in after if name not in before or checksum(before[name].data) != checksum(after[name].data)]


def overwritten(readings: Sequence[Reading]) -> list[str]:
    """Returns the shared variables that changed in a way that a counter, a log, a cache or an iterator would not."""
    found = [
        each
        for before, after in itertools.pairwise(readings)
        for name, each in after.shared.items()
        if name in before.shared and not isinstance(each.value, (*GENERATORS, Iterator))
        if checksum(before.shared[name].data) != checksum(each.data) and not grew(before.shared[name].data, each.data)
    ]
    attributes = [each for each in found if each.layer is not None]  # Their names are the clearer ones.
    return list(dict.fromkeys(each.name for each in attributes or found))


def grew(before: Any, after: Any) -> bool:
    """Whether plain data has lost no item, and none of its numbers has decreased."""
    if type(before) is dict and type(after) is dict:
        return all(key in after and grew(part, after[key]) for key, part in before.items())
    if type(before) is list and type(after) is list:
        return len(before) <= len(after) and all(map(grew, before, after))
    numbers = [isinstance(each, int | float | np.generic | np.ndarray) and np.asarray(each) for each in (before, after)]
    if all(each is not False and each.dtype.kind in "biuf" for each in numbers) and np.shape(before) == np.shape(after):
        return not np.any(after < before)
    return checksum(before) == checksum(after)


def unseeded(readings: Sequence[Reading]) -> list[str]:
    """Returns the generators that were drawn from, and that the seed may not reach.

    The first two readings are from before and after a seeded reset, which replaces the `Generator` that it seeds.
    """
    before, start = readings[0].generators, readings[1].generators
    drawn = [name for pair in itertools.pairwise(readings) for name in changed(*(each.generators for each in pair))]

    def is_seeded(name: str) -> bool:
        if name not in start or name in readings[1].shared:
            return False
        if isinstance(generator := start[name].value, np.random.Generator) and _has_system_entropy(generator):
            return False
        is_new = name not in before or before[name].value is not generator
        return is_new or _key_of(before[name]) != _key_of(start[name])

    return [name for name in dict.fromkeys(drawn) if not is_seeded(name)]


def _key_of(generator: Variable) -> int | None:
    """Returns a checksum of a legacy generator's key. Seeding changes it, and a draw mostly moves only the position."""
    if isinstance(generator.value, np.random.RandomState):
        return checksum(generator.data["state"].get("key"))
    return checksum(generator.data[1][:-1]) if isinstance(generator.data, tuple) else None


def _has_system_entropy(generator: np.random.Generator) -> bool:
    """Whether a generator looks unseeded. NumPy takes 128 bits from the system when it is given no seed."""
    entropy = getattr(generator.bit_generator.seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy >= 2**96


def connections(variables: dict[str, Variable]) -> list[str]:
    """Returns the names of sockets, files and the like, whose state lies outside the process's variables."""
    objects = (each for each in variables.values() if each.data is OBJECT and each.layer is not None)
    return [each.name for each in objects if is_connection(each.value) and package_of(each.value) != "gymnasium"]


def has_hidden_sources(reading: Reading) -> bool:
    """Whether the steps may depend on something that no variable shows, such as a server, the clock or new entropy."""
    in_episodes = (each for each in _user_functions(reading) if not _sets_up(each))
    return bool(connections(reading.own)) or any(map(_mentions_hidden_source, in_episodes))


def is_transparent(reading: Reading) -> bool:
    """Whether the readings show all that the environment depends on, which they do not for an outside simulator."""
    for function in _user_functions(reading):
        names = names_in(function.__code__)
        used = (function.__globals__.get(name) for name in names)
        modules = {each.__name__.partition(".")[0] for each in used if isinstance(each, types.ModuleType)}
        if modules - LIBRARIES or {"open", "read_text"} & set(names) or _mentions_hidden_source(function):
            return False
    objects = (each.value for each in reading.own.values() if each.data is OBJECT)
    is_opaque = any(package_of(each) not in LIBRARIES and not parts_of(each) for each in objects)
    # Unlike a Generator, these do not tell whether they were made with a seed.
    is_opaque |= any(isinstance(each.value, np.random.RandomState | random.Random) for each in reading.own.values())
    return not is_opaque and not connections(reading.own | reading.shared)


def _user_functions(reading: Reading) -> list[types.FunctionType]:
    values = (each.value for each in (*reading.shared.values(), *reading.own.values()))
    return [each for each in values if isinstance(each, types.FunctionType) and package_of(each) not in LIBRARIES]


def _sets_up(function: types.FunctionType) -> bool:
    """Whether a function is one in which a well-behaved environment creates its generators."""
    return function.__name__ in ("__init__", "reset", "_reset") or "seed" in function.__code__.co_varnames


def _mentions_hidden_source(function: types.FunctionType) -> bool:
    names = set(names_in(function.__code__))
    clocks = (function.__globals__.get(name) for name in names & {"time", "datetime", "uuid"})
    return bool(names & HIDDEN_SOURCES) or ("sleep" not in names and any(each is not None for each in clocks))


def counters(earlier: Reading, later: Reading) -> list[str]:
    """Returns the names of the environment's own integers that increased from one seeded reset to the next."""
    pairs = {name: (earlier.own[name].value, each.value) for name, each in later.own.items() if name in earlier.own}
    numbers = {name: pair for name, pair in pairs.items() if all(isinstance(each, int | np.integer) for each in pair)}
    return [name for name, (before, after) in numbers.items() if after > before]


def message(shared: Sequence[str] = (), generators: Sequence[str] = ()) -> str:
    """Returns the warning that an environment does not repeat, with whatever is known about the cause."""
    draws = f" It draws from {_listed(generators)}, which its own seed does not control." if generators else ""
    if shared:
        return (
            f"The copies of the environment share {_listed(shared)}, and so disturb each other's episodes, in training "
            "and in evaluation. Create that state in the environment's __init__ or reset, so that each copy has its "
            f"own, or use num_envs=1 and evaluate after training.{draws}"
        )
    unknown = " It ignores its seed, or keeps state between episodes, or shares state with its copies."
    return (
        f"The environment gave other results for the same seed and actions.{draws or unknown} So a run that is "
        "repeated or resumed may give other numbers, and so may an evaluation. If the environment is yours, call "
        "super().reset(seed=seed), and draw all randomness from self.np_random."
    )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(name.replace("._np_random", ".np_random") for name in names[:4])
