"""The place of one environment, or of one seat of a game, in a step buffer."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from bellmax.data import readers
from bellmax.data.declarations import DISCOUNT, Declarations
from bellmax.data.masks import Doubt
from bellmax.data.spaces import ArraySpec
from bellmax.envs.python.mask_watch import MaskWatch
from bellmax.envs.python.step_buffer import HEAD, StepBuffer, row_bytes

FLAG_TYPES = frozenset({bool, np.bool_})


class Slot:
    """Reads an action, and checks and writes what came of it."""

    def __init__(
        self,
        buffer: StepBuffer,
        index: int,
        declared: Declarations,
        mask_method: Callable[[], Any] | None,
        doubt: Doubt,
    ) -> None:
        spec = self._spec = buffer.spec
        self._mask_key = declared.mask_key
        self._discount_key = declared.discount_key if DISCOUNT in spec.extras else None
        self._mask_method = mask_method
        self._doubt = doubt
        self.mask_watch: MaskWatch | None = None
        row = row_bytes(buffer.steps, index)
        self.extras = buffer.steps["extras"][index]
        self.row = row[: len(row) - self.extras.nbytes]
        """Without the extras, which not every checkpoint's hash covers."""
        self.action_row = row_bytes(buffer.actions, index)
        self.info_keys: set[Any] = set()
        self._mask = buffer.steps["mask"][index]
        self._info = buffer.steps["info"][index]
        columns = zip(spec.observation.leaves, buffer.observation, strict=True)
        self._writers = [_writer(leaf, column[index, ...]) for leaf, column in columns]
        self._written = spec.observation.unflatten([column[index, ...] for column in buffer.observation])
        self._is_bare = isinstance(spec.observation, ArraySpec)
        inputs = [(leaf, column[index, ...]) for leaf, column in zip(spec.action.leaves, buffer.action, strict=True)]
        self.action: Callable[[], Any] = lambda: spec.action.unflatten([leaf.member(cell) for leaf, cell in inputs])
        if isinstance(spec.action, ArraySpec):
            leaf, cell = inputs[0]
            is_label = leaf.categorical and not leaf.shape  # as in `member`, but with no Python call on each step
            self.action = functools.partial(cell.__getitem__, ()) if is_label else cell.copy

    def write(self, first: bool, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> bool:
        """Returns whether the episode ends here."""
        if not (isinstance(reward, float) and -1e38 < reward < 1e38):
            reward = readers.read_reward(reward)
        if type(terminated) not in FLAG_TYPES:
            terminated = readers.read_flag(terminated, "terminated", self._doubt)
        if type(truncated) not in FLAG_TYPES:
            truncated = readers.read_flag(truncated, "truncated", self._doubt)
        HEAD.pack_into(self.row, 0, reward, first, terminated, truncated)
        last: bool = terminated or truncated
        spec = self._spec
        raw = observation
        if spec.sets:
            observation = spec.padded(observation)
        if self._is_bare:
            self._writers[0](observation)
        else:
            for write, value in zip(self._writers, spec.observation.flatten(observation), strict=True):
                write(value)
        if spec.sets:
            readers.require_links(spec, self._written)
        if type(info) is not dict:
            info = readers.read_info(info, spec.info, self._doubt)
        mask = readers.read_mask(spec, self._mask_key, observation, info, self._mask_method, last, self._doubt)
        if mask is not None:
            self._mask[:] = mask
        if self.mask_watch and self.mask_watch.steps_left and not last:
            self.mask_watch.add(raw, info, spec.unpack(mask))
        if self._discount_key is not None:
            discount = readers.read_discount(info, self._discount_key, not (first or terminated))
            self.extras[spec.extras.index(DISCOUNT)] = discount
        if spec.info:
            self._keep(info)
        return last

    def write_unseen(self, first: bool, reward: Any, terminated: bool, info: Any = None) -> None:
        """A row whose observation nothing will look at."""
        HEAD.pack_into(self.row, 0, readers.read_reward(reward), first, terminated, False)
        if info is not None and self._spec.info:
            self._keep(readers.read_info(info, self._spec.info, self._doubt))

    def _keep(self, info: Any) -> None:
        self._info[:] = [readers.read_kept(info, key) for key in self._spec.info]
        self.info_keys.update(info)


def _writer(leaf: ArraySpec, cell: np.ndarray) -> Callable[[Any], None]:
    """Copies a value into its cell. The batch checks floats for NaN all at once, so here their form suffices."""
    shape = leaf.shape
    harmless = {leaf.dtype} if leaf.dtype == leaf.storage and not leaf.categorical else set()
    if leaf.storage.kind == "f":
        harmless |= {leaf.dtype, np.dtype(np.float32), np.dtype(np.float64)}
    if max(leaf.low, default=0) <= 0 and min(leaf.high, default=1) >= 1:
        harmless.add(np.dtype(bool))
    labels = range(int(leaf.low[0]), int(leaf.high[0]) + 1) if leaf.categorical and not shape else ()

    def write(value: Any) -> None:
        if type(value) is np.ndarray:
            cell[...] = value if value.shape == shape and value.dtype in harmless else leaf.to_storage(value)
        else:
            cell[...] = (
                value if isinstance(value, int | np.integer) and int(value) in labels else leaf.to_storage(value)
            )

    return write
