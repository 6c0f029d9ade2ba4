"""A driver feeds a learner during `train`. The simplest one collects and learns in turn."""

import abc
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bellmax.acting.collectors import Collector
from bellmax.agents.base import NO_BUDGET
from bellmax.data import experience
from bellmax.data.experience import Rollout
from bellmax.envs.attributes import Steerable
from bellmax.learning.engine import LearnerEngine
from bellmax.storage.checkpoints import Restorable


class Round(NamedTuple):
    samples: dict[str, np.ndarray]
    """Values to average, such as the return of each episode that ended."""
    metrics: dict[str, float]


class Driver(abc.ABC):
    def __init__(self, learner: LearnerEngine, envs: Steerable | None, **sources: Restorable) -> None:
        self.learner = learner
        self.envs = envs
        self.parts: dict[str, Restorable] = {"learner": learner, **sources}
        self._seconds: dict[str, float] = defaultdict(float)

    def prepare(self) -> Iterator[Round]:
        """Runs any rounds that a new run needs before it has a policy to start from."""
        return iter(())

    @abc.abstractmethod
    def advance(self, until: int) -> Iterator[Round]:
        """Runs at least one round, and stops after the first that reaches `until` steps. None exceeds the budget."""

    @property
    def budget(self) -> int:
        """The number of steps that the run has left."""
        return min((self.learner.total or sys.maxsize) - self.learner.steps, NO_BUDGET)

    def take_seconds(self) -> dict[str, float]:
        """Returns the seconds spent on each activity since the last call."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds


class TurnDriver(Driver):
    """Collects and learns in turn, each with compiled calls of its own."""

    def __init__(self, collector: Collector, learner: LearnerEngine) -> None:
        super().__init__(learner, collector.envs, actor=collector)
        self._collector = collector
        self._collection = learner.setup.agent.collection(collector.columns)

    def advance(self, until: int) -> Iterator[Round]:
        collector = self._collector
        start = time.perf_counter()
        waited = collector.env_seconds
        rollout = collector.run(self.learner.collect_policy, self._collection._replace(budget=self.budget))
        collected = time.perf_counter()
        metrics = self._learn(rollout)
        in_envs = collector.env_seconds - waited
        self._seconds["environment"] += in_envs
        self._seconds["acting"] += collected - start - in_envs
        self._seconds["learning"] += time.perf_counter() - collected
        yield Round(collector.episodes_of(rollout), metrics)

    def _learn(self, rollout: Rollout) -> dict[str, float]:
        return self.learner.learn(experience.padded(rollout, self._collection.length), trusted=True)
