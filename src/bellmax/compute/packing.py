"""Packing a pytree's small arrays into one array.

Each array that enters or leaves a compiled call costs a few microseconds, and flattening modules costs
more. With small networks that would be most of a step.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

SMALL = 4096
"""Copying a larger array costs more than passing it."""

Packed = Sequence[Any]
"""One array of 32-bit words, and then the large arrays."""


class _Slot(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    wide: np.dtype
    """The 32-bit dtype that holds its values."""
    place: slice | int
    """A slice of the words for a small array, or the index in `Packed` of a large one."""


class Packing:
    """Packs and unpacks trees shaped like `example`, inside compiled code or on the host with NumPy."""

    def __init__(self, example: Any, small: int = SMALL) -> None:
        leaves, self.structure = jax.tree.flatten(example)
        self.slots: list[_Slot] = []
        self.words = large = 0
        for leaf in leaves:
            dtype, size = np.dtype(leaf.dtype), math.prod(leaf.shape)
            wide = dtype if dtype.itemsize == 4 else np.dtype("f4" if jnp.issubdtype(dtype, jnp.floating) else "i4")
            if size <= small and dtype.itemsize <= 4:
                self.slots.append(_Slot(leaf.shape, dtype, wide, slice(self.words, self.words + size)))
                self.words += size
            else:
                large += 1
                self.slots.append(_Slot(leaf.shape, dtype, wide, large))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Packing) and (self.structure, self.slots) == (other.structure, other.slots)

    def __hash__(self) -> int:
        return self.words

    def pack(self, tree: Any) -> Packed:
        """Packs a tree inside compiled code."""
        small, large = [jnp.zeros(0, jnp.int32)], []
        for slot, leaf in zip(self.slots, jax.tree.leaves(tree), strict=True):
            if isinstance(slot.place, slice):
                small.append(jnp.asarray(leaf, slot.wide).reshape(math.prod(slot.shape)).view(jnp.int32))
            else:
                large.append(jnp.asarray(leaf, slot.dtype))
        return jnp.concatenate(small), *large

    def pack_on_host(self, tree: Any) -> Packed:
        words, large = np.empty(self.words, np.int32), []
        for slot, leaf in zip(self.slots, jax.tree_util.tree_leaves(tree), strict=True):
            if isinstance(slot.place, slice):
                np.ndarray(slot.shape, slot.wide, words, 4 * slot.place.start)[...] = leaf
            else:
                large.append(leaf if leaf.dtype == slot.dtype else leaf.astype(slot.dtype))
        return words, *large

    def packer(self) -> Callable[[Any], Packed]:
        """Returns a faster `pack_on_host` that overwrites its last result, for calls whose results are waited for."""
        words = np.empty(self.words, np.int32)
        views = [
            np.ndarray(slot.shape, slot.wide, words, 4 * slot.place.start) if isinstance(slot.place, slice) else None
            for slot in self.slots
        ]

        def pack(leaves: Any) -> Packed:
            packed = [words]
            for view, leaf in zip(views, jax.tree_util.tree_leaves(leaves), strict=True):
                if view is None:
                    packed.append(leaf)
                else:
                    view[...] = leaf
            return packed

        return pack

    def leaves(self, packed: Packed, count: int | None = None) -> list[Any]:
        """Returns the first `count` leaves. Packed trees may be stacked on leading axes."""
        words, leaves = packed[0], []
        if not isinstance(words, jax.core.Tracer):
            words = np.asarray(words)
        for shape, dtype, wide, place in self.slots[:count]:
            if isinstance(place, slice):
                leaf = words[..., place].view(wide).reshape(words.shape[:-1] + shape)
                leaves.append(leaf if dtype is wide else leaf.astype(dtype))
            else:
                leaves.append(packed[place])
        return leaves

    def unpack(self, packed: Packed) -> Any:
        return jax.tree.unflatten(self.structure, self.leaves(packed))
