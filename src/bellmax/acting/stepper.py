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
from bellmax.data.experience import Rollout, Sample, TimeStep, map_arrays
from bellmax.data.spaces import ArraySpec
from bellmax.envs.base import Envs
from bellmax.policies.function import PolicyFunction, PolicyState
from bellmax.policies.policy import Policy


class Record(NamedTuple):
    """What one step of acting leaves, but for the frame history, which is large and needs no keeping."""

    action: list[Any]
    sample: Sample
    log_prob: Any
    carry: dict[str, Any]
    noise: Any
    key: KeyData

    def mind(self, history: Any) -> ActingState:
        return ActingState(PolicyState(history, self.carry, self.noise), self.key)


def _record(behaviour: PolicyFunction, mind: ActingState, *seen: Any) -> tuple[Record, Any]:
    observation, mask, first = seen
    (action, sample, log_prob), ((history, carry, noise), key) = act(behaviour, observation, mask, first, mind)
    return Record(behaviour.model.spec.action.flatten(action), sample, log_prob, carry, noise, key), history


def choose(behaviour: PolicyFunction, packing: Packing, before: Packed, history: Any, *seen: Any) -> tuple[Packed, Any]:
    record, history = _record(behaviour, packing.unpack(before).mind(history), *seen)
    return packing.pack(record), history


class Stepper:
    """Steps environments with policies of one structure, and keeps the steps and records since `begin`."""

    def __init__(self, envs: Envs, policy: Policy, step: TimeStep, mind: ActingState) -> None:
        shapes, _ = jax.eval_shape(_record, policy._behaviour, mind, step.observation, step.mask, step.first)
        self.envs, self.packing, self._no_decision = envs, Packing(shapes), trees.zeros_like(shapes[:3])
        self._choose = policy._program(choose, self.packing)

    def begin(self, step: TimeStep, mind: ActingState) -> None:
        (self._history, carry, noise), key = mind
        self.steps, self.records = [step], [self.packing.pack_on_host((self._no_decision, carry, noise, key))]
        self.env_seconds, self._opening_history = 0.0, self._history

    def step(self, weights: Packed) -> None:
        step, space = self.steps[-1], self.envs.spec.action
        seen = (step.observation, step.mask, step.first)
        record, self._history = self._choose(weights, self.records[-1], self._history, *seen)
        action = space.unflatten(
            map(ArraySpec.to_env_dtype, space.leaves, self.packing.leaves(record, len(space.leaves)))
        )
        start = time.perf_counter()
        self.steps.append(self.envs.step(action))
        self.env_seconds += time.perf_counter() - start
        self.records.append(record)

    def end(self) -> tuple[TimeStep, ActingState]:
        return self.steps[-1], self.packing.unpack(self.records[-1]).mind(self._history)

    def rollout(self) -> Rollout:
        stacked = [np.array(list(map(np.asarray, arrays))) for arrays in zip(*self.records, strict=True)]
        rollout = self.assemble(experience.stack(self.steps), stacked)
        rollout.action = self.envs.spec.layout.to_env_dtype(rollout.action)
        rollout.history = map_arrays(np.asarray, self._opening_history)
        return rollout

    def assemble(self, steps: TimeStep, records: Sequence[Any]) -> Rollout:
        """From `[T+1]` steps and stacked records, on the host or inside compiled code."""
        rows: Record = self.packing.unpack(records)
        action, sample, log_prob = trees.rows(rows[:3], slice(1, None))
        return Rollout(steps, self.envs.spec.action.unflatten(action), sample, log_prob, rows.carry)
