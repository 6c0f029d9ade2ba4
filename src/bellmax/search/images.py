"""Copies an environment in the middle of an episode, and gives a copy random numbers of its own."""

import contextlib
import copy
import io
import pickle
import random
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.utils import EzPickle

from bellmax.envs.copies import ATOMS, GENERATORS, package_of
from bellmax.envs.failures import FAILURES, what_it_did
from bellmax.envs.layers import layers
from bellmax.envs.python.variables import GLOBAL_GENERATORS, as_data, set_generator
from bellmax.envs.rule_images import parts_within
from bellmax.envs.rules import as_written
from bellmax.errors import BellmaxError, EnvError

RECORDERS = {"RecordVideo": "env", "HumanRendering": "env", "RenderCollection": "env", "Monitor": "env"}
RECORDERS |= {"Filmed": "env", "FilmedGame": "original"}
"""The wrappers that only watch, by name, and the attribute that holds what each wraps. A copy has none of them."""
DISPLAYS = {"Surface", "Clock", "Font", "MujocoRenderer"}
PLAIN = frozenset({*ATOMS, tuple, list, dict})


class EnvImage:
    """An environment at one moment, from which any number of copies are made.

    Simulators with `EzPickle` would be constructed anew and so lose their state. Their attributes are copied instead,
    unless the image `is_for_new_episodes`. If the user has given a function, it copies what lies within the wrappers.
    """

    def __init__(
        self, env: Any, function: Callable[[Any], Any] | None = None, is_for_new_episodes: bool = False
    ) -> None:
        stream, self._function = io.BytesIO(), function
        pickler = _EnvPickler(stream, is_for_new_episodes, unwrapped(env) if function else object())
        pickler.dump(env)
        pickler.dump(list(pickler.generators.values()))
        self.data, self._shared = stream.getvalue(), pickler.shared
        if function:
            self._shared[0] = _copied_by(function, self._shared[0])

    def copy(self) -> tuple[Any, list[Any]]:
        """Returns a copy, and the random generators in it."""
        unpickler, shared = pickle.Unpickler(io.BytesIO(self.data)), self._shared
        if self._function:
            shared = [_copied_by(self._function, shared[0]), *shared[1:]]
        unpickler.persistent_load = shared.__getitem__  # type: ignore[method-assign]
        return unpickler.load(), unpickler.load() + (generators_in(shared[0]) if self._function else [])


def unwrapped(env: Any) -> Any:
    """Returns the user's own object within all wrappers and adapters."""
    env = as_written(getattr(env, "unwrapped", env))
    return getattr(env, "unwrapped", env)


def _copied_by(function: Callable[[Any], Any], env: Any) -> Any:
    try:
        copied = function(env)
    except FAILURES as error:
        raise EnvError(f"The function for copy= {what_it_did(error)}.") from error
    if not hasattr(copied, "step") or {*map(id, layers(copied))} & {*map(id, layers(env))}:
        raise BellmaxError(f"The function for copy= must return a new environment, but gave {copied!r:.80}.")
    shared = {*map(id, generators_in(env))} - {*map(id, GLOBAL_GENERATORS.values())}
    if id(vars(copied).get("_np_random")) in shared:
        copied.np_random = copy.deepcopy(copied.np_random)
    if shared & {*map(id, generators_in(copied))}:
        raise BellmaxError(
            "The function for copy= lets the copy share a random generator with the original, so a search would "
            "disturb the live environment. Give the copy its own, as with copy.deepcopy(generator)."
        )
    return copied


class _EnvPickler(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO, is_for_new_episodes: bool, left_out: Any) -> None:
        super().__init__(stream, protocol=4)
        self.shared: list[Any] = [left_out]
        self.generators: dict[int, Any] = {}
        self._is_for_new_episodes = is_for_new_episodes

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in PLAIN or not _is_constant(value):
            return 0 if value is self.shared[0] else None
        self.shared.append(value)
        return len(self.shared) - 1

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, GENERATORS):
            self.generators[id(value)] = value
        elif kind.__name__ in DISPLAYS and package_of(value) in ("pygame", "gymnasium"):
            return _itself, (None,)
        elif kind.__name__ in RECORDERS and RECORDERS[kind.__name__] in vars(value):
            return _itself, (vars(value)[RECORDERS[kind.__name__]],)
        elif hasattr(kind, "step") and kind.__reduce_ex__ is object.__reduce_ex__ and hasattr(value, "__dict__"):
            is_lossy = kind.__getstate__ is EzPickle.__getstate__ and not self._is_for_new_episodes
            if is_lossy or (kind.__getstate__ is object.__getstate__ and kind.__reduce__ is object.__reduce__):
                unseen = {"render_mode": None} if vars(value).get("render_mode") == "human" else {}
                return object.__new__, (kind,), vars(value) | unseen, None, None, _set_attributes
        return super().reducer_override(value)


def _is_constant(value: Any) -> bool:
    """Whether copies can share a value."""
    if isinstance(value, np.ndarray):
        return not value.flags.writeable and (value.base is None or isinstance(value, np.memmap))
    if isinstance(value, types.FunctionType):
        return not value.__closure__ and not value.__defaults__
    if isinstance(value, gymnasium.Space):
        return not hasattr(value, "spaces") and vars(value).get("_np_random") is None
    if isinstance(value, GENERATORS):  # A search borrows the global ones, so copies go on sharing those.
        return any(value is each for each in GLOBAL_GENERATORS.values())
    is_code = isinstance(value, type | types.ModuleType | np.dtype | gymnasium.envs.registration.EnvSpec)
    return is_code or package_of(value) in ("jax", "jaxlib")


def _itself(value: Any) -> Any:
    return value


def _set_attributes(env: Any, attributes: dict[str, Any]) -> None:
    vars(env).update(attributes)


def generators_in(env: Any) -> list[Any]:
    return [part for part in parts_within([env]).values() if isinstance(part, GENERATORS)]


def reseed(generators: Iterable[Any], seed: int) -> None:
    """Reseeds in place, since other objects may hold the generators too."""
    for number, generator in enumerate(generators):
        own = np.random.SeedSequence(seed, spawn_key=(number,))
        if isinstance(generator, np.random.Generator):
            bits: Any = generator.bit_generator
            bits.__setstate__(type(bits)(own).__getstate__())  # This also replaces what `spawn` derives from.
        elif not isinstance(generator, random.SystemRandom):
            generator.seed(int(own.generate_state(1)[0]))


def states_of(generators: Iterable[Any]) -> list[Any]:
    """Returns a value that changes whenever one of the generators draws a number."""
    return list(map(_state_of, generators))


def _state_of(generator: Any) -> Any:
    bits = getattr(generator, "bit_generator", None)
    spawned = getattr(bits and bits.seed_seq, "n_children_spawned", 0)
    return spawned, bits.state["state"] if type(bits) is np.random.PCG64 else pickle.dumps(as_data(generator))


@contextlib.contextmanager
def borrowed(generators: list[Any], seed: int) -> Iterator[None]:
    """Reseeds generators that the copies share with the live environment, and afterwards puts their states back."""
    states = [as_data(each) for each in generators]
    bits: list[Any] = [each.bit_generator for each in generators if isinstance(each, np.random.Generator)]
    with_seeds = [each.__getstate__() for each in bits]
    reseed(generators, seed)
    try:
        yield
    finally:
        for each, state in zip(bits, with_seeds, strict=True):
            each.__setstate__(state)
        for generator, state in zip(generators, states, strict=True):
            set_generator(generator, state)
