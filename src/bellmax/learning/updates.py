"""Learning as pure functions: everything around an agent's update that is the same for all agents."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bellmax.agents.base import Agent, Metrics, OffPolicyAgent, OnPolicyAgent
from bellmax.agents.batches import Batch, Trajectories, transitions_of
from bellmax.compute import trees
from bellmax.compute.devices import spread
from bellmax.compute.keys import KeyData, branch, next_key, seed_key, split
from bellmax.compute.packing import SMALL
from bellmax.data.experience import Rollout
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.maths import returns
from bellmax.maths.moments import Moments
from bellmax.maths.schedules import Clock, split_count
from bellmax.networks.preprocessor import Preprocessor
from bellmax.policies.function import Exploration, PolicyFunction
from bellmax.replay.buffer import AgentReplay, ReplayBuffer
from bellmax.replay.config import Replay
from bellmax.replay.ring import Ring, RingState

ACCRUED = 64


class Statistics(NamedTuple):
    """What is measured of experience as it arrives."""

    preprocessor: Preprocessor
    return_moments: Moments
    accrued: Float[Array, " ACCRUED"]
    """The discounted return under way in each column. It only feeds a statistic, so columns may share one."""


class LearnerState(NamedTuple):
    agent: Any
    statistics: Statistics
    exploration: Exploration
    clock: Clock
    owed: Int[Array, "2"]
    """Whole updates not done yet, and the numerator of a fraction of one."""
    key: KeyData


class Store(NamedTuple):
    """Replay, and how the rollout in hand joins on to what is there."""

    ring: RingState
    tail: Any
    continues: Any


@jax.tree_util.register_dataclass
@dataclass
class Report:
    """A round's metrics in one array, so that they reach the host in one transfer."""

    names: tuple[str, ...] = field(metadata={"static": True})
    values: Float[Array | np.ndarray, " metrics+1"]
    """The metrics, and then 1 if they and the new state are all finite."""

    def read(self) -> tuple[dict[str, float], bool]:
        *values, finite = np.asarray(self.values).tolist()
        metrics = dict(zip(self.names, values, strict=True))
        return metrics if metrics["updates"] else {"updates": 0.0}, bool(finite)

    @property
    def finite(self) -> bool:
        return bool(np.asarray(self.values)[-1])

    def merged(self, rows: Sequence[np.ndarray]) -> "Report":
        """One report from the values of several like this one."""
        table, column = np.array(rows, np.float64), self.names.index("updates")
        values = table[:, column] @ table / max(table[:, column].sum(), 1)
        values[column], values[-1] = table[:, column].sum(), table[:, -1].min()
        return Report(self.names, values)


def all_finite(tree: Any) -> Bool[Array, ""]:
    arrays = jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array))
    small = jnp.concatenate([array.ravel() for array in arrays if array.size <= SMALL])  # one kernel for them all
    return jnp.stack([jnp.isfinite(array).all() for array in (small, *(a for a in arrays if a.size > SMALL))]).all()


def window_of(agent: OffPolicyAgent) -> tuple[int, int]:
    """The transitions in one item of replay, and how many of them only fill the frames and burn in."""
    context = agent.network.frames - 1 + agent.batch_shape.burn_in
    return context + agent.batch_shape.length + agent.n_step - 1, context


@dataclass(frozen=True, eq=False)
class Learning:
    agent: Agent
    spec: EnvSpec
    replay: Replay | None = None
    ring: Ring | None = None
    """Where replay is inside the compiled programs."""

    def init(self, key_data: KeyData, clock: Clock) -> LearnerState:
        kept, key = next_key(key_data)
        agent, owed = self.agent.init(self.spec, key), jnp.zeros(2, jnp.int32)
        return LearnerState(agent, self.fresh_statistics(), self._exploration(clock), clock, owed, kept)

    def fresh_statistics(self) -> Statistics:
        preprocessor = Preprocessor.fresh(
            self.spec.observation, self.agent.network.frames, self.agent.normalize_observations
        )
        return Statistics(preprocessor, Moments.empty(()), jnp.zeros(ACCRUED if self.agent.normalize_rewards else 0))

    @cached_property
    def carry(self) -> dict[str, Any]:
        """The shapes of one row of what the memories hold."""

        if self.agent.network.memory is None:  # This spares tracing the networks.
            return {"policy": ()}

        def blank(key: KeyData, clock: Clock) -> dict[str, Any]:
            return trees.rows(self.behaviour(self.init(key, clock), exploring=True).blank_state(1).carry, 0)

        shapes: dict[str, Any] = jax.eval_shape(blank, seed_key(0, "shapes"), Clock.at(0))
        return shapes

    def buffer(self, replay: Replay, seed: int = 0) -> ReplayBuffer:
        """A replay whose windows are those that the agent learns from."""
        assert isinstance(self.agent, OffPolicyAgent)
        length, context = window_of(self.agent)
        return AgentReplay(self.spec, replay=replay, length=length, context=context, carry=self.carry, seed=seed)

    def behaviour(self, state: LearnerState, exploring: bool) -> PolicyFunction:
        model = self.agent.model(state.agent)
        if not exploring:
            return PolicyFunction(state.statistics.preprocessor, model)
        trunks = self.agent.critic_trunks(state.agent)
        if len({trunk.name for trunk in (model.trunk, *trunks)}) <= len(trunks):
            raise BellmaxError("Two critics would share one memory. Give each its own ActionCritic(name=).")
        return PolicyFunction(
            state.statistics.preprocessor, model, state.exploration, tuple(trunk for trunk in trunks if trunk.cell)
        )

    def _exploration(self, clock: Clock) -> Exploration:
        exploration = self.agent.exploration(clock)
        if not isinstance(self.agent, OffPolicyAgent):
            return exploration
        warm = clock.reached(split_count(self.agent.warmup_steps))
        epsilon = 0.0 if exploration.epsilon is None else exploration.epsilon
        return exploration._replace(epsilon=jnp.where(warm, epsilon, 1.0))

    def learn(
        self, state: LearnerState, store: Store | None, rollout: Rollout
    ) -> tuple[LearnerState, Store | None, Report]:
        kept, key = next_key(state.key)
        statistics, clock = self.absorb(state.statistics, rollout), state.clock.advanced(rollout.valid.sum())
        metrics = {"updates": jnp.zeros(())}
        if isinstance(self.agent, OnPolicyAgent):
            # With the preprocessor that acted, so that every ratio starts at 1.
            acted = state._replace(statistics=statistics._replace(preprocessor=state.statistics.preprocessor))
            agent_state, metrics = self.agent.update(state.agent, self.trajectories(acted, rollout), state.clock, key)
            state, metrics = state._replace(agent=agent_state), {"updates": jnp.ones(()), **metrics}
        else:
            state = state._replace(owed=self._owed(state, clock))
        state = state._replace(statistics=statistics, clock=clock, key=kept)
        if store is not None and self.ring is not None:
            ring, tail = self.ring.add(store.ring, rollout, store.tail, store.continues)
            state, ring, metrics = self._updates(state, ring, state.owed[0], key)
            store = Store(ring, tail, jnp.ones_like(store.continues))
        state, report = self._conclude(state, metrics)
        return state, store, report

    def learn_stored(self, state: LearnerState, ring: RingState, count: Array) -> tuple[LearnerState, Any, Report]:
        """Updates without new experience."""
        kept, key = next_key(state.key)
        state, ring, metrics = self._updates(state._replace(key=kept), ring, count, key)
        state, report = self._conclude(state, metrics)
        return state, ring, report

    def learn_drawn(self, state: LearnerState, windows: Rollout, weights: Array) -> tuple[LearnerState, Array, Report]:
        """One update on windows from a replay elsewhere. Returns their priorities too."""
        kept, key = next_key(state.key)
        state, priorities, metrics = self._update_on(state._replace(key=kept), windows, weights, key)
        state, report = self._conclude(_paid(state, 1), {"updates": jnp.ones(()), **metrics})
        return state, priorities, report

    def _conclude(self, state: LearnerState, metrics: Metrics) -> tuple[LearnerState, Report]:
        values = jnp.stack([jnp.float32(value) for value in metrics.values()])
        finite = all_finite((values, state.agent, state.statistics.preprocessor, state.statistics.return_moments))
        state = state._replace(exploration=self._exploration(state.clock))
        return state, Report(tuple(metrics), jnp.append(values, finite))

    def absorb(self, statistics: Statistics, rollout: Rollout) -> Statistics:
        preprocessor = statistics.preprocessor.updated(trees.rows(rollout.steps.observation, slice(-1)), rollout.valid)
        if not self.agent.normalize_rewards:
            return statistics._replace(preprocessor=preprocessor)
        reward, _, valid = transitions_of(rollout, self.agent.gamma, 1.0, self.agent.reward_clip)
        decay = self.agent.gamma * valid
        reward = reward.at[0].add(decay[0] * jnp.resize(statistics.accrued, reward.shape[1:]))
        sums = returns.discounted_sums(reward, decay, reverse=False)
        return Statistics(
            preprocessor, statistics.return_moments.updated(sums, valid), jnp.resize(sums[-1], (ACCRUED,))
        )

    def _transitions(self, state: LearnerState, rollout: Rollout) -> returns.Transitions:
        size = state.statistics.return_moments.magnitude if self.agent.normalize_rewards else 1.0
        return transitions_of(rollout, self.agent.gamma, self.agent.reward_scale / size, self.agent.reward_clip)

    def trajectories(self, state: LearnerState, rollout: Rollout) -> Trajectories:
        transitions = self._transitions(state, rollout)
        return spread(Trajectories.of(rollout, self.spec, state.statistics.preprocessor, transitions), axis=1)

    def batch(self, state: LearnerState, window: Rollout, weights: Array) -> Batch:
        assert isinstance(self.agent, OffPolicyAgent)
        window = spread(window, axis=1)
        transitions = self._transitions(state, window)
        return Batch.of(window, weights, self.spec, state.statistics.preprocessor, self.agent.batch_shape, transitions)

    def _owed(self, state: LearnerState, after: Clock) -> Int[Array, "2"]:
        """Paces in integers, so that no share of an update is ever rounded away."""
        assert isinstance(self.agent, OffPolicyAgent)
        warmup, rate = split_count(self.agent.warmup_steps), self.agent.updates_per_step
        since = jnp.where(state.clock.reached(warmup), state.clock.words[0], warmup[0])
        steps = jnp.where(after.reached(warmup), after.words[0] - since, 0).astype(jnp.int32)
        finest = int((2**30 / max(rate, 1e-9)) ** 0.5)  # keeps the products below within 32 bits
        updates, per = Fraction(rate).limit_denominator(finest).as_integer_ratio()
        part = state.owed[1] + steps % per * updates
        return jnp.stack([state.owed[0] + steps // per * updates + part // per, part % per])

    def _updates(
        self, state: LearnerState, ring: RingState, wanted: Array, key: PRNGKeyArray
    ) -> tuple[LearnerState, RingState, Metrics]:
        assert self.ring is not None
        count = jnp.where(self.ring.can_draw(ring), wanted, 0)

        def update(index: Array, carry: Any) -> Any:
            state, ring, sums = carry
            state, ring, metrics = self._update(state, ring, branch(key, index))
            return state, ring, jax.tree.map(jnp.add, sums, metrics)

        sums = trees.zeros_like(jax.eval_shape(self._update, state, ring, key)[2])
        state, ring, sums = jax.lax.fori_loop(0, count, update, (state, ring, sums))
        metrics = {"updates": count, **{name: total / jnp.maximum(count, 1) for name, total in sums.items()}}
        return _paid(state, count), ring, metrics

    @cached_property
    def _update(self) -> Any:
        """Under `jit`, so that asking for its shapes and then running it trace it only once."""
        agent, layout = self.agent, self.ring
        assert isinstance(agent, OffPolicyAgent) and layout is not None

        def update(state: LearnerState, ring: RingState, key: PRNGKeyArray) -> tuple[LearnerState, RingState, Metrics]:
            keys, clock = split(key), state.clock
            drawn = layout.draw(ring, agent.batch_shape.sequences, clock.read(layout.replay.correction), keys[0])
            state, priorities, metrics = self._update_on(state, drawn.rollout, drawn.weights, keys[1])
            return state, layout.reprioritize(ring, drawn.keys, priorities), metrics

        return jax.jit(update, inline=True)

    def _update_on(
        self, state: LearnerState, windows: Rollout, weights: Array, key: PRNGKeyArray
    ) -> tuple[LearnerState, Array, Metrics]:
        assert isinstance(self.agent, OffPolicyAgent) and self.replay is not None
        batch, clock = self.batch(state, windows, weights), state.clock
        agent_state, metrics, errors = self.agent.update(state.agent, batch, clock, key)
        state = state._replace(agent=agent_state, clock=clock._replace(updates=clock.updates + 1))
        return state, self.replay._priorities(errors, batch.valid), metrics


def _paid(state: LearnerState, updates: Array | int) -> LearnerState:
    return state._replace(owed=state.owed.at[0].set(jnp.maximum(state.owed[0] - updates, 0)))
