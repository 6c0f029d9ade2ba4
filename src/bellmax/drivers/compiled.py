"""Drivers that put the same pure collecting and learning into fewer compiled calls."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bellmax.acting.actor import Actor
from bellmax.acting.steps import CollectorState, collect
from bellmax.agents.base import OFF_POLICY_ROUND
from bellmax.compute import trees
from bellmax.compute.packing import Packed, Packing
from bellmax.data import experience
from bellmax.data.experience import TimeStep
from bellmax.drivers.base import Driver, Round, TurnDriver, arrivals_of
from bellmax.envs.compiled.batch import CompiledEnvs
from bellmax.learning.learner import Learner
from bellmax.learning.updates import Report, Store
from bellmax.maths.schedules import split_count

MAX_ROUNDS, MAX_ROWS = 256, 2**18
"""Bounds on the record that one call of the compiled loop keeps."""
CALL_SECONDS = 0.5


class Progress(NamedTuple):
    state: Packed
    place: CollectorState
    fault: Any
    report: Report


class CompiledDriver(TurnDriver):
    """Does many rounds inside one compiled call. How many makes no difference to the result."""

    def __init__(self, actor: Actor, learner: Learner) -> None:
        super().__init__(actor, learner)
        assert self.collection.length is not None
        self.length = self.collection.length
        self.most = min(max(MAX_ROWS // (self.length * actor._envs.num_envs), 1), MAX_ROUNDS)
        self.rounds = 1
        self._round = jax.jit(self._collect_and_learn, inline=True)
        self._loop = learner._devices.jit(self._repeat, donate_argnums=0)

    def _collect_and_learn(
        self, packed: Packed, place: CollectorState, store: Store | None
    ) -> tuple[Progress, Any, TimeStep]:
        learning, packing, envs = self.learner._learning, self.learner._packing, self.actor._envs
        state = packing.unpack(packed)
        assert isinstance(envs, CompiledEnvs)
        place, rollout, fault = collect(learning.behaviour(state, exploring=True), envs, self.length, place)
        state, store, report = learning.learn(state, store, rollout)
        return Progress(packing.pack(state), place, fault, report), store, arrivals_of(rollout.steps)

    def _repeat(self, store: Store | None, state: Packed, place: CollectorState, until: Any, rounds: Any) -> Any:
        progress, _, arrivals = jax.eval_shape(self._round, state, place, store)
        record = jax.tree.map(lambda leaf: jnp.zeros((self.most, *leaf.shape), leaf.dtype), (arrivals, progress.report))
        opening = Progress(state, place, jnp.full(3, -1, jnp.int32), trees.zeros_like(progress.report))

        def going(carry: Any) -> Any:
            done, progress, *_ = carry
            healthy = (progress.fault[0] < 0) & (progress.report.values[-1] == 1)
            clock = self.learner._packing.unpack(progress.state).clock
            return (done == 0) | ((done < rounds) & healthy & ~clock.reached(until))

        def one_more(carry: Any) -> Any:
            done, progress, store, record = carry
            progress, store, arrivals = self._round(progress.state, progress.place, store)
            record = jax.tree.map(lambda table, row: table.at[done].set(row), record, (arrivals, progress.report))
            return done + 1, progress, store, record

        return jax.lax.while_loop(going, one_more, (jnp.int32(0), opening, store, record))

    def advance(self, until: int) -> Iterator[Round]:
        actor, learner, start = self.actor, self.learner, time.perf_counter()
        assert isinstance(actor._envs, CompiledEnvs)
        actor._meet(learner.collect_policy)
        store = learner._store(actor._span(0))
        arguments = (store, learner._packed, actor._place, split_count(until), np.int32(self.rounds))
        done, progress, store, record = self._loop(*arguments)
        done, (arrivals, reports) = int(done), jax.device_get(record)
        actor._envs.steps += (done - 1) * self.length
        actor._envs.account(progress.fault, self.length)
        steps = int((~arrivals.first[:done]).sum())
        learner._commit(progress.state, store, progress.report, actor._span(done * self.length), steps)
        actor._position += done * self.length
        actor._place, seconds = progress.place, time.perf_counter() - start
        self.rounds = min(max(int(done * CALL_SECONDS / seconds), 1), self.most)
        self.seconds["the compiled loop"] += seconds
        for index in range(done):
            yield Round(actor._tracker.add(arrivals[index]), Report(reports.names, reports.values[index]).read()[0])


class LockstepDriver(TurnDriver):
    """For learning after every single step. Putting such a rollout together on the host would cost as much as
    the update, so the learner's call does it, and the host accounts for many steps at once.
    """

    def __init__(self, actor: Actor, learner: Learner) -> None:
        super().__init__(actor, learner)
        self._steps = Packing(actor._envs.spec.blank_step((actor._envs.num_envs,)))
        self._learn = jax.jit(self._learn_from_step, donate_argnums=0)

    def _learn_from_step(self, store: Store, packed: Packed, before: Any, after: Any) -> tuple[Packed, Any, Report]:
        steps, records = jax.tree.map(lambda *rows: jnp.stack(rows), before, after)
        rollout, states = self.actor._stepper.assemble(self._steps.unpack(steps), records), self.learner._packing
        state, joined, report = self.learner._learning.learn(states.unpack(packed), store, rollout)
        return states.pack(state), joined, report

    def advance(self, until: int) -> Iterator[Round]:
        actor, learner, start = self.actor, self.learner, time.perf_counter()
        packed, store, span = learner._packed, learner._store(actor._span(0)), actor._span(0)
        reports, steps, learning = list[np.ndarray](), 0, 0.0
        with actor._stepping(learner.collect_policy) as stepper:
            row = (self._steps.pack_on_host(stepper.steps[-1]), stepper.records[-1])
            for _ in range(OFF_POLICY_ROUND):
                stepper.step(packed)
                stepped, step = time.perf_counter(), stepper.steps[-1]
                before, row = row, (self._steps.pack_on_host(step), stepper.records[-1])
                packed, store, report = self._learn(store, packed, before, row)
                reports.append(np.asarray(report.values))
                steps += len(step.first) - int(np.count_nonzero(step.first))
                learning += time.perf_counter() - stepped
                finite = reports[-1][-1]
                if not finite or learner.steps + steps >= until:
                    break
        metrics = learner._commit(packed, store, report.merged(reports), span._replace(length=len(reports)), steps)
        actor._position += len(reports)
        self._account(time.perf_counter() - start, stepper.env_seconds, learning)
        yield Round(actor._tracker.add(arrivals_of(experience.stack(stepper.steps))), metrics)


def driver_for(actor: Actor, learner: Learner) -> Driver:
    length = learner._learning.agent.collection(actor._envs.num_envs).length
    if length is None or learner._apart:  # A compiled loop needs a fixed length, and replay inside it.
        return TurnDriver(actor, learner)
    if isinstance(actor._envs, CompiledEnvs):
        return CompiledDriver(actor, learner)
    lockstep = length == 1 and learner._inside and learner._devices.count == 1
    return (LockstepDriver if lockstep else TurnDriver)(actor, learner)
