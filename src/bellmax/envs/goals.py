"""Gymnasium's convention for goals, by which an environment can judge a step for any goal."""

import operator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from bellmax.data import checks, readers, spaces
from bellmax.data.declarations import ACHIEVED, DESIRED
from bellmax.data.experience import map_arrays
from bellmax.data.masks import Doubt
from bellmax.data.spaces import NestSpec, Space
from bellmax.data.specs import EnvSpec
from bellmax.envs import attributes
from bellmax.errors import BellmaxError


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


def judged(env: Any, attempts: Attempts, doubt: Doubt) -> Verdicts:
    """One call for each step, since not every environment's functions take a batch."""
    if not attributes.has(env, "compute_reward"):
        raise BellmaxError("Hindsight needs the environment's compute_reward(achieved_goal, desired_goal, info).")
    rows = [map_arrays(operator.itemgetter(index), attempts[1:]) for index in range(attempts.size)]

    def results(name: str) -> list[Any]:
        function = attributes.found_on(env, name)
        try:
            return [function(*row) for row in rows]
        except KeyError as error:
            raise BellmaxError(
                f"{name} misses the key {error}. If it is one of info, keep it with Env(info=)."
            ) from None

    reward = checks.REWARD.to_storage(np.ravel(results("compute_reward")), (len(rows),))
    if not attributes.has(env, "compute_terminated"):
        return Verdicts(reward, None)
    flags = [readers.read_flag(each, "compute_terminated's result", doubt) for each in results("compute_terminated")]
    return Verdicts(reward, np.array(flags, bool))
