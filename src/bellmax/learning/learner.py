"""Holds an agent's state and its replay, and learns from rollouts."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np

from bellmax.agents import catalog
from bellmax.agents.base import Agent, OffPolicyAgent, OnPolicyAgent
from bellmax.compute.devices import Devices
from bellmax.compute.keys import KeyData, seed_key
from bellmax.compute.packing import Packed, Packing
from bellmax.data import experience, spaces
from bellmax.data.experience import Rollout, Span
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.learning.sources import ReplayApart, ServedReplay
from bellmax.learning.updates import LearnerState, Learning, Report, Store
from bellmax.learning.warm_start import adopted
from bellmax.maths.schedules import Clock
from bellmax.policies.policy import Policy
from bellmax.replay.buffer import ReplayBuffer
from bellmax.replay.config import Replay
from bellmax.settings import Count, Natural, checked
from bellmax.settings.schema import differences, hints
from bellmax.storage.names import fill, named_arrays

REMEDIES_FOR_NAN = ("learning_rate", "max_grad_norm", "normalize_observations", "normalize_rewards", "reward_scale")


class Learner:
    """Learns from rollouts of any length, from any number of actors.

    Args:
        agent: Such as `PPO()` or `DQN()`.
        spec: The environment's, from `envs.spec`.
        replay: For an off-policy agent. The default is `Replay()`. It may also be a `ReplayClient`.
        seed: Fixes the first weights and all that is drawn.
        steps: The length of the run, over which schedules stretch.
        start_from: A policy whose weights and normalizers take the place of fresh ones.
        devices: How many local devices share each batch, or "all".
    """

    def __init__(
        self,
        agent: Agent,
        spec: EnvSpec,
        *,
        replay: Replay | ServedReplay | None = None,
        seed: int = 0,
        steps: int | None = None,
        start_from: Policy | None = None,
        devices: int | Literal["all"] = 1,
    ) -> None:
        agent, spec = checked(agent, Agent, "agent").resolved(), checked(spec, EnvSpec, "spec")
        served, seed = replay if isinstance(replay, ServedReplay) else None, checked(seed, Natural, "seed")
        catalog.require_fit(agent, spec)
        replay = served._replay_for(Learning(agent, spec)) if served else checked(replay, Replay | None, "replay")
        self._learning, self._devices = Learning(agent, spec, replay_for(agent, replay)), Devices(devices)
        self._total = checked(steps, Count | None, "steps")
        self._initialize(seed_key(seed, "learner"))
        self._connect(served, seed)
        self._programs: dict[Any, tuple[Packing, Callable[..., Any]]] = {}
        if start_from is not None and served and agent.normalize_observations:
            raise BellmaxError("A replay server measures the observations itself, so start_from would lose its scale.")
        if start_from is not None:
            self._state = adopted(self._learning, self._state, checked(start_from, Policy, "start_from")._behaviour)

    def _initialize(self, key: KeyData) -> None:
        learning, clock = self._learning, Clock.at(0, self._total)
        init = jax.jit(learning.init, inline=True)
        self._packing = packing = Packing(jax.eval_shape(init, key, clock))
        # It runs once, so compiling it well would cost more than it saves.
        options = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
        packed = jax.jit(lambda *start: packing.pack(init(*start)), compiler_options=options)(key, clock)
        self._packed = self._devices.everywhere(packed)
        self._steps = 0
        self._exploring = lambda packed: learning.behaviour(packing.unpack(packed), exploring=True)

    def _connect(self, served: ServedReplay | None, seed: int) -> None:
        """Replay is `_inside` the compiled programs, or `_apart` from them: on the host, or on a server."""
        replay = self._learning.replay
        self._buffer: ReplayBuffer | None = self._learning.buffer(replay, seed) if replay and not served else None
        self._hosted = self._buffer if replay and replay.host else None
        self._inside = None if self._hosted else self._buffer
        self._served, source = served, served or self._hosted
        self._apart = source and ReplayApart(source, self._learning, self._packing, self._devices)
        if self._inside:
            self._inside._state = self._devices.everywhere(self._inside._state)
            self._learning = dataclasses.replace(self._learning, ring=self._inside._ring)
        self._learn_stored = self._devices.jit(self._learn_stored_packed, donate_argnums=0)
        self._tick = self._devices.jit(self._tick_packed)

    @property
    def _state(self) -> LearnerState:
        state: LearnerState = self._packing.unpack(self._devices.first(self._packed))
        return state

    @_state.setter
    def _state(self, state: LearnerState) -> None:
        self._packed, self._steps = self._devices.everywhere(self._packing.pack_on_host(state)), state.clock.steps

    @property
    def policy(self) -> Policy:
        """The greedy policy as it is now. Further learning does not change it."""
        return Policy._of(self._learning.behaviour(self._state, exploring=False))

    @property
    def collect_policy(self) -> Policy:
        """The exploring policy as it is now."""
        return Policy(self._devices.first(self._packed), self._exploring)

    @property
    def steps(self) -> int:
        """The real transitions taken in so far."""
        return self._steps

    def learn(self, rollout: Rollout) -> dict[str, float]:
        """Takes in a rollout and does the updates that are due. Returns their number and mean metrics."""
        if self._served:
            raise BellmaxError("This learner's replay is on a server. Add rollouts there, and call learner.update().")
        return self._learn(self._prepare(checked(rollout, Rollout, "rollout")), Span.of(rollout))

    def update(self, count: int = 1) -> dict[str, float]:
        """Does `count` more updates from replay, without new experience. Returns their number and mean metrics."""
        return self._update(checked(count, Count, "count"), steps=0)

    def _update(self, count: int, steps: int) -> dict[str, float]:
        """The clock moves on by `steps` afterwards."""
        if self._apart:
            packed, report = self._apart.update(self._packed, count)
        elif self._inside:
            packed, self._inside._state, report = self._learn_stored(self._inside._state, self._packed, np.int32(count))
        else:
            raise BellmaxError(f"{type(self._learning.agent).__name__} has no replay. Call learner.learn(rollout).")
        packed = self._tick(packed, np.int32(steps)) if steps else packed
        metrics = self._accept(packed, report, self._packing.unpack(packed).clock.steps - self._steps)
        if not metrics["updates"]:
            raise BellmaxError("Replay holds nothing to learn from yet. Call learner.learn(rollout) first.")
        return metrics

    def _tick_packed(self, packed: Packed, steps: Any) -> Packed:
        state = self._packing.unpack(packed)
        return self._packing.pack(state._replace(clock=state.clock.advanced(steps)))

    def _learn_stored_packed(self, ring: Any, packed: Packed, count: Any) -> tuple[Packed, Any, Report]:
        state, ring, report = self._learning.learn_stored(self._packing.unpack(packed), ring, count)
        return self._packing.pack(state), ring, report

    def _prepare(self, rollout: Rollout, trusted: bool = False) -> Rollout:
        """The fields that this agent learns from. A rollout of `collect_policy` needs no checking."""
        agent, spec = self._learning.agent, self._learning.spec
        prepared = Rollout(rollout.steps, rollout.action, carry=rollout.carry)
        if not trusted:
            prepared = spec.conform(rollout, self._learning.carry)
        if not isinstance(agent, OnPolicyAgent):
            return prepared
        prepared.history = rollout.history
        if agent.needs_own_rollouts:
            if rollout.log_prob is None:
                raise BellmaxError(f"{type(agent).__name__} learns only from rollouts of its own collect_policy.")
            prepared.sample, prepared.log_prob = rollout.sample, rollout.log_prob
        elif agent.network.frames > 1 and rollout.history is None:
            prepared.history = spaces.zeros(spec.observation, (rollout.valid.shape[1], agent.network.frames - 1))
        if agent.collection(rollout.valid.shape[1]).episodes:
            # Lengths vary, and each new one would cost a compilation.
            return experience.padded(prepared, 1 << (len(prepared.valid) - 1).bit_length())
        return prepared

    def _learn(self, prepared: Rollout, span: Span) -> dict[str, float]:
        first = prepared.steps.first
        if first.shape not in self._programs:
            self._programs[first.shape] = self._compile(prepared)
        packing, learn = self._programs[first.shape]
        packed, store, report = learn(self._store(span), self._packed, packing.pack_on_host(prepared))
        metrics = self._commit(packed, store, report, span, first[1:].size - int(np.count_nonzero(first[1:])))
        if self._hosted:
            self._hosted._write(prepared, span)
            if (owed := int(self._state.owed[0])) and self._hosted._can_draw(self._hosted._state):
                return self.update(owed)
        return metrics

    def _compile(self, example: Rollout) -> tuple[Packing, Callable[..., Any]]:
        learning, states = self._learning, self._packing
        rollouts = Packing(dataclasses.replace(example, action=spaces.zeros(learning.spec.action, example.valid.shape)))

        def learn(store: Store | None, state: Packed, rollout: Packed) -> tuple[Packed, Store | None, Report]:
            after, store, report = learning.learn(states.unpack(state), store, rollouts.unpack(rollout))
            return states.pack(after), store, report

        # Only replay is donated. The rest stays, so policies remain valid and a NaN can be turned away.
        return rollouts, self._devices.jit(learn, donate_argnums=0)

    def _store(self, span: Span) -> Store | None:
        return Store(self._inside._state, *self._inside._tail_before(span)) if self._inside else None

    def _commit(self, packed: Packed, store: Store | None, report: Report, span: Span, steps: int) -> dict[str, float]:
        if self._inside and store:
            self._inside._state = store.ring
            self._inside._remember(span, store.tail)
        return self._accept(packed, report, steps)

    def _accept(self, packed: Packed, report: Report, steps: int) -> dict[str, float]:
        metrics, finite = report.read()
        if not finite:
            state = self._packing.unpack(packed)
            arrays = named_arrays({"agent": state.agent, "normalizer": state.statistics})
            values: dict[str, Any] = {**metrics, **arrays}
            names = [name for name, value in values.items() if not np.isfinite(value).all()]
            remedies = [name for name in REMEDIES_FOR_NAN if name in hints(type(self._learning.agent))]
            raise BellmaxError(
                f"Learning gave NaN or infinity at step {self.steps + steps:,}, in {', '.join(names[:3])}. "
                f"The weights remain those of step {self.steps:,}. Look at the settings {', '.join(remedies)}."
            )
        self._packed, self._steps = packed, self._steps + steps
        return metrics

    def _snapshot(self) -> dict[str, Any]:
        return {
            "description": self._learning.agent._description(),
            "spec": self._learning.spec.to_json(),
            "state": named_arrays(self._state),
            "replay": self._buffer and self._buffer._snapshot(),
        }

    def _restore(self, snapshot: dict[str, Any]) -> None:
        EnvSpec.from_json(snapshot["spec"]).require_same(self._learning.spec, "the saved one", "The environment")
        if found := differences(snapshot["description"], self._learning.agent._description()):
            raise BellmaxError(f"The learner is not set up like the saved one: {'; '.join(found)}.")
        state = fill(self._state, snapshot["state"])
        if self._buffer:
            self._buffer._restore(snapshot["replay"])
        if self._inside:
            self._inside._state = self._devices.everywhere(self._inside._state)
        self._state = state._replace(clock=state.clock._replace(total=self._state.clock.total))


def replay_for(agent: Agent, replay: Replay | None) -> Replay | None:
    if isinstance(agent, OffPolicyAgent):
        return replay or Replay()
    if replay is not None:
        raise BellmaxError(f"{type(agent).__name__} is on-policy and has no replay. Leave it out, or use SAC or DQN.")
    return None
