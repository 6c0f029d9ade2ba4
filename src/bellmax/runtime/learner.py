"""Holds an agent's state and its replay, and learns from rollouts."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bellmax import backend, experience, spaces
from bellmax.agents import catalog
from bellmax.agents.base import Agent, OffPolicyAgent, OnPolicyAgent, Trainable
from bellmax.backend import KeyData
from bellmax.errors import BellmaxError
from bellmax.experience import Rollout, Span
from bellmax.packing import Packed, Packing
from bellmax.policies.behaviour import Behaviour
from bellmax.policies.models import Model
from bellmax.policies.policy import Policy
from bellmax.replay.buffer import ReplayBuffer
from bellmax.replay.config import Replay
from bellmax.runtime.learning import LearnerState, Learning, Report, Store, window_of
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
        self._initialize(backend.seed_key(seed, "learner"))
        self._carry = experience.map_arrays(lambda rows: rows[0], self.collect_policy._blank_state(1).carry)
        if replay and isinstance(agent, OffPolicyAgent):
            length, context = window_of(agent)
            self._buffer = ReplayBuffer(replay, spec, length=length, context=context, carry=self._carry)
            self._learning = Learning(agent, spec, self._buffer._ring)
        self._programs: dict[Any, tuple[Packing, Callable[..., Any]]] = {}
        if start_from is not None:
            self._adopt(checked(start_from, Policy, "start_from")._behaviour)

    def _initialize(self, key: KeyData) -> None:
        learning, clock = self._learning, Clock.at(0, self._total)
        init = jax.jit(learning.init, inline=True)
        self._packing = packing = Packing(jax.eval_shape(init, key, clock))
        # It runs once, so compiling it well would cost more than it saves.
        options = {"xla_backend_optimization_level": 1}
        self._packed = jax.jit(lambda *start: packing.pack(init(*start)), compiler_options=options)(key, clock)
        self._steps = 0
        self._exploring = lambda packed: learning.behaviour(packing.unpack(packed), exploring=True)

    @property
    def _state(self) -> LearnerState:
        state: LearnerState = self._packing.unpack(self._packed)
        return state

    @_state.setter
    def _state(self, state: LearnerState) -> None:
        self._packed, self._steps = jax.device_put(self._packing.pack_on_host(state)), state.clock.steps

    @property
    def policy(self) -> Policy:
        """The greedy policy as it is now. Further learning does not change it."""
        return Policy._of(self._learning.behaviour(self._state, exploring=False))

    @property
    def collect_policy(self) -> Policy:
        """The exploring policy as it is now."""
        return Policy(self._packed, self._exploring)

    @property
    def steps(self) -> int:
        """The real transitions taken in so far."""
        return self._steps

    def learn(self, rollout: Rollout) -> dict[str, float]:
        """Takes in a rollout and does the updates that are due. Returns their number and mean metrics."""
        return self._learn(self._prepare(checked(rollout, Rollout, "rollout")), Span.of(rollout))

    def _prepare(self, rollout: Rollout, trusted: bool = False) -> Rollout:
        """The fields that this agent learns from. A rollout of `collect_policy` needs no checking."""
        agent, spec = self._learning.agent, self._learning.spec
        prepared = Rollout(rollout.steps, rollout.action, carry=rollout.carry)
        if not trusted:
            prepared = spec.conform(rollout, self._carry)
        if not isinstance(agent, OnPolicyAgent):
            return prepared
        if rollout.log_prob is None:
            raise BellmaxError(f"{type(agent).__name__} learns only from rollouts of its own learner.collect_policy.")
        prepared.sample, prepared.log_prob, prepared.history = rollout.sample, rollout.log_prob, rollout.history
        if "episodes" in agent.collection:  # Lengths vary, and each new one would cost a compilation.
            return experience.padded(prepared, 1 << (len(prepared.valid) - 1).bit_length())
        return prepared

    def _learn(self, prepared: Rollout, span: Span) -> dict[str, float]:
        first = prepared.steps.first
        if first.shape not in self._programs:
            self._programs[first.shape] = self._compile(prepared)
        packing, learn = self._programs[first.shape]
        packed, store, report = learn(self._store(span), self._packed, packing.pack_on_host(prepared))
        return self._commit(packed, store, report, span, first[1:].size - int(np.count_nonzero(first[1:])))

    def _compile(self, example: Rollout) -> tuple[Packing, Callable[..., Any]]:
        learning, states = self._learning, self._packing
        rollouts = Packing(dataclasses.replace(example, action=spaces.zeros(learning.spec.action, example.valid.shape)))

        def learn(store: Store | None, state: Packed, rollout: Packed) -> tuple[Packed, Store | None, Report]:
            after, store, report = learning.learn(states.unpack(state), store, rollouts.unpack(rollout))
            return states.pack(after), store, report

        # Only replay is donated. The rest stays, so policies remain valid and a NaN can be turned away.
        return rollouts, jax.jit(learn, donate_argnums=0)

    def _store(self, span: Span) -> Store | None:
        return Store(self._buffer._state, *self._buffer._tail_before(span)) if self._buffer else None

    def _commit(self, packed: Packed, store: Store | None, report: Report, span: Span, steps: int) -> dict[str, float]:
        if self._buffer and store:
            self._buffer._state = store.ring
            self._buffer._remember(span, store.tail)
        metrics, finite = report.read()
        if not finite:
            state = self._packing.unpack(packed)
            arrays = backend.named_arrays({"agent": state.agent, "normalizer": (state.senses, state.return_moments)})
            values: dict[str, Any] = {**metrics, **arrays}
            names = [name for name, value in values.items() if not np.isfinite(value).all()]
            raise BellmaxError(
                f"Learning gave NaN or infinity at step {self.steps + steps:,}, in {', '.join(names[:3])}. "
                f"The weights remain those of step {self.steps:,}. "
                "Try a lower learning_rate, a max_grad_norm, or normalize_observations and normalize_rewards."
            )
        self._packed, self._steps = packed, self._steps + steps
        return metrics

    def _adopt(self, source: Behaviour) -> None:
        own = self.policy._behaviour
        source.model.spec.require_same(own.model.spec, "the policy to start from", "The environment")
        if found := differences(source.description(), own.description()):
            raise BellmaxError(f"The policy to start from does not fit this agent: {'; '.join(found)}.")
        loaded = backend.fill(own, backend.named_arrays(Behaviour(source.senses, source.model)))

        def adopt(node: Any) -> Any:
            """Replaces the model wherever it stands, as a target network too."""
            if isinstance(node, Trainable):
                return self._learning.agent.trainable(adopt(node.model))
            if isinstance(node, Model):
                return loaded.model
            parts, structure = jax.tree.flatten(node, is_leaf=lambda part: part is not node)
            if jax.tree_util.treedef_is_leaf(structure):
                return node
            return jax.tree.unflatten(structure, map(adopt, parts))

        self._state = self._state._replace(agent=adopt(self._state.agent), senses=loaded.senses)

    def _description(self) -> dict[str, Any]:
        return {"agent": type(self._learning.agent).__name__, **to_table(self._learning.agent)}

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
        self._state = state._replace(clock=state.clock._replace(total=self._state.clock.total))


def replay_for(agent: Agent, replay: Replay | None) -> Replay | None:
    if isinstance(agent, OffPolicyAgent):
        return replay or Replay()
    if replay is not None:
        raise BellmaxError(f"{type(agent).__name__} is on-policy and has no replay. Leave it out, or use SAC or DQN.")
    return None
