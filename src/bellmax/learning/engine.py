"""The owner of a learner's state."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import jax
import numpy as np

from bellmax.agents import optimizers
from bellmax.compute.devices import Devices
from bellmax.compute.keys import seed_key
from bellmax.compute.packing import Packed, Packing
from bellmax.compute.precision import in_32_bits
from bellmax.data import spaces
from bellmax.data.experience import Rollout, Span, blank_carry
from bellmax.errors import BellmaxError, DivergenceError, warn
from bellmax.learning import footprint, warm_start
from bellmax.learning.programs import Program, Programs, Values, programs_for
from bellmax.learning.report import Report
from bellmax.learning.setup import Setup
from bellmax.learning.sources import Server, source_for
from bellmax.learning.statistics import SENTINEL, Statistics
from bellmax.learning.updates import update_for
from bellmax.learning.updates.base import LearnerState
from bellmax.maths.schedules import Clock
from bellmax.policies.engine import PolicyEngine
from bellmax.policies.function import PolicyFunction
from bellmax.replay.store import Inlet, Loan
from bellmax.settings.schema import hints
from bellmax.storage.checkpoints import Snapshot
from bellmax.storage.names import fill, named_arrays

REMEDIES_FOR_NAN = ("learning_rate", "max_grad_norm", "normalize_observations", "normalize_rewards", "reward_scale")
STALE = 1e-6
"""The mean squared change in log-probability that counts as stale: far above rounding, far below one update's."""


class Transaction:
    """Compiled calls on a learner's state, which count only once they are committed and found finite."""

    def __init__(self, packed: Packed, loan: Loan, accept: Callable[[Packed, Report, int], dict[str, float]]) -> None:
        self.packed = packed
        self._loan = loan
        self._accept = accept
        self.packing_replay = loan.packed

    def run(self, program: Program, *arguments: Any) -> Any:
        self.packed, result = self._loan.run(program, self.packed, *arguments)
        return result

    def commit(self, report: Report, rows: int, steps: int) -> dict[str, float]:
        """Commits calls that took in `rows` of each stream and `steps` real transitions. Returns the metrics."""
        self._loan.rows = rows
        return self._accept(self.packed, report, steps)


class LearnerEngine:
    """Holds a learner's state and runs its updates. `total` is the length of the run, which schedules span."""

    kind = "learner"

    def __init__(
        self,
        setup: Setup,
        seed: int = 0,
        total: int | None = None,
        devices: int | Literal["all"] = 1,
        server: Server | None = None,
    ) -> None:
        self.total = total
        self.devices = Devices(devices)
        values = self._set_up(setup)
        self.steps = 0
        self.rule: Any = None
        """What `Task.with_rule` gives to each greedy policy."""
        self._packed = self.devices.everywhere(
            self.programs.fresh(values, seed_key(seed, "learner"), Clock.at(0, total))
        )
        self.source = source_for(self.update, self.devices, seed, server)
        self._greedy: tuple[Packed, PolicyEngine] | None = None
        self._warns_of_staleness = not setup.spec.task.has_stale_steps

    def _set_up(self, setup: Setup) -> Values:
        """Adopts a setup with its programs, and returns its hyperparameters."""
        self.setup = setup
        self.programs, values = programs_for(setup, self.devices)
        self.update = update_for(setup, self.programs.carry)
        self._learning: dict[tuple[int, ...], tuple[Packing, Program]] = {}
        footprint.require_room_for_learner(self.update, self.programs.shapes, self.devices)
        return values

    @property
    def state(self) -> LearnerState:
        return self.programs.state_in(self.devices.first(self._packed))

    @property
    def policy(self) -> PolicyEngine:
        """The greedy policy. It is the same object until the state changes, so that it warns of an input only once."""
        if self._greedy is None or self._greedy[0] is not self._packed:
            state = self.state
            function = self.update.greedy(state)
            critic = self.update.critic(state, function.model)
            function = dataclasses.replace(function, critic=critic, code_version=self.programs.code_version)
            self._greedy = self._packed, PolicyEngine.of(self.setup.spec.task.with_rule(function, self.rule))
        return self._greedy[1]

    @property
    def collect_policy(self) -> PolicyEngine:
        return PolicyEngine(self.devices.first(self._packed), self.programs.exploring)

    @contextlib.contextmanager
    def transaction(self, span: Span) -> Iterator[Transaction]:
        """Opens a transaction for programs that take in the next rows of these streams."""
        with self.source.lend(span) as loan:
            yield Transaction(self._packed, loan, self._accept)

    def learn(self, rollout: Rollout, trusted: bool = False) -> dict[str, float]:
        prepared = self.update.prepare(rollout, trusted)
        if not trusted and prepared.log_prob is not None:
            self._warn_if_stale(prepared)
        span = Span.of(rollout)
        first = prepared.steps.first
        if first.shape not in self._learning:
            footprint.require_room_for_rollout(self.update, prepared, self.devices)
            action = spaces.zeros(self.setup.spec.action, prepared.valid.shape)  # in storage dtypes
            packing = Packing(dataclasses.replace(prepared, action=action))
            self._learning[first.shape] = packing, self.programs.compiled(_learn, packing, lent=True)
        packing, program = self._learning[first.shape]
        with self.transaction(span) as transaction:
            report = transaction.run(program, packing.pack_on_host(prepared))
            metrics = transaction.commit(report, span.length, first[1:].size - int(np.count_nonzero(first[1:])))
        if self.source.receive(prepared, span) and (owed := int(self.state.owed[0])):
            return self.learn_stored(owed)
        return metrics

    def _warn_if_stale(self, prepared: Rollout) -> None:
        if self._warns_of_staleness and self.programs.compiled(_staleness)(self._packed, prepared) > STALE:
            self._warns_of_staleness = False
            warn(
                f"{type(self.setup.agent).__name__} is on-policy, but this rollout comes from an earlier or another "
                "policy, which biases what it learns. Collect each rollout with a fresh learner.collect_policy. "
                "To use several actors in step, pass train actors=."
            )

    def learn_stored(self, count: int, steps: int = 0) -> dict[str, float]:
        """Does `count` updates without new experience, and then advances the clock by `steps`."""
        packed, report = self.source.updates(self.programs, self._packed, count)
        if steps:
            packed = self.programs.compiled(_tick)(packed, np.int32(steps))
        metrics = self._accept(packed, report, self.programs.state_in(packed).clock.steps - self.steps)
        if not metrics["updates"]:
            raise BellmaxError("Replay holds nothing to learn from yet. Call learner.learn(rollout) first.")
        return metrics

    def preload(self, rollouts: Iterable[Rollout]) -> None:
        """Measures checked rollouts and stores them in any replay. It neither counts their steps nor learns."""
        store = self.source.store
        statistics = self.state.statistics
        for rollout in rollouts:
            carry = blank_carry(self.update.carry, *rollout.steps.first.shape)
            extras = self.setup.spec.extras(rollout.valid.shape, rollout.extras)
            stored = self.update.joined(Rollout(rollout.steps, rollout.action, carry=carry, extras=extras))
            if store is not None:
                store.add(stored, Span.of(rollout))
            statistics = self.programs.compiled(_measure)(self._packed, statistics, stored)
        self.load(self.state._replace(statistics=statistics))

    def tick(self, steps: int) -> None:
        """Counts steps that earn no updates."""
        self._packed = self.programs.compiled(_tick)(self._packed, np.int32(steps))
        self.steps += steps

    def store_synthetic(self, rollout: Rollout) -> None:
        """Adds synthetic experience to replay. Its transitions do not count as steps, and earn no updates."""
        assert self.source.store is not None
        stored = self.update.prepare(rollout, trusted=True)
        self.source.store.add(stored, Span.of(rollout))
        self._packed = self.programs.compiled(_measure_synthetic)(self._packed, stored)

    def start_from(self, source: PolicyFunction) -> None:
        self.load(warm_start.state_from(source, self.update, self.state))

    def steer(self, wrapper: str, own: Any) -> None:
        """Replaces the state of the wrapper that has this name."""
        state = self.state
        self.load(state._replace(wrappers=state.wrappers | {wrapper: own}))

    def load(self, state: LearnerState) -> None:
        self._packed = self.devices.everywhere(self.programs.with_state(self._packed, state))
        self.steps = state.clock.steps

    def _accept(self, packed: Packed, report: Report, steps: int) -> dict[str, float]:
        report = Report(report.names, np.asarray(report.values))
        metrics, finite = report.read()
        if not finite:
            raise self._divergence(self.programs.state_in(packed), metrics, self.steps + steps)
        self._packed = packed
        self.steps += steps
        if not report.goes_on:
            self._begin_next_phase()
        return metrics

    def _begin_next_phase(self) -> None:
        phase, state = self.setup.phase, self.state
        assert phase is not None
        name, changes = phase.successor(state.wrappers[phase.name], self.setup.agent, state.clock)
        if name != self.setup.phase_name:
            self._set_up(self.setup.in_phase(name))
        # Models hold the spec, whose fields depend on the phase, so the arrays move to a tree of the new form.
        shapes = self.programs.shapes
        agent = jax.tree.unflatten(jax.tree.structure(shapes.agent), jax.tree.leaves(state.agent))
        own = self.update.fresh_wrappers(agent)[phase.name]._replace(**changes)
        arrays = jax.tree.leaves(state._replace(wrappers=state.wrappers | {phase.name: own}))
        self.load(jax.tree.unflatten(jax.tree.structure(shapes), arrays))

    def _divergence(self, state: LearnerState, metrics: dict[str, float], step: int) -> BellmaxError:
        for leaf, ends in state.statistics.extremes():
            if not (sound := np.abs(ends) < SENTINEL).all():
                name = leaf.name_at(int(np.argwhere(~sound)[0, 1]))
                return BellmaxError(
                    f"By step {step:,}, {name} has reached {np.asarray(ends)[~sound][0]:.3g}, which would drown every "
                    "other value. Where it stands for something missing or forbidden, use a number near the usual "
                    "ones, with a flag beside it or an action mask. For rewards there is also reward_clip."
                )
        arrays = named_arrays({"agent": optimizers.by_weight(state.agent), "normalizer": state.statistics})
        values: dict[str, Any] = {**metrics, **arrays}
        names = [name for name, value in values.items() if not np.isfinite(value).all()]
        remedies = [name for name in REMEDIES_FOR_NAN if name in hints(type(self.setup.agent))]
        return DivergenceError(
            f"Learning gave NaN or infinity at step {step:,}, in {', '.join(names[:3])}. "
            f"The weights remain those of step {self.steps:,}. Look at the settings {', '.join(remedies)}."
        )

    def snapshot(self) -> Snapshot:
        store = self.source.store
        state = named_arrays(optimizers.by_weight(self.state))
        return self.setup.description() | {"state": state, "replay": None if store is None else store.snapshot()}

    def is_set_up_like(self, snapshot: Snapshot) -> bool:
        store, saved = self.source.store, snapshot["replay"]
        if store is not None and saved is not None and saved["settings"] != store.ring.description():
            return False
        return all(snapshot[key] == value for key, value in self.setup.description().items())

    def restore(self, snapshot: Snapshot) -> None:
        """Restores a snapshot. The engine must have been made with the setup that `Setup.saved_in` gives for it."""
        current = self.state
        state = optimizers.from_by_weight(fill(optimizers.by_weight(current), snapshot["state"]), current)
        if self.source.store is not None:
            if snapshot["replay"] is None:
                raise BellmaxError("Its replay was on a server. Pass the learner that server's client as replay=.")
            self.source.store.restore(snapshot["replay"])
        self.load(state._replace(clock=state.clock._replace(total=current.clock.total)))


def _learn(programs: Programs, packing: Packing, inlet: Inlet | None, packed: Packed, rollout: Packed) -> Any:
    return programs.learn(inlet, packed, packing.unpack(rollout))


def _staleness(programs: Programs, packed: Packed, prepared: Rollout) -> Any:
    update, state = programs.opened(packed)
    return update.staleness(state, prepared)


def _measure(programs: Programs, packed: Packed, statistics: Statistics, rollout: Rollout) -> Any:
    update, _ = programs.opened(packed)
    return update.measured(statistics, rollout)


def _measure_synthetic(programs: Programs, packed: Packed, rollout: Rollout) -> Packed:
    update, state = programs.opened(packed)
    # The lengths of synthetic episodes say nothing about those of the task.
    statistics = dataclasses.replace(update.taken_in(state, rollout), tally=state.statistics.tally)
    return programs.with_state(packed, state._replace(statistics=statistics))


@in_32_bits
def _tick(programs: Programs, packed: Packed, steps: Any) -> Packed:
    state = programs.state_in(packed)
    return programs.with_state(packed, state._replace(clock=state.clock.advanced(steps)))
