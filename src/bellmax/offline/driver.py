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
from bellmax.replay.store import same_transitions
from bellmax.settings.given import with_defaults
from bellmax.settings.schema import hints
from bellmax.storage.checkpoints import Checkpoint

ROUND = 50


def replay_holding(dataset: Dataset, agent: Agent, replay: Replay | None) -> Replay:
    if not isinstance(agent, OffPolicyAgent) or replay is None:
        raise BellmaxError(f"{type(agent).__name__} learns only from its own actions. For a dataset, use BC or CQL.")
    length, context = window_of(agent)
    needed = context + dataset.stream_rows
    if (replay.capacity or needed) < needed:
        raise BellmaxError(f"The dataset needs a replay of {needed:,} rows. Leave capacity out.")
    return with_defaults(replay, capacity=max(needed, length + 1))


class OfflineDriver(Driver):
    def __init__(self, dataset: Dataset, learner: LearnerEngine) -> None:
        super().__init__(learner, envs=None)
        self._dataset = dataset

    def advance(self, until: int) -> Iterator[Round]:
        start = time.perf_counter()
        reads_rewards = self.learner.steps == 0 and "gamma" in hints(type(self.learner.setup.agent))
        samples = {"reward": self._dataset.rewards()} if reads_rewards else {}
        metrics = self.learner.learn_stored(ROUND, steps=ROUND)
        self._seconds["learning"] += time.perf_counter() - start
        yield Round(samples, metrics)


def offline_driver(dataset: Dataset, learner: LearnerEngine, resumed: Checkpoint | None) -> OfflineDriver:
    store = learner.source.store
    assert store is not None
    learner.preload(dataset.rollouts())
    if resumed is not None:
        with resumed.part("learner", learner.kind) as snapshot:
            if not same_transitions(snapshot["replay"], store.snapshot()):
                raise BellmaxError(
                    f"{dataset.name} has changed since, and the run would go on with the old data. "
                    "Put that back, or start a new run from this one's policy with start_from."
                )
    return OfflineDriver(dataset, learner)
