"""Feeding a learner from a dataset. A step is then one update."""

import time
from collections.abc import Iterator

from bellmax.agents.base import Agent, OffPolicyAgent
from bellmax.drivers.base import Driver, Round
from bellmax.errors import BellmaxError
from bellmax.learning.engine import LearnerEngine
from bellmax.learning.updates import window_of
from bellmax.offline.dataset import Dataset
from bellmax.replay.config import Replay
from bellmax.settings.given import with_given

ROUND = 50


def replay_holding(dataset: Dataset, agent: Agent, replay: Replay | None) -> Replay:
    if not isinstance(agent, OffPolicyAgent) or replay is None:
        raise BellmaxError(f"{type(agent).__name__} learns only from its own actions. For a dataset, use BC or CQL.")
    needed = dataset.capacity(window_of(agent)[0])
    if (replay.capacity or needed) < needed:
        raise BellmaxError(f"The dataset needs a replay of {needed:,} rows. Leave capacity out.")
    return with_given(replay, capacity=needed)


class OfflineDriver(Driver):
    def advance(self, until: int) -> Iterator[Round]:
        start = time.perf_counter()
        metrics = self.learner.learn_stored(ROUND, steps=ROUND)
        self._seconds["learning"] += time.perf_counter() - start
        yield Round({}, metrics)


def offline_driver(dataset: Dataset, learner: LearnerEngine) -> OfflineDriver:
    store = learner.source.store
    assert store is not None
    learner.preload(dataset.rollouts(store.ring.window - 1))
    return OfflineDriver(learner)
