"""Detects which interface an environment has, and adapts TF-Agents, dm_env and the old Gym to Gymnasium."""

import inspect
import math
from collections.abc import Mapping
from typing import Any, Literal

from bellmax.data.declarations import Declarations
from bellmax.envs.adapters.base import Adapter, gymnasium_space, offer_seed
from bellmax.envs.adapters.time_step_envs import TimeStepBatch, TimeStepEnv
from bellmax.tf_agents.py_environment import batch_shape

Interface = Literal["gymnasium", "vector", "compiled", "time steps", "old gym", "turn-based", "parallel"]

BASE_CLASSES: dict[tuple[str, str], Interface] = {
    ("gymnasium", "Env"): "gymnasium",
    ("gymnasium", "VectorEnv"): "vector",
    ("bellmax", "CompiledEnv"): "compiled",
    ("pgx", "Env"): "compiled",
    ("bellmax", "PyEnvironment"): "time steps",
    ("tf_agents", "PyEnvironment"): "time steps",
    ("dm_env", "Environment"): "time steps",
    ("gym", "Env"): "old gym",
    ("pettingzoo", "AECEnv"): "turn-based",
    ("pettingzoo", "ParallelEnv"): "parallel",
}
"""Each base class is listed by package and name, because most of these packages are optional."""


def interface_of(env: Any) -> Interface | None:
    """Returns the interface that the environment's class declares. Methods decide only if it has no known base.

    An environment may have attributes of any name, and a wrapper may pass on those of another interface.
    """
    bases = ((base.__module__.partition(".")[0], base.__name__) for base in env.__class__.__mro__)
    declared = [BASE_CLASSES[base] for base in bases if base in BASE_CLASSES]
    for interface in ("turn-based", "parallel", "gymnasium", *declared):  # Games often inherit from Gymnasium too.
        if interface in declared:
            return interface
    if hasattr(env, "possible_agents") and _has_methods(env, "observation_space"):
        return "turn-based" if _has_methods(env, "last") else "parallel"
    if _has_methods(env, "step", "observation_spec", "action_spec"):
        return "time steps"
    has_spaces = hasattr(env, "observation_space") and hasattr(env, "action_space")
    return "old gym" if has_spaces and _has_methods(env, "step") else None


def as_gymnasium(env: Any, declared: Declarations) -> Any:
    """Adapts an environment of TF-Agents, dm_env or the old Gym. Anything else is returned as it is."""
    interface = interface_of(env)
    if interface == "time steps":
        return (TimeStepBatch if is_batch(env) else TimeStepEnv)(env, declared)
    return OldGymEnv(env) if interface == "old gym" else env


def is_batch(env: Any) -> bool:
    """Returns whether an object is a vector environment, or will be adapted to one."""
    interface = interface_of(env)
    return interface == "vector" or (interface == "time steps" and math.prod(batch_shape(env)) > 1)


def _has_methods(env: Any, *names: str) -> bool:
    return all(callable(getattr(env, name, None)) for name in names)


class OldGymEnv(Adapter):
    """Adapts Gym's spaces, and its interface before version 0.26, where `step` returns four values and `reset` one."""

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self.observation_space = gymnasium_space(original.observation_space)
        self.action_space = gymnasium_space(original.action_space)
        self._reset_takes_seed = "seed" in inspect.signature(getattr(original, "unwrapped", original).reset).parameters

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if self._reset_takes_seed:
            result = self.original.reset(seed=self._next_seed(seed))
        else:
            offer_seed(self.original, self._next_seed(seed))
            result = self.original.reset()
        parts = getattr(self.observation_space, "spaces", None)
        is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        is_observation = isinstance(parts, tuple) and len(parts) == 2 and self.observation_space.contains(result)
        return result if is_pair and not is_observation else (result, {})

    def step(self, action: Any) -> Any:
        result = self.original.step(action)
        if not isinstance(result, tuple | list) or len(result) != 4:
            return result
        observation, reward, done, info = result
        by_time = hasattr(info, "get") and info.get("TimeLimit.truncated")
        flags = (False, done) if by_time else (done, False)  # `done` stays raw, so that it is checked.
        return observation, reward, *flags, {} if info is None else info
