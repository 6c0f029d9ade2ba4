"""The rules that translate each JAX primitive. Those that only move numbers come first, then those that compute.

Many kernels abort the process beyond four or five axes, so a rule merges the axes that it does not work on.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from bellmax.export.litert.graph import Tensor, Value, integers
from bellmax.export.litert.translator import Rule, Translator, require


def _around(x: Value, axis: int) -> Value:
    """Reshapes to three axes, of which the given one is the middle."""
    return x.reshape((math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])))


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _broadcast(
    graph: Translator, x: Value, shape: tuple[int, ...], broadcast_dimensions: Sequence[int], **_: Any
) -> Value:
    if x.size == math.prod(shape):
        return x.reshape(shape)
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    aligned = x.reshape(tuple(sizes.get(axis, 1) for axis in range(len(shape))))
    return graph.apply("BROADCAST_TO", [aligned, integers(shape)], shape)


def _transpose(graph: Translator, x: Value, permutation: Sequence[int]) -> Value:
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
    shape = _resized(x.shape, axis, len(indices))
    if list(indices) == list(range(x.shape[axis])):
        return x
    if not indices:
        return np.zeros(shape, x.dtype)
    x = _around(x, axis)
    taken = _resized(x.shape, 1, len(indices))
    return graph.apply("GATHER", [x, integers(indices)], taken, options=schema.GatherOptionsT(axis=1)).reshape(shape)


def _sliced(graph: Translator, x: Value, start_indices: Any, limit_indices: Any, strides: Any) -> Value:
    for axis, bounds in enumerate(zip(start_indices, limit_indices, strides or [1] * len(x.shape), strict=True)):
        x = _take(graph, x, axis, range(*bounds))
    return x


def _split(graph: Translator, x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
    return [_take(graph, x, axis, range(end - size, end)) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]


def _reverse(graph: Translator, x: Value, dimensions: Sequence[int]) -> Value:
    for axis in dimensions:
        x = _take(graph, x, axis, range(x.shape[axis])[::-1])
    return x


def _reshape(graph: Translator, x: Value, dimensions: Sequence[int] | None, **_: Any) -> Value:
    return x if dimensions is None else _transpose(graph, x, dimensions)


def _concatenate(graph: Translator, *parts: Value, dimension: int) -> Value:
    size = sum(part.shape[dimension] for part in parts)
    merged = [_around(part, dimension) for part in parts if part.size]
    options = schema.ConcatenationOptionsT(axis=1)
    return graph.apply("CONCATENATION", merged, _resized(merged[0].shape, 1, size), options=options)


def _stack(graph: Translator, *parts: Value, axis: int) -> Value:
    widened = [part.reshape((*part.shape[:axis], 1, *part.shape[axis:])) for part in parts]
    return _concatenate(graph, *widened, dimension=axis)


def _tile(graph: Translator, x: Value, reps: Sequence[int]) -> Value:
    for axis, count in enumerate(reps):
        x = _take(graph, x, axis, [*range(x.shape[axis])] * count)
    return x


def _pad(graph: Translator, x: Value, fill: Value, padding_config: Any) -> Value:
    for axis, (before, after, between) in enumerate(padding_config):
        require(min(before, after) >= 0 and not between, "negative or interior padding")
        if before or after:
            shapes = [_resized(x.shape, axis, size) for size in (before, after)]
            low, high = (graph.inline(functools.partial(jnp.broadcast_to, shape=each), fill) for each in shapes)
            padded = _resized(x.shape, axis, before + x.shape[axis] + after)
            x = _concatenate(graph, low, x, high, dimension=axis).reshape(padded)
    return x


def _grouped(graph: Translator, x: Value, *groups: Sequence[int]) -> Value:
    """Transposes and reshapes to one axis for each group of axes."""
    ordered = _transpose(graph, x, [axis for group in groups for axis in group])
    return ordered.reshape(tuple(math.prod(x.shape[axis] for axis in group) for group in groups))


def _other_axes(count: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(count) if axis not in axes]


def _gather(
    graph: Translator, x: Value, indices: Value, dimension_numbers: Any, slice_sizes: Any, **given: Any
) -> Value:
    """Gathers rows of a table, which has a row for each position along the indexed axes."""
    indexed = dimension_numbers.start_index_map
    batched = dimension_numbers.operand_batching_dims
    whole = _other_axes(len(x.shape), [*indexed, *batched])
    is_plain = set(indexed) == set(dimension_numbers.collapsed_slice_dims)
    require(is_plain and all(slice_sizes[axis] == x.shape[axis] for axis in whole), "gathering windows")
    sizes = integers([x.shape[axis] for axis in (*indexed, *batched)])
    steps = integers(sizes.prod() // sizes.cumprod())
    picks = indices.shape[:-1]
    grid = np.indices(picks)[list(dimension_numbers.start_indices_batching_dims)]
    offset = integers(np.tensordot(steps[len(indexed) :], grid, 1))
    last = sizes[: len(indexed)] - 1
    rows = graph.inline(lambda at: (at.clip(0, last) * steps[: len(indexed)]).sum(-1) + offset, indices)
    table = _grouped(graph, x, [*indexed, *batched], whole)
    shape = (rows.size, table.shape[1])
    taken: Value = graph.apply("GATHER", [table, rows.reshape(shape[:1])], shape, options=schema.GatherOptionsT())
    if given["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP:
        inside = graph.inline(lambda at: ((at >= 0) & (at <= last)).all(-1).reshape(-1, 1), indices)
        taken = graph.inline(jnp.where, inside, taken, np.asarray(given["fill_value"], x.dtype))
    taken = taken.reshape((*picks, *(x.shape[axis] for axis in whole)))
    kept = dimension_numbers.offset_dims
    return _transpose(graph, taken, np.argsort([*_other_axes(len(taken.shape), kept), *kept]).tolist())


def _add_to_rows(
    graph: Translator, x: Value, rows: Value, updates: Value, dimension_numbers: Any, **given: Any
) -> Value:
    is_by_row = dimension_numbers[:4] == (tuple(range(1, len(x.shape))), (0,), (0,), ())
    is_whole = updates.shape == (rows.size, *x.shape[1:])
    is_inside = given["mode"] == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS
    require(is_by_row and is_whole and is_inside, "scattering, except to whole rows that are promised in bounds")
    sums = graph.apply("SCATTER_ND", [rows, updates, integers(x.shape)], x.shape, x.dtype)  # It sums repeated rows.
    return graph.inline(jnp.add, x, sums)


def _elementwise(name: str, options: Any = None, dtype: Any = None) -> Rule:
    def rule(graph: Translator, *operands: Value, **_: Any) -> Value:
        shape = np.broadcast_shapes(*(each.shape for each in operands))
        if len(shape) > 4:
            whole = [_broadcast(graph, each, shape, range(len(each.shape))) for each in operands]
            shape = (math.prod(shape),)
            operands = tuple(each.reshape(shape) for each in whole)
        return graph.apply(name, list(operands), shape, operands[-1].dtype if dtype is None else dtype, options)

    return rule


def _logical(name: str) -> Rule:
    def rule(graph: Translator, *operands: Value) -> Value | list[Value]:
        require(operands[0].dtype == bool, "operations on the bits of integers")
        return _elementwise(name)(graph, *operands)

    return rule


def _select(graph: Translator, which: Value, *cases: Value) -> Value | list[Value]:
    require(which.dtype == bool and len(cases) == 2, "a selection by number")
    return _elementwise("SELECT_V2")(graph, which, cases[1], cases[0])


def _round(graph: Translator, x: Value, rounding_method: Any) -> Value | list[Value]:
    require(rounding_method == jax.lax.RoundingMethod.TO_NEAREST_EVEN, "rounding halves away from zero")
    return _elementwise("ROUND")(graph, x)


def _integer_power(graph: Translator, x: Value, y: int) -> Value:
    def power(base: Any) -> Any:
        product = functools.reduce(jnp.multiply, [base] * abs(y), jnp.ones((), base.dtype))
        return 1 / product if y < 0 else jnp.broadcast_to(product, base.shape)

    return graph.inline(power, x)


def _composed(function: Callable[..., Any]) -> Rule:
    return lambda graph, *operands, **_: graph.inline(function, *operands)


def _reduction(name: str, options: Any = None, dtype: Any = None) -> Rule:
    def rule(graph: Translator, x: Value, axes: Sequence[int], **_: Any) -> Value:
        for axis in axes:
            merged = _around(x, axis)
            reduced = graph.apply(name, [merged, integers([1])], merged.shape[::2], dtype, options)
            x = reduced.reshape(_resized(x.shape, axis, 1))
        return x

    return rule


def _cumulative_sum(graph: Translator, x: Value, axis: int, reverse: bool) -> Value:
    x = _around(x, axis)
    return graph.apply("CUMSUM", [x, integers(1)], x.shape, options=schema.CumsumOptionsT(reverse=reverse))


def _top_k(graph: Translator, x: Value, k: int, axis: int = -1, **_: Any) -> list[Value]:
    require(axis in (-1, len(x.shape) - 1), "top_k along any axis but the last")
    results = [graph.tensor((*x.shape[:-1], k), dtype) for dtype in (x.dtype, np.int32)]
    graph.add("TOPK_V2", [x, integers(k)], results)
    return list(results)


def _product(graph: Translator, x: Value, y: Value, dimension_numbers: Any, **_: Any) -> Value:
    require(x.dtype == y.dtype == np.float32, "products of matrices other than float32")
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    x_kept = _other_axes(len(x.shape), [*x_summed, *x_batch])
    y_kept = _other_axes(len(y.shape), [*y_summed, *y_batch])
    if not y_batch and not isinstance(y, Tensor):
        x = _grouped(graph, x, x_kept, x_summed)
        y = _grouped(graph, y, y_kept, y_summed)
        return graph.apply("FULLY_CONNECTED", [x, y], (x.shape[0], y.shape[0]), options=schema.FullyConnectedOptionsT())
    x = _grouped(graph, x, x_batch, x_kept, x_summed)
    y = _grouped(graph, y, y_batch, y_summed, y_kept)
    return graph.apply("BATCH_MATMUL", [x, y], (*x.shape[:2], y.shape[2]), options=schema.BatchMatMulOptionsT())


def _convolution(graph: Translator, x: Value, kernel: Value, dimension_numbers: Any, **given: Any) -> Value:
    dilations = {*given["lhs_dilation"], *given["rhs_dilation"]}
    is_plain = dilations == {1} and given["feature_group_count"] == given["batch_group_count"] == 1
    require(is_plain and len(x.shape) == 4, "convolutions that are dilated, grouped or not in two dimensions")
    x_axes, kernel_axes, result_axes = ([first, *place, channel] for first, channel, *place in dimension_numbers)
    padding = [(*sides, 0) for sides in [(0, 0), *given["padding"], (0, 0)]]
    x = _pad(graph, _transpose(graph, x, x_axes), np.zeros((), x.dtype), padding)
    kernel = _transpose(graph, kernel, kernel_axes)
    strides = given["window_strides"]
    places = (np.subtract(x.shape[1:3], kernel.shape[1:3]) // strides + 1).tolist()
    options = schema.Conv2DOptionsT(padding=schema.Padding.VALID, strideH=strides[0], strideW=strides[1])
    bias = np.zeros(kernel.shape[0], x.dtype)
    result = graph.apply("CONV_2D", [x, kernel, bias], (x.shape[0], *places, kernel.shape[0]), options=options)
    return _transpose(graph, result, np.argsort(result_axes).tolist())


UNCHANGED = ("convert_element_type", "copy", "squeeze", "stop_gradient")
SAME_NAME = ("abs", "ceil", "cos", "exp", "floor", "log", "logistic", "neg", "rsqrt", "sign", "sin", "sqrt", "tanh")
COMPARISONS = {
    "eq": "EQUAL",
    "ne": "NOT_EQUAL",
    "lt": "LESS",
    "le": "LESS_EQUAL",
    "gt": "GREATER",
    "ge": "GREATER_EQUAL",
}
REDUCTIONS = {"sum": "SUM", "max": "REDUCE_MAX", "min": "REDUCE_MIN", "and": "REDUCE_ALL", "or": "REDUCE_ANY"}
RULES: dict[str, Rule] = {
    **dict.fromkeys(UNCHANGED, lambda graph, x, **_: x),
    **{name: _elementwise(name.upper()) for name in SAME_NAME},
    **{name: _elementwise(operator, dtype=bool) for name, operator in COMPARISONS.items()},
    **{name: _logical(f"LOGICAL_{name.upper()}") for name in ("and", "or", "not")},
    **{f"reduce_{name}": _reduction(operator, schema.ReducerOptionsT()) for name, operator in REDUCTIONS.items()},
    "add": _elementwise("ADD", schema.AddOptionsT()),
    "sub": _elementwise("SUB", schema.SubOptionsT()),
    "mul": _elementwise("MUL", schema.MulOptionsT()),
    "div": _elementwise("DIV", schema.DivOptionsT()),
    "max": _elementwise("MAXIMUM"),
    "min": _elementwise("MINIMUM"),
    "square": _composed(lambda x: x * x),
    "log1p": _composed(lambda x: jnp.log(1 + x)),
    "expm1": _composed(lambda x: jnp.exp(x) - 1),
    "integer_pow": _integer_power,
    "round": _round,
    "select_n": _select,
    "argmax": _reduction("ARG_MAX", schema.ArgMaxOptionsT(outputType=schema.TensorType.INT32), np.int32),
    "cumsum": _cumulative_sum,
    "top_k": _top_k,
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _sliced,
    "split": _split,
    "stack": _stack,
    "tile": _tile,
    "transpose": _transpose,
    "unstack": lambda graph, x, axis: _split(graph, x, [1] * x.shape[axis], axis),
    "dot_general": _product,
    "conv_general_dilated": _convolution,
    "gather": _gather,
    "scatter-add": _add_to_rows,
}
