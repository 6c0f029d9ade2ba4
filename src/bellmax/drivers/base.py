"""Alternating between collecting and learning."""

import abc
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bellmax.acting.actor import Actor
from bellmax.data.experience import Span, TimeStep
from bellmax.learning.learner import Learner
from bellmax.storage.checkpoints import Restorable


class Round(NamedTuple):
    samples: dict[str, np.ndarray]
    """Values to average, such as the return of each episode that ended."""
    metrics: dict[str, float]


class Driver(abc.ABC):
    """What feeds a learner during `train`."""

    def __init__(self, learner: Learner, **sources: Restorable) -> None:
        self.learner = learner
        self.parts: dict[str, Restorable] = {"learner": learner, **sources}
        self.seconds: dict[str, float] = defaultdict(float)

    @abc.abstractmethod
    def advance(self, until: int) -> Iterator[Round]:
        """Does one round or more, and none after the first that reaches `until` steps."""


class TurnDriver(Driver):
    """Calls an actor and the learner in turn."""

    def __init__(self, actor: Actor, learner: Learner) -> None:
        super().__init__(learner, actor=actor)
        self.actor, self.collection = actor, learner._learning.agent.collection(actor._envs.num_envs)

    def advance(self, until: int) -> Iterator[Round]:
        actor, learner, start, waited = self.actor, self.learner, time.perf_counter(), self.actor._env_seconds
        rollout = actor.run(learner.collect_policy, **self.collection._asdict())
        collected = time.perf_counter()
        metrics = learner._learn(learner._prepare(rollout, trusted=True), Span.of(rollout))
        self._account(time.perf_counter() - start, actor._env_seconds - waited, time.perf_counter() - collected)
        yield Round(actor._tracker.add(arrivals_of(rollout.steps)), metrics)

    def _account(self, total: float, environment: float, learning: float) -> None:
        self.seconds["environment"] += environment
        self.seconds["acting"] += total - environment - learning
        self.seconds["learning"] += learning


def arrivals_of(steps: TimeStep) -> TimeStep:
    info = steps.info and {key: values[1:] for key, values in steps.info.items()}
    return TimeStep(None, steps.reward[1:], steps.first[1:], steps.terminated[1:], steps.truncated[1:], info=info)
