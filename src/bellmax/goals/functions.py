"""Gymnasium's convention for goals, by which an environment can compute a step's reward for any goal."""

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


def _batched(value: Any) -> Any:
    return map_arrays(lambda array: np.asarray(array)[None], value)


CONVENTIONS: tuple[Callable[[Any, Any, Any], tuple[Any, ...]], ...] = (
    lambda achieved, desired, info: (achieved, desired, info),
    lambda achieved, desired, info: (_batched(achieved), _batched(desired), np.array([info])),
    lambda achieved, desired, info: _batched((achieved, desired, info)),
    lambda achieved, desired, info: (achieved, desired),
    lambda achieved, desired, info: _batched((achieved, desired)),
)
"""The ways to pass one step to a goal function: as Gymnasium does, as a batch with an info for each step as
Stable-Baselines3 does, as a batch with one info of arrays, and without info."""


class GoalSteps(NamedTuple):
    """A batch of N steps, each with an achieved and a desired goal."""

    size: int
    achieved: Any
    desired: Any
    info: dict[str, Float[np.ndarray, " N"]]


class GoalResults(NamedTuple):
    reward: Float[np.ndarray, " N"]
    terminated: Bool[np.ndarray, " N"] | None
    """The results of `compute_terminated`, or None if the environment has no such function."""


def goal_space(spec: EnvSpec) -> Space:
    """Returns the space of the achieved goal, after checking that each of its values can serve as a desired goal."""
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

    These functions may have side effects. In AntMaze v3, one moves the goal when it is reached.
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
        self._functions = {
            name: [getattr(owner, name) for owner in attributes.owners(self._env, name)]  # The outermost comes first.
            for name in ("compute_reward", "compute_terminated")
        }
        self._conventions = {name: list(CONVENTIONS) for name in self._functions}

    def __call__(self, steps: GoalSteps) -> GoalResults:
        self._refresh()
        rows = [map_arrays(operator.itemgetter(index), steps[1:]) for index in range(steps.size)]
        rewards = self._results("compute_reward", rows)
        if rewards is None:
            raise BellmaxError("Hindsight needs the environment's compute_reward(achieved_goal, desired_goal, info).")
        reward = checks.REWARD.to_storage(np.ravel(rewards), (len(rows),))
        flags = self._results("compute_terminated", rows)
        if flags is None:
            return GoalResults(reward, None)
        flags = [readers.read_flag(each, "compute_terminated's result", self._warn_once) for each in flags]
        return GoalResults(reward, np.array(flags, bool))

    def _refresh(self) -> None:
        """Copies the environment's current settings, such as a tolerance that a curriculum has lowered."""
        for layer in self._originals:
            for key, part in list(vars(layer).items()):
                if is_plain(part):
                    copied = copy.deepcopy(part) if isinstance(part, GENERATORS) else private_copy(part)
                    vars(self._copies[id(layer)])[key] = copied

    def _results(self, name: str, rows: list[Any]) -> list[Any] | None:
        """Returns the function's result for each row, or None if there is no such function, or only a stub."""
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


def _one_result(name: str, result: Any) -> Any:
    if result is None or result is NotImplemented:
        raise NotImplementedError
    return readers.one_number(result, f"The result of {name} for one step")


def _blank(layer: Any) -> Any:
    """Returns an object of the same class with no attributes, or None if the class does not allow one."""
    try:
        return object.__new__(type(layer)) if hasattr(layer, "__dict__") else None
    except TypeError:  # Its class is written in C.
        return None
