"""The pure functions around an agent's update that on-policy and off-policy learning share."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from bellmax.agents import catalog
from bellmax.agents.base import Agent, Metrics
from bellmax.agents.optimizers import Trainable
from bellmax.compute import trees
from bellmax.compute.keys import KeyData, branch, next_key, seed_key
from bellmax.compute.precision import in_32_bits
from bellmax.data import checks
from bellmax.data.experience import Rollout
from bellmax.data.fields import filled_fields
from bellmax.data.naming import stored_as
from bellmax.errors import BellmaxError
from bellmax.learning import pacing
from bellmax.learning.report import Report, all_finite
from bellmax.learning.setup import Setup
from bellmax.learning.statistics import SENTINEL, Statistics
from bellmax.learning.wrappers import Learned, Phase, Stage, Step
from bellmax.maths.schedules import Clock
from bellmax.models.critics import Critic, SharedCritic, with_own_trunk
from bellmax.models.heads import Model
from bellmax.policies.function import Exploration, PolicyFunction
from bellmax.replay.store import Inlet
from bellmax.settings.schema import hints

MODULES_BRANCH = 2**31
"""The branch of the key for a user's modules. It is far from the branches that an agent takes of the same key."""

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
        self._phase = setup.phase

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
        return {wrapper.name: wrapper.init(self.agent.model(agent_state), agent_state) for wrapper in self._wrappers}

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

    def critic(self, state: LearnerState, greedy: Model) -> Critic | None:
        """Returns the critic that the greedy policy keeps, if there is one whose values are the environment's returns.

        Only a built-in agent is known to train its critic on rewards. A policy's state has no room for a second memory.
        """
        if not catalog.is_built_in(self.agent) or self.agent.reward_clip is not None or self.spec.constraints:
            return None
        found = trees.nodes(Critic, [each.model for each in trees.nodes(Trainable, state.agent)])
        critic: Critic | None = found[-1] if found else None  # IQL's last one values states.
        if isinstance(critic, SharedCritic) and greedy is self.agent.model(state.agent):
            return critic
        if self.agent.network.memory is not None:
            return None
        # Averaged weights give other features than those that a shared critic has learned from.
        return with_own_trunk(critic, self.agent.model(state.agent)) if isinstance(critic, SharedCritic) else critic

    def exploring(self, state: LearnerState) -> PolicyFunction:
        phase, own = self._phase, state.wrappers.get(Phase.name)
        acting = phase.acting(own, state.agent) if phase else state.agent
        model, trunks = self.agent.model(acting), self.agent.critic_trunks(acting)
        if len({trunk.name for trunk in (model.trunk, *trunks)}) <= len(trunks):
            raise BellmaxError("Two critics would share one memory. Give each a name= of its own.")
        remembering = tuple(trunk for trunk in trunks if trunk.cell)
        function = dataclasses.replace(
            self.greedy(state), model=model, exploration=state.exploration, critic_trunks=remembering
        )
        return phase.collecting(own, function) if phase else function

    def prepare(self, rollout: Rollout, trusted: bool = False) -> Rollout:
        """Returns the parts of a rollout that are learned from. A `trusted` one is our own, and is not checked."""
        if trusted:
            return self.joined(Rollout(rollout.steps, rollout.action, carry=rollout.carry, extras=rollout.extras))
        return self.joined(checks.conform(self.spec.received, rollout, self.carry))

    def joined(self, rollout: Rollout, xp: Any = np) -> Rollout:
        return dataclasses.replace(rollout, steps=self.spec.joins.in_steps(rollout.steps, xp))

    def observed(self, state: LearnerState, stage: Stage, rollout: Rollout, weight: Any = 1.0) -> LearnerState:
        """Shows new experience to the current phase."""
        if self._phase is None:
            return state
        own = self._phase.observed(state.wrappers[Phase.name], stage, rollout, weight)
        return state._replace(wrappers=state.wrappers | {Phase.name: own})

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
        goes_on = ~self._phase.is_over(state.wrappers[Phase.name]) if self._phase else True
        return state, Report(tuple(metrics), jnp.append(values, jnp.stack([goes_on, finite])))
