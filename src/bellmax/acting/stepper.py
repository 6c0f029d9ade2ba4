"""Acting in Python environments. Every step is a compiled call, so its inputs are packed into few arrays."""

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

PolicyInputs = tuple[Any, Any, Any]
"""The observation, mask and `first` of a step."""


class StepRecord(NamedTuple):
    """The result of one step of acting, without the frame history, which is large and need not be kept."""

    decision: Decision
    """The decision, whose action is flattened to a list of arrays, so that they are the record's first leaves."""
    carry: dict[str, Any]
    noise: Any
    key: KeyData

    def acting_state(self, history: Any) -> ActingState:
        return ActingState(PolicyState(history, self.carry, self.noise), self.key)


def _record(function: PolicyFunction, state: ActingState, inputs: PolicyInputs) -> tuple[StepRecord, Any]:
    decision, (policy, key) = act(function, *inputs, state)
    decision = decision._replace(action=function.model.spec.action.flatten(decision.action))
    return StepRecord(decision, policy.carry, policy.noise, key), policy.history


class RecordFormat(NamedTuple):
    """The packed layout of records, for one structure of policy in one batch of environments."""

    packing: Packing
    action_space: Space

    def next(self, function: PolicyFunction, before: Packed, history: Any, inputs: PolicyInputs) -> tuple[Packed, Any]:
        """Chooses an action, and returns the packed record and the new frame history."""
        record, history = _record(function, self.packing.unpack(before).acting_state(history), inputs)
        return self.packing.pack(record), history

    def rollout(self, steps: TimeStep, records: Sequence[Any]) -> Rollout:
        """Builds a rollout from `[T+1]` steps and stacked records, on the host or inside compiled code."""
        rows: StepRecord = self.packing.unpack(records)
        decisions = trees.rows(rows.decision, slice(1, None))
        decisions = decisions._replace(action=self.action_space.unflatten(decisions.action))
        return Rollout(steps, **decisions._asdict(), carry=rows.carry)


def choose(function: PolicyFunction, record_format: RecordFormat, packing: Packing, given: Packed, history: Any) -> Any:
    before, inputs = packing.unpack(given)
    return record_format.next(function, before, history, inputs)


class Stepper:
    """Steps environments with policies of one structure, and keeps the steps and records since `begin`."""

    def __init__(self, envs: Envs, policy: PolicyEngine, step: TimeStep, state: ActingState) -> None:
        self._envs = envs
        self._spec = policy.function.model.spec
        shapes, _ = policy.program(_record).eval_shape(policy.arrays, state, self._inputs(step))
        self.format = RecordFormat(Packing(shapes), self._spec.resized(envs.spec.counts).action)
        self._no_decision = trees.zeros_like(shapes.decision)
        self.begin(step, state)
        given = Packing((self.records[0], self._inputs(step)))
        self._pack = given.packer()
        self._choose = policy.program(choose, self.format, given)

    def _inputs(self, step: TimeStep) -> PolicyInputs:
        return self._spec.joins(step.observation), step.mask, step.first

    def begin(self, step: TimeStep, state: ActingState) -> None:
        opening = StepRecord(self._no_decision, state.policy.carry, state.policy.noise, state.key)
        self.steps = [step]
        self.records = [self.format.packing.pack_on_host(opening)]
        self.env_seconds = 0.0
        self.history = self._opening_history = state.policy.history

    def step(self, weights: Packed) -> None:
        given = self._pack((self.records[-1], self._inputs(self.steps[-1])))
        self.carry_out(*self._choose(weights, given, self.history))

    def carry_out(self, record: Packed, history: Any) -> None:
        """Steps the environments with the action that was chosen for their last step."""
        record = (np.asarray(record[0]), *record[1:])
        space = self.format.action_space
        stored = self.format.packing.leaves(record, len(space.leaves))
        action = space.unflatten(map(ArraySpec.to_env_dtype, space.leaves, stored))
        start = time.perf_counter()
        self.steps.append(self._envs.step(action))
        self.env_seconds += time.perf_counter() - start
        self.records.append(record)
        self.history = history

    def end(self) -> tuple[TimeStep, ActingState]:
        return self.steps[-1], self.format.packing.unpack(self.records[-1]).acting_state(self.history)

    def rollout(self) -> Rollout:
        stacked = [np.array(arrays) for arrays in zip(*self.records, strict=True)]
        rollout = self.format.rollout(experience.stack(self.steps), stacked)
        rollout.history = map_arrays(np.asarray, self._opening_history)
        return rollout
