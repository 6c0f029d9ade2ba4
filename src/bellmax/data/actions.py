"""Every action space is D choices and C amounts. Policies and agents see only that form."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from bellmax.data.experience import Sample
from bellmax.data.spaces import MAX_NUMBERS, ArraySpec, NestSpec, Space, pairs
from bellmax.errors import BellmaxError

MAX_CHOICES = 2**20
"""An integer `Box` with more values than this for one element is an amount, and is rounded."""
MAX_ELEMENTS = 2**16
WIDEST_RANGE = 1e18
"""Bounds are taken at their word, up to those that people write for infinity."""

Doubt = Callable[[str], None]
"""Takes a message about an input that can be read, but may not mean what it is read as."""


def _counts(leaf: ArraySpec) -> np.ndarray:
    low, high = leaf.bounds
    return high.ravel().astype(np.float64) - low.ravel() + 1


def _is_discrete(leaf: ArraySpec) -> bool:
    return leaf.categorical or (leaf.storage.kind != "f" and bool((_counts(leaf) <= MAX_CHOICES).all()))


def _fills_dtype(leaf: ArraySpec) -> np.ndarray:
    """Integers have no infinity, so their dtype's limit stands for it."""
    if leaf.dtype.kind == "f":
        return np.zeros(leaf.size, bool)
    low, high = (bound.ravel() for bound in leaf.bounds)
    return (high == np.iinfo(leaf.dtype).max) | ((low < 0) & (low == np.iinfo(leaf.dtype).min))


def _inward(leaf: ArraySpec) -> tuple[np.ndarray, np.ndarray]:
    """The widest float32 bounds inside the leaf's own."""
    # Python compares a large integer with a float exactly, where NumPy rounds it first.
    low, high = (bound.ravel().astype(object) for bound in leaf.bounds)
    with np.errstate(over="ignore"):
        near_low, near_high = low.astype(np.float32), high.astype(np.float32)
        return (
            np.where(near_low.astype(object) < low, np.nextafter(near_low, np.float32(np.inf)), near_low),
            np.where(near_high.astype(object) > high, np.nextafter(near_high, np.float32(-np.inf)), near_high),
        )


@dataclass(frozen=True)
class ActionLayout:
    """Any action as discrete choices and continuous amounts."""

    # Where a method takes `xp`, that is `numpy` or `jax.numpy`.

    space: Space
    widest_range: float = WIDEST_RANGE
    """Wider bounds, such as the largest float, mean "unbounded"."""

    def __post_init__(self) -> None:
        elements = sum(leaf.size for leaf in self.space.leaves)
        if not 0 < elements <= MAX_ELEMENTS:
            raise BellmaxError(f"An action must have from 1 to {MAX_ELEMENTS:,} elements, but has {elements:,}.")
        if len(self.sizes) * max(self.sizes, default=0) > MAX_NUMBERS:
            raise BellmaxError(f"The action has {self.choices:,} choices; the limit is {MAX_NUMBERS:,}.")

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """How many values each choice has."""
        return _sizes(self.space)

    @cached_property
    def choices(self) -> int:
        """The length of a flat mask."""
        return sum(self.sizes)

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.cumsum((0, *self.sizes))[:-1]

    @cached_property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The low and high end of each amount."""
        bounds = [_inward(leaf) for leaf in self.space.leaves if not _is_discrete(leaf)]
        low, high = (np.concatenate([np.zeros(0, np.float32), *(pair[end] for pair in bounds)]) for end in (0, 1))
        return low, high

    @property
    def amounts(self) -> int:
        return len(self.limits[0])

    @cached_property
    def bounded(self) -> np.ndarray:
        widths = self.limits[1].astype(np.float64) - self.limits[0]
        ends = [_fills_dtype(leaf) for leaf in self.space.leaves if not _is_discrete(leaf)]
        return (widths < self.widest_range) & ~(np.concatenate([np.zeros(0, bool), *ends]) & (widths >= 2**30))

    @cached_property
    def scaling(self) -> tuple[np.ndarray, np.ndarray]:
        """The centre and radius of each amount. An unbounded one keeps its own units."""
        low, high = (np.where(self.bounded, end, 0).astype(np.float64) for end in self.limits)
        centre = np.where(self.bounded, (low + high) / 2, np.clip(0, *self.limits))
        return centre.astype(np.float32), np.where(high > low, (high - low) / 2, 1).astype(np.float32)

    def decode(self, sample: Sample, xp: Any) -> Any:
        """The member of the action space nearest to `sample`, in storage dtypes."""
        centre, radius = self.scaling
        sources = {True: sample.discrete, False: xp.clip(centre + radius * sample.continuous, *self.limits)}
        used = {True: 0, False: 0}
        values = []
        for leaf in self.space.leaves:
            discrete = _is_discrete(leaf)
            value = sources[discrete][..., used[discrete] : used[discrete] + leaf.size]
            used[discrete] += leaf.size
            if discrete:
                value = value + leaf.bounds[0].ravel().astype(np.int32)
            elif leaf.dtype.kind != "f":
                value = xp.round(value)
            values.append(value.astype(leaf.storage).reshape(value.shape[:-1] + leaf.shape))
        return self.space.unflatten(values)

    def encode(self, action: Any, batch: tuple[int, ...], xp: Any) -> Sample:
        """The inverse of `decode`."""
        discrete = [xp.zeros((*batch, 0), np.int32)]
        continuous = [xp.zeros((*batch, 0), np.float32)]
        for leaf, value in pairs(self.space, action):
            flat = value.reshape(*batch, leaf.size)
            if _is_discrete(leaf):
                discrete.append(flat.astype(np.int32) - leaf.bounds[0].ravel().astype(np.int32))
            else:
                continuous.append(flat.astype(np.float32))
        centre, radius = self.scaling
        return Sample(xp.concatenate(discrete, -1), (xp.concatenate(continuous, -1) - centre) / radius)

    def nested(self, table: np.ndarray) -> Any:
        """A `[D, K]` table as one array `[*shape, options]` for each array of the action, and None for amounts."""
        parts: list[np.ndarray | None] = []
        for leaf in self.space.leaves:
            sizes = _sizes(leaf)
            own, table = np.split(table, [len(sizes)])
            parts.append(own[:, : max(sizes)].reshape(*leaf.shape, -1) if sizes else None)
        return self.space.unflatten(parts)

    def random(self, rng: np.random.Generator, count: int, legal: np.ndarray | None = None) -> Any:
        """`count` uniform legal actions, for probing an environment."""
        scores = rng.random((count, self.choices)) + (0 if legal is None else legal)
        discrete = np.zeros((count, len(self.sizes)), np.int32)
        for index, (offset, size) in enumerate(zip(self.offsets, self.sizes, strict=True)):
            discrete[:, index] = scores[:, offset : offset + size].argmax(-1)
        action = self.decode(Sample(discrete, rng.uniform(-1, 1, (count, self.amounts))), np)
        return self.to_env_dtype(action)

    def to_env_dtype(self, action: Any) -> Any:
        return self.space.unflatten([leaf.to_env_dtype(value) for leaf, value in pairs(self.space, action)])

    def read_mask(self, mask: Any, batch: tuple[int, ...] = (), xp: Any = np, doubt: Doubt | None = None) -> Any:
        """A mask in any accepted form as `bool[*batch, choices]`."""
        return _read_mask(self.space, self.sizes, mask, batch, xp, doubt)

    def plain_mask(self, legal: np.ndarray) -> Any:
        """A flat mask in a form that cannot be misread."""
        return _plain_mask(self.space, legal)

    def stuck(self, legal: Any, xp: Any = np) -> Any:
        """Whether some choice has no legal value."""
        if xp is np:
            return ~np.logical_or.reduceat(legal, self.offsets, axis=-1).all(-1)
        sizes = np.array(self.sizes)[:, None]  # JAX's reduceat is a loop, so shorter choices repeat their last value.
        return ~legal[..., self.offsets[:, None] + np.minimum(np.arange(sizes.max()), sizes - 1)].any(-1).all(-1)


def _sizes(space: Space) -> tuple[int, ...]:
    return tuple(int(count) for leaf in space.leaves if _is_discrete(leaf) for count in _counts(leaf))


@lru_cache(64)
def _doubt_of_order(space: Space) -> str | None:
    """Gymnasium sorts the keys of a plain dict. So where they are in order, that may not be the author's order."""
    if isinstance(space, ArraySpec):
        return None
    sizes = {key: sum(_sizes(part)) for key, part in zip(space.keys, space.parts, strict=True) if _sizes(part)}
    if not space.is_dict or len(sizes) < 2 or list(map(str, sizes)) != sorted(map(str, sizes)):
        return next(filter(None, map(_doubt_of_order, space.parts)), None)
    order = ", then ".join(f"{size} for {key!r}" for key, size in sizes.items())
    form = ", ".join(f'"{key}": [...]' for key in sizes)
    return (
        f"The mask for {space.name} has no keys, and Gymnasium may have sorted those of the Dict. Its entries are "
        f"read in this order: {order:.300}. To be sure, give it as a dict: {{{form:.300}}}."
    )


def _plain_mask(space: Space, legal: np.ndarray) -> Any:
    if isinstance(space, ArraySpec) or not _doubt_of_order(space):
        return legal
    pieces = np.split(legal, np.cumsum([sum(_sizes(part)) for part in space.parts])[:-1])
    parts = zip(space.keys, space.parts, pieces, strict=True)
    return {key: _plain_mask(part, piece) for key, part, piece in parts if len(piece)}


def _read_mask(
    space: Space, sizes: tuple[int, ...], mask: Any, batch: tuple[int, ...], xp: Any, doubt: Doubt | None
) -> Any:
    if mask is None:
        return xp.ones((*batch, sum(sizes)), bool)
    if isinstance(space, NestSpec):
        # A tuple with as many parts as a Tuple action is that action's masks, part by part.
        if (
            not space.is_dict
            and isinstance(mask, tuple | list)
            and len(mask) == len(space.keys)
            and not _is_one_array(mask, batch)
        ):
            mask = dict(enumerate(mask))
        if isinstance(mask, Mapping):
            if unknown := [key for key in mask if key not in space.keys]:
                raise BellmaxError(f"The mask has the key {unknown[0]!r}, but {space.name} has {list(space.keys)}.")
            parts = zip(space.keys, space.parts, strict=True)
            return xp.concatenate([_read_mask(p, _sizes(p), mask.get(key), batch, xp, doubt) for key, p in parts], -1)
        if doubt and (message := _doubt_of_order(space)):
            doubt(message)
    arrays = _mask_arrays(mask, batch, xp, space.name)
    lengths = tuple(array.shape[-1] for array in arrays)
    flat = arrays[0] if len(arrays) == 1 else xp.concatenate(arrays, -1)
    if lengths == (sum(sizes),) or lengths == sizes:
        return flat
    if sizes and flat.shape[-1] == len(sizes) * max(sizes):  # one array for all dimensions, padded to the largest
        used = np.arange(max(sizes)) < np.array(sizes)[:, None]
        shape = (len(lengths), lengths[0]) if len(arrays) > 1 else np.shape(mask)[len(batch) :]
        is_table = shape == sizes != used.shape
        if doubt and (is_table or (xp is np and flat[..., ~used.ravel()].any())):
            doubt(
                f"The mask for {space.name} is read as one row for each of the choices {list(sizes)!s:.80}, with "
                "padding, but looks like a table of legal combinations. Each choice is masked on its own: leave the "
                "padding 0, or make the combinations one Discrete action with the table as its flat mask."
            )
        return flat[..., np.flatnonzero(used)]
    raise BellmaxError(
        f"The mask for {space.name} must have one entry for each value of each choice, "
        f"{list(sizes)!s:.80} or {sum(sizes)} in all, but has {list(lengths)!s:.80}."
    )


def _is_one_array(mask: Any, batch: tuple[int, ...]) -> bool:
    """Whether a list or tuple is just the numbers of one array, rather than several arrays."""
    for _ in range(len(batch) + 1):
        if not isinstance(mask, tuple | list) or not mask:
            return False
        mask = mask[0]
    return isinstance(mask, bool | int | float | np.generic)


def _mask_arrays(mask: Any, batch: tuple[int, ...], xp: Any, name: str) -> list[Any]:
    if isinstance(mask, tuple | list) and mask and not _is_one_array(mask, batch):
        return [array for part in mask for array in _mask_arrays(part, batch, xp, name)]
    array = xp.asarray(mask)
    if array.dtype.kind not in "biuf" or array.shape[: len(batch)] != batch:
        raise BellmaxError(f"The mask for {name} must be an array of 0 and 1 for each observation, not {mask!r:.80}.")
    legal = array.astype(bool)
    if xp is np and array.dtype != bool and (legal != array).any():
        raise BellmaxError(f"The mask for {name} must hold 1 for legal and 0 for illegal, but is {mask!r:.80}.")
    return [legal.reshape(*batch, -1)]
