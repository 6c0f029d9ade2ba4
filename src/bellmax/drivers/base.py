"""What feeds a learner during `train`."""

import abc
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bellmax.agents.base import NO_BUDGET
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

    @abc.abstractmethod
    def advance(self, until: int) -> Iterator[Round]:
        """Does one round or more, and none after the first that reaches `until` steps. No round outlasts the budget."""

    @property
    def budget(self) -> int:
        """The steps that the run has left."""
        return min((self.learner.total or sys.maxsize) - self.learner.steps, NO_BUDGET)

    def take_seconds(self) -> dict[str, float]:
        """What the time went to since the last call."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds
