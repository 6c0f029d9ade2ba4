"""The common wrappers of TF-Agents, and the base class for writing others."""

from typing import Any

import numpy as np

from bellmax.errors import BellmaxError
from bellmax.tf_agents.array_spec import BoundedArraySpec, bounds, leaves, map_specs
from bellmax.tf_agents.py_environment import PyEnvironment, batch_shape, rendered
from bellmax.tf_agents.time_step import StepType, TimeStep

__all__ = ["ActionDiscretizeWrapper", "ActionRepeat", "PyEnvironmentBaseWrapper", "TimeLimit"]


class PyEnvironmentBaseWrapper(PyEnvironment):
    """Passes everything on to `self._env`. A subclass overrides what it changes."""

    def __init__(self, env: Any, handle_auto_reset: bool = False) -> None:
        super().__init__(handle_auto_reset)
        self._env = env

    def __getattr__(self, name: str) -> Any:
        if name == "_env":  # A copy is asked for attributes before it has any.
            raise AttributeError(name)
        return getattr(self._env, name)

    @property
    def batched(self) -> bool:
        return bool(batch_shape(self._env))

    @property
    def batch_size(self) -> int | None:
        return next(iter(batch_shape(self._env)), None)

    def wrapped_env(self) -> Any:
        return self._env

    def observation_spec(self) -> Any:
        return self._env.observation_spec()

    def action_spec(self) -> Any:
        return self._env.action_spec()

    def _reset(self) -> TimeStep:
        return self._env.reset()

    def _step(self, action: Any) -> TimeStep:
        return self._env.step(action)

    def seed(self, seed: int) -> Any:
        return self._env.seed(seed)

    def get_info(self) -> Any:
        return self._env.get_info()

    def render(self, mode: str = "rgb_array") -> Any:
        return rendered(self._env.render, mode)

    def close(self) -> None:
        self._env.close()


class TimeLimit(PyEnvironmentBaseWrapper):
    """Ends an episode after `duration` steps. That step keeps its discount, so learning bootstraps from it."""

    def __init__(self, env: Any, duration: int, handle_auto_reset: bool = False) -> None:
        super().__init__(env, handle_auto_reset)
        _require_single(self)
        self._duration = _count(duration, "duration")
        self._num_steps: int | None = None

    @property
    def duration(self) -> int:
        return self._duration

    def _reset(self) -> TimeStep:
        self._num_steps = 0
        return self._env.reset()

    def _step(self, action: Any) -> TimeStep:
        if self._num_steps is None:
            return self._reset()
        step = self._env.step(action)
        self._num_steps += 1
        if step.is_last() or self._num_steps >= self._duration:
            self._num_steps = None
            return step._replace(step_type=np.full_like(step.step_type, StepType.LAST))
        return step


class ActionRepeat(PyEnvironmentBaseWrapper):
    """Repeats each action `times` times, or until the episode ends, and sums the rewards."""

    def __init__(self, env: Any, times: int, handle_auto_reset: bool = False) -> None:
        super().__init__(env, handle_auto_reset)
        _require_single(self)
        self._times = _count(times, "times")

    def _step(self, action: Any) -> TimeStep:
        steps = [self._env.step(action)]
        while len(steps) < self._times and steps[-1].is_mid():
            steps.append(self._env.step(action))
        return steps[-1]._replace(reward=np.asarray(sum(step.reward for step in steps), np.float32))


class ActionDiscretizeWrapper(PyEnvironmentBaseWrapper):
    """Turns each continuous action into `num_actions` evenly spaced levels, from its minimum to its maximum."""

    def __init__(self, env: Any, num_actions: Any, handle_auto_reset: bool = False) -> None:
        super().__init__(env, handle_auto_reset)
        specs = leaves(env.action_spec())
        if len(specs) != 1 or not all(np.isfinite(bound).all() for bound in bounds(specs[0])):
            raise BellmaxError(f"ActionDiscretizeWrapper needs one action array with finite bounds, not {specs}.")
        if np.min(num_actions) < 2:
            raise BellmaxError(f"num_actions must be 2 or more, not {num_actions}.")
        self._continuous = specs[0]
        self._batch = batch_shape(env)
        shape = () if self._continuous.shape == (1,) else self._continuous.shape  # A single action has no axis.
        highest = np.asarray(num_actions) - 1
        highest = highest.reshape(()) if highest.size == 1 else highest
        self._levels = BoundedArraySpec(shape, np.int32, 0, highest, self._continuous.name)

    def action_spec(self) -> BoundedArraySpec:
        return self._levels

    def _step(self, action: Any) -> TimeStep:
        low, high = bounds(self._continuous)
        share = np.reshape(action, self._batch + self._continuous.shape) / self._levels.maximum
        values = np.asarray(low * (1 - share) + high * share, self._continuous.dtype)
        return self._env.step(map_specs(lambda *_: values, self._env.action_spec()))


def _require_single(wrapper: PyEnvironmentBaseWrapper) -> None:
    if (wrapper.batch_size or 1) > 1:
        raise BellmaxError(
            f"{type(wrapper).__name__} follows one episode, and cannot wrap a batch of {wrapper.batch_size}. "
            "Wrap a single environment, and use num_envs=."
        )


def _count(value: int, name: str) -> int:
    if not value >= 1:
        raise BellmaxError(f"{name} must be 1 or more, not {value!r}.")
    return value
