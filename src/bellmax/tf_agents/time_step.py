"""What TF-Agents environments return."""

import enum
from typing import Any, NamedTuple

import numpy as np

__all__ = ["StepType", "TimeStep", "restart", "termination", "transition", "truncation"]


class StepType(enum.IntEnum):
    """Where in its episode a step stands."""

    FIRST = 0
    MID = 1
    LAST = 2


class TimeStep(NamedTuple):
    """One step of one environment."""

    step_type: Any
    reward: Any
    discount: Any
    observation: Any

    def is_first(self) -> bool:
        return bool(self.step_type == StepType.FIRST)

    def is_mid(self) -> bool:
        return bool(self.step_type == StepType.MID)

    def is_last(self) -> bool:
        return bool(self.step_type == StepType.LAST)


def restart(observation: Any) -> TimeStep:
    """An episode's first step."""
    return _step(StepType.FIRST, 0.0, 1.0, observation)


def transition(observation: Any, reward: Any, discount: Any = 1.0) -> TimeStep:
    """A step after which the episode goes on."""
    return _step(StepType.MID, reward, discount, observation)


def termination(observation: Any, reward: Any) -> TimeStep:
    """A true end, after which nothing more can be earned."""
    return _step(StepType.LAST, reward, 0.0, observation)


def truncation(observation: Any, reward: Any, discount: Any = 1.0) -> TimeStep:
    """An end by a time limit, from whose observation learning bootstraps."""
    return _step(StepType.LAST, reward, discount, observation)


def _step(kind: StepType, reward: Any, discount: Any, observation: Any) -> TimeStep:
    return TimeStep(
        np.asarray(kind, np.int32), np.asarray(reward, np.float32), np.asarray(discount, np.float32), observation
    )
