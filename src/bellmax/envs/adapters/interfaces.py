"""Environments of TF-Agents, dm_env and the old Gym, as Gymnasium ones. They are known by their methods alone."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from bellmax.data.declarations import Declarations
from bellmax.envs.adapters.base import Adapter, gymnasium_space, offer_seed
from bellmax.envs.adapters.time_step_envs import TimeStepBatch, TimeStepEnv
from bellmax.tf_agents.py_environment import batch_shape


def as_gymnasium(env: Any, declared: Declarations) -> Any:
    """Anything that is none of these kinds stays as it is."""
    if isinstance(env, gymnasium.Env | VectorEnv) or not hasattr(env, "step"):
        return env
    if _has_specs(env):
        return (TimeStepBatch if is_batch(env) else TimeStepEnv)(env, declared)
    return OldGymEnv(env) if hasattr(env, "observation_space") and hasattr(env, "action_space") else env


def is_batch(env: Any) -> bool:
    """Whether an object is a vector environment, or will become one."""
    return isinstance(env, VectorEnv) or (_has_specs(env) and math.prod(batch_shape(env)) > 1)


def _has_specs(env: Any) -> bool:
    return all(callable(getattr(env, name, None)) for name in ("observation_spec", "action_spec"))


class OldGymEnv(Adapter):
    """Gym's spaces, and before its version 0.26 a `step` of four values and a `reset` of one."""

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
        flags = (False, done) if by_time else (done, False)  # as it came, for the checks of every step
        return observation, reward, *flags, {} if info is None else info
