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

from bellmax import backend, returns
from bellmax.agents.base import Agent, Metrics, OffPolicyAgent, OnPolicyAgent
from bellmax.agents.batches import Batch, Trajectories, transitions_of
from bellmax.backend import KeyData
from bellmax.experience import Rollout
from bellmax.networks.senses import Senses
from bellmax.normalizers import Moments
from bellmax.packing import SMALL
from bellmax.policies.behaviour import Behaviour, Exploration
from bellmax.replay.ring import Ring, RingState
from bellmax.schedules import Clock, split_count
from bellmax.specs import EnvSpec

ACCRUED = 64


class LearnerState(NamedTuple):
    agent: Any
    senses: Senses
    return_moments: Moments
    accrued: Float[Array, " ACCRUED"]
    """The discounted return under way in each column. It only feeds a statistic, so columns may share one."""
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
    ring: Ring | None = None

    def init(self, key_data: KeyData, clock: Clock) -> LearnerState:
        agent, (kept, key) = self.agent, backend.next_key(key_data)
        return LearnerState(
            agent=agent.init(self.spec, key),
            senses=Senses.fresh(self.spec.observation, agent.network.frames, agent.normalize_observations),
            return_moments=Moments.empty(()),
            accrued=jnp.zeros(ACCRUED if agent.normalize_rewards else 0),
            exploration=self._exploration(clock),
            clock=clock,
            owed=jnp.zeros(2, jnp.int32),
            key=kept,
        )

    def behaviour(self, state: LearnerState, exploring: bool) -> Behaviour:
        model = self.agent.model(state.agent)
        if not exploring:
            return Behaviour(state.senses, model)
        trunks = self.agent.critic_trunks(state.agent)
        return Behaviour(state.senses, model, state.exploration, tuple(trunk for trunk in trunks if trunk.cell))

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
        kept, key = backend.next_key(state.key)
        state = self._measure_returns(state._replace(key=kept), rollout)
        clock = state.clock.advanced(rollout.valid.sum())
        senses = state.senses.updated(backend.rows(rollout.steps.observation, slice(-1)), rollout.valid)
        if store is None:
            # With the senses that acted, so that every ratio starts at 1.
            state, metrics = self._learn_once(state, rollout, key)
        else:
            state = state._replace(senses=senses, owed=self._owed(state, clock), clock=clock)
            state, store, metrics = self._learn_from_replay(state, store, rollout, key)
        clock = clock._replace(updates=state.clock.updates)
        state = state._replace(senses=senses, clock=clock, exploration=self._exploration(clock))
        values = jnp.stack([jnp.float32(value) for value in metrics.values()])
        finite = all_finite((values, state.agent, senses, state.return_moments))
        return state, store, Report(tuple(metrics), jnp.append(values, finite))

    def _measure_returns(self, state: LearnerState, rollout: Rollout) -> LearnerState:
        if not self.agent.normalize_rewards:
            return state
        reward, _, valid = transitions_of(rollout, self.agent.gamma, 1.0)
        decay = self.agent.gamma * valid
        reward = reward.at[0].add(decay[0] * jnp.resize(state.accrued, reward.shape[1:]))
        sums = returns.discounted_sums(reward, decay, reverse=False)
        accrued = jnp.resize(sums[-1], (ACCRUED,))
        return state._replace(return_moments=state.return_moments.updated(sums, valid), accrued=accrued)

    def _transitions(self, state: LearnerState, rollout: Rollout) -> returns.Transitions:
        size = state.return_moments.magnitude if self.agent.normalize_rewards else 1.0
        return transitions_of(rollout, self.agent.gamma, self.agent.reward_scale / size)

    def trajectories(self, state: LearnerState, rollout: Rollout) -> Trajectories:
        return Trajectories.of(rollout, self.spec, state.senses, self._transitions(state, rollout))

    def batch(self, state: LearnerState, window: Rollout, weights: Array) -> Batch:
        assert isinstance(self.agent, OffPolicyAgent)
        transitions = self._transitions(state, window)
        return Batch.of(window, weights, self.spec, state.senses, self.agent.batch_shape, transitions)

    def _learn_once(self, state: LearnerState, rollout: Rollout, key: PRNGKeyArray) -> tuple[LearnerState, Metrics]:
        assert isinstance(self.agent, OnPolicyAgent)
        agent_state, metrics = self.agent.update(state.agent, self.trajectories(state, rollout), state.clock, key)
        return state._replace(agent=agent_state), {"updates": jnp.ones(()), **metrics}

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

    def _learn_from_replay(
        self, state: LearnerState, store: Store, rollout: Rollout, key: PRNGKeyArray
    ) -> tuple[LearnerState, Store, Metrics]:
        assert self.ring is not None
        ring, tail = self.ring.add(store.ring, rollout, store.tail, store.continues)
        count = jnp.where(self.ring.can_draw(ring), state.owed[0], 0)

        def update(index: Array, carry: Any) -> Any:
            state, ring, sums = carry
            state, ring, metrics = self._update(state, ring, backend.branch(key, index))
            return state, ring, jax.tree.map(jnp.add, sums, metrics)

        sums = backend.zeros_like(jax.eval_shape(self._update, state, ring, key)[2])
        state, ring, sums = jax.lax.fori_loop(0, count, update, (state, ring, sums))
        metrics = {"updates": count, **{name: total / jnp.maximum(count, 1) for name, total in sums.items()}}
        store = Store(ring, tail, jnp.ones_like(store.continues))
        return state._replace(owed=state.owed.at[0].subtract(count)), store, metrics

    @cached_property
    def _update(self) -> Any:
        """Under `jit`, so that asking for its shapes and then running it trace it only once."""
        agent, replay = self.agent, self.ring
        assert isinstance(agent, OffPolicyAgent) and replay is not None

        def update(state: LearnerState, ring: RingState, key: PRNGKeyArray) -> tuple[LearnerState, RingState, Metrics]:
            keys, clock = backend.split(key), state.clock
            drawn = replay.draw(ring, agent.batch_shape.sequences, clock.read(replay.replay.correction), keys[0])
            batch = self.batch(state, drawn.rollout, drawn.weights)
            agent_state, metrics, errors = agent.update(state.agent, batch, clock, keys[1])
            ring = replay.reprioritize(ring, drawn.keys, replay.priorities(errors, batch.valid))
            return state._replace(agent=agent_state, clock=clock._replace(updates=clock.updates + 1)), ring, metrics

        return jax.jit(update, inline=True)
