"""Collecting and learning in turn, each as calls of its own."""

import time
from collections.abc import Iterator

from bellmax.acting.collectors import Collector
from bellmax.acting.episodes import arrivals_of
from bellmax.acting.hindsight import Hindsight
from bellmax.data import experience
from bellmax.drivers.base import Driver, Round
from bellmax.learning.engine import LearnerEngine


class TurnDriver(Driver):
    def __init__(self, collector: Collector, learner: LearnerEngine, hindsight: Hindsight | None = None) -> None:
        super().__init__(learner, collector.envs, actor=collector, **({"hindsight": hindsight} if hindsight else {}))
        self._collector = collector
        self._hindsight = hindsight
        self._collection = learner.setup.agent.collection(collector.columns)

    def advance(self, until: int) -> Iterator[Round]:
        collector = self._collector
        start = time.perf_counter()
        waited = collector.env_seconds
        rollout = collector.run(self.learner.collect_policy, self._collection._replace(budget=self.budget))
        collected = time.perf_counter()
        for relabelled in self._hindsight.relabelled(rollout) if self._hindsight else ():
            self.learner.store_relabelled(relabelled)
        metrics = self.learner.learn(experience.padded(rollout, self._collection.length), trusted=True)
        in_envs = collector.env_seconds - waited
        self._seconds["environment"] += in_envs
        self._seconds["acting"] += collected - start - in_envs
        self._seconds["learning"] += time.perf_counter() - collected
        yield Round(collector.episodes_in(arrivals_of(rollout.steps)), metrics)
