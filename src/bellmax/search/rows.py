"""Steps and actions as bytes, which are cheap to keep, to compare and to join into a batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bellmax.data import spaces
from bellmax.data.experience import Sample, TimeStep
from bellmax.data.masks import Warn
from bellmax.data.specs import EnvSpec
from bellmax.envs.buffers import Slot, StepBuffer
from bellmax.envs.python.runner import mask_method_of
from bellmax.errors import BellmaxError

BATCH_SIZES = (1, 4, 16, 32, 64)
"""A batch is padded to one of these sizes, since a policy is compiled for each."""


class Rows:
    """Converts between an environment's values and rows of bytes, with the checks that training applies."""

    def __init__(self, spec: EnvSpec, mask_key: str, warn_once: Warn) -> None:
        self.spec = spec
        self.warn_once = warn_once
        self._mask_key = mask_key
        self._buffers = {size: StepBuffer(spec, size) for size in BATCH_SIZES}
        self._own = StepBuffer(spec, 1)
        self._slot = Slot(self._own, 0, mask_key, self._mask, warn_once)
        self._writing: tuple[Any, Any, bool] = (None, None, False)

    def step(self, env: Any, observation: Any, info: Any, is_over: bool) -> bytes:
        """Returns the row of an observation and its mask. It has no reward, so that equal states have equal rows."""
        self._writing = env, info, is_over
        self._slot.write(True, observation, 0.0, is_over, False, info)
        return self._own.steps.tobytes()

    def _mask(self) -> Any:
        env, info, is_over = self._writing
        if hasattr(info, "get") and (mask := info.get(self._mask_key)) is not None:
            return mask
        if method := mask_method_of(env):
            return method()
        if not is_over:
            raise BellmaxError(
                f'info["{self._mask_key}"] is missing. Give it on every step that does not end an episode.'
            )
        return None

    def batch(self, rows: Sequence[bytes]) -> TimeStep:
        """Returns the rows as a batch. It is padded with earlier rows."""
        buffer = self._buffers[next(size for size in BATCH_SIZES if size >= len(rows))]
        buffer.steps[: len(rows)] = np.frombuffer(b"".join(rows), buffer.steps.dtype)
        return buffer.read(lambda index: "In a copy of the environment")

    def legal(self, row: bytes) -> np.ndarray | None:
        return self.spec.unpack(np.frombuffer(row, self._own.steps.dtype)["mask"][0]) if self.spec.mask_bytes else None

    def actions(self, batch: Any) -> list[bytes]:
        """Returns the row of each action of a batch."""
        columns = self.spec.action.flatten(self.spec.layout.to_env_dtype(batch))
        table = np.zeros(len(columns[0]), self._own.actions.dtype)
        for name, column in zip(table.dtype.names or (), columns, strict=True):
            table[name] = column
        data, size = table.tobytes(), table.itemsize
        return [data[start : start + size] for start in range(0, len(data), size)]

    def action_batch(self, rows: Sequence[bytes]) -> Any:
        table = np.frombuffer(b"".join(rows), self._own.actions.dtype)
        return self.spec.action.unflatten([table[name] for name in table.dtype.names or ()])

    def action(self, row: bytes) -> Any:
        """Returns the action as the environment takes it."""
        self._slot.action_row[:] = row
        return self._slot.action()

    def row_of(self, action: Any) -> bytes:
        """Refuses an action that is outside the space."""
        space, pairs = self.spec.action, list(spaces.pairs(self.spec.action, action))
        if any(leaf.outside(leaf.to_storage(value)).any() for leaf, value in pairs):
            raise BellmaxError(f"The action {action!r:.80} is outside the action space.")
        return self.actions(space.unflatten([np.asarray(value)[None] for _, value in pairs]))[0]

    def allows(self, row: bytes, action: bytes) -> bool:
        """Returns whether the action is legal at this step."""
        if (legal := self.legal(row)) is None:
            return True
        picks = self.sample(action).discrete[0]
        return bool(self.spec.options.given(legal, picks, np)[self.spec.layout.offsets.astype(int) + picks].all())

    def sample(self, row: bytes) -> Sample:
        """Returns the action in the flat form, as a batch of one."""
        return self.spec.layout.encode(self.action_batch([row]), (1,), np)
