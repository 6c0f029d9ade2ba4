"""An environment of noise, for trying out specs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bellmax.errors import BellmaxError
from bellmax.tf_agents import time_step as ts
from bellmax.tf_agents.array_spec import sample_spec_nest
from bellmax.tf_agents.py_environment import PyEnvironment, batch_shape

__all__ = ["RandomPyEnvironment"]


class RandomPyEnvironment(PyEnvironment):
    """An environment with random observations, whose episodes end at random. All members of a batch end together.

    `reward_fn(step_type, action, observation)` gives the reward, which is otherwise 0.
    """

    def __init__(
        self,
        observation_spec: Any,
        action_spec: Any = None,
        episode_end_probability: float = 0.1,
        discount: Any = 1.0,
        reward_fn: Callable[[Any, Any, Any], Any] | None = None,
        batch_size: int | None = None,
        auto_reset: bool = True,
        seed: int = 42,
        *,
        min_duration: int = 0,
        max_duration: int | None = None,
    ) -> None:
        super().__init__(handle_auto_reset=auto_reset)
        self.batched = batch_size is not None
        self.batch_size = batch_size
        self._batch = batch_shape(self)
        self._observation_spec = observation_spec
        self._action_spec = () if action_spec is None else action_spec
        self._end_probability = episode_end_probability
        self._discount = discount
        self._reward_fn = reward_fn
        self._min_duration = min_duration
        self._max_duration = max_duration or np.inf
        self._age = 0
        self._rng = np.random.default_rng(seed)

    def observation_spec(self) -> Any:
        return self._observation_spec

    def action_spec(self) -> Any:
        return self._action_spec

    def seed(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)

    def _reset(self) -> ts.TimeStep:
        self._age = 0
        return ts.restart(self._observe(), self.batch_size)

    def _step(self, action: Any) -> ts.TimeStep:
        self._age += 1
        observation = self._observe()
        is_due = self._age >= self._max_duration or self._rng.random() < self._end_probability
        if is_due and self._age >= self._min_duration:
            self._age = 0
            return ts.termination(observation, self._reward(ts.StepType.LAST, action, observation))
        return ts.transition(observation, self._reward(ts.StepType.MID, action, observation), self._discount)

    def _observe(self) -> Any:
        return sample_spec_nest(self._observation_spec, self._rng, self._batch)

    def _reward(self, kind: ts.StepType, action: Any, observation: Any) -> Any:
        if self._reward_fn is None:
            return np.zeros(self._batch)
        reward = self._reward_fn(kind, action, observation)
        if np.shape(reward) != self._batch:
            raise BellmaxError(f"reward_fn must return the shape {self._batch}, but returned {np.shape(reward)}.")
        return reward
