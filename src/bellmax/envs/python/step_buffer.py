"""The memory through which actions go to environments and time steps come back."""

import struct
from typing import Any

import numpy as np

from bellmax.data.experience import TimeStep
from bellmax.data.specs import EnvSpec

HEAD = struct.Struct("f???")
"""How a row begins: reward, first, terminated, truncated."""


class StepBuffer:
    """One row of bytes for each environment's action, and one for its time step."""

    def __init__(self, spec: EnvSpec, num_envs: int, memory: Any = None) -> None:
        step_row, action_row = _row_types(spec)
        memory = bytearray(self.size(spec, num_envs)) if memory is None else memory
        self.spec = spec
        self.steps = np.frombuffer(memory, step_row, num_envs)
        self.actions = np.frombuffer(memory, action_row, num_envs, offset=_rounded(self.steps.nbytes))
        self.head = [self.steps[name] for name in ("reward", "first", "terminated", "truncated")]
        self.observation = [self.steps[f"o{index}"] for index in range(len(spec.observation.leaves))]
        self.action = [self.actions[f"a{index}"] for index in range(len(spec.action.leaves))]

    @staticmethod
    def size(spec: EnvSpec, num_envs: int) -> int:
        return sum(_rounded(row.itemsize * num_envs) for row in _row_types(spec))

    def read(self) -> TimeStep:
        step = TimeStep(
            self.spec.observation.unflatten([column.copy() for column in self.observation]),
            *[column.copy() for column in self.head],
        )
        if self.spec.mask_bytes:
            step.mask = self.steps["mask"].copy()
        if self.spec.info:
            step.info = dict(zip(self.spec.info, self.steps["info"].T.copy(), strict=True))
        return step


def row_bytes(table: np.ndarray, index: int) -> memoryview:
    return table[index : index + 1].view(np.uint8).data


def _row_types(spec: EnvSpec) -> tuple[np.dtype, np.dtype]:
    step: list[Any] = [("reward", "f4"), ("first", "?"), ("terminated", "?"), ("truncated", "?")]
    step += [(f"o{index}", leaf.storage, leaf.shape) for index, leaf in enumerate(spec.observation.leaves)]
    step += [("mask", "u1", (spec.mask_bytes,)), ("info", "f4", (len(spec.info),))]
    action = [(f"a{index}", leaf.dtype, leaf.shape) for index, leaf in enumerate(spec.action.leaves)]
    return np.dtype(step, align=True), np.dtype(action, align=True)


def _rounded(size: int) -> int:
    return -(-size // 64) * 64
