"""Learning from a replay outside the learner's compiled programs: in host memory, or on a server."""

import abc
from typing import Any, NamedTuple

import jax
import numpy as np

from bellmax.agents.base import OffPolicyAgent
from bellmax.compute import trees
from bellmax.compute.devices import Devices
from bellmax.compute.packing import Packed, Packing
from bellmax.data.experience import Rollout
from bellmax.errors import WaitError
from bellmax.learning.updates import Learning, Report
from bellmax.maths.schedules import split_count
from bellmax.replay.buffer import ReplayBuffer
from bellmax.replay.config import Replay
from bellmax.replay.ring import Drawn

BATCHES_AT_ONCE = 16
"""A call to a server costs as much as many small updates. Priorities are at most this many updates late."""


class News(NamedTuple):
    """What a server has measured of the rollouts that its learner never sees."""

    steps: int
    statistics: list[np.ndarray]


class ServedReplay(abc.ABC):
    @abc.abstractmethod
    def _replay_for(self, learning: Learning) -> Replay:
        """The server's settings. It refuses a learner for which it was not made."""

    @abc.abstractmethod
    def _draw(self, count: int, correction: float | None) -> tuple[Drawn, News | None]: ...

    @abc.abstractmethod
    def update_priorities(self, keys: Any, priorities: Any) -> None: ...


class ReplayApart:
    def __init__(
        self, source: ReplayBuffer | ServedReplay, learning: Learning, packing: Packing, devices: Devices
    ) -> None:
        self.source, self.learning, self.packing = source, learning, packing
        self._update = devices.jit(self._update_packed)

    def _update_packed(self, packed: Packed, windows: Rollout, weights: Any, news: Any) -> Any:
        state = self.packing.unpack(packed)
        if news is not None:
            statistics = jax.tree.unflatten(jax.tree.structure(state.statistics), news[1])
            state = state._replace(statistics=statistics, clock=state.clock._replace(words=news[0]))
        state, priorities, report = self.learning.learn_drawn(state, windows, weights)
        return self.packing.pack(state), priorities, report

    def update(self, packed: Packed, count: int) -> tuple[Packed, Report]:
        agent, replay, reports = self.learning.agent, self.learning.replay, list[Report]()
        assert isinstance(agent, OffPolicyAgent) and replay is not None
        correction = float(self.packing.unpack(packed).clock.read(replay.correction)) if replay.prioritized else 0.0
        size = agent.batch_shape.sequences
        while len(reports) < count and (not reports or reports[-1].finite):
            batches = min(count - len(reports), BATCHES_AT_ONCE)
            try:
                (windows, keys, weights), news = self._draw(batches * size, correction)
            except WaitError:
                if not reports:
                    raise
                break  # The updates so far are kept, and the next call raises if the wait goes on.
            heard, priorities = news and (split_count(news.steps), news.statistics), []
            for part in (slice(index * size, (index + 1) * size) for index in range(batches)):
                batch = trees.rows(windows, (slice(None), part)), weights[part] / weights[part].max()
                packed, own, report = self._update(packed, *batch, heard)
                reports.append(report)
                priorities.append(own)
            if replay.prioritized and reports[-1].finite:
                self.source.update_priorities(keys, np.concatenate(priorities))
        return packed, reports[0].merged([np.asarray(report.values) for report in reports])

    def _draw(self, count: int, correction: float) -> tuple[Drawn, News | None]:
        if isinstance(self.source, ServedReplay):
            return self.source._draw(count, correction)
        return jax.device_get(self.source.sample(count, correction=correction)), None
