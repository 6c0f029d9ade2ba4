"""Holds an agent's state and its replay, and learns from rollouts."""

import dataclasses
from typing import Any

import jax
import numpy as np

from bellmax import backend, experience
from bellmax.agents import catalog
from bellmax.agents.base import Agent, OffPolicyAgent, OnPolicyAgent, Trainable
from bellmax.errors import BellmaxError
from bellmax.experience import Rollout, Span
from bellmax.policies.behaviour import Behaviour
from bellmax.policies.models import Model
from bellmax.policies.policy import Policy
from bellmax.replay.buffer import ReplayBuffer
from bellmax.replay.config import Replay
from bellmax.runtime.learning import LearnerState, Learning, Report, Store
from bellmax.schedules import Clock
from bellmax.settings import Count, Natural, checked, differences, to_table
from bellmax.specs import EnvSpec


class Learner:
    """Learns from rollouts of any length, from any number of actors.

    Args:
        agent: Such as `PPO()` or `DQN()`.
        spec: The environment's, from `envs.spec`.
        replay: For an off-policy agent. The default is `Replay()`.
        seed: Fixes the first weights and all that is drawn.
        steps: The length of the run, over which schedules stretch.
        start_from: A policy whose weights and normalizers take the place of fresh ones.
    """

    def __init__(
        self,
        agent: Agent,
        spec: EnvSpec,
        *,
        replay: Replay | None = None,
        seed: int = 0,
        steps: int | None = None,
        start_from: Policy | None = None,
    ) -> None:
        agent, spec = checked(agent, Agent, "agent").resolved(), checked(spec, EnvSpec, "spec")
        replay, seed = replay_for(agent, checked(replay, Replay | None, "replay")), checked(seed, Natural, "seed")
        catalog.require_fit(agent, spec)
        self._learning, self._buffer = Learning(agent, spec), None
        self._total = checked(steps, Count | None, "steps")
        self._state: LearnerState = jax.jit(self._learning.init)(
            backend.seed_key(seed, "learner"), Clock.at(0, self._total)
        )
        self._carry = experience.map_arrays(lambda rows: rows[0], self.collect_policy._blank_state(1).carry)
        if replay and isinstance(agent, OffPolicyAgent):
            context = agent.network.frames - 1 + agent.batch_shape.burn_in
            length = context + agent.batch_shape.length + agent.n_step - 1
            self._buffer = ReplayBuffer(replay, spec, length=length, context=context, carry=self._carry)
            self._learning = Learning(agent, spec, self._buffer._ring)
        # Only replay is donated. The rest stays, so policies remain valid and a NaN can be turned away.
        self._learn = jax.jit(self._learning.learn, donate_argnums=1)
        if start_from is not None:
            self._adopt(checked(start_from, Policy, "start_from")._behaviour)

    @property
    def policy(self) -> Policy:
        """The greedy policy as it is now. Further learning does not change it."""
        return Policy(self._learning.behaviour(self._state, exploring=False))

    @property
    def collect_policy(self) -> Policy:
        """The exploring policy as it is now."""
        return Policy(self._learning.behaviour(self._state, exploring=True))

    @property
    def steps(self) -> int:
        """The real transitions taken in so far."""
        return self._state.clock.steps

    def learn(self, rollout: Rollout) -> dict[str, float]:
        """Takes in a rollout and does the updates that are due. Returns their number and mean metrics."""
        prepared, span = self._prepare(rollout), Span.of(rollout)
        state, store, report = self._learn(self._state, self._store(span), prepared)
        self._commit(state, store, report, span)
        return dict(report.metrics())

    def _prepare(self, rollout: Rollout) -> Rollout:
        agent = self._learning.agent
        prepared = self._learning.spec.conform(rollout, self._carry)
        if not isinstance(agent, OnPolicyAgent):
            return prepared
        if rollout.log_prob is None:
            raise BellmaxError(f"{type(agent).__name__} learns only from rollouts of its own learner.collect_policy.")
        prepared = dataclasses.replace(
            prepared, sample=rollout.sample, log_prob=rollout.log_prob, history=rollout.history
        )
        if "episodes" in agent.collection:  # Lengths vary, and each new one would cost a compilation.
            return experience.padded(prepared, 1 << (len(prepared.valid) - 1).bit_length())
        return prepared

    def _store(self, span: Span) -> Store | None:
        return Store(self._buffer._state, *self._buffer._tail_before(span)) if self._buffer else None

    def _commit(self, state: LearnerState, store: Store | None, report: Report, span: Span) -> None:
        if self._buffer and store:
            self._buffer._state = store.ring
            self._buffer._remember(span, store.tail)
        if not report.finite:
            values = dict(zip(report.names, np.asarray(report.values), strict=True))
            values |= backend.named_arrays({"agent": state.agent, "normalizer": (state.senses, state.return_moments)})
            names = [name for name, value in values.items() if not np.isfinite(value).all()]
            raise BellmaxError(
                f"Learning gave NaN or infinity at step {state.clock.steps:,}, in {', '.join(names[:3])}. "
                f"The weights remain those of step {self.steps:,}. "
                "Try a lower learning_rate, a max_grad_norm, or normalize_observations and normalize_rewards."
            )
        self._state = state

    def _adopt(self, source: Behaviour) -> None:
        own = self.policy._behaviour
        source.model.spec.require_same(own.model.spec, "the policy to start from", "The environment")
        if found := differences(source.description(), own.description()):
            raise BellmaxError(f"The policy to start from does not fit this agent: {'; '.join(found)}.")
        loaded = jax.device_put(backend.fill(own, backend.named_arrays(Behaviour(source.senses, source.model))))

        def adopt(node: Any) -> Any:
            """Replaces the model wherever it stands, as a target network too."""
            if isinstance(node, Trainable):
                return self._learning.agent.trainable(adopt(node.model))
            if isinstance(node, Model):
                return loaded.model
            parts, structure = jax.tree.flatten(node, is_leaf=lambda part: part is not node)
            return node if jax.tree_util.treedef_is_leaf(structure) else jax.tree.unflatten(structure, map(adopt, parts))

        self._state = self._state._replace(agent=adopt(self._state.agent), senses=loaded.senses)

    def _description(self) -> dict[str, Any]:
        agent, ring = self._learning.agent, self._learning.ring
        return {"agent": type(agent).__name__, **to_table(agent), "replay": to_table(ring and ring.replay)}

    def _snapshot(self) -> dict[str, Any]:
        return {
            "description": self._description(),
            "spec": self._learning.spec.to_json(),
            "state": backend.named_arrays(self._state),
            "replay": self._buffer and self._buffer._snapshot(),
        }

    def _restore(self, snapshot: dict[str, Any]) -> None:
        EnvSpec.from_json(snapshot["spec"]).require_same(self._learning.spec, "the saved one", "The environment")
        if found := differences(snapshot["description"], self._description()):
            raise BellmaxError(f"The learner is not set up like the saved one: {'; '.join(found)}.")
        state = backend.fill(self._state, snapshot["state"])
        if self._buffer:
            self._buffer._restore(snapshot["replay"])
        self._state = jax.device_put(state._replace(clock=state.clock._replace(total=self._state.clock.total)))


def replay_for(agent: Agent, replay: Replay | None) -> Replay | None:
    if isinstance(agent, OffPolicyAgent):
        return replay or Replay()
    if replay is not None:
        raise BellmaxError(f"{type(agent).__name__} is on-policy and has no replay. Leave it out, or use SAC or DQN.")
    return None
