"""Learning from each rollout as it arrives."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from bellmax.agents.base import RolloutAgent
from bellmax.agents.batches import Trajectories
from bellmax.compute import trees
from bellmax.compute.devices import spread
from bellmax.compute.keys import next_key
from bellmax.compute.precision import in_32_bits
from bellmax.data import experience, spaces
from bellmax.data.experience import Rollout
from bellmax.errors import BellmaxError
from bellmax.learning.report import Report, vitals_of_trajectories
from bellmax.learning.statistics import Statistics
from bellmax.learning.updates.base import LearnerState, Update
from bellmax.learning.wrappers import Stage
from bellmax.maths.returns import masked_mean
from bellmax.maths.schedules import float_count
from bellmax.replay.store import Inlet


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
        clock = state.clock.advanced(rollout.valid.sum())
        rounds = (clock.updates + 1) * clock.total / jnp.maximum(float_count(clock.words), 1)
        stage = Stage(self.agent, state.clock, rounds, self.critic_needs)
        state = self.observed(state, stage, rollout)
        rollout = self._with_produced(state, rollout)
        statistics = self.measured(state.statistics, rollout)
        # With the preprocessor that acted, so that every ratio starts at 1. The first one has seen nothing and reads
        # every number as 0. A fresh policy hardly depends on its inputs, so it may as well learn from the real ones.
        before = state.statistics.preprocessor
        acted = dataclasses.replace(statistics, preprocessor=before.where_empty(statistics.preprocessor))
        trajectories = self.trajectories(acted, rollout)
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
        model: Any = self.exploring(state).model
        features = trees.rows(model.trunk.features(trajectories.inputs), slice(-1))
        log_prob = model.distribution(features, trajectories.legal).log_prob(trajectories.sample)
        return masked_mean((log_prob - trajectories.log_prob) ** 2, rollout.valid)

    def trajectories(self, statistics: Statistics, rollout: Rollout) -> Trajectories:
        transitions = statistics.transitions(self.agent, rollout)
        trajectories = Trajectories.of(rollout, self.spec, statistics.preprocessor, transitions)
        trajectories = trajectories.mapped(lambda array: spread(array, axis=1))
        return dataclasses.replace(trajectories, trace_decay=statistics.trace_decay)
