"""What TF-Agents environments return."""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bellmax.tf_agents.array_spec import ArraySpec, BoundedArraySpec, map_specs

__all__ = ["StepType", "TimeStep", "restart", "termination", "time_step_spec", "transition", "truncation"]


class StepType(enum.IntEnum):
    """Where in its episode a step stands."""

    FIRST = 0
    MID = 1
    LAST = 2


class TimeStep(NamedTuple):
    """One step of one environment, or with a leading axis of a batch."""

    step_type: Any
    reward: Any
    discount: Any
    observation: Any

    def is_first(self) -> Any:
        return _is(self.step_type, StepType.FIRST)

    def is_mid(self) -> Any:
        return _is(self.step_type, StepType.MID)

    def is_last(self) -> Any:
        return _is(self.step_type, StepType.LAST)


def restart(observation: Any, batch_size: int | None = None, reward_spec: Any = None) -> TimeStep:
    """An episode's first step, or that of every member of a batch."""
    batch = () if batch_size is None else (batch_size,)
    step = _step(StepType.FIRST, np.zeros(batch), 1.0, observation)
    if reward_spec is None:
        return step
    return step._replace(reward=map_specs(lambda _, spec: np.zeros(batch + spec.shape, spec.dtype), reward_spec))


def transition(observation: Any, reward: Any, discount: Any = 1.0, outer_dims: Any = None) -> TimeStep:
    """A step after which the episode goes on. `outer_dims` is the batch's shape, which the reward otherwise shows."""
    return _step(StepType.MID, reward, discount, observation, outer_dims)


def termination(observation: Any, reward: Any, outer_dims: Any = None) -> TimeStep:
    """A true end, after which nothing more can be earned."""
    return _step(StepType.LAST, reward, 0.0, observation, outer_dims)


def truncation(observation: Any, reward: Any, discount: Any = 1.0, outer_dims: Any = None) -> TimeStep:
    """An end by a time limit, from whose observation learning bootstraps."""
    return _step(StepType.LAST, reward, discount, observation, outer_dims)


def time_step_spec(observation_spec: Any = None, reward_spec: Any = None) -> TimeStep:
    """The spec of each field of one environment's steps. Without an observation's spec, every field is empty."""
    if observation_spec is None:
        return TimeStep((), (), (), ())
    return TimeStep(
        ArraySpec((), np.int32, "step_type"),
        ArraySpec((), np.float32, "reward") if reward_spec is None else reward_spec,
        BoundedArraySpec((), np.float32, 0, 1, "discount"),
        observation_spec,
    )


def _step(kind: StepType, reward: Any, discount: Any, observation: Any, outer_dims: Any = None) -> TimeStep:
    """Without `outer_dims`, the reward's first axis is the batch, if it has one."""
    if isinstance(reward, Mapping):
        steps = {name: _step(kind, part, discount, observation, outer_dims) for name, part in reward.items()}
        return next(iter(steps.values()))._replace(reward={name: step.reward for name, step in steps.items()})
    reward = np.asarray(reward, np.float32)
    discount = np.asarray(discount, np.float32)
    batch = reward.shape[:1] if outer_dims is None else tuple(np.ravel(outer_dims).tolist())
    if not batch:
        return TimeStep(np.asarray(kind, np.int32), reward, discount, observation)
    reward = reward if reward.shape else np.full(batch, reward)
    return TimeStep(np.full(batch, kind, np.int32), reward, np.full(discount.shape or batch, discount), observation)


def _is(step_type: Any, kind: StepType) -> Any:
    flags = np.equal(step_type, kind)
    return flags if flags.ndim else bool(flags)
