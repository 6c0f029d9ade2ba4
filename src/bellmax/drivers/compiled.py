"""Runs many rounds of collecting and learning in one compiled call. Their number does not change the result."""

import functools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from bellmax.acting.collectors import PureCollector
from bellmax.acting.episodes import arrivals_of
from bellmax.acting.journal import Entries, entries_of
from bellmax.acting.steps import CollectorState
from bellmax.compute import trees
from bellmax.compute.packing import Packed
from bellmax.data.experience import TimeStep
from bellmax.drivers.base import Driver, Round
from bellmax.learning.engine import LearnerEngine
from bellmax.learning.programs import Programs
from bellmax.learning.report import Report
from bellmax.maths.schedules import split_count
from bellmax.replay.store import Inlet

# These limit the memory for the steps and reports that one call records.
MAX_ROUNDS = 256
MAX_ROWS = 2**18
CALL_SECONDS = 0.5


class LoopState(NamedTuple):
    """The state of the compiled loop after a round."""

    packed: Packed
    collector: CollectorState
    fault: Int[Array, "3"]
    report: Report


class CompiledDriver(Driver):
    def __init__(self, collector: PureCollector, learner: LearnerEngine, length: int) -> None:
        super().__init__(learner, collector.envs, actor=collector)
        self._collector = collector
        self._length = length
        self._max_rounds = min(max(MAX_ROWS // (length * collector.columns), 1), MAX_ROUNDS)
        self._rounds = 1
        self._records_actions = collector.journal.is_on  # A resumed run decides alike, and so has the same program.
        self._loop_of = functools.cache(lambda programs: programs.compile(self._repeat, lent=True, has_users_code=True))

    def _collect_and_learn(
        self, programs: Programs, inlet: Inlet | None, packed: Packed, state: CollectorState
    ) -> tuple[Inlet | None, LoopState, tuple[TimeStep, Entries | None]]:
        policy = programs.exploring.rebuild(packed)
        state, rollout, fault = self._collector.collect_purely(policy, self._length, state)
        inlet, (packed, report) = programs.learn(inlet, packed, rollout)
        entries = entries_of(rollout, jnp) if self._records_actions else None
        return inlet, LoopState(packed, state, fault, report), (arrivals_of(rollout.steps), entries)

    def _repeat(
        self, programs: Programs, inlet: Inlet | None, packed: Packed, state: CollectorState, until: Any, rounds: Any
    ) -> Any:
        one_round = jax.jit(functools.partial(self._collect_and_learn, programs), inline=True)
        _, shapes, arrivals = jax.eval_shape(one_round, inlet, packed, state)
        row_shapes = (arrivals, shapes.report)
        record = jax.tree.map(lambda leaf: jnp.zeros((self._max_rounds, *leaf.shape), leaf.dtype), row_shapes)
        opening = LoopState(packed, state, jnp.full(3, -1, jnp.int32), trees.zeros_like(shapes.report))

        def continues(carry: Any) -> Any:
            done, loop, *_ = carry
            healthy = (loop.fault[0] < 0) & loop.report.goes_on
            reached = programs.state_in(loop.packed).clock.reached(until)
            return (done == 0) | ((done < rounds) & healthy & ~reached)

        def one_more(carry: Any) -> Any:
            done, loop, inlet, record = carry
            inlet, loop, arrivals = one_round(inlet, loop.packed, loop.collector)
            record = jax.tree.map(lambda table, row: table.at[done].set(row), record, (arrivals, loop.report))
            return done + 1, loop, inlet, record

        done, loop, inlet, record = jax.lax.while_loop(continues, one_more, (jnp.int32(0), opening, inlet, record))
        row = loop.fault[0]
        fault = loop.fault.at[0].set(jnp.where(row < 0, row, row + (done - 1) * self._length))
        return inlet, (loop.packed, (done, loop.collector, fault, loop.report, record))

    def advance(self, until: int) -> Iterator[Round]:
        start = time.perf_counter()
        state = self._collector.state_for(self.learner.collect_policy)._replace(budget=np.int32(self.budget))
        with self.learner.transaction(self._collector.span()) as transaction:
            loop = self._loop_of(self.learner.programs)
            results = transaction.run(loop, state, split_count(until), np.int32(self._rounds))
            done, state, fault, report, record = results
            done = int(done)
            (arrivals, entries), reports = jax.device_get(record)
            self._collector.advance(state, fault, done * self._length)
            transaction.commit(report, done * self._length, int((~arrivals.first[:done]).sum()))
        seconds = time.perf_counter() - start
        self._rounds = min(max(int(done * CALL_SECONDS / seconds), 1), self._max_rounds)
        self._seconds["the compiled loop"] += seconds
        for index in range(done):
            metrics, _ = Report(reports.names, reports.values[index]).read()
            own = trees.rows(entries, index) if self._collector.journal.is_on else None
            yield Round(self._collector.episodes_in(arrivals[index], own), metrics)
