"""Sets of things, as padded arrays. Replay, workers and checkpoints so need to know nothing of them."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import gymnasium
import numpy as np

from bellmax.data import spaces
from bellmax.data.declarations import Set
from bellmax.data.spaces import ArraySpec, NestSpec, Space
from bellmax.errors import BellmaxError, suggest

ROOT = "observation"
NO_LINK = -1


@dataclass(frozen=True)
class SetSpec:
    """Which arrays of the padded observation make one set, by their paths."""

    path: str
    form: Literal["arrays", "sequence", "stack", "graph"]
    """How the environment gives it. A stack is a sequence as one array."""
    rows: tuple[str, ...]
    present: str | None = None
    links: str | None = None
    link_features: tuple[str, ...] = ()
    ordered: bool | None = field(default=None, compare=False)
    """As the user declared it. It decides how a new model is built, and changes no observation."""

    @property
    def by_row(self) -> tuple[str, ...]:
        return (*self.rows, *filter(None, [self.present]))

    @property
    def by_link(self) -> tuple[str, ...]:
        return (*filter(None, [self.links]), *self.link_features)

    def flags(self, arrays: Mapping[str, Any], batch: int, xp: Any) -> Any:
        """`[*batch, rows]`: which rows are in use. `batch` counts the leading axes."""
        if self.present is None:
            return xp.ones(np.shape(arrays[self.rows[0]])[: batch + 1], bool)
        return xp.asarray(arrays[self.present]) != 0

    def link_flags(self, arrays: Mapping[str, Any], batch: int, xp: Any) -> Any:
        """`[*batch, links]`: which links join two rows in use."""
        assert self.links is not None
        ends = xp.asarray(arrays[self.links]).astype(np.int32)
        present = self.flags(arrays, batch, xp).astype(np.int32)
        there = [xp.take_along_axis(present, xp.maximum(ends[..., end], 0), -1) > 0 for end in (0, 1)]
        return (ends >= 0).all(-1) & there[0] & there[1]


def array_paths(space: Space) -> list[str]:
    return [ROOT] if isinstance(space, ArraySpec) else list(space.paths)


def leaves_by_path(space: Space) -> dict[str, ArraySpec]:
    return dict(zip(array_paths(space), space.leaves, strict=True))


def root_of(space: Space) -> str:
    """The path of the whole observation. It has none where a key has taken that name."""
    return "" if isinstance(space, NestSpec) and ROOT in space.keys else ROOT


def by_path(space: Space, value: Any) -> dict[str, Any]:
    return dict(zip(array_paths(space), space.flatten(value), strict=True))


@functools.lru_cache(256)
def row_of(leaf: ArraySpec) -> ArraySpec:
    """One row, within the widest bounds of all."""
    low, high = leaf.bounds
    ends = {"low": spaces.compact(low.min(0, keepdims=True)), "high": spaces.compact(high.max(0, keepdims=True))}
    return dataclasses.replace(leaf, shape=leaf.shape[1:], **ends)  # type: ignore[arg-type]


def stacked(row: ArraySpec, count: int) -> ArraySpec:
    low, high = (bound * count if len(bound) > 1 else bound for bound in (row.low, row.high))
    return dataclasses.replace(row, shape=(count, *row.shape), low=low, high=high)


def resized(space: Space, counts: Mapping[str, int]) -> Space:
    """With so many rows in the arrays at these paths."""
    leaves = leaves_by_path(space).items()
    return spaces.with_leaves(space, [stacked(row_of(leaf), counts[p]) if p in counts else leaf for p, leaf in leaves])


def read_space(
    space: Any, declared: Mapping[str, Set], usual_limits: Mapping[str, int]
) -> tuple[Space, tuple[SetSpec, ...]]:
    """The padded form of a Gymnasium space, and its sets."""
    forms: dict[str, Any] = {}
    lacking: dict[str, list[str]] = {}

    def pad(part: Any, name: str, path: str) -> Space | None:
        if not isinstance(part, gymnasium.spaces.Sequence | gymnasium.spaces.Graph):
            return None
        path = path or ROOT
        forms[path] = "graph" if isinstance(part, gymnasium.spaces.Graph) else "stack" if part.stack else "sequence"
        own = declared.get(path, Set())
        limits = {"limit": own.limit or usual_limits.get(path)}
        if isinstance(part, gymnasium.spaces.Graph) and part.edge_space is not None:
            limits["edge_limit"] = own.edge_limit
        if not all(limits.values()):
            lacking[path] = [f"{key}={limit or 'N'}" for key, limit in limits.items()]
        return _padded_space(part, name, limits["limit"] or 1, own.edge_limit)

    padded = spaces.from_gymnasium(space, ROOT, pad)
    if lacking:
        raise BellmaxError(_request_for_limits(lacking))
    declared = {**dict.fromkeys(forms, Set()), **declared}  # A choice among a Sequence says all that it needs.
    found = tuple(_set_spec(padded, path, each, forms.get(path, "arrays")) for path, each in sorted(declared.items()))
    used = [path for each in found for path in (*each.rows, *each.by_link)]
    if twice := [path for path in used if used.count(path) > 1]:
        raise BellmaxError(f"The array {twice[0]!r} is declared twice in Env(sets=).")
    return padded, found


def _request_for_limits(lacking: Mapping[str, list[str]]) -> str:
    settings = {path: ", ".join(limits) for path, limits in lacking.items()}
    in_python = ", ".join(f'"{path}": Set({each})' for path, each in settings.items())
    flags = " ".join(f"'{path}={{{each}}}'" for path, each in settings.items())
    return (
        f"A Sequence or Graph needs its largest size, and none is given for {' or '.join(map(repr, lacking))}. "
        f"Declare Env(sets={{{in_python}}}), or --env.sets {flags}. "
        "To leave it out, use gymnasium.wrappers.FilterObservation."
    )


def _padded_space(part: Any, name: str, limit: int, edge_limit: int | None) -> NestSpec:
    is_graph = isinstance(part, gymnasium.spaces.Graph)

    def rows(space: Any, key: str, count: int) -> Space:
        row = spaces.from_gymnasium(space, f'{name}["{key}"]')
        return spaces.with_leaves(row, [stacked(leaf, count) for leaf in row.leaves])

    key = "nodes" if is_graph else "rows"
    parts = {key: rows(part.node_space if is_graph else part.feature_space, key, limit)}
    parts["present"] = ArraySpec(f'{name}["present"]', (limit,), np.dtype(np.int8), (0,), (1,), categorical=True)
    if is_graph and edge_limit:
        parts["links"] = ArraySpec(f'{name}["links"]', (edge_limit, 2), np.dtype(np.int32), (NO_LINK,), (2**31 - 1,))
        if part.edge_space is not None:
            parts["edges"] = rows(part.edge_space, "edges", edge_limit)
    return NestSpec(name, tuple(parts), tuple(parts.values()), is_dict=True)


def _set_spec(space: Space, path: str, declared: Set, form: Any) -> SetSpec:
    leaves = leaves_by_path(space)
    root = root_of(space)
    inside = "" if path == root else f"{path}."

    def under(place: str) -> tuple[str, ...]:
        return tuple(each for each in leaves if place in (each, root) or each.startswith(f"{place}."))

    own = (
        ("present", "links", "link_features") if form == "arrays" else ("limit", "edge_limit")[: 1 + (form == "graph")]
    )
    if unused := [
        name for name, value in vars(declared).items() if value is not None and name not in (*own, "ordered")
    ]:
        kind = "has a fixed size" if form == "arrays" else f"is a {'Graph' if form == 'graph' else 'Sequence'}"
        raise BellmaxError(f"The set {path!r} {kind}, so it takes no {unused[0]}=.")
    if form != "arrays":
        rows = under(inside + ("nodes" if form == "graph" else "rows"))
        links = inside + "links" if inside + "links" in leaves else None
        return SetSpec(path, form, rows, inside + "present", links, under(inside + "edges"), declared.ordered)

    def found(key: str | None) -> str | None:
        """A key is looked for inside the set, beside it, and from the top."""
        if key is None:
            return None
        near = (inside + key, f"{path.rpartition('.')[0]}.{key}", key)
        if (place := next((each for each in near if each in leaves), None)) is None:
            raise BellmaxError(f"The set {path!r} names {key!r}, which is no array. {suggest(key, leaves)}")
        return place

    if not under(path):
        raise BellmaxError(f"Env(sets=) names {path!r}, which is no part of the observation. {suggest(path, leaves)}")
    present, links, features = map(found, (declared.present, declared.links, declared.link_features))
    rows = tuple(each for each in under(path) if each not in (present, links, features))
    spec = SetSpec(path, form, rows, present, links, tuple(filter(None, [features])), declared.ordered)
    _require_shapes(spec, leaves)
    return spec


def _require_shapes(spec: SetSpec, leaves: Mapping[str, ArraySpec]) -> None:
    for paths, unit in ((spec.by_row, "thing"), (spec.by_link, "link")):
        shapes = {path: leaves[path].shape for path in paths}
        if len({shape[:1] for shape in shapes.values()}) > 1 or any(
            not all(shape or (0,)) for shape in shapes.values()
        ):
            raise BellmaxError(f"The set {spec.path!r} needs a row for each {unit} in each of its arrays: {shapes}.")
    if not spec.rows or (spec.present and len(leaves[spec.present].shape) != 1):
        raise BellmaxError(f"The set {spec.path!r} needs an array of rows, and as present= one flag for each.")
    links = leaves[spec.links] if spec.links else None
    if spec.by_link and (links is None or links.shape[1:] != (2,) or links.dtype.kind not in "iu"):
        raise BellmaxError(f"The set {spec.path!r} needs as links= integers of the shape [links, 2].")
