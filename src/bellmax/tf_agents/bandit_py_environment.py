"""The base class of TF-Agents bandits."""

import abc
from typing import Any

import numpy as np

from bellmax.tf_agents import time_step as ts
from bellmax.tf_agents.array_spec import map_specs
from bellmax.tf_agents.py_environment import PyEnvironment, batch_shape

__all__ = ["BanditPyEnvironment"]


class BanditPyEnvironment(PyEnvironment):
    """A subclass gives `_observe` and `_apply_action`. Every step ends an episode, and shows the next context."""

    _reward_spec: Any = None

    def __init__(
        self, observation_spec: Any, action_spec: Any, reward_spec: Any = None, name: str | None = None
    ) -> None:
        super().__init__()
        self._observation_spec = observation_spec
        self._action_spec = action_spec
        self._reward_spec = reward_spec
        self._name = name

    @abc.abstractmethod
    def _observe(self) -> Any:
        """Returns a new context."""

    @abc.abstractmethod
    def _apply_action(self, action: Any) -> Any:
        """Returns the action's reward in the latest context."""

    @property
    def name(self) -> str | None:
        return self._name

    def observation_spec(self) -> Any:
        return self._observation_spec

    def action_spec(self) -> Any:
        return self._action_spec

    def reward_spec(self) -> Any:
        return super().reward_spec() if self._reward_spec is None else self._reward_spec

    def _empty_observation(self) -> Any:
        return map_specs(lambda _, spec: np.zeros(spec.shape, spec.dtype), self.observation_spec())

    def _reset(self) -> ts.TimeStep:
        return ts.restart(self._observe(), *batch_shape(self))

    def _step(self, action: Any) -> ts.TimeStep:
        reward = self._apply_action(action)  # before the context changes
        return ts.termination(self._observe(), reward)
