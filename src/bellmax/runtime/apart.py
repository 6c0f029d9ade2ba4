"""Learning from a replay outside the learner's compiled programs: in host memory, or on a server."""

import abc
from typing import Any, NamedTuple

import jax
import numpy as np

from bellmax.agents.base import OffPolicyAgent
from bellmax.errors import WaitError
from bellmax.experience import Rollout
from bellmax.packing import Packed, Packing
from bellmax.replay.buffer import ReplayBuffer
from bellmax.replay.config import Replay
from bellmax.replay.ring import Drawn
from bellmax.runtime.learning import Learning, Report
from bellmax.schedules import split_count
from bellmax.sharding import Devices


class News(NamedTuple):
    """What a server has measured of the rollouts that its learner never sees."""

    steps: int
    intake: list[np.ndarray]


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
            intake = jax.tree.unflatten(jax.tree.structure(state.intake), news[1])
            state = state._replace(intake=intake, clock=state.clock._replace(words=news[0]))
        state, priorities, report = self.learning.learn_drawn(state, windows, weights)
        return self.packing.pack(state), priorities, report

    def update(self, packed: Packed, count: int) -> tuple[Packed, Report]:
        agent, replay, reports = self.learning.agent, self.learning.replay, list[np.ndarray]()
        assert isinstance(agent, OffPolicyAgent) and replay is not None
        correction = float(self.packing.unpack(packed).clock.read(replay.correction)) if replay.prioritized else 0.0
        for _ in range(count):
            try:
                (windows, keys, weights), news = self._draw(agent.batch_shape.sequences, correction)
            except WaitError:
                if not reports:
                    raise
                break  # The updates so far are kept, and the next call raises if the wait goes on.
            heard = news and (split_count(news.steps), news.intake)
            packed, priorities, report = self._update(packed, windows, weights, heard)
            reports.append(np.asarray(report.values))
            if not reports[-1][-1]:
                break
            if replay.prioritized:
                self.source.update_priorities(keys, np.asarray(priorities))
        return packed, report.merged(reports)

    def _draw(self, count: int, correction: float) -> tuple[Drawn, News | None]:
        if isinstance(self.source, ServedReplay):
            return self.source._draw(count, correction)
        return jax.device_get(self.source.sample(count, correction=correction)), None
