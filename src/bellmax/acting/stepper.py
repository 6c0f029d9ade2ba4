"""Acting in Python environments, where every step is a compiled call and so must carry few arrays."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bellmax.acting.steps import ActingState, act
from bellmax.compute import trees
from bellmax.compute.keys import KeyData
from bellmax.compute.packing import Packed, Packing
from bellmax.data import experience
from bellmax.data.experience import Rollout, TimeStep, map_arrays
from bellmax.data.spaces import ArraySpec, Space
from bellmax.envs.base import Envs
from bellmax.policies.engine import PolicyEngine
from bellmax.policies.function import Decision, PolicyFunction, PolicyState

Seen = tuple[Any, Any, Any]
"""The observation, mask and `first` of a step."""


class StepRecord(NamedTuple):
    """What one step of acting leaves, but for the frame history, which is large and needs no keeping."""

    decision: Decision
    """With the action as a list of arrays, which so are the first leaves."""
    carry: dict[str, Any]
    noise: Any
    key: KeyData

    def acting_state(self, history: Any) -> ActingState:
        return ActingState(PolicyState(history, self.carry, self.noise), self.key)


def _record(function: PolicyFunction, state: ActingState, seen: Seen) -> tuple[StepRecord, Any]:
    decision, (policy, key) = act(function, *seen, state)
    decision = decision._replace(action=function.model.spec.action.flatten(decision.action))
    return StepRecord(decision, policy.carry, policy.noise, key), policy.history


class RecordFormat(NamedTuple):
    """Packed records, for one structure of policy in one batch of environments."""

    packing: Packing
    action_space: Space

    def next(self, function: PolicyFunction, before: Packed, history: Any, seen: Seen) -> tuple[Packed, Any]:
        """Acts. Returns the frame history too."""
        record, history = _record(function, self.packing.unpack(before).acting_state(history), seen)
        return self.packing.pack(record), history

    def rollout(self, steps: TimeStep, records: Sequence[Any]) -> Rollout:
        """From `[T+1]` steps and stacked records, on the host or inside compiled code."""
        rows: StepRecord = self.packing.unpack(records)
        decisions = trees.rows(rows.decision, slice(1, None))
        decisions = decisions._replace(action=self.action_space.unflatten(decisions.action))
        return Rollout(steps, **decisions._asdict(), carry=rows.carry)


def choose(function: PolicyFunction, form: RecordFormat, packing: Packing, given: Packed, history: Any) -> Any:
    before, seen = packing.unpack(given)
    return form.next(function, before, history, seen)


class Stepper:
    """Steps environments with policies of one structure, and keeps the steps and records since `begin`."""

    def __init__(self, envs: Envs, policy: PolicyEngine, step: TimeStep, state: ActingState) -> None:
        self._envs = envs
        self._spec = policy.function.model.spec
        shapes, _ = policy.program(_record).eval_shape(policy.arrays, state, self._seen(step))
        self.form = RecordFormat(Packing(shapes), self._spec.resized(envs.spec.counts).action)
        self._no_decision = trees.zeros_like(shapes.decision)
        self.begin(step, state)
        given = Packing((self.records[0], self._seen(step)))
        self._pack = given.packer()
        self._choose = policy.program(choose, self.form, given)

    def _seen(self, step: TimeStep) -> Seen:
        return self._spec.joins(step.observation), step.mask, step.first

    def begin(self, step: TimeStep, state: ActingState) -> None:
        opening = StepRecord(self._no_decision, state.policy.carry, state.policy.noise, state.key)
        self.steps = [step]
        self.records = [self.form.packing.pack_on_host(opening)]
        self.env_seconds = 0.0
        self.history = self._opening_history = state.policy.history

    def step(self, weights: Packed) -> None:
        given = self._pack((self.records[-1], self._seen(self.steps[-1])))
        self.carry_out(*self._choose(weights, given, self.history))

    def carry_out(self, record: Packed, history: Any) -> None:
        """Steps the environments with the action that was chosen for their last step."""
        record = (np.asarray(record[0]), *record[1:])
        space = self.form.action_space
        stored = self.form.packing.leaves(record, len(space.leaves))
        action = space.unflatten(map(ArraySpec.to_env_dtype, space.leaves, stored))
        start = time.perf_counter()
        self.steps.append(self._envs.step(action))
        self.env_seconds += time.perf_counter() - start
        self.records.append(record)
        self.history = history

    def end(self) -> tuple[TimeStep, ActingState]:
        return self.steps[-1], self.form.packing.unpack(self.records[-1]).acting_state(self.history)

    def rollout(self) -> Rollout:
        stacked = [np.array(arrays) for arrays in zip(*self.records, strict=True)]
        rollout = self.form.rollout(experience.stack(self.steps), stacked)
        rollout.history = map_arrays(np.asarray, self._opening_history)
        return rollout
