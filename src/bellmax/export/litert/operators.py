"""Rules that compute, and the table of all rules."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from bellmax.export.litert import layouts
from bellmax.export.litert.graph import Tensor, Value, integers
from bellmax.export.litert.translator import Rule, Translator, require


def _elementwise(name: str, options: Any = None, dtype: Any = None) -> Rule:
    def rule(graph: Translator, *operands: Value, **_: Any) -> Value:
        shape = np.broadcast_shapes(*(each.shape for each in operands))
        if len(shape) > 4:
            whole = [layouts.broadcast(graph, each, shape, range(len(each.shape))) for each in operands]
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
            merged = layouts.around(x, axis)
            reduced = graph.apply(name, [merged, integers([1])], merged.shape[::2], dtype, options)
            x = reduced.reshape(layouts.resized(x.shape, axis, 1))
        return x

    return rule


def _cumulative_sum(graph: Translator, x: Value, axis: int, reverse: bool) -> Value:
    x = layouts.around(x, axis)
    return graph.apply("CUMSUM", [x, integers(1)], x.shape, options=schema.CumsumOptionsT(reverse=reverse))


def _top_k(graph: Translator, x: Value, k: int, axis: int = -1, **_: Any) -> list[Value]:
    require(axis in (-1, len(x.shape) - 1), "top_k along any axis but the last")
    results = [graph.tensor((*x.shape[:-1], k), dtype) for dtype in (x.dtype, np.int32)]
    graph.add("TOPK_V2", [x, integers(k)], results)
    return list(results)


def _product(graph: Translator, x: Value, y: Value, dimension_numbers: Any, **_: Any) -> Value:
    require(x.dtype == y.dtype == np.float32, "products of matrices other than float32")
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    x_kept = layouts.other_axes(len(x.shape), [*x_summed, *x_batch])
    y_kept = layouts.other_axes(len(y.shape), [*y_summed, *y_batch])
    if not y_batch and not isinstance(y, Tensor):
        x = layouts.grouped(graph, x, x_kept, x_summed)
        y = layouts.grouped(graph, y, y_kept, y_summed)
        return graph.apply("FULLY_CONNECTED", [x, y], (x.shape[0], y.shape[0]), options=schema.FullyConnectedOptionsT())
    x = layouts.grouped(graph, x, x_batch, x_kept, x_summed)
    y = layouts.grouped(graph, y, y_batch, y_summed, y_kept)
    return graph.apply("BATCH_MATMUL", [x, y], (*x.shape[:2], y.shape[2]), options=schema.BatchMatMulOptionsT())


def _convolution(graph: Translator, x: Value, kernel: Value, dimension_numbers: Any, **given: Any) -> Value:
    dilations = {*given["lhs_dilation"], *given["rhs_dilation"]}
    is_plain = dilations == {1} and given["feature_group_count"] == given["batch_group_count"] == 1
    require(is_plain and len(x.shape) == 4, "convolutions that are dilated, grouped or not in two dimensions")
    x_axes, kernel_axes, result_axes = ([first, *place, channel] for first, channel, *place in dimension_numbers)
    padding = [(*sides, 0) for sides in [(0, 0), *given["padding"], (0, 0)]]
    x = layouts.pad(graph, layouts.transpose(graph, x, x_axes), np.zeros((), x.dtype), padding)
    kernel = layouts.transpose(graph, kernel, kernel_axes)
    strides = given["window_strides"]
    places = (np.subtract(x.shape[1:3], kernel.shape[1:3]) // strides + 1).tolist()
    options = schema.Conv2DOptionsT(padding=schema.Padding.VALID, strideH=strides[0], strideW=strides[1])
    bias = np.zeros(kernel.shape[0], x.dtype)
    result = graph.apply("CONV_2D", [x, kernel, bias], (x.shape[0], *places, kernel.shape[0]), options=options)
    return layouts.transpose(graph, result, np.argsort(result_axes).tolist())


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
    "broadcast_in_dim": layouts.broadcast,
    "concatenate": layouts.concatenate,
    "pad": layouts.pad,
    "reshape": layouts.reshape,
    "rev": layouts.reverse,
    "slice": layouts.sliced,
    "split": layouts.split,
    "stack": layouts.stack,
    "tile": layouts.tile,
    "transpose": layouts.transpose,
    "unstack": lambda graph, x, axis: layouts.split(graph, x, [1] * x.shape[axis], axis),
    "dot_general": _product,
    "conv_general_dilated": _convolution,
    "gather": layouts.gather,
    "scatter-add": layouts.add_to_rows,
}
