"""Converts JAX programs to LiteRT's builtin operators. Importing this package needs the extra."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from ai_edge_litert import interpreter

from bellmax.export.litert.operators import RULES
from bellmax.export.litert.translator import Translator


def converted(
    program: Callable[[dict[str, Any]], dict[str, Any]], example: dict[str, np.ndarray], metadata: dict[str, str]
) -> bytes:
    """Returns a LiteRT file for inputs of the example's shapes, after checking that it runs."""
    traced, outputs = jax.make_jaxpr(program, return_shape=True)(example)
    graph = Translator(RULES)
    inputs = {name: graph.tensor(array.shape, array.dtype) for name, array in example.items()}
    results = graph.evaluate(traced, [inputs[name] for name in sorted(inputs)])
    content = graph.serialized(program.__name__, inputs, dict(zip(sorted(outputs), results, strict=True)), metadata)
    plain = interpreter.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES  # A delegate announces itself on stderr.
    loaded = interpreter.Interpreter(model_content=content, experimental_op_resolver_type=plain)
    loaded.get_signature_runner()(**{name: np.asarray(array) for name, array in example.items()})
    return content
