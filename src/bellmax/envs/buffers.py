"""The memory through which actions go to environments and time steps come back.

Whatever comes from Python code or a dataset is checked and converted here, by a `Slot`.
"""

import functools
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bellmax.data import readers
from bellmax.data.checks import REWARD
from bellmax.data.experience import TimeStep
from bellmax.data.fields import INFO
from bellmax.data.masks import Warn
from bellmax.data.spaces import ArraySpec
from bellmax.data.specs import EnvSpec
from bellmax.envs.mask_watch import MaskWatch
from bellmax.errors import BellmaxError, EnvError

HEAD = struct.Struct("f???")
"""The layout of the start of a row: reward, first, terminated, truncated."""
FLAG_TYPES = frozenset({bool, np.bool_})


class StepBuffer:
    """One row of bytes for each environment's action, and one for its time step."""

    def __init__(self, spec: EnvSpec, num_envs: int, memory: Any = None, offset: int = 0) -> None:
        memory = bytearray(size_of([spec], num_envs)) if memory is None else memory
        step_row, action_row = _row_types(spec)
        self.spec = spec
        self.steps = np.frombuffer(memory, step_row, num_envs, offset)
        self.actions = np.frombuffer(memory, action_row, num_envs, offset + _rounded(self.steps.nbytes))
        self.head = [self.steps[name] for name in ("reward", "first", "terminated", "truncated")]
        self.observation = [self.steps[f"o{index}"] for index in range(len(spec.observation.leaves))]
        self.action = [self.actions[f"a{index}"] for index in range(len(spec.action.leaves))]
        columns = zip(spec.observation.leaves, self.observation, strict=True)
        self.fields = {field.name: self.steps[f"f {field.name}"] for field in spec.fields_of("environment")}
        self._floats = [(leaf, column) for leaf, column in columns if leaf.storage.kind == "f"]

    def read(self, place: Callable[[int], str]) -> TimeStep:
        """Returns a copy of all rows. `place` says where a row came from, for an error."""
        for leaf, column in self._floats:
            if np.count_nonzero(np.isfinite(column)) < column.size:
                index = int(np.argwhere(~np.isfinite(column))[0, 0])
                try:
                    leaf.to_storage(column[index])
                except BellmaxError as error:
                    raise EnvError(f"{place(index)}: {error}") from None
        observation = self.spec.observation.unflatten([column.copy() for column in self.observation])
        mask = self.steps["mask"].copy() if self.spec.mask_bytes else None
        fields = {name: column.copy() for name, column in self.fields.items()}
        reward, first, terminated, truncated = [column.copy() for column in self.head]
        return TimeStep(observation, reward, first, terminated, truncated, mask, fields=fields)


def step_buffers(specs: Sequence[EnvSpec], num_envs: int, memory: Any = None) -> list[StepBuffer]:
    """Returns one buffer for each spec. An environment with several players has several specs."""
    memory = bytearray(size_of(specs, num_envs)) if memory is None else memory
    offsets = itertools.accumulate((size_of([spec], num_envs) for spec in specs), initial=0)
    return [StepBuffer(spec, num_envs, memory, offset) for spec, offset in zip(specs, offsets, strict=False)]


def size_of(specs: Sequence[EnvSpec], num_envs: int) -> int:
    return sum(_rounded(row.itemsize * num_envs) for spec in specs for row in _row_types(spec))


def _row_types(spec: EnvSpec) -> tuple[np.dtype, np.dtype]:
    """Returns the dtypes of a step and an action. Checkpoints hash a step up to "unhashed", so that part is fixed."""
    step: list[Any] = [("reward", "f4"), ("first", "?"), ("terminated", "?"), ("truncated", "?")]
    step += [(f"o{index}", leaf.storage, leaf.shape) for index, leaf in enumerate(spec.observation.leaves)]
    step += [("mask", "u1", (spec.mask_bytes,))]
    step += [(f"f {each.name}", each.dtype, each.shape) for each in spec.fields if each.is_info]
    step += [("unhashed", "f4", (0,))]
    step += [(f"f {each.name}", each.dtype, each.shape) for each in spec.fields if not each.is_info]
    action = [(f"a{index}", leaf.dtype, leaf.shape) for index, leaf in enumerate(spec.action.leaves)]
    return np.dtype(step, align=True), np.dtype(action, align=True)


def _rounded(size: int) -> int:
    return -(-size // 64) * 64


class Slot:
    """Reads actions from one row of a buffer, and checks and writes the results of the step.

    If `index` is a slice, it handles all those rows at once, as arrays with a leading axis.
    """

    def __init__(
        self, buffer: StepBuffer, index: Any, mask_key: str, mask_method: Callable[[], Any] | None, warn_once: Warn
    ) -> None:
        spec = self._spec = buffer.spec
        self._batch = buffer.steps[index].shape
        self._mask_key = mask_key
        self._mask_method = mask_method
        self._warn_once = warn_once
        self.mask_watch: MaskWatch | None = None
        self.action_row = buffer.actions[index, ...][None].view(np.uint8).data
        step_row = buffer.steps[index, ...][None].view(np.uint8).data
        self.row = step_row[: buffer.steps.dtype.fields["unhashed"][1]]  # type: ignore[index]
        self.fields = {name: column[index, ...] for name, column in buffer.fields.items()}
        self.info_keys: set[Any] = set()
        self._from_info = [(field, self.fields[field.name]) for field in spec.fields if field.info_key is not None]
        self._costs = [] if self._batch else [(key, self.fields[INFO + key]) for key, _ in spec.constraints]
        self._head = [column[index, ...] for column in buffer.head]
        self._mask = buffer.steps["mask"][index]
        cells = [column[index, ...] for column in buffer.observation]
        self._writers = list(map(_writer, spec.observation.leaves, cells))
        self._written = spec.observation.unflatten(cells)
        self._is_bare = isinstance(spec.observation, ArraySpec)
        inputs = [(leaf, column[index, ...]) for leaf, column in zip(spec.action.leaves, buffer.action, strict=True)]
        self.action: Callable[[], Any] = lambda: spec.action.unflatten([leaf.member(cell) for leaf, cell in inputs])
        if isinstance(spec.action, ArraySpec):
            leaf, cell = inputs[0]
            is_label = leaf.categorical and not leaf.shape  # as in `member`, but with no Python call on each step
            self.action = functools.partial(cell.__getitem__, ()) if is_label else cell.copy

    def write(self, first: Any, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> Any:
        """Checks and writes one time step, and returns whether it ends the episode."""
        spec = self._spec
        raw = observation
        if self._batch:
            head = (REWARD.to_storage(reward, self._batch), first, terminated, truncated)
            for cells, values in zip(self._head, head, strict=True):
                cells[...] = values
            last = terminated | truncated
        else:
            if spec.reward_weights and not first:
                reward, parts = readers.weigh_reward(spec, reward)
                info = {**readers.read_info(info, (), self._warn_once), **parts}
            if not (isinstance(reward, float) and -1e38 < reward < 1e38):
                reward = readers.read_reward(reward)
            if type(terminated) not in FLAG_TYPES:
                terminated = readers.read_flag(terminated, "terminated", self._warn_once)
            if type(truncated) not in FLAG_TYPES:
                truncated = readers.read_flag(truncated, "truncated", self._warn_once)
            HEAD.pack_into(self.row, 0, reward, first, terminated, truncated)
            last = terminated or truncated
            if spec.sets:
                observation = spec.padded(observation)
        if self._is_bare:
            self._writers[0](observation)
        else:
            for write, value in zip(self._writers, spec.observation.flatten(observation), strict=True):
                write(value)
        if spec.sets:
            readers.require_links(spec, self._written, len(self._batch))
        if type(info) is not dict:
            info = readers.read_info(info, spec.info, self._warn_once)
        mask = readers.read_mask(spec, self._mask_key, observation, info, self._mask_method, last, self._warn_once)
        if mask is not None:
            self._mask[:] = mask
        if self.mask_watch and self.mask_watch.steps_left and not last:
            self.mask_watch.add(raw, info, spec.unpack(mask))
        if self._from_info:
            self._write_fields(info, ~(first | terminated) if self._batch else not (first or terminated))
            for key, cell in self._costs:
                if not first and key in info and not math.isfinite(cell):
                    raise BellmaxError(f'info["{key}"] has a limit, and so must be finite, but is {info[key]!r:.80}.')
        return last

    def write_unseen(self, first: bool, reward: Any, terminated: bool, info: Any = None) -> None:
        """Writes a row whose observation nothing will look at."""
        HEAD.pack_into(self.row, 0, readers.read_reward(reward), first, terminated, False)
        if info is not None and self._from_info:
            self._write_fields(readers.read_info(info, self._spec.info, self._warn_once), is_discounted=False)

    def _write_fields(self, info: Any, is_discounted: Any) -> None:
        for field, cells in self._from_info:
            cells[...] = readers.read_field(field, info, is_discounted, self._batch)
        if self._spec.info:
            self.info_keys.update(info)


def _writer(leaf: ArraySpec, cell: np.ndarray) -> Callable[[Any], None]:
    """Returns a function that copies a value into the cell. It leaves NaN to `StepBuffer.read`, which is faster."""
    shape = cell.shape
    batch = shape[: len(shape) - len(leaf.shape)]
    harmless = {leaf.dtype} if leaf.dtype == leaf.storage and not leaf.categorical else set()
    if leaf.storage.kind == "f":
        harmless |= {leaf.dtype, np.dtype(np.float32), np.dtype(np.float64)}
    if max(leaf.low, default=0) <= 0 and min(leaf.high, default=1) >= 1:
        harmless.add(np.dtype(bool))
    labels = range(int(leaf.low[0]), int(leaf.high[0]) + 1) if leaf.categorical and not shape else ()

    def write(value: Any) -> None:
        if type(value) is np.ndarray:
            is_plain = value.shape == shape and value.dtype in harmless
        else:
            is_plain = isinstance(value, int | np.integer) and int(value) in labels
        cell[...] = value if is_plain else leaf.to_storage(value, batch)

    return write
