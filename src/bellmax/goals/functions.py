"""Gymnasium's convention for goals, by which an environment can judge a step for any goal."""

import copy
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from bellmax.data import checks, readers, spaces
from bellmax.data.experience import map_arrays
from bellmax.data.masks import Warn
from bellmax.data.spaces import NestSpec, Space
from bellmax.data.specs import EnvSpec
from bellmax.envs import attributes
from bellmax.envs.copies import GENERATORS, private_copy
from bellmax.envs.layers import layers
from bellmax.envs.python.variables import attributes_of, is_plain
from bellmax.errors import BellmaxError

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


class Attempts(NamedTuple):
    """N steps, each with a goal."""

    size: int
    achieved: Any
    desired: Any
    info: dict[str, Float[np.ndarray, " N"]]


class Verdicts(NamedTuple):
    reward: Float[np.ndarray, " N"]
    terminated: Bool[np.ndarray, " N"] | None
    """None where the environment has no function for it."""


def goal_space(spec: EnvSpec) -> Space:
    """That of the achieved goal, each of whose values must do as a desired one."""
    observed = spec.observation
    parts = dict(zip(observed.keys, observed.parts, strict=True)) if isinstance(observed, NestSpec) else {}
    if ACHIEVED not in parts or DESIRED not in parts:
        raise BellmaxError(f"Hindsight needs a Dict observation with the keys {ACHIEVED!r} and {DESIRED!r}.")
    achieved, desired = parts[ACHIEVED], parts[DESIRED]
    if spaces.paths(achieved) != spaces.paths(desired):
        raise BellmaxError(f"Hindsight needs {ACHIEVED} and {DESIRED} to have the same keys.")
    for got, wanted in zip(achieved.leaves, desired.leaves, strict=True):
        is_alike = (got.shape, got.storage.kind == "f") == (wanted.shape, wanted.storage.kind == "f")
        if not is_alike or (wanted.categorical and not all(map(wanted.contains, got.bounds))):
            raise BellmaxError(f"Hindsight needs {got.name}, which is {got}, to fit {wanted.name}, which is {wanted}.")
    return achieved


class GoalFunctions:
    """Calls an environment's `compute_reward` and `compute_terminated`, on a copy that plays no episode.

    Such a function may have side effects. That of AntMaze v3 moves the goal when it is reached.
    """

    def __init__(self, env: Any, warn_once: Warn) -> None:
        self._warn_once = warn_once
        # Each layer is copied by its attributes. Its own way of copying may construct a second simulator.
        self._copies = {id(layer): blank for layer in layers(env) if (blank := _blank(layer)) is not None}
        self._originals = [layer for layer in layers(env) if id(layer) in self._copies]
        generators = (each.value for each in attributes_of(env) if isinstance(each.value, GENERATORS))
        made = self._copies | {id(each): copy.deepcopy(each) for each in generators}
        for layer in self._originals:
            vars(made[id(layer)]).update({key: private_copy(part, made) for key, part in vars(layer).items()})
        self._env = made.get(id(env), env)
        self._functions = {name: _functions_named(self._env, name) for name in ("compute_reward", "compute_terminated")}
        self._conventions = {name: list(CONVENTIONS) for name in self._functions}

    def __call__(self, attempts: Attempts) -> Verdicts:
        self._refresh()
        rows = [map_arrays(operator.itemgetter(index), attempts[1:]) for index in range(attempts.size)]
        rewards = self._results("compute_reward", rows)
        if rewards is None:
            raise BellmaxError("Hindsight needs the environment's compute_reward(achieved_goal, desired_goal, info).")
        reward = checks.REWARD.to_storage(np.ravel(rewards), (len(rows),))
        flags = self._results("compute_terminated", rows)
        if flags is None:
            return Verdicts(reward, None)
        flags = [readers.read_flag(each, "compute_terminated's result", self._warn_once) for each in flags]
        return Verdicts(reward, np.array(flags, bool))

    def _refresh(self) -> None:
        """Takes over the environment's present settings, such as a tolerance that a curriculum has lowered."""
        for layer in self._originals:
            for key, part in list(vars(layer).items()):
                if is_plain(part):
                    copied = copy.deepcopy(part) if isinstance(part, GENERATORS) else private_copy(part)
                    vars(self._copies[id(layer)])[key] = copied

    def _results(self, name: str, rows: list[Any]) -> list[Any] | None:
        """One number for each row, or None where there is no such function, or only a stub."""
        functions = self._functions[name]
        while functions:
            try:
                return self._by_some_convention(name, functions[0], rows)
            except NotImplementedError:
                del functions[0]
        return None

    def _by_some_convention(self, name: str, function: Callable[..., Any], rows: list[Any]) -> list[Any]:
        conventions, errors = self._conventions[name], []
        for convention in conventions:
            try:
                results = [_one_result(name, function(*convention(*map_arrays(copy.copy, row)))) for row in rows]
            except NotImplementedError:
                raise
            except Exception as error:
                errors.append(error)
                continue
            conventions[:] = [convention] if rows else conventions
            return results
        if missing := next((error for error in errors if isinstance(error, KeyError)), None):
            raise BellmaxError(f"{name} misses the key {missing}. If it is one of info, keep it with Env(info=).")
        raise errors[0]


def _batched(value: Any) -> Any:
    return map_arrays(lambda array: np.asarray(array)[None], value)


CONVENTIONS: tuple[Callable[[Any, Any, Any], tuple[Any, ...]], ...] = (
    lambda achieved, desired, info: (achieved, desired, info),
    lambda achieved, desired, info: (_batched(achieved), _batched(desired), np.array([info])),
    lambda achieved, desired, info: _batched((achieved, desired, info)),
    lambda achieved, desired, info: (achieved, desired),
    lambda achieved, desired, info: _batched((achieved, desired)),
)
"""The arguments for one step: as Gymnasium has them, as a batch with an info for each step as Stable-Baselines3 has
them, as a batch with one info of arrays, and without info."""


def _one_result(name: str, result: Any) -> Any:
    if result is None or result is NotImplemented:
        raise NotImplementedError
    return readers.one_number(result, f"The result of {name} for one step")


def _functions_named(env: Any, name: str) -> list[Callable[..., Any]]:
    """The outermost first."""
    return [getattr(owner, name) for owner in attributes.owners(env, name)]


def _blank(layer: Any) -> Any:
    """An object of the same class with no attributes, where there can be one."""
    try:
        return object.__new__(type(layer)) if hasattr(layer, "__dict__") else None
    except TypeError:  # Its class is written in C.
        return None
