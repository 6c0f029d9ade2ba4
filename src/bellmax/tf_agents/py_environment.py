"""The base class of TF-Agents environments."""

import abc
import contextlib
import inspect
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from bellmax.errors import BellmaxError
from bellmax.tf_agents.array_spec import ArraySpec
from bellmax.tf_agents.time_step import TimeStep, time_step_spec

__all__ = ["PyEnvironment"]


class PyEnvironment(abc.ABC):
    """A subclass gives `observation_spec`, `action_spec`, `_reset` and `_step`. It need not call `__init__`."""

    batched: Any = False
    """Whether steps and actions have a leading axis of `batch_size` members. The specs are those of one member."""
    batch_size: Any = None
    """A subclass may give this and `batched` as attributes, properties or methods."""
    _current_time_step: TimeStep | None = None
    _handle_auto_reset = False

    def __init__(self, handle_auto_reset: bool = False) -> None:
        self._handle_auto_reset = handle_auto_reset

    @abc.abstractmethod
    def observation_spec(self) -> Any:
        """A spec, or any nest of dicts, tuples and lists of them."""

    @abc.abstractmethod
    def action_spec(self) -> Any:
        """A spec, or any nest of dicts, tuples and lists of them."""

    @abc.abstractmethod
    def _reset(self) -> TimeStep: ...

    @abc.abstractmethod
    def _step(self, action: Any) -> TimeStep: ...

    def reward_spec(self) -> Any:
        return ArraySpec((), np.float32, "reward")

    def discount_spec(self) -> Any:
        return time_step_spec(self.observation_spec()).discount

    def time_step_spec(self) -> TimeStep:
        return time_step_spec(self.observation_spec(), self.reward_spec())

    def current_time_step(self) -> TimeStep | None:
        return self._current_time_step

    def should_reset(self, current_time_step: TimeStep) -> bool:
        """Whether the next call of `step` resets the environment instead."""
        return self._handle_auto_reset and bool(np.all(current_time_step.is_last()))

    def reset(self) -> TimeStep:
        self._current_time_step = self._reset()
        return self._current_time_step

    def step(self, action: Any) -> TimeStep:
        current = self._current_time_step
        if current is None or self.should_reset(current):
            return self.reset()
        self._current_time_step = self._step(action)
        return self._current_time_step

    def close(self) -> None:  # noqa: B027 (most environments hold nothing)
        """Releases whatever the environment holds."""

    def seed(self, seed: int) -> Any:
        """Seeds the environment. If a subclass provides this, runs repeat and resume exactly."""
        return self.__optional("seed")(seed)

    def get_info(self) -> Any:
        """The last step's info, as a dict or a named tuple."""
        return self.__optional("get_info")()

    def get_state(self) -> Any:
        """The state that `set_state` returns to, if a subclass provides both."""
        return self.__optional("get_state")()

    def set_state(self, state: Any) -> None:
        self.__optional("set_state")(state)

    def render(self, mode: str = "rgb_array") -> Any:
        return rendered(self.__optional("render"), mode)

    def __optional(self, name: str) -> Any:
        """Returns a method that this class must not hide, from a later base class or through `__getattr__`."""
        found = getattr(super(), name, None)
        if found is None and hasattr(type(self), "__getattr__"):
            with contextlib.suppress(AttributeError):
                found = self.__getattr__(name)  # type: ignore[attr-defined]
        if not callable(found):
            raise NotImplementedError(f"{type(self).__name__} has no {name}.")
        return found

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def rendered(render: Callable[..., Any], mode: str) -> Any:
    """Calls `render`, with the mode only if it accepts one."""
    takes_mode = {"mode", "kwargs"} & set(inspect.signature(render).parameters)
    return render(mode=mode) if takes_mode else render()


def batch_shape(env: Any) -> tuple[int, ...]:
    """Returns `(batch_size,)` for a batched environment, and otherwise `()`."""
    if not _value(env, "batched"):
        return ()
    size = _value(env, "batch_size")
    if not isinstance(size, int | np.integer) or size < 1:
        raise BellmaxError(f"{type(env).__name__} is batched, so its batch_size must be 1 or more, not {size!r:.80}.")
    return (int(size),)


def _value(env: Any, name: str) -> Any:
    found = getattr(env, name, None)
    return found() if callable(found) else found
