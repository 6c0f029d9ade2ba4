"""The base class of TF-Agents environments."""

import abc
from typing import Any

from bellmax.tf_agents.time_step import TimeStep

__all__ = ["PyEnvironment"]


class PyEnvironment(abc.ABC):
    """A subclass gives `observation_spec`, `action_spec`, `_reset` and `_step`. It need not call `__init__`."""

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

    def current_time_step(self) -> TimeStep | None:
        return self._current_time_step

    def reset(self) -> TimeStep:
        self._current_time_step = self._reset()
        return self._current_time_step

    def step(self, action: Any) -> TimeStep:
        current = self._current_time_step
        if current is None or (self._handle_auto_reset and current.is_last()):
            return self.reset()
        self._current_time_step = self._step(action)
        return self._current_time_step

    def close(self) -> None:  # noqa: B027 (most environments hold nothing)
        """Releases whatever the environment holds."""
