"""Learning as pure functions, in one class for on-policy agents and one for agents with replay."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from bellmax.agents.base import Agent, Metrics, OffPolicyAgent, RolloutAgent
from bellmax.agents.batches import Batch, Trajectories
from bellmax.compute import trees
from bellmax.compute.devices import spread
from bellmax.compute.keys import KeyData, branch, next_key, seed_key, split
from bellmax.compute.precision import in_32_bits
from bellmax.data import checks, experience, spaces
from bellmax.data.experience import Rollout
from bellmax.data.fields import filled_fields
from bellmax.data.naming import stored_as
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.learning import pacing
from bellmax.learning.report import MEASURED, Report, all_finite, vitals_of, vitals_of_trajectories
from bellmax.learning.setup import Setup, final_agent
from bellmax.learning.statistics import SENTINEL, Statistics
from bellmax.learning.wrappers import Learned, Stage, Step
from bellmax.maths.returns import masked_mean
from bellmax.maths.schedules import Clock, float_count
from bellmax.models.heads import Model
from bellmax.policies.function import Exploration, PolicyFunction
from bellmax.replay.ring import Ring, RingState
from bellmax.replay.store import Inlet
from bellmax.settings.schema import hints

MODULES_BRANCH = 2**31
"""The branch of the key for a user's modules. It is far from the branches that an agent takes of the same key."""
VITALS_PERIOD = 64
"""The number of updates from replay between measurements of the policy's health."""

Carry = dict[str, Any]
"""The shapes of one row of each trunk's recurrent state."""


@stored_as("agent", "statistics", "exploration", "clock", "owed", "key", "wrappers")
class LearnerState(NamedTuple):
    agent: Any
    statistics: Statistics
    exploration: Exploration
    clock: Clock
    owed: pacing.Owed
    key: KeyData
    wrappers: dict[str, Any]
    """The state of each wrapper of the update, by its name."""


class Update(abc.ABC):
    """Everything around an agent's own update. It holds no state."""

    critic_needs: ClassVar[int]
    """The number of updates that a fresh critic needs to become useful."""

    def __init__(self, setup: Setup, carry: Carry | None = None) -> None:
        self._carry = carry
        self.setup = setup
        self.agent: Agent = setup.agent
        self.spec = setup.spec
        self._wrappers = setup.wrappers

    @abc.abstractmethod
    def learn(
        self, state: LearnerState, inlet: Inlet | None, rollout: Rollout
    ) -> tuple[LearnerState, Inlet | None, Report]:
        """Takes in a rollout and does the updates that are due. Without an `inlet`, replay is elsewhere or absent."""

    @in_32_bits
    def init(self, key_data: KeyData, clock: Clock) -> LearnerState:
        kept, key = next_key(key_data)
        agent_state = self.agent.init(self.spec, key)
        wrappers = self.fresh_wrappers(agent_state)
        owed = pacing.nothing_owed()
        return LearnerState(agent_state, self.fresh_statistics(), self.exploration(clock), clock, owed, kept, wrappers)

    def fresh_wrappers(self, agent_state: Any) -> dict[str, Any]:
        return {wrapper.name: wrapper.init(self.agent.model(agent_state)) for wrapper in self._wrappers}

    @in_32_bits
    def fresh_statistics(self) -> Statistics:
        return Statistics.fresh(self.agent, self.spec, self.setup.normalization)

    def exploration(self, clock: Clock) -> Exploration:
        return self.agent.exploration(clock)

    def shapes(self, function: Callable[[LearnerState], Any]) -> Any:
        """Returns the shapes of `function`'s result on a fresh state, without computing anything."""
        return jax.eval_shape(lambda *start: function(self.init(*start)), seed_key(0, "shapes"), Clock.at(0))

    @cached_property
    def carry(self) -> Carry:
        if self.agent.network.memory is None:  # This spares tracing the networks.
            return {"policy": ()}
        return self._carry or self.carry_in(self.shapes(lambda state: state))

    def carry_in(self, shapes: LearnerState) -> Carry:
        if self.agent.network.memory is None:
            return self.carry
        return dict(jax.eval_shape(lambda state: trees.rows(self.exploring(state).blank_state(1).carry, 0), shapes))

    def measured(self, statistics: Statistics, rollout: Rollout) -> Statistics:
        return statistics.updated(self.agent, rollout)

    def greedy(self, state: LearnerState) -> PolicyFunction:
        scale: Any = self.agent.reward_scale
        scale = scale if isinstance(scale, jax.Array) else np.asarray(scale, np.float32)
        model = self.agent.model(state.agent)
        for wrapper in self._wrappers:
            model = wrapper.greedy(state.wrappers[wrapper.name], model)
        unit = state.statistics.reward_unit(self.agent)
        return PolicyFunction(state.statistics.preprocessor, model, reward_unit=unit, reward_scale=scale)

    def exploring(self, state: LearnerState) -> PolicyFunction:
        model = self.agent.model(state.agent)
        trunks = self.agent.critic_trunks(state.agent)
        if len({trunk.name for trunk in (model.trunk, *trunks)}) <= len(trunks):
            raise BellmaxError("Two critics would share one memory. Give each a name= of its own.")
        remembering = tuple(trunk for trunk in trunks if trunk.cell)
        return dataclasses.replace(
            self.greedy(state), model=model, exploration=state.exploration, critic_trunks=remembering
        )

    def prepare(self, rollout: Rollout, trusted: bool = False) -> Rollout:
        """Returns the fields that are learned from, on the host. A `trusted` rollout is our own, and is not checked."""
        if trusted:
            return self.joined(Rollout(rollout.steps, rollout.action, carry=rollout.carry, extras=rollout.extras))
        return self.joined(checks.conform(self.spec.received, rollout, self.carry))

    def joined(self, rollout: Rollout, xp: Any = np) -> Rollout:
        return dataclasses.replace(rollout, steps=self.spec.joins.in_steps(rollout.steps, xp))

    def _with_produced(self, state: LearnerState, rollout: Rollout) -> Rollout:
        """Adds the fields that the wrappers compute."""
        produced: dict[str, Array] = {}
        for wrapper in self._wrappers:
            produced |= wrapper.produce(state.wrappers[wrapper.name], rollout)
        produced = filled_fields(self.spec.fields_of("update"), rollout.valid.shape, produced, jnp)
        return dataclasses.replace(rollout, extras=(rollout.extras or {}) | produced)

    def _updated(
        self, state: LearnerState, stage: Stage, experience: Any, key: PRNGKeyArray
    ) -> tuple[LearnerState, Metrics, Any]:
        """Does one update of the agent inside its wrappers. Returns the errors too, if the agent gives them."""
        is_training = self.spec.rules.module_mode == "training"
        clock = state.clock._replace(key=branch(key, MODULES_BRANCH)) if is_training else state.clock

        def innermost(before: Learned, experience: Any) -> Learned:
            agent_state, *results = self.agent.update(before.agent, experience, clock, key)  # type: ignore[attr-defined]
            return Learned(agent_state, before.wrappers, *results)

        step: Step = innermost
        for wrapper in self._wrappers:
            step = functools.partial(wrapper.update, step, stage)
        after = step(Learned(state.agent, state.wrappers), experience)
        return state._replace(agent=after.agent, wrappers=after.wrappers), after.metrics, after.errors

    def _adopted(self, stage: Stage, before: Statistics, measured: Statistics) -> Statistics:
        for wrapper in self._wrappers:
            measured = wrapper.statistics(stage, before, measured)
        return measured

    def _clipping(self, before: Statistics, rollout: Rollout) -> Metrics:
        """Measures how many inputs were clipped, as the policy that acted saw them."""
        share = before.preprocessor.clipped_share(trees.rows(rollout.steps.observation, slice(-1)), rollout.valid)
        return {} if share is None else {"clipped_inputs": share}

    def _conclude(self, state: LearnerState, metrics: Metrics) -> tuple[LearnerState, Report]:
        statistics = state.statistics
        if "value" in metrics:  # in the environment's own units
            unit = statistics.reward_unit(self.agent)
            metrics = metrics | {"value": metrics["value"] * (1 / self.agent.reward_scale if unit is None else unit)}
        if "gamma" in hints(type(self.agent)):
            metrics = metrics | {"gamma": statistics.gamma(self.agent)}
        values = jnp.stack([jnp.float32(value) for value in metrics.values()])
        extremes = [jnp.where(jnp.abs(ends) < SENTINEL, 0, jnp.nan) for _, ends in statistics.extremes()]
        finite = all_finite(
            (values, state.agent, state.wrappers, statistics.preprocessor, statistics.return_moments, extremes)
        )
        state = state._replace(exploration=self.exploration(state.clock))
        return state, Report(tuple(metrics), jnp.append(values, finite))


class OnPolicyUpdate(Update):
    agent: RolloutAgent
    critic_needs = 3

    def prepare(self, rollout: Rollout, trusted: bool = False) -> Rollout:
        agent = self.agent
        prepared = super().prepare(rollout, trusted)
        columns = rollout.valid.shape[1]
        prepared.history = rollout.history
        if agent.needs_own_rollouts:
            if rollout.log_prob is None:
                raise BellmaxError(f"{type(agent).__name__} learns only from rollouts of its own collect_policy.")
            prepared.sample = rollout.sample
            prepared.log_prob = rollout.log_prob
        elif agent.network.frames > 1 and rollout.history is None:
            prepared.history = spaces.zeros(self.spec.inputs.observation, (columns, agent.network.frames - 1))
        if agent.collection(columns).episodes:
            # Lengths vary, and each new one would cost a compilation.
            return experience.padded(prepared, 1 << (len(prepared.valid) - 1).bit_length())
        return prepared

    @in_32_bits
    def learn(self, state: LearnerState, inlet: Inlet | None, rollout: Rollout) -> tuple[LearnerState, None, Report]:
        kept, key = next_key(state.key)
        statistics = self.measured(state.statistics, rollout)
        clock = state.clock.advanced(rollout.valid.sum())
        # With the preprocessor that acted, so that every ratio starts at 1. The first one has seen nothing and reads
        # every number as 0. A fresh policy hardly depends on its inputs, so it may as well learn from the real ones.
        before = state.statistics.preprocessor
        acted = dataclasses.replace(statistics, preprocessor=before.where_empty(statistics.preprocessor))
        trajectories = self.trajectories(acted, self._with_produced(state, rollout))
        rounds = (clock.updates + 1) * clock.total / jnp.maximum(float_count(clock.words), 1)
        stage = Stage(self.agent, state.clock, rounds, self.critic_needs)
        learned, metrics, _ = self._updated(state, stage, trajectories, key)
        metrics = metrics | vitals_of_trajectories(self.exploring(state), trajectories, key)
        metrics |= self._clipping(state.statistics, rollout)
        statistics = self._adopted(stage, state.statistics, statistics)
        state = learned._replace(statistics=statistics, clock=clock._replace(updates=clock.updates + 1), key=kept)
        state, report = self._conclude(state, {"updates": jnp.ones(()), **metrics})
        return state, None, report

    @in_32_bits
    def staleness(self, state: LearnerState, rollout: Rollout) -> Float[Array, ""]:
        """Returns the mean squared difference between the stored log-probabilities and those of the current policy."""
        trajectories = self.trajectories(state.statistics, rollout)
        model: Any = self.agent.model(state.agent)
        features = trees.rows(model.trunk.features(trajectories.inputs), slice(-1))
        log_prob = model.distribution(features, trajectories.legal).log_prob(trajectories.sample)
        return masked_mean((log_prob - trajectories.log_prob) ** 2, rollout.valid)

    def trajectories(self, statistics: Statistics, rollout: Rollout) -> Trajectories:
        transitions = statistics.transitions(self.agent, rollout)
        trajectories = Trajectories.of(rollout, self.spec, statistics.preprocessor, transitions)
        trajectories = trajectories.mapped(lambda array: spread(array, axis=1))
        return dataclasses.replace(trajectories, trace_decay=statistics.trace_decay)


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
        return self._adopted(self._stage(state.clock), state.statistics, self.measured(state.statistics, rollout))

    def _stage(self, clock: Clock) -> Stage:
        """Estimates the run's updates. A run on a dataset has no warm-up, so at most half of the steps count as one."""
        rate: Any = self.agent.updates_per_step
        rate = rate.updates / rate.per if isinstance(rate, pacing.Pace) else rate
        planned = rate * jnp.maximum(clock.total - float(self.agent.warmup_steps), clock.total / 2)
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
        windows = spread(windows, axis=1)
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


def update_for(setup: Setup, carry: Carry | None = None) -> Update:
    """Returns the update for a setup. Passing a known `carry` saves tracing the networks for it."""
    return (OnPolicyUpdate if setup.replay is None else ReplayUpdate)(setup, carry)


def window_of(agent: OffPolicyAgent) -> tuple[int, int]:
    """Returns the number of transitions in a replay item, and how many of them only fill the frames and burn in."""
    context = agent.network.frames - 1 + agent.batch_shape.burn_in
    return context + agent.batch_shape.length + agent.n_step - 1, context


def model_shapes(agent: Agent, spec: EnvSpec) -> Model:
    """Returns the model that the agent would build, with shapes in place of its weights."""
    update = update_for(Setup.chosen_for(final_agent(agent, spec), spec))
    model: Model = update.shapes(update.greedy).model
    return model
