"""From a `Sequence` or `Graph` as an environment gives it to its padded arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bellmax.data import spaces
from bellmax.data.sets import NO_LINK, SetSpec, by_path, root_of, row_of
from bellmax.data.spaces import ArraySpec, NestSpec, Space
from bellmax.errors import BellmaxError


def padded(space: Space, sets: Sequence[SetSpec], observation: Any, is_limited: bool) -> Any:
    """What is padded already stays as it is. Unless `is_limited`, a set may outgrow its space."""
    loose = {each.path: each for each in sets if each.form != "arrays"}

    def pad(part: Space, value: Any, path: str) -> Any:
        if isinstance(part, ArraySpec):
            return value
        if (own := loose.get(path or root_of(space))) is not None:
            is_padded = isinstance(value, Mapping) and value.keys() >= set(part.keys)
            return value if is_padded else _padded_set(own, part, value, is_limited)
        spaces.require_parts(part, value)
        children = zip(part.keys, part.parts, strict=True)
        parts = {key: pad(child, value[key], spaces.child_path(path, key)) for key, child in children}
        return {**value, **parts} if part.is_dict else tuple(parts.values())  # A mask may lie beside them.

    return pad(space, observation, "") if loose else observation


def _padded_set(spec: SetSpec, space: NestSpec, value: Any, is_limited: bool) -> dict[str, Any]:
    parts = dict(zip(space.keys, space.parts, strict=True))
    if spec.form == "graph" and not hasattr(value, "edge_links"):
        raise BellmaxError(f"{space.name} must be a GraphInstance, but is {value!r:.80}.")
    key = "nodes" if spec.form == "graph" else "rows"
    columns = _columns(parts[key], value.nodes if spec.form == "graph" else value, is_stacked=spec.form != "sequence")
    count = len(columns[0])
    room = _room(count, parts["present"].leaves[0].size, is_limited, f"{space.name} has {count:,} things", "limit")
    result = {key: _filled(parts[key], columns, room), "present": np.arange(room) < count}
    if spec.form != "graph":
        return result

    links = np.zeros((0, 2), np.int32) if value.edge_links is None or not len(value.edge_links) else value.edge_links
    limit = parts["links"].leaves[0].shape[0] if "links" in parts else 0
    room = _room(len(links), limit, is_limited, f"{space.name} has {len(links):,} edges", "edge_limit")
    if "links" in parts:
        (links,) = _columns(parts["links"], links, is_stacked=True)
        if (stray := (links < 0) | (links >= count)).any():
            raise BellmaxError(f"{space.name} has a link to node {links[stray][0]}, and only {count:,} nodes.")
        result["links"] = _filled(parts["links"], [links], room, blank=NO_LINK)
    if "edges" in parts:
        edges = _columns(parts["edges"], value.edges if len(links) else (), is_stacked=len(links) > 0)
        if len(edges[0]) != len(links):
            raise BellmaxError(f"{space.name} has {len(links):,} links, and features for {len(edges[0]):,}.")
        result["edges"] = _filled(parts["edges"], edges, room)
    return result


def _columns(space: Space, entities: Any, is_stacked: bool) -> list[np.ndarray]:
    """One checked array for each leaf, with a row for each thing."""
    if not hasattr(entities, "__len__"):
        raise BellmaxError(f"{space.name} must hold a row for each thing, but is {entities!r:.80}.")
    rows = [] if is_stacked else [space.flatten(thing) for thing in entities]
    columns = (
        space.flatten(entities) if is_stacked else [[row[index] for row in rows] for index in range(len(space.leaves))]
    )
    count = len(columns[0])
    return [
        row_of(leaf).to_storage(column, (count,)) if count else np.zeros((0, *leaf.shape[1:]), leaf.storage)
        for leaf, column in zip(space.leaves, columns, strict=True)
    ]


def _room(count: int, limit: int, is_limited: bool, found: str, setting: str) -> int:
    if count <= limit:
        return limit
    if is_limited:
        raise BellmaxError(f"{found}, and its Set's {setting} is {limit:,}. Raise that.")
    return 1 << (count - 1).bit_length()  # Each size costs a compilation.


def _filled(space: Space, columns: list[np.ndarray], room: int, blank: int = 0) -> Any:
    arrays = []
    for leaf, column in zip(space.leaves, columns, strict=True):
        filler = row_of(leaf).bounds[0] if leaf.categorical else blank
        arrays.append(np.full((room, *leaf.shape[1:]), filler, leaf.storage))
        arrays[-1][: len(column)] = column
    return space.unflatten(arrays)


def stray_links(space: Space, sets: Sequence[SetSpec], observation: Any, batch: int) -> dict[str, Any]:
    """For each rule in words, where a link leads beyond the rows."""
    linked = [each for each in sets if each.links]
    arrays = by_path(space, observation) if linked else {}
    return {
        f"the set {each.path!r} has a link to a row that it does not have": (
            arrays[each.links or ""] >= np.shape(arrays[each.rows[0]])[batch]
        ).any((-2, -1))
        for each in linked
    }
