"""Feeding a learner from logged data."""

import abc
import functools
import time
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from bellmax.agents.base import Agent, OffPolicyAgent
from bellmax.data.experience import Rollout
from bellmax.data.specs import EnvSpec
from bellmax.drivers.base import Driver, Round
from bellmax.errors import BellmaxError, warn
from bellmax.learning.engine import LearnerEngine
from bellmax.learning.updates.off_policy import window_of
from bellmax.replay.config import Replay
from bellmax.replay.store import same_transitions
from bellmax.settings.resolution import with_defaults
from bellmax.settings.schema import hints
from bellmax.storage.checkpoints import Checkpoint, Restorable

UPDATES_PER_ROUND = 50


class Data(abc.ABC):
    """Logged experience, such as a dataset or a table."""

    name: str
    spec: EnvSpec
    has_single_steps: ClassVar[bool] = False
    """Whether all its episodes have one step, so that an agent without replay can learn from them in one pass."""

    @property
    @abc.abstractmethod
    def stream_rows(self) -> int:
        """The number of rows that `rollouts` take in replay."""

    @abc.abstractmethod
    def rollouts(self) -> Iterator[Rollout]: ...

    @abc.abstractmethod
    def rewards(self) -> np.ndarray:
        """Returns enough of the rewards to show their size."""

    @property
    def parts(self) -> dict[str, Restorable]:
        """The checkpoint parts that detect a change in the data. Without any, replay is compared with the data."""
        return {}

    def has_changed(self) -> BellmaxError:
        return BellmaxError(
            f"{self.name} has changed since, and the run would continue with the old data. "
            "Restore the old data, or start a new run from this one's policy with start_from."
        )


def replay_holding(data: Data, agent: Agent, replay: Replay | None) -> Replay | None:
    if replay is None and data.has_single_steps:
        return None
    if not isinstance(agent, OffPolicyAgent) or replay is None:
        raise BellmaxError(
            f"{type(agent).__name__} learns only from its own actions. For a dataset, use BC, IQL or CQL."
        )
    length, context = window_of(agent)
    needed = context + data.stream_rows
    if (replay.capacity or needed) < needed:
        raise BellmaxError(f"The dataset needs a replay of {needed:,} rows. Leave out capacity, and any window.")
    return with_defaults(replay, capacity=max(needed, length + 1))


class OfflineDriver(Driver):
    """Learns from data that is entirely in replay. One step is one update."""

    def __init__(self, data: Data, learner: LearnerEngine) -> None:
        super().__init__(learner, envs=None, **data.parts)
        self._data = data

    def advance(self, until: int) -> Iterator[Round]:
        start = time.perf_counter()
        reads_rewards = self.learner.steps == 0 and "reward_scale" in hints(type(self.learner.setup.agent))
        samples = {"reward": self._data.rewards()} if reads_rewards else {}
        metrics = self._learn()
        self._seconds["learning"] += time.perf_counter() - start
        yield Round(samples, metrics)

    def _learn(self) -> dict[str, float]:
        count = min(UPDATES_PER_ROUND, self.budget)
        return self.learner.learn_stored(count, steps=count)


class OnePassDriver(OfflineDriver):
    """Passes over the data once, for an agent without replay. One step is one row."""

    @functools.cached_property
    def _pieces(self) -> Iterator[Rollout]:
        """The rollouts of one row each, without transitions that were already learned or that exceed the budget."""
        done = 0
        for piece in self._data.rollouts():
            numbers = done + piece.valid[0].cumsum()
            done = numbers[-1]
            piece.steps.first[1] |= (numbers <= self.learner.steps) | (numbers > self.learner.steps + self.budget)
            if piece.valid.any():
                yield piece

    def _learn(self) -> dict[str, float]:
        return self.learner.learn(next(self._pieces), trusted=True)


def offline_driver(data: Data, learner: LearnerEngine, resumed: Checkpoint | None) -> OfflineDriver:
    if (store := learner.source.store) is None:
        return OnePassDriver(data, learner)
    recorded = {field.name for field in data.spec.fields}
    if missing := [field.name for field in learner.setup.spec.fields_of("policy") if field.name not in recorded]:
        warn(f"{data.name} does not hold the agent's field {missing[0]!r}, so every step has its default.")
    learner.preload(data.rollouts())
    if resumed is not None and not data.parts:
        with resumed.part("learner", learner.kind) as snapshot:
            if not same_transitions(snapshot["replay"], store.snapshot()):
                raise data.has_changed()
    return OfflineDriver(data, learner)
