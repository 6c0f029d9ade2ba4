"""The memory through which actions go to environments and time steps come back."""

import itertools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from bellmax.data.experience import TimeStep
from bellmax.data.specs import EnvSpec

HEAD = struct.Struct("f???")
"""How a row begins: reward, first, terminated, truncated."""


class StepBuffer:
    """One row of bytes for each environment's action, and one for its time step."""

    def __init__(self, spec: EnvSpec, num_envs: int, memory: Any, offset: int) -> None:
        step_row, action_row = _row_types(spec)
        self.spec = spec
        self.steps = np.frombuffer(memory, step_row, num_envs, offset)
        self.actions = np.frombuffer(memory, action_row, num_envs, offset + _rounded(self.steps.nbytes))
        self.head = [self.steps[name] for name in ("reward", "first", "terminated", "truncated")]
        self.observation = [self.steps[f"o{index}"] for index in range(len(spec.observation.leaves))]
        self.action = [self.actions[f"a{index}"] for index in range(len(spec.action.leaves))]
        columns = zip(spec.observation.leaves, self.observation, strict=True)
        self.floats = [(leaf, column) for leaf, column in columns if leaf.storage.kind == "f"]

    def read(self) -> TimeStep:
        step = TimeStep(
            self.spec.observation.unflatten([column.copy() for column in self.observation]),
            *[column.copy() for column in self.head],
        )
        if self.spec.mask_bytes:
            step.mask = self.steps["mask"].copy()
        if self.spec.info:
            step.info = dict(zip(self.spec.info, self.steps["info"].T.copy(), strict=True))
        if self.spec.extras:
            step.extras = dict(zip(self.spec.extras, self.steps["extras"].T.copy(), strict=True))
        return step


def step_buffers(specs: Sequence[EnvSpec], num_envs: int, memory: Any = None) -> list[StepBuffer]:
    """One for an ordinary environment, and one for each seat of a game."""
    memory = bytearray(size_of(specs, num_envs)) if memory is None else memory
    offsets = itertools.accumulate((size_of([spec], num_envs) for spec in specs), initial=0)
    return [StepBuffer(spec, num_envs, memory, offset) for spec, offset in zip(specs, offsets, strict=False)]


def size_of(specs: Sequence[EnvSpec], num_envs: int) -> int:
    return sum(_rounded(row.itemsize * num_envs) for spec in specs for row in _row_types(spec))


def row_bytes(table: np.ndarray, index: int) -> memoryview:
    return table[index : index + 1].view(np.uint8).data


def _row_types(spec: EnvSpec) -> tuple[np.dtype, np.dtype]:
    """Checkpoints hold a hash of these bytes, so a new field must take no room where it is not used."""
    step: list[Any] = [("reward", "f4"), ("first", "?"), ("terminated", "?"), ("truncated", "?")]
    step += [(f"o{index}", leaf.storage, leaf.shape) for index, leaf in enumerate(spec.observation.leaves)]
    step += [("mask", "u1", (spec.mask_bytes,))]
    step += [("info", "f4", (len(spec.info),)), ("extras", "f4", (len(spec.extras),))]
    action = [(f"a{index}", leaf.dtype, leaf.shape) for index, leaf in enumerate(spec.action.leaves)]
    return np.dtype(step, align=True), np.dtype(action, align=True)


def _rounded(size: int) -> int:
    return -(-size // 64) * 64
