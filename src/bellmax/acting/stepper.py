"""Acting in Python environments, where every step is a compiled call and so must carry few arrays."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bellmax.acting.steps import ActingState, act
from bellmax.compute import trees
from bellmax.compute.keys import KeyData
from bellmax.compute.packing import Packed, Packing
from bellmax.data import experience
from bellmax.data.experience import Rollout, TimeStep, map_arrays
from bellmax.data.spaces import ArraySpec
from bellmax.envs.base import Envs
from bellmax.policies.engine import PolicyEngine
from bellmax.policies.function import Decision, PolicyFunction, PolicyState


class Record(NamedTuple):
    """What one step of acting leaves, but for the frame history, which is large and needs no keeping."""

    decision: Decision
    """With the action as a list of arrays, which so are the first leaves."""
    carry: dict[str, Any]
    noise: Any
    key: KeyData

    def acting_state(self, history: Any) -> ActingState:
        return ActingState(PolicyState(history, self.carry, self.noise), self.key)


def _record(
    function: PolicyFunction, state: ActingState, observation: Any, mask: Any, first: Any
) -> tuple[Record, Any]:
    decision, (policy, key) = act(function, observation, mask, first, state)
    decision = decision._replace(action=function.model.spec.action.flatten(decision.action))
    return Record(decision, policy.carry, policy.noise, key), policy.history


def choose(function: PolicyFunction, packing: Packing, before: Packed, history: Any, *seen: Any) -> tuple[Packed, Any]:
    record, history = _record(function, packing.unpack(before).acting_state(history), *seen)
    return packing.pack(record), history


class Stepper:
    """Steps environments with policies of one structure, and keeps the steps and records since `begin`."""

    def __init__(self, envs: Envs, policy: PolicyEngine, step: TimeStep, state: ActingState) -> None:
        shapes, _ = jax.eval_shape(_record, policy.function, state, step.observation, step.mask, step.first)
        self._envs = envs
        self._action_space = policy.function.model.spec.resized(envs.spec.counts).action
        self._packing = Packing(shapes)
        self._no_decision = trees.zeros_like(shapes.decision)
        self._choose = policy.program(choose, self._packing)

    def begin(self, step: TimeStep, state: ActingState) -> None:
        opening = Record(self._no_decision, state.policy.carry, state.policy.noise, state.key)
        self.steps = [step]
        self.records = [self._packing.pack_on_host(opening)]
        self.env_seconds = 0.0
        self._history = self._opening_history = state.policy.history

    def step(self, weights: Packed) -> None:
        step = self.steps[-1]
        space = self._action_space
        seen = (step.observation, step.mask, step.first)
        record, self._history = self._choose(weights, self.records[-1], self._history, *seen)
        stored = self._packing.leaves(record, len(space.leaves))
        action = space.unflatten(map(ArraySpec.to_env_dtype, space.leaves, stored))
        start = time.perf_counter()
        self.steps.append(self._envs.step(action))
        self.env_seconds += time.perf_counter() - start
        self.records.append(record)

    def end(self) -> tuple[TimeStep, ActingState]:
        return self.steps[-1], self._packing.unpack(self.records[-1]).acting_state(self._history)

    def rollout(self) -> Rollout:
        stacked = [np.array(list(map(np.asarray, arrays))) for arrays in zip(*self.records, strict=True)]
        rollout = self.assemble(experience.stack(self.steps), stacked)
        rollout.history = map_arrays(np.asarray, self._opening_history)
        return rollout

    def assemble(self, steps: TimeStep, records: Sequence[Any]) -> Rollout:
        """From `[T+1]` steps and stacked records, on the host or inside compiled code."""
        rows: Record = self._packing.unpack(records)
        decisions = trees.rows(rows.decision, slice(1, None))
        decisions = decisions._replace(action=self._action_space.unflatten(decisions.action))
        return Rollout(steps, **decisions._asdict(), carry=rows.carry)
