"""Rules that move numbers, and compute none.

Many kernels abort the process beyond four or five axes, so a rule merges the axes that it does not work on.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from bellmax.export.litert.graph import Tensor, Value, integers
from bellmax.export.litert.translator import Translator, require


def around(x: Value, axis: int) -> Value:
    """With three axes, of which the given one is the middle."""
    return x.reshape((math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])))


def resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def broadcast(
    graph: Translator, x: Value, shape: tuple[int, ...], broadcast_dimensions: Sequence[int], **_: Any
) -> Value:
    if x.size == math.prod(shape):
        return x.reshape(shape)
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    aligned = x.reshape(tuple(sizes.get(axis, 1) for axis in range(len(shape))))
    return graph.apply("BROADCAST_TO", [aligned, integers(shape)], shape)


def transpose(graph: Translator, x: Value, permutation: Sequence[int]) -> Value:
    if not isinstance(x, Tensor):
        return x.transpose(permutation)
    shape = tuple(x.shape[axis] for axis in permutation)
    moved = [axis for axis in permutation if x.shape[axis] != 1]
    if moved == sorted(moved):
        return x.reshape(shape)
    squeezed = x.reshape(tuple(size for size in x.shape if size != 1))
    order = integers([sorted(moved).index(axis) for axis in moved])
    return graph.apply("TRANSPOSE", [squeezed, order], tuple(x.shape[axis] for axis in moved)).reshape(shape)


def _take(graph: Translator, x: Value, axis: int, indices: Sequence[int]) -> Value:
    shape = resized(x.shape, axis, len(indices))
    if list(indices) == list(range(x.shape[axis])):
        return x
    if not indices:
        return np.zeros(shape, x.dtype)
    x = around(x, axis)
    taken = resized(x.shape, 1, len(indices))
    return graph.apply("GATHER", [x, integers(indices)], taken, options=schema.GatherOptionsT(axis=1)).reshape(shape)


def sliced(graph: Translator, x: Value, start_indices: Any, limit_indices: Any, strides: Any) -> Value:
    for axis, bounds in enumerate(zip(start_indices, limit_indices, strides or [1] * len(x.shape), strict=True)):
        x = _take(graph, x, axis, range(*bounds))
    return x


def split(graph: Translator, x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
    return [_take(graph, x, axis, range(end - size, end)) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]


def reverse(graph: Translator, x: Value, dimensions: Sequence[int]) -> Value:
    for axis in dimensions:
        x = _take(graph, x, axis, range(x.shape[axis])[::-1])
    return x


def reshape(graph: Translator, x: Value, dimensions: Sequence[int] | None, **_: Any) -> Value:
    return x if dimensions is None else transpose(graph, x, dimensions)


def concatenate(graph: Translator, *parts: Value, dimension: int) -> Value:
    size = sum(part.shape[dimension] for part in parts)
    merged = [around(part, dimension) for part in parts if part.size]
    options = schema.ConcatenationOptionsT(axis=1)
    return graph.apply("CONCATENATION", merged, resized(merged[0].shape, 1, size), options=options)


def stack(graph: Translator, *parts: Value, axis: int) -> Value:
    widened = [part.reshape((*part.shape[:axis], 1, *part.shape[axis:])) for part in parts]
    return concatenate(graph, *widened, dimension=axis)


def tile(graph: Translator, x: Value, reps: Sequence[int]) -> Value:
    for axis, count in enumerate(reps):
        x = _take(graph, x, axis, [*range(x.shape[axis])] * count)
    return x


def pad(graph: Translator, x: Value, fill: Value, padding_config: Any) -> Value:
    for axis, (before, after, between) in enumerate(padding_config):
        require(min(before, after) >= 0 and not between, "negative or interior padding")
        if before or after:
            shapes = [resized(x.shape, axis, size) for size in (before, after)]
            low, high = (graph.inline(functools.partial(jnp.broadcast_to, shape=each), fill) for each in shapes)
            padded = resized(x.shape, axis, before + x.shape[axis] + after)
            x = concatenate(graph, low, x, high, dimension=axis).reshape(padded)
    return x


def grouped(graph: Translator, x: Value, *groups: Sequence[int]) -> Value:
    """With one axis for each group of axes."""
    ordered = transpose(graph, x, [axis for group in groups for axis in group])
    return ordered.reshape(tuple(math.prod(x.shape[axis] for axis in group) for group in groups))


def other_axes(count: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(count) if axis not in axes]


def gather(
    graph: Translator, x: Value, indices: Value, dimension_numbers: Any, slice_sizes: Any, **given: Any
) -> Value:
    """As rows of a table, whose row is the indexed axes' place."""
    indexed = dimension_numbers.start_index_map
    batched = dimension_numbers.operand_batching_dims
    whole = other_axes(len(x.shape), [*indexed, *batched])
    is_plain = set(indexed) == set(dimension_numbers.collapsed_slice_dims)
    require(is_plain and all(slice_sizes[axis] == x.shape[axis] for axis in whole), "gathering windows")
    sizes = integers([x.shape[axis] for axis in (*indexed, *batched)])
    steps = integers(sizes.prod() // sizes.cumprod())
    picks = indices.shape[:-1]
    grid = np.indices(picks)[list(dimension_numbers.start_indices_batching_dims)]
    offset = integers(np.tensordot(steps[len(indexed) :], grid, 1))
    last = sizes[: len(indexed)] - 1
    rows = graph.inline(lambda at: (at.clip(0, last) * steps[: len(indexed)]).sum(-1) + offset, indices)
    table = grouped(graph, x, [*indexed, *batched], whole)
    shape = (rows.size, table.shape[1])
    taken: Value = graph.apply("GATHER", [table, rows.reshape(shape[:1])], shape, options=schema.GatherOptionsT())
    if given["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP:
        inside = graph.inline(lambda at: ((at >= 0) & (at <= last)).all(-1).reshape(-1, 1), indices)
        taken = graph.inline(jnp.where, inside, taken, np.asarray(given["fill_value"], x.dtype))
    taken = taken.reshape((*picks, *(x.shape[axis] for axis in whole)))
    kept = dimension_numbers.offset_dims
    return transpose(graph, taken, np.argsort([*other_axes(len(taken.shape), kept), *kept]).tolist())


def add_to_rows(
    graph: Translator, x: Value, rows: Value, updates: Value, dimension_numbers: Any, **given: Any
) -> Value:
    is_by_row = dimension_numbers[:4] == (tuple(range(1, len(x.shape))), (0,), (0,), ())
    is_whole = updates.shape == (rows.size, *x.shape[1:])
    is_inside = given["mode"] == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS
    require(is_by_row and is_whole and is_inside, "scattering, except to whole rows that are promised in bounds")
    sums = graph.apply("SCATTER_ND", [rows, updates, integers(x.shape)], x.shape, x.dtype)  # It sums repeated rows.
    return graph.inline(jnp.add, x, sums)
