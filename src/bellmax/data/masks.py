"""Reads action masks in the many forms that environments give them."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from bellmax.data.spaces import ArraySpec, NestSpec, Space
from bellmax.errors import BellmaxError

MAX_CHOICES = 2**20
"""An integer `Box` with more values than this in one element is treated as a continuous action, and rounded."""
Warn = Callable[[str], None]
"""A function that takes a warning about an input that can be read, but may be misread."""


def _counts(leaf: ArraySpec) -> np.ndarray:
    low, high = leaf.bounds
    return high.ravel().astype(np.float64) - low.ravel() + 1


def is_discrete(leaf: ArraySpec) -> bool:
    return leaf.categorical or (leaf.storage.kind != "f" and bool((_counts(leaf) <= MAX_CHOICES).all()))


@lru_cache(256)
def sizes_of(space: Space) -> tuple[int, ...]:
    return tuple(int(count) for leaf in space.leaves if is_discrete(leaf) for count in _counts(leaf))


@lru_cache(64)
def _warning_about_order(space: Space) -> str | None:
    """Returns a warning if a Dict's keys are sorted, because Gymnasium may have changed the author's order."""
    if isinstance(space, ArraySpec):
        return None
    sizes = {key: sum(sizes_of(part)) for key, part in zip(space.keys, space.parts, strict=True) if sizes_of(part)}
    if not space.is_dict or len(sizes) < 2 or list(map(str, sizes)) != sorted(map(str, sizes)):
        return next(filter(None, map(_warning_about_order, space.parts)), None)
    order = ", then ".join(f"{size} for {key!r}" for key, size in sizes.items())
    form = ", ".join(f'"{key}": [...]' for key in sizes)
    return (
        f"The mask for {space.name} has no keys, and Gymnasium may have sorted those of the Dict. Its entries are "
        f"read in this order: {order:.300}. To be sure, give it as a dict: {{{form:.300}}}."
    )


def unambiguous(space: Space, legal: np.ndarray) -> Any:
    """Returns a flat mask as a dict if the order of its entries could be misread, and otherwise unchanged."""
    if isinstance(space, ArraySpec) or not _warning_about_order(space):
        return legal
    pieces = np.split(legal, np.cumsum([sum(sizes_of(part)) for part in space.parts])[:-1])
    parts = zip(space.keys, space.parts, pieces, strict=True)
    return {key: unambiguous(part, piece) for key, part, piece in parts if len(piece)}


def read(space: Space, mask: Any, batch: tuple[int, ...] = (), xp: Any = np, warn_once: Warn | None = None) -> Any:
    """Converts a mask in any accepted form to `bool[*batch, options]`."""
    sizes = sizes_of(space)
    if mask is None:
        return xp.ones((*batch, sum(sizes)), bool)
    if isinstance(space, NestSpec):
        if (parts := _by_part(space, mask, batch)) is not None:
            pairs = zip(space.parts, parts, strict=True)
            return xp.concatenate([read(*pair, batch, xp, warn_once) for pair in pairs], -1)
        if warn_once and (message := _warning_about_order(space)):
            warn_once(message)
    arrays = _mask_arrays(mask, batch, xp, space.name)
    lengths = tuple(array.shape[-1] for array in arrays)
    flat = arrays[0] if len(arrays) == 1 else xp.concatenate(arrays, -1)
    if lengths == (sum(sizes),) or lengths == sizes:
        return flat
    if sizes and flat.shape[-1] == len(sizes) * max(sizes):  # one array for all dimensions, padded to the largest
        used = np.arange(max(sizes)) < np.array(sizes)[:, None]
        shape = (len(lengths), lengths[0]) if len(arrays) > 1 else np.shape(mask)[len(batch) :]
        is_table = shape == sizes != used.shape
        if warn_once and (is_table or (xp is np and flat[..., ~used.ravel()].any())):
            warn_once(
                f"The mask for {space.name} is read as one row for each of the choices {list(sizes)!s:.80}, with "
                "padding, but looks like a table of legal combinations. Each choice is masked on its own: leave the "
                "padding 0, or make the combinations one Discrete action with the table as its flat mask."
            )
        return flat[..., np.flatnonzero(used)]
    raise BellmaxError(
        f"The mask for {space.name} must have one entry for each value of each choice, "
        f"{list(sizes)!s:.80} or {sum(sizes)} in all, but has {list(lengths)!s:.80}."
    )


def _by_part(space: NestSpec, mask: Any, batch: tuple[int, ...]) -> list[Any] | None:
    """Returns the mask of each part, or None if the mask is not nested like the space."""
    is_sequence = isinstance(mask, tuple | list) and not _is_one_array(mask, batch)
    if not space.is_dict and is_sequence and len(mask) == len(space.keys):
        return list(mask)
    if not isinstance(mask, Mapping):
        return None
    if unknown := [key for key in mask if key not in space.keys]:
        raise BellmaxError(f"The mask has the key {unknown[0]!r}, but {space.name} has {list(space.keys)}.")
    return [mask.get(key) for key in space.keys]


def by_leaf(space: Space, mask: Any, batch: tuple[int, ...]) -> list[Any] | None:
    """Returns the mask of each array, or None if the mask is not nested like the space at every level."""
    if isinstance(space, ArraySpec) or mask is None:
        return [mask] * len(space.leaves)
    if (parts := _by_part(space, mask, batch)) is None:
        return None
    inner = [by_leaf(*pair, batch) for pair in zip(space.parts, parts, strict=True)]
    return None if any(each is None for each in inner) else [leaf for each in inner for leaf in each or ()]


def _is_one_array(mask: Any, batch: tuple[int, ...]) -> bool:
    """Returns whether a list or tuple holds the numbers of one array, rather than several arrays."""
    for _ in range(len(batch) + 1):
        if not isinstance(mask, tuple | list) or not mask:
            return False
        mask = mask[0]
    return isinstance(mask, bool | int | float | np.generic)


def _mask_arrays(mask: Any, batch: tuple[int, ...], xp: Any, name: str) -> list[Any]:
    if isinstance(mask, tuple | list) and mask and not _is_one_array(mask, batch):
        return [array for part in mask for array in _mask_arrays(part, batch, xp, name)]
    return [as_flags(mask, batch, xp, name).reshape(*batch, -1)]


def as_flags(mask: Any, batch: tuple[int, ...], xp: Any, name: str) -> Any:
    try:
        array = xp.asarray(mask)
    except ValueError:  # rows of different lengths
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or array.shape[: len(batch)] != batch:
        raise BellmaxError(f"The mask for {name} must be an array of 0 and 1 for each observation, not {mask!r:.80}.")
    legal = array.astype(bool)
    if xp is np and array.dtype != bool and (legal != array).any():
        raise BellmaxError(f"The mask for {name} must hold 1 for legal and 0 for illegal, but is {mask!r:.80}.")
    return legal
