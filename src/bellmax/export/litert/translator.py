"""Walks through a traced program, and hands each primitive to its rule."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from bellmax.export.litert.graph import Graph, Tensor, Value

Rule = Callable[..., Value | list[Value]]
"""A function of the translator, a primitive's operands and its parameters. Its result is cast and reshaped to fit."""
WIDER = dict.fromkeys(["int8", "uint8", "int16", "uint16"], "int32") | {"uint32": "int64", "float16": "float32"}
"""The dtype to compute in, for those that kernels lack or treat as quantized numbers."""
CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
"""Primitives that only call a function, and the parameter that holds it."""


class Translator(Graph):
    def __init__(self, rules: Mapping[str, Rule]) -> None:
        super().__init__()
        self._rules = rules

    def evaluate(self, traced: Any, operands: Sequence[Value]) -> list[Value]:
        jaxpr = traced.jaxpr
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *operands], strict=True))

        def read(variable: Any) -> Value:
            value = variable.val if isinstance(variable, Literal) else values[variable]
            return value if isinstance(value, Tensor) else np.asarray(value, variable.aval.dtype)

        for equation in _needed(jaxpr):
            results = self._results(equation, [read(each) for each in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(each) for each in jaxpr.outvars]

    def inline(self, function: Callable[..., Any], *operands: Value) -> Value:
        """Translates a function of JAX arrays, which must use only primitives that have rules."""
        shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in operands]
        return self.evaluate(jax.make_jaxpr(function)(*shapes), operands)[0]

    def _results(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        primitive = equation.primitive
        expected: list[Any] = [each.aval for each in equation.outvars]
        if not any(each.size for each in expected):
            return [np.zeros(each.shape, each.dtype) for each in expected]
        if primitive.name in CALLS:
            return self.evaluate(equation.params[CALLS[primitive.name]], operands)
        if not any(isinstance(each, Tensor) for each in operands):
            folded = primitive.bind(*operands, **equation.params)
            return list(folded) if primitive.multiple_results else [folded]
        require(primitive.name in self._rules, f"the operation {primitive.name}")
        widened = [self._cast(each, WIDER.get(each.dtype.name, each.dtype)) for each in operands]
        found = self._rules[primitive.name](self, *widened, **equation.params)
        pairs = zip(found if isinstance(found, list) else [found], expected, strict=True)
        return [self._cast(result, like.dtype).reshape(like.shape) for result, like in pairs]

    def _cast(self, x: Value, dtype: Any) -> Value:
        if x.dtype == dtype:
            return x
        return self.apply("CAST", [x], x.shape, dtype) if isinstance(x, Tensor) else x.astype(dtype)


def require(is_supported: bool, what: str) -> None:
    if not is_supported:
        raise NotImplementedError(f"It has no rule for {what}")


def _needed(jaxpr: Any) -> list[JaxprEqn]:
    """Returns the equations that some output depends on, which leaves out a critic, for example."""
    wanted = set(map(id, jaxpr.outvars))
    kept = []
    for equation in reversed(jaxpr.eqns):
        if wanted.intersection(map(id, equation.outvars)):
            wanted.update(map(id, equation.invars))
            kept.append(equation)
    return kept[::-1]
