"""The options of discrete actions: which are rows of a set, and which depend on earlier picks.

A pick is one element of a discrete array. A flat mask has an entry for each option of each pick, followed by each
table of legal pairs, row by row.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

MAX_TABLE = 2**22


class Part(NamedTuple):
    """One discrete array of the action."""

    path: str
    picks: range
    among: str | None = None
    distinct: bool = False
    after: int | None = None
    """The index of the part that this one depends on."""
    has_table: bool = False

    @property
    def is_dependent(self) -> bool:
        return self.distinct or self.after is not None


@dataclass(frozen=True)
class Options:
    """The structure of all the discrete actions of a space. The argument `xp` is `numpy` or `jax.numpy`."""

    sizes: tuple[Any, ...]
    """The number of options of each pick. In an export, the size of a choice among a set is symbolic."""
    parts: tuple[Part, ...] = ()
    """The discrete arrays of the action. This is empty unless `Env(choices=)` declares something."""

    def among(self, rows: Mapping[str, Any]) -> "Options":
        """Returns the options for sets that have these numbers of rows."""
        if not self.parts:
            return self
        sizes = (rows[part.among] if part.among else self.sizes[pick] for part in self.parts for pick in part.picks)
        return Options(tuple(sizes), self.parts).with_tables([part.has_table for part in self.parts])

    def with_tables(self, wanted: list[bool]) -> "Options":
        def fits(part: Part) -> bool:
            size = math.prod(self.table_shape(part))
            return not isinstance(size, int) or size <= MAX_TABLE

        parts = (part._replace(has_table=flag and fits(part)) for part, flag in zip(self.parts, wanted, strict=True))
        return Options(self.sizes, tuple(parts))

    def size(self, part: Part) -> Any:
        """Returns the number of options of each pick of the part."""
        return self.sizes[part.picks[0]]

    def width(self, part: Part) -> Any:
        return sum(self.sizes[part.picks.start : part.picks.stop])

    def table_shape(self, part: Part) -> tuple[Any, Any]:
        assert part.after is not None
        return self.size(self.parts[part.after]), self.size(part)

    @cached_property
    def mask_size(self) -> Any:
        return sum(self.sizes) + sum(math.prod(self.table_shape(part)) for part in self.parts if part.has_table)

    @cached_property
    def among_sets(self) -> frozenset[int]:
        """The picks whose options are rows of a set."""
        return frozenset(pick for part in self.parts if part.among for pick in part.picks)

    @cached_property
    def parents(self) -> tuple[int, ...]:
        """The picks that others depend on."""
        seen = [self.parts[part.after].picks[0] for part in self.parts if part.after is not None]
        return tuple(sorted({*seen, *(pick for part in self.parts if part.distinct for pick in part.picks[:-1])}))

    def depth_of(self, part: Part) -> int:
        """Returns the number of rounds of sampling, each conditioned on the last, that settle the part's picks."""
        earlier = 0 if part.after is None else self.depth_of(self.parts[part.after])
        return earlier + (len(part.picks) if part.distinct else 1)

    @cached_property
    def depth(self) -> int:
        return max(map(self.depth_of, self.parts), default=1)

    @cached_property
    def _spans(self) -> list[slice]:
        edges = itertools.accumulate(map(self.width, self.parts), initial=0)
        return [slice(*pair) for pair in itertools.pairwise(edges)]

    def split(self, flat: Any) -> list[Any]:
        """Returns the entries of each part."""
        return [flat[..., span] for span in self._spans]

    def tables(self, legal: Any) -> dict[Part, Any]:
        found, start = {}, sum(self.sizes)
        for part in (part for part in self.parts if part.has_table):
            shape = self.table_shape(part)
            found[part] = legal[..., start : start + math.prod(shape)].reshape(*legal.shape[:-1], *shape)
            start += math.prod(shape)
        return found

    def given(self, legal: Any, index: Any, xp: Any) -> Any:
        """Returns the legal options of each pick, `[..., options]`, given the earlier picks in `index`."""
        if not self.parents:
            return legal
        batch = index.shape[:-1]
        legal = xp.broadcast_to(True if legal is None else legal, (*batch, self.mask_size))
        tables = self.tables(legal)
        entries = []
        for part, own in zip(self.parts, self.split(legal), strict=True):
            if part in tables:
                own = own & (tables[part] & self.taken(self.parts[part.after or 0], index, xp)[..., 0, :, None]).any(-2)
            if part.distinct:
                taken = self.taken(part, index, xp).astype(np.int32)
                own = own & (xp.cumsum(taken, axis=-2) == taken).reshape(own.shape)
            entries.append(own)
        return xp.concatenate(entries, -1)

    def taken(self, part: Part, index: Any, xp: Any) -> Any:
        """Returns the part's picks as one-hot flags, `[..., picks, options]`."""
        return index[..., part.picks.start : part.picks.stop, None] == xp.arange(self.size(part))

    def playable(self, legal: Any, present: Mapping[str, Any], batch: tuple[Any, ...], xp: Any) -> Any:
        """Returns the mask without absent rows, and without options that would leave a later choice with none."""
        legal = xp.ones((*batch, self.mask_size), bool) if legal is None else legal
        entries = dict(zip(self.parts, self.split(legal), strict=True))
        for part in self.parts:
            if part.among:
                entries[part] = entries[part] & xp.concatenate([present[part.among]] * len(part.picks), -1)
        tables = self.tables(legal)
        for part in sorted(tables, key=self.depth_of, reverse=True):
            parent = self.parts[part.after or 0]
            entries[parent] = entries[parent] & (tables[part] & entries[part][..., None, :]).any(-1)
        return xp.concatenate([*entries.values(), legal[..., sum(self.sizes) :]], -1)

    def shortages(self, legal: Any, xp: Any) -> dict[str, Any]:
        """Returns where a declared choice has too few legal options, by the description of each rule."""
        found = {}
        for part, entries in zip(self.parts, self.split(legal), strict=True):
            if part.among or part.is_dependent:
                own = entries.reshape(*entries.shape[:-1], len(part.picks), self.size(part))
                cause = f"the set {part.among!r} is empty or all masked out" if part.among else "all is masked out"
                found[f"the choice {part.path!r} has no legal option: {cause}"] = ~own.any(-1).all(-1)
            if part.distinct:  # A pick is safe with more options than picks before it, or with one that they lack.
                has_its_own = (own & (xp.cumsum(own, -2) == 1)).any(-1)
                is_safe = has_its_own | (own.sum(-1) > xp.arange(len(part.picks)))
                rule = f"the choice {part.path!r} has fewer legal options than its {len(part.picks)} distinct picks"
                found[rule] = ~is_safe.all(-1)
        return found
