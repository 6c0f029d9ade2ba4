"""Stores sets of entities as padded arrays, so that replay, workers and checkpoints need not know about sets."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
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
    """The paths of the arrays that make up one set in the padded observation."""

    path: str
    form: Literal["arrays", "sequence", "stack", "graph"]
    """The form in which the environment gives the set. A stack is a sequence given as one array."""
    rows: tuple[str, ...]
    present: str | None = None
    links: str | None = None
    link_features: tuple[str, ...] = ()
    ordered: bool | None = field(default=None, compare=False)
    """The user's `Set.ordered`. It decides how a new model is built, and does not change observations."""

    @property
    def by_row(self) -> tuple[str, ...]:
        return (*self.rows, *filter(None, [self.present]))

    @property
    def by_link(self) -> tuple[str, ...]:
        return (*filter(None, [self.links]), *self.link_features)

    def flags(self, arrays: Mapping[str, Any], batch: int, xp: Any) -> Any:
        """Returns which rows are in use, as `[*batch, rows]`. `batch` is the number of leading axes."""
        if self.present is None:
            return xp.ones(np.shape(arrays[self.rows[0]])[: batch + 1], bool)
        return xp.asarray(arrays[self.present]) != 0

    def link_flags(self, arrays: Mapping[str, Any], batch: int, xp: Any) -> Any:
        """Returns which links join two rows that are in use, as `[*batch, links]`."""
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
    """Returns the path of the whole observation, which is empty if one of its keys has taken that name."""
    return "" if isinstance(space, NestSpec) and ROOT in space.keys else ROOT


def by_path(space: Space, value: Any) -> dict[str, Any]:
    return dict(zip(array_paths(space), space.flatten(value), strict=True))


@functools.lru_cache(256)
def row_of(leaf: ArraySpec) -> ArraySpec:
    """Returns the spec of one row, with bounds that cover all rows."""
    low, high = leaf.bounds
    ends = {"low": spaces.compact(low.min(0, keepdims=True)), "high": spaces.compact(high.max(0, keepdims=True))}
    return dataclasses.replace(leaf, shape=leaf.shape[1:], **ends)  # type: ignore[arg-type]


def stacked(row: ArraySpec, count: int) -> ArraySpec:
    low, high = (bound * count if len(bound) > 1 else bound for bound in (row.low, row.high))
    return dataclasses.replace(row, shape=(count, *row.shape), low=low, high=high)


def resized(space: Space, counts: Mapping[str, int]) -> Space:
    """Returns the space with the given number of rows in the arrays at these paths."""
    leaves = leaves_by_path(space).items()
    return spaces.with_leaves(space, [stacked(row_of(leaf), counts[p]) if p in counts else leaf for p, leaf in leaves])


def read_space(
    space: Any, declared: Mapping[str, Set], default_limits: Mapping[str, int]
) -> tuple[Space, tuple[SetSpec, ...]]:
    """Returns the padded form of a Gymnasium space, and its sets."""
    forms: dict[str, Any] = {}
    lacking: dict[str, list[str]] = {}

    def pad(part: Any, name: str, path: str) -> Space | None:
        if not isinstance(part, gymnasium.spaces.Sequence | gymnasium.spaces.Graph):
            return None
        path = path or ROOT
        forms[path] = "graph" if isinstance(part, gymnasium.spaces.Graph) else "stack" if part.stack else "sequence"
        own = declared.get(path, Set())
        limits = {"limit": own.limit or default_limits.get(path)}
        if isinstance(part, gymnasium.spaces.Graph) and part.edge_space is not None:
            limits["edge_limit"] = own.edge_limit
        if not all(limits.values()):
            lacking[path] = [f"{key}={limit or 'N'}" for key, limit in limits.items()]
        return _padded_space(part, name, limits["limit"] or 1, own.edge_limit)

    padded = spaces.from_gymnasium(space, ROOT, pad)
    if lacking:
        raise BellmaxError(_request_for_limits(lacking))
    declared = {**dict.fromkeys(forms, Set()), **declared}  # A choice among a Sequence needs no Set.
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

    by_form = {"arrays": ("present", "links", "link_features"), "graph": ("limit", "edge_limit")}
    allowed = ("ordered", *by_form.get(form, ("limit",)))
    if unused := [name for name, value in vars(declared).items() if value is not None and name not in allowed]:
        kind = "has a fixed size" if form == "arrays" else f"is a {'Graph' if form == 'graph' else 'Sequence'}"
        raise BellmaxError(f"The set {path!r} {kind}, so it takes no {unused[0]}=.")
    if form != "arrays":
        rows = under(inside + ("nodes" if form == "graph" else "rows"))
        links = inside + "links" if inside + "links" in leaves else None
        return SetSpec(path, form, rows, inside + "present", links, under(inside + "edges"), declared.ordered)

    def found(key: str | None) -> str | None:
        """Looks for a key inside the set, then beside it, and then at the top of the observation."""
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
    for paths, unit in ((spec.by_row, "entity"), (spec.by_link, "link")):
        shapes = {path: leaves[path].shape for path in paths}
        all_have_rows = all(shape and 0 not in shape for shape in shapes.values())
        if not all_have_rows or len({shape[:1] for shape in shapes.values()}) > 1:
            raise BellmaxError(f"The set {spec.path!r} needs a row for each {unit} in each of its arrays: {shapes}.")
    if not spec.rows or (spec.present and len(leaves[spec.present].shape) != 1):
        raise BellmaxError(f"The set {spec.path!r} needs an array of rows, and as present= one flag for each.")
    links = leaves[spec.links] if spec.links else None
    if spec.by_link and (links is None or links.shape[1:] != (2,) or links.dtype.kind not in "iu"):
        raise BellmaxError(f"The set {spec.path!r} needs as links= integers of the shape [links, 2].")


def padded(space: Space, sets: Sequence[SetSpec], observation: Any, is_limited: bool) -> Any:
    """Pads each `Sequence` and `Graph` that is not padded yet. Unless `is_limited`, a set may exceed its limit."""
    unpadded = {each.path: each for each in sets if each.form != "arrays"}

    def pad(part: Space, value: Any, path: str) -> Any:
        if isinstance(part, ArraySpec):
            return value
        if (own := unpadded.get(path or root_of(space))) is not None:
            is_padded = isinstance(value, Mapping) and value.keys() >= set(part.keys)
            return value if is_padded else _padded_set(own, part, value, is_limited)
        spaces.require_parts(part, value)
        children = zip(part.keys, part.parts, strict=True)
        parts = {key: pad(child, value[key], spaces.child_path(path, key)) for key, child in children}
        return {**value, **parts} if part.is_dict else tuple(parts.values())  # A mask may lie beside them.

    return pad(space, observation, "") if unpadded else observation


def _padded_set(spec: SetSpec, space: NestSpec, value: Any, is_limited: bool) -> dict[str, Any]:
    parts = dict(zip(space.keys, space.parts, strict=True))
    if spec.form == "graph" and not hasattr(value, "edge_links"):
        raise BellmaxError(f"{space.name} must be a GraphInstance, but is {value!r:.80}.")
    key = "nodes" if spec.form == "graph" else "rows"
    columns = _columns(parts[key], value.nodes if spec.form == "graph" else value, is_stacked=spec.form != "sequence")
    count = len(columns[0])
    limit = parts["present"].leaves[0].size
    capacity = _capacity(count, limit, is_limited, f"{space.name} has {count:,} entities", "limit")
    result = {key: _filled(parts[key], columns, capacity), "present": np.arange(capacity) < count}
    if spec.form != "graph":
        return result

    links = np.zeros((0, 2), np.int32) if value.edge_links is None or not len(value.edge_links) else value.edge_links
    limit = parts["links"].leaves[0].shape[0] if "links" in parts else 0
    capacity = _capacity(len(links), limit, is_limited, f"{space.name} has {len(links):,} edges", "edge_limit")
    if "links" in parts:
        (links,) = _columns(parts["links"], links, is_stacked=True)
        if (stray := (links < 0) | (links >= count)).any():
            raise BellmaxError(f"{space.name} has a link to node {links[stray][0]}, and only {count:,} nodes.")
        result["links"] = _filled(parts["links"], [links], capacity, blank=NO_LINK)
    if "edges" in parts:
        edges = _columns(parts["edges"], value.edges if len(links) else (), is_stacked=len(links) > 0)
        if len(edges[0]) != len(links):
            raise BellmaxError(f"{space.name} has {len(links):,} links, and features for {len(edges[0]):,}.")
        result["edges"] = _filled(parts["edges"], edges, capacity)
    return result


def _columns(space: Space, entities: Any, is_stacked: bool) -> list[np.ndarray]:
    """Returns one checked array for each leaf, with a row for each entity."""
    if not hasattr(entities, "__len__"):
        raise BellmaxError(f"{space.name} must hold a row for each entity, but is {entities!r:.80}.")
    if is_stacked:
        columns = space.flatten(entities)
    else:
        rows = [space.flatten(entity) for entity in entities]
        columns = [[row[index] for row in rows] for index in range(len(space.leaves))]
    count = len(columns[0])
    return [
        row_of(leaf).to_storage(column, (count,)) if count else np.zeros((0, *leaf.shape[1:]), leaf.storage)
        for leaf, column in zip(space.leaves, columns, strict=True)
    ]


def _capacity(count: int, limit: int, is_limited: bool, found: str, setting: str) -> int:
    if count <= limit:
        return limit
    if is_limited:
        raise BellmaxError(f"{found}, and its Set's {setting} is {limit:,}. Raise that limit.")
    return 1 << (count - 1).bit_length()  # Each size costs a compilation.


def _filled(space: Space, columns: list[np.ndarray], capacity: int, blank: int = 0) -> Any:
    arrays = []
    for leaf, column in zip(space.leaves, columns, strict=True):
        filler = row_of(leaf).bounds[0] if leaf.categorical else blank
        arrays.append(np.full((capacity, *leaf.shape[1:]), filler, leaf.storage))
        arrays[-1][: len(column)] = column
    return space.unflatten(arrays)
