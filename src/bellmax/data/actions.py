"""Flattens any action space to D discrete and C continuous actions. Policies and agents see only that form."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bellmax.data.experience import Sample
from bellmax.data.masks import is_discrete, sizes_of
from bellmax.data.options import Options
from bellmax.data.spaces import MAX_NUMBERS, ArraySpec, Space, pairs
from bellmax.errors import BellmaxError

MAX_ELEMENTS = 2**16
WIDEST_RANGE = 1e18
"""The widest range that counts as bounded. Wider bounds are what people write to mean infinity."""


def _reaches_dtype_limit(leaf: ArraySpec) -> np.ndarray:
    """Returns which elements have an integer dtype's limit as a bound, which is how integers express infinity."""
    if leaf.dtype.kind == "f":
        return np.zeros(leaf.size, bool)
    low, high = (bound.ravel() for bound in leaf.bounds)
    return (high == np.iinfo(leaf.dtype).max) | ((low < 0) & (low == np.iinfo(leaf.dtype).min))


def _float32_bounds(leaf: ArraySpec) -> tuple[np.ndarray, np.ndarray]:
    """Returns the widest float32 bounds that lie inside the leaf's own."""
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
    """Converts between an action space and its flat form. The argument `xp` is `numpy` or `jax.numpy`."""

    space: Space
    widest_range: float = WIDEST_RANGE
    """Wider bounds, such as the largest float, mean "unbounded"."""
    declared: Options | None = None

    def __post_init__(self) -> None:
        elements = sum(leaf.size for leaf in self.space.leaves)
        if not 0 < elements <= MAX_ELEMENTS:
            raise BellmaxError(f"An action must have from 1 to {MAX_ELEMENTS:,} elements, but has {elements:,}.")
        if len(self.sizes) * max(self.sizes, default=0) > MAX_NUMBERS:
            raise BellmaxError(f"The action has {self.choices:,} choices; the limit is {MAX_NUMBERS:,}.")

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The number of options of each discrete action."""
        return sizes_of(self.space)

    @cached_property
    def options(self) -> Options:
        return self.declared or Options(self.sizes)

    @cached_property
    def choices(self) -> int:
        """The total number of options of all discrete actions."""
        return sum(self.sizes)

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.cumsum((0, *self.sizes))[:-1]

    @cached_property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper bound of each continuous action."""
        bounds = [_float32_bounds(leaf) for leaf in self.space.leaves if not is_discrete(leaf)]
        low, high = (np.concatenate([np.zeros(0, np.float32), *(pair[end] for pair in bounds)]) for end in (0, 1))
        return low, high

    @property
    def amounts(self) -> int:
        return len(self.limits[0])

    @cached_property
    def bounded(self) -> np.ndarray:
        widths = self.limits[1].astype(np.float64) - self.limits[0]
        ends = [_reaches_dtype_limit(leaf) for leaf in self.space.leaves if not is_discrete(leaf)]
        return (widths < self.widest_range) & ~(np.concatenate([np.zeros(0, bool), *ends]) & (widths >= 2**30))

    @cached_property
    def scaling(self) -> tuple[np.ndarray, np.ndarray]:
        """The centre and radius of each continuous action. An unbounded one keeps its own units."""
        low, high = (np.where(self.bounded, end, 0).astype(np.float64) for end in self.limits)
        centre = np.where(self.bounded, (low + high) / 2, np.clip(0, *self.limits))
        return centre.astype(np.float32), np.where(high > low, (high - low) / 2, 1).astype(np.float32)

    def decode(self, sample: Sample, xp: Any) -> Any:
        """Returns the member of the action space that is nearest to `sample`, in storage dtypes."""
        centre, radius = self.scaling
        sources = {True: sample.discrete, False: xp.clip(centre + radius * sample.continuous, *self.limits)}
        used = {True: 0, False: 0}
        values = []
        for leaf in self.space.leaves:
            discrete = is_discrete(leaf)
            value = sources[discrete][..., used[discrete] : used[discrete] + leaf.size]
            used[discrete] += leaf.size
            if discrete:
                value = value + leaf.bounds[0].ravel().astype(np.int32)
            elif leaf.dtype.kind != "f":
                value = xp.round(value)
            values.append(value.astype(leaf.storage).reshape(value.shape[:-1] + leaf.shape))
        return self.space.unflatten(values)

    def encode(self, action: Any, batch: tuple[int, ...], xp: Any) -> Sample:
        """Returns the flat form of an action, which `decode` reverses."""
        discrete = [xp.zeros((*batch, 0), np.int32)]
        continuous = [xp.zeros((*batch, 0), np.float32)]
        for leaf, value in pairs(self.space, action):
            flat = value.reshape(*batch, leaf.size)
            if is_discrete(leaf):
                discrete.append(flat.astype(np.int32) - leaf.bounds[0].ravel().astype(np.int32))
            else:
                continuous.append(flat.astype(np.float32))
        centre, radius = self.scaling
        return Sample(xp.concatenate(discrete, -1), (xp.concatenate(continuous, -1) - centre) / radius)

    def nested(self, table: np.ndarray, counts: Mapping[str, int]) -> Any:
        """Splits a `[D, K]` table into one array `[*shape, options]` for each array of the action.

        Continuous arrays get None. A choice among a set that is in `counts` has only that many options.
        """
        among = {part.picks.start: part.among for part in self.options.parts}
        parts: list[np.ndarray | None] = []
        start = 0
        for leaf in self.space.leaves:
            sizes = sizes_of(leaf)
            width = counts.get(among.get(start) or "", max(sizes, default=0))
            parts.append(table[start : start + len(sizes), :width].reshape(*leaf.shape, width) if sizes else None)
            start += len(sizes)
        return self.space.unflatten(parts)

    def random(self, rng: np.random.Generator, count: int, legal: np.ndarray | None = None) -> Any:
        """Returns `count` uniformly random legal actions, for probing an environment."""
        noise = rng.random((count, self.choices))
        discrete = np.zeros((count, len(self.sizes)), np.int32)
        for _ in range(self.options.depth):
            allowed = self.options.given(legal, discrete, np)
            scores = noise + (0 if allowed is None else allowed)
            for index, (offset, size) in enumerate(zip(self.offsets, self.sizes, strict=True)):
                discrete[:, index] = scores[:, offset : offset + size].argmax(-1)
        return self.to_env_dtype(self.decode(Sample(discrete, rng.uniform(-1, 1, (count, self.amounts))), np))

    def to_env_dtype(self, action: Any) -> Any:
        return self.space.unflatten([leaf.to_env_dtype(value) for leaf, value in pairs(self.space, action)])

    def stuck(self, legal: Any, xp: Any = np) -> Any:
        """Returns whether some discrete action has no legal option."""
        if xp is np:
            return ~np.logical_or.reduceat(legal[..., : self.choices], self.offsets, axis=-1).all(-1)
        sizes = np.array(self.sizes)[:, None]  # JAX's reduceat is a loop, so shorter ones repeat their last option.
        return ~legal[..., self.offsets[:, None] + np.minimum(np.arange(sizes.max()), sizes - 1)].any(-1).all(-1)
