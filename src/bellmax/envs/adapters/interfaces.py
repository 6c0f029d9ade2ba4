"""Environments of TF-Agents, dm_env and the old Gym, as Gymnasium ones. They are known by their methods alone."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from bellmax.data import checks
from bellmax.errors import BellmaxError
from bellmax.tf_agents.array_spec import dtype_bounds
from bellmax.tf_agents.time_step import StepType


def as_gymnasium(env: Any) -> Any:
    """Anything that is none of these kinds stays as it is."""
    if isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv) or not hasattr(env, "step"):
        return env
    if all(callable(getattr(env, name, None)) for name in ("observation_spec", "action_spec")):
        return TimeStepEnv(env)
    return OldGymEnv(env) if hasattr(env, "observation_space") and hasattr(env, "action_space") else env


def gymnasium_space(space: Any) -> Any:
    """Gymnasium's counterpart of a space of Gym or gymnax. An unknown one is left for the spec to refuse by path."""
    kinds = {cls.__name__ for cls in type(space).__mro__}
    if isinstance(space, spaces.Space):
        return space
    if "Dict" in kinds:
        return spaces.Dict([(key, gymnasium_space(part)) for key, part in space.spaces.items()])
    if "Tuple" in kinds:
        return spaces.Tuple(map(gymnasium_space, space.spaces))
    if "Box" in kinds:
        return _box(space.shape, space.dtype, space.low, space.high)
    if "Discrete" in kinds:
        return spaces.Discrete(int(space.n), start=int(getattr(space, "start", 0)))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec)
    return spaces.MultiBinary(space.n) if "MultiBinary" in kinds else space


def _box(shape: Any, dtype: Any, low: Any, high: Any) -> spaces.Box:
    shape, dtype = tuple(np.atleast_1d(shape).astype(int).tolist()), np.dtype(dtype)
    low, high = (np.broadcast_to(np.asarray(bound).astype(dtype), shape) for bound in (low, high))
    return spaces.Box(low, high, shape, dtype.type)


class Adapter(gymnasium.Env):
    def __init__(self, original: Any) -> None:
        self.original, self.render_mode = original, "rgb_array"
        if hasattr(original, "action_masks"):
            self.action_masks = original.action_masks

    def _next_seed(self, seed: int | None) -> int:
        """Every episode gets a seed from `np_random`, so that a resumed run can return to it."""
        super().reset(seed=seed)
        return int(self.np_random.integers(2**31))

    def _offer_seed(self, seed: int) -> None:
        with contextlib.suppress(NotImplementedError):
            if callable(method := getattr(self.original, "seed", None)):
                method(seed)

    def render(self) -> Any:
        if not hasattr(self.original, "render"):
            raise NotImplementedError
        takes_mode = {"mode", "kwargs"} & set(inspect.signature(self.original.render).parameters)
        return self.original.render(**({"mode": "rgb_array"} if takes_mode else {}))

    def close(self) -> None:
        getattr(self.original, "close", lambda: None)()


class TimeStepEnv(Adapter):
    """TF-Agents and dm_env: specs, and steps that have a type and a discount."""

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        if getattr(original, "batched", False):
            raise BellmaxError(
                f"{type(original).__name__} is a batch of environments. Pass the class of a single PyEnvironment, "
                "with num_envs= and workers=."
            )
        self._action_spec = original.action_spec()
        self.observation_space = _space_of(original.observation_spec(), "observation")
        self.action_space = _space_of(self._action_spec, "action")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._offer_seed(self._next_seed(seed))
        return _time_step(self.original.reset(), "reset").observation, self._info()

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        step = _time_step(self.original.step(_nested_like(self._action_spec, action)), "step")
        kind = checks.one_number(step.step_type, "step_type").item()
        if kind not in (StepType.FIRST, StepType.MID, StepType.LAST):
            raise BellmaxError(f"step_type must be a StepType, but is {step.step_type!r:.80}.")
        if kind == StepType.FIRST:
            raise BellmaxError("step began a new episode before it had ended the last. Return ts.termination first.")
        last, discount = kind == StepType.LAST, np.asarray(step.discount)
        if discount.size != 1 or not (last or discount == 1):
            raise BellmaxError(
                f"A step inside an episode has the discount {discount}, and Bellmax discounts by the agent's gamma "
                "alone. Return a discount of 1, and multiply gamma by a constant one; or end the episode where it is 0."
            )
        terminated = last and bool(discount == 0)
        return step.observation, step.reward, terminated, last and not terminated, self._info()

    def _info(self) -> dict[str, Any]:
        with contextlib.suppress(NotImplementedError):
            info: Any = getattr(self.original, "get_info", dict)()
            if isinstance(info, Mapping):
                return dict(info)
        return {}


def _time_step(result: Any, method: str) -> Any:
    if not hasattr(result, "observation"):
        raise BellmaxError(f"{method} must return a TimeStep, as the module time_step makes them, not {result!r:.80}.")
    return result


def _space_of(spec: Any, name: str) -> spaces.Space:
    if isinstance(spec, Mapping):
        return spaces.Dict([(key, _space_of(part, f'{name}["{key}"]')) for key, part in spec.items()])
    if isinstance(spec, tuple | list):
        return spaces.Tuple(_space_of(part, f"{name}[{index}]") for index, part in enumerate(spec))
    dtype = getattr(spec, "dtype", None)
    if not isinstance(dtype, np.dtype) or dtype.kind not in "biuf" or any(n is None or n < 0 for n in spec.shape):
        raise BellmaxError(f"The spec of {name} must be an ArraySpec of numbers with a fixed shape, not {spec!r:.80}.")
    if type(spec).__name__ == "DiscreteArray":
        return spaces.Discrete(spec.num_values)
    return _box(spec.shape, dtype, *((spec.minimum, spec.maximum) if hasattr(spec, "minimum") else dtype_bounds(dtype)))


def _nested_like(spec: Any, value: Any) -> Any:
    """An action in the spec's own containers, such as named tuples, and in its dtypes."""
    if isinstance(spec, Mapping):
        return {key: _nested_like(part, value[key]) for key, part in spec.items()}
    if isinstance(spec, tuple | list):
        parts = map(_nested_like, spec, value)
        return type(spec)(*parts) if hasattr(spec, "_fields") else type(spec)(parts)
    return np.asarray(value, spec.dtype)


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
            self._offer_seed(self._next_seed(seed))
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
