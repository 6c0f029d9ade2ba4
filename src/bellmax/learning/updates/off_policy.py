"""Learning from replay."""

from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from bellmax.agents.base import Metrics, OffPolicyAgent
from bellmax.agents.batches import Batch
from bellmax.compute import trees
from bellmax.compute.devices import spread
from bellmax.compute.keys import branch, next_key, split
from bellmax.compute.precision import in_32_bits
from bellmax.data.experience import Rollout
from bellmax.learning import pacing
from bellmax.learning.report import MEASURED, Report, vitals_of
from bellmax.learning.setup import Setup
from bellmax.learning.statistics import Statistics
from bellmax.learning.updates.base import Carry, LearnerState, Update
from bellmax.learning.wrappers import Stage
from bellmax.maths.schedules import Clock
from bellmax.policies.function import Exploration
from bellmax.replay.ring import Ring, RingState
from bellmax.replay.store import Inlet

VITALS_PERIOD = 64
"""The number of updates from replay between measurements of the policy's health."""


class ReplayUpdate(Update):
    agent: OffPolicyAgent
    critic_needs = 2_000

    def __init__(self, setup: Setup, carry: Carry | None = None) -> None:
        super().__init__(setup, carry)
        # Under `jit`, asking for its shapes and then running it trace it only once.
        self._draw_and_update = jax.jit(self._draw_and_update_once, inline=True)

    @cached_property
    def ring(self) -> Ring:
        """A replay whose windows are those that the agent learns from."""
        assert self.setup.replay is not None
        example = self.spec.inputs.blank_rollout(1, 1, self.carry)
        return Ring.holding(example, self.setup.replay, *window_of(self.agent), self.setup.whole_windows)

    def exploration(self, clock: Clock) -> Exploration:
        exploration = self.agent.exploration(clock)
        if exploration.epsilon is None:
            exploration = exploration._replace(epsilon=jnp.zeros(()))
        for wrapper in self._wrappers:
            exploration = wrapper.exploration(self._stage(clock), exploration)
        return exploration

    @in_32_bits
    def learn(
        self, state: LearnerState, inlet: Inlet | None, rollout: Rollout
    ) -> tuple[LearnerState, Inlet | None, Report]:
        kept, key = next_key(state.key)
        state = self.observed(state, self._stage(state.clock), rollout)
        statistics = self.taken_in(state, rollout)
        clipping = self._clipping(state.statistics, rollout)
        clock = state.clock.advanced(rollout.valid.sum())
        owed = pacing.earned(state.owed, state.clock, clock, self.agent.warmup_steps, self.agent.updates_per_step)
        state = state._replace(statistics=statistics, clock=clock, owed=owed, key=kept)
        metrics = {"updates": jnp.zeros(())}
        if inlet is not None:
            ring, tail = self.ring.add(inlet.ring, rollout, inlet.tail, inlet.continues)
            state, ring, metrics = self._updates(state, ring, state.owed[0], key)
            inlet = Inlet(ring, tail, jnp.ones_like(inlet.continues))
        state, report = self._conclude(state, metrics | clipping)
        return state, inlet, report

    @in_32_bits
    def taken_in(self, state: LearnerState, rollout: Rollout) -> Statistics:
        measured = self.measured(state.statistics, self._with_produced(state, rollout))
        return self._adopted(self._stage(state.clock), state.statistics, measured)

    @in_32_bits
    def observed_drawn(self, state: LearnerState, windows: Rollout) -> LearnerState:
        """Shows the phase a server's windows, since its rollouts never get here. Each step is drawn many times."""
        return self.observed(state, self._stage(state.clock), windows, 1 / (self._rate * windows.valid.size))

    @property
    def _rate(self) -> Any:
        rate: Any = self.agent.updates_per_step
        return rate.updates / rate.per if isinstance(rate, pacing.Pace) else rate

    def _stage(self, clock: Clock) -> Stage:
        """Estimates the run's updates. A run on a dataset has no warm-up, so at most half of the steps count as one."""
        planned = self._rate * jnp.maximum(clock.total - float(self.agent.warmup_steps), clock.total / 2)
        return Stage(self.agent, clock, planned, self.critic_needs)

    @in_32_bits
    def learn_stored(self, state: LearnerState, inlet: Inlet, count: Array) -> tuple[LearnerState, Inlet, Report]:
        """Does `count` updates without new experience."""
        kept, key = next_key(state.key)
        state, ring, metrics = self._updates(state._replace(key=kept), inlet.ring, count, key)
        state, report = self._conclude(state, metrics)
        return state, inlet._replace(ring=ring), report

    @in_32_bits
    def learn_drawn(self, state: LearnerState, windows: Rollout, weights: Array) -> tuple[LearnerState, Array, Report]:
        """Does one update on windows from a replay elsewhere. Returns their priorities too."""
        kept, key = next_key(state.key)
        state, priorities, metrics = self._update_on(state._replace(key=kept), windows, weights, key)
        state = state._replace(owed=pacing.paid(state.owed, 1))
        state, report = self._conclude(state, {"updates": jnp.ones(()), **metrics})
        return state, priorities, report

    def batch(self, statistics: Statistics, windows: Rollout, weights: Float[Array, " N"]) -> Batch:
        windows = statistics.balanced(spread(windows, axis=1))
        transitions = statistics.transitions(self.agent, windows)
        return Batch.of(windows, weights, self.spec, statistics.preprocessor, self.agent.batch_shape, transitions)

    def _updates(
        self, state: LearnerState, ring: RingState, wanted: Array, key: PRNGKeyArray
    ) -> tuple[LearnerState, RingState, Metrics]:
        count = jnp.where(self.ring.can_draw(ring), wanted, 0)

        def update(index: Array, carry: Any) -> Any:
            state, ring, sums = carry
            state, ring, metrics = self._draw_and_update(state, ring, branch(key, index))
            return state, ring, jax.tree.map(jnp.add, sums, metrics)

        sums = trees.zeros_like(jax.eval_shape(self._draw_and_update, state, ring, key)[2])
        state, ring, sums = jax.lax.fori_loop(0, count, update, (state, ring, sums))
        metrics = {"updates": count, **{name: total / jnp.maximum(count, 1) for name, total in sums.items()}}
        return state._replace(owed=pacing.paid(state.owed, count)), ring, metrics

    def _draw_and_update_once(
        self, state: LearnerState, ring: RingState, key: PRNGKeyArray
    ) -> tuple[LearnerState, RingState, Metrics]:
        keys = split(key)
        correction = state.clock.read(self.ring.replay.correction)
        drawn = self.ring.draw(ring, self.agent.batch_shape.sequences, correction, keys[0])
        state, priorities, metrics = self._update_on(state, drawn.rollout, drawn.weights, keys[1])
        return state, self.ring.reprioritize(ring, drawn.keys, priorities), metrics

    def _update_on(
        self, state: LearnerState, windows: Rollout, weights: Array, key: PRNGKeyArray
    ) -> tuple[LearnerState, Array, Metrics]:
        batch = self.batch(state.statistics, self._with_produced(state, windows), weights)
        state, metrics, errors = self._updated(state, self._stage(state.clock), batch, key)
        metrics = metrics | self._vitals_if_due(state, batch, key)  # Reading the old weights would cost a copy of them.
        clock = state.clock._replace(updates=state.clock.updates + 1)
        return state._replace(clock=clock), self.ring.priorities(errors, batch.valid), metrics

    def _vitals_if_due(self, state: LearnerState, batch: Batch, key: PRNGKeyArray) -> Metrics:
        measure = jax.jit(lambda: vitals_of(self.exploring(state), batch.inputs, batch.legal, batch.valid, key))
        nothing = trees.zeros_like(jax.eval_shape(measure))
        due = state.clock.updates % VITALS_PERIOD == 0
        return {**jax.lax.cond(due, measure, lambda: nothing), MEASURED: due.astype(jnp.float32)}


def window_of(agent: OffPolicyAgent) -> tuple[int, int]:
    """Returns the number of transitions in a replay item, and how many of them only fill the frames and burn in."""
    context = agent.network.frames - 1 + agent.batch_shape.burn_in
    return context + agent.batch_shape.length + agent.n_step - 1, context
