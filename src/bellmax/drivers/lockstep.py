"""Learning after every single step of Python environments."""

import functools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bellmax.acting.collectors import PythonCollector
from bellmax.acting.episodes import arrivals_of
from bellmax.acting.journal import entries_of
from bellmax.acting.stepper import RecordFormat, Stepper
from bellmax.agents.base import OFF_POLICY_ROUND
from bellmax.compute import trees
from bellmax.compute.packing import Packed, Packing
from bellmax.data import experience
from bellmax.drivers.base import Driver, Round
from bellmax.learning.engine import LearnerEngine, Transaction
from bellmax.learning.programs import Program, Programs
from bellmax.learning.report import Report

ONLY_ACT, LEARN_FIRST = np.int32(0), np.int32(1)


class Packings(NamedTuple):
    inlet: Packing
    step: Packing
    given: Packing
    """The packing of a call's input: two packed steps, each with its record, and whether to learn."""


def learn_and_choose(
    programs: Programs,
    record_format: RecordFormat,
    packings: Packings,
    inlet: Packed,
    packed: Packed,
    given: Packed,
    history: Any,
) -> Any:
    """Adds the transition between two steps, does the updates that are due, and acts on the later step.

    A round's first call only acts. It is the same program, so the result does not depend on where rounds begin.
    """
    before, after, learns = packings.given.unpack(given)
    steps, records = jax.tree.map(lambda *rows: jnp.stack(rows), before, after)
    rollout = record_format.rollout(packings.step.unpack(steps), records)

    @functools.partial(jax.jit, inline=True)
    def learn(inlet: Packed, packed: Packed) -> tuple[Packed, Packed, Report]:
        new_inlet, (packed, report) = programs.learn(packings.inlet.unpack(inlet), packed, rollout)
        return packings.inlet.pack(new_inlet), packed, report

    no_report = trees.zeros_like(learn.eval_shape(inlet, packed)[2])
    # A loop, since a branch would copy replay.
    inlet, packed, report = jax.lax.fori_loop(0, learns, lambda _, carry: learn(*carry[:2]), (inlet, packed, no_report))
    step = rollout.steps[1]
    policy = programs.exploring.rebuild(packed)
    choice = record_format.next(policy, after[1], history, (step.observation, step.mask, step.first))
    return inlet, (packed, (report, choice))


class LockstepDriver(Driver):
    """Makes one compiled call a step, since a call costs as much as a small update. Bookkeeping is once a round."""

    def __init__(self, collector: PythonCollector, learner: LearnerEngine) -> None:
        super().__init__(learner, collector.envs, actor=collector)
        self._collector = collector
        self._step_packing = Packing(learner.setup.spec.inputs.blank_step((collector.envs.num_envs,)))
        self._program: Program | None = None
        self._compiled_for: Programs | None = None

    def advance(self, until: int) -> Iterator[Round]:
        start = time.perf_counter()
        with self.learner.transaction(self._collector.span()) as transaction:
            with (
                transaction.packing_replay() as inlet_packing,
                self._collector.stepping(self.learner.collect_policy) as stepper,
            ):
                if self._compiled_for is not self.learner.programs:
                    self._program, self._compiled_for = self._compile(stepper, inlet_packing), self.learner.programs
                report, steps = self._steps(transaction, stepper, until - self.learner.steps)
            metrics = transaction.commit(report, len(stepper.steps) - 1, steps)
        self._seconds["environment"] += stepper.env_seconds
        self._seconds["learning"] += time.perf_counter() - start - stepper.env_seconds  # Acting is in the same call.
        entries = entries_of(stepper.rollout(), np) if self._collector.journal.is_on else None
        yield Round(self._collector.episodes_in(arrivals_of(experience.stack(stepper.steps)), entries), metrics)

    def _compile(self, stepper: Stepper, inlet_packing: Packing) -> Program:
        newest = self._newest(stepper)
        packings = Packings(inlet_packing, self._step_packing, Packing((newest, newest, ONLY_ACT)))
        self._pack = packings.given.packer()
        return self.learner.programs.compiled(learn_and_choose, stepper.format, packings, lent=True)

    def _newest(self, stepper: Stepper) -> tuple[Packed, Packed]:
        step = self.learner.setup.spec.joins.in_steps(stepper.steps[-1])
        return self._step_packing.pack_on_host(step), stepper.records[-1]

    def _steps(self, transaction: Transaction, stepper: Stepper, wanted: int) -> tuple[Report, int]:
        """Takes a round's steps, and returns their merged report and the number of real transitions."""
        assert self._program is not None
        reports: list[np.ndarray] = []
        steps = 0
        after = self._newest(stepper)
        _, choice = transaction.run(self._program, self._pack((after, after, ONLY_ACT)), stepper.history)
        for _ in range(OFF_POLICY_ROUND):
            stepper.carry_out(*choice)
            before, after = after, self._newest(stepper)
            report, choice = transaction.run(self._program, self._pack((before, after, LEARN_FIRST)), stepper.history)
            reports.append(np.asarray(report.values))
            first = stepper.steps[-1].first
            steps += len(first) - int(np.count_nonzero(first))
            if not Report(report.names, reports[-1]).goes_on or steps >= wanted:
                break
        return report.merged(reports), steps
