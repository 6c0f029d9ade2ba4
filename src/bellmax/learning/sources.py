"""Where a learner's replay is: nowhere, on its device, in host memory, or on a server."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from bellmax.compute import trees
from bellmax.compute.devices import Devices
from bellmax.compute.packing import Packed
from bellmax.compute.precision import in_32_bits
from bellmax.data.experience import Rollout, Span
from bellmax.errors import BellmaxError, WaitError
from bellmax.learning.programs import Programs
from bellmax.learning.report import Report
from bellmax.learning.setup import Setup
from bellmax.learning.statistics import Statistics
from bellmax.learning.updates import update_for
from bellmax.learning.updates.base import Update
from bellmax.learning.updates.off_policy import ReplayUpdate, window_of
from bellmax.maths.schedules import split_count
from bellmax.replay.ring import Drawn
from bellmax.replay.store import Inlet, Loan, ReplayStore
from bellmax.settings.tables import differences, to_table

BATCHES_AT_ONCE = 16
"""The most batches drawn in one call, which costs as much as many small updates. Priorities lag by up to this."""


class ServerProgress(NamedTuple):
    """What a server has measured of the rollouts that its learner never sees."""

    steps: int
    statistics: list[np.ndarray]


TracedProgress = tuple[Any, Statistics]
"""The server's step count and normalizer statistics, as a compiled call takes them."""


class Server(NamedTuple):
    """A replay server, as a learner sees it."""

    name: str
    setup: Setup
    draw: Callable[[int, float], tuple[Drawn, ServerProgress]]
    reprioritize: Callable[[np.ndarray, np.ndarray], None]


class BatchSource:
    """Runs updates from replay and returns new states, without changing the learner's. This base has no replay."""

    fuses: ClassVar[bool] = True
    """Whether all the updates that a rollout earns happen inside the call that takes it in."""
    store: ReplayStore | None = None

    def lend(self, span: Span) -> contextlib.AbstractContextManager[Loan]:
        """Lends replay to a compiled call that adds to these streams."""
        return contextlib.nullcontext(Loan(None))

    def receive(self, rollout: Rollout, span: Span) -> bool:
        """Takes a rollout after the compiled call. Returns whether the caller must now ask for the updates due."""
        return False

    def updates(self, programs: Programs, packed: Packed, count: int) -> tuple[Packed, Report]:
        raise BellmaxError("An on-policy agent has no replay. Call learner.learn(rollout).")


class DeviceSource(BatchSource):
    """Batches are drawn inside the learner's compiled programs."""

    store: ReplayStore

    def __init__(self, update: ReplayUpdate, devices: Devices, seed: int) -> None:
        self.store = ReplayStore(update.ring, update.spec.inputs, update.carry, seed, devices.placement)

    def lend(self, span: Span) -> contextlib.AbstractContextManager[Loan]:
        return self.store.lend(span)

    def updates(self, programs: Programs, packed: Packed, count: int) -> tuple[Packed, Report]:
        with self.store.lend() as loan:
            packed, report = loan.run(programs.compiled(_learn_stored, lent=True), packed, np.int32(count))
        return packed, report


class DistantSource(BatchSource, abc.ABC):
    """Batches are drawn elsewhere, and enter the same update as arguments."""

    fuses = False

    def __init__(self, update: ReplayUpdate, reprioritize: Callable[[Any, Any], None]) -> None:
        self._update = update
        self._reprioritize = reprioritize

    @abc.abstractmethod
    def _draw(self, count: int, correction: float) -> tuple[Drawn, TracedProgress | None]: ...

    @in_32_bits
    def updates(self, programs: Programs, packed: Packed, count: int) -> tuple[Packed, Report]:
        replay = self._update.ring.replay
        size = self._update.agent.batch_shape.sequences
        correction = float(programs.state_in(packed).clock.read(replay.correction)) if replay.prioritized else 0.0
        learn = programs.compiled(_learn_drawn)
        reports: list[Report] = []
        while len(reports) < count and (not reports or reports[-1].finite):
            batches = min(count - len(reports), BATCHES_AT_ONCE)
            try:
                (windows, keys, weights), progress = self._draw(batches * size, correction)
            except WaitError:
                if not reports:
                    raise
                break  # The updates so far are kept, and the next call raises if the wait goes on.
            priorities = []
            for part in (slice(index * size, (index + 1) * size) for index in range(batches)):
                batch = trees.rows(windows, (slice(None), part))
                packed, own, report = learn(packed, batch, weights[part] / weights[part].max(), progress)
                reports.append(report)
                priorities.append(own)
            if replay.prioritized and reports[-1].finite:
                self._reprioritize(np.asarray(keys), np.concatenate(priorities))
        return packed, reports[0].merged([np.asarray(report.values) for report in reports])


class HostSource(DistantSource):
    store: ReplayStore

    def __init__(self, update: ReplayUpdate, seed: int) -> None:
        self.store = ReplayStore(update.ring, update.spec.inputs, update.carry, seed)
        super().__init__(update, self.store.reprioritize)

    def receive(self, rollout: Rollout, span: Span) -> bool:
        self.store.add(rollout, span)
        return self.store.can_draw()

    def _draw(self, count: int, correction: float) -> tuple[Drawn, None]:
        return jax.device_get(self.store.draw(count, correction)), None


class ServerSource(DistantSource):
    def __init__(self, update: ReplayUpdate, server: Server) -> None:
        super().__init__(update, server.reprioritize)
        theirs, own = (_held_by_server(each, update.setup) for each in (server.setup, update.setup))
        if found := differences(theirs, own):
            raise BellmaxError(f"The table {server.name!r} was made for another agent: {'; '.join(found)}.")
        self._server = server
        self._measured = jax.tree.structure(jax.eval_shape(update_for(server.setup).fresh_statistics))

    def lend(self, span: Span) -> contextlib.AbstractContextManager[Loan]:
        raise BellmaxError("This learner's replay is on a server. Add rollouts there, and call learner.update().")

    def _draw(self, count: int, correction: float) -> tuple[Drawn, TracedProgress]:
        drawn, progress = self._server.draw(count, correction)
        return drawn, (split_count(progress.steps), jax.tree.unflatten(self._measured, progress.statistics))


def _learn_stored(programs: Programs, inlet: Inlet, packed: Packed, count: Any) -> tuple[Inlet, tuple[Packed, Report]]:
    update, state = programs.opened(packed)
    state, inlet, report = update.learn_stored(state, inlet, count)
    return inlet, (programs.with_state(packed, state), report)


def _learn_drawn(
    programs: Programs, packed: Packed, windows: Rollout, weights: Any, progress: TracedProgress | None
) -> tuple[Packed, Any, Report]:
    update, state = programs.opened(packed)
    if progress is not None:
        words, theirs = progress
        statistics = _with_own_inputs(theirs, state.statistics) if update.setup.warm_start else theirs
        state = state._replace(statistics=statistics, clock=state.clock._replace(words=words))
        state = update.observed_drawn(state, windows)
    state, priorities, report = update.learn_drawn(state, windows, weights)
    return programs.with_state(packed, state), priorities, report


def _with_own_inputs(theirs: Statistics, own: Statistics) -> Statistics:
    """Takes the server's statistics, but a warm-started policy keeps its own scale of the inputs."""
    returns = theirs if own.reward_normalizer else own
    return dataclasses.replace(
        own, return_moments=returns.return_moments, running_returns=returns.running_returns, tally=theirs.tally
    )


def _held_by_server(setup: Setup, learner: Setup) -> dict[str, Any]:
    """Returns the settings on which a server's windows and statistics depend."""
    agent: Any = setup.agent
    memory = to_table(agent.network.memory), agent.network.memory_size if agent.network.memory else None
    returns = (agent.gamma, agent.reward_clip, to_table(setup.normalization.reward))
    return {
        "window": window_of(agent),
        "memory": memory,
        "fit_gamma": agent.fit_gamma and to_table(setup.normalization.horizon),
        "normalizers": None if learner.warm_start else to_table(setup.normalization.observation),
        "gamma, reward_clip and the normalizer of rewards": returns if learner.normalization.reward else None,
    }


def source_for(update: Update, devices: Devices, seed: int, server: Server | None) -> BatchSource:
    if not isinstance(update, ReplayUpdate):
        return BatchSource()
    if server is not None:
        return ServerSource(update, server)
    if update.ring.replay.host:
        return HostSource(update, seed)
    return DeviceSource(update, devices, seed)
