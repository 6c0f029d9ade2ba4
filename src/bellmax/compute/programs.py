"""Compiling a user's code only once, without assuming that the code is unchanged."""

import collections
import hashlib
from collections.abc import Callable
from typing import Any

import jax

from bellmax.compute.platforms import config

MAX_PROGRAMS = 32
MAX_TEXT = 2**23
"""The longest program text that is cached. A longer one holds large constants, which should be freed with their run."""
NOT_IN_THE_TEXT = ("callback", "jax.const")
"""These show that a program refers to Python functions or arrays that its text does not contain."""

_compiled = collections.OrderedDict[Any, Any]()


class Reusing:
    """A function under `jax.jit` that reuses the machine code of any other that lowered to the same text.

    A user's function may read a global, or call a helper that a notebook has redefined. Only tracing shows that.
    """

    def __init__(self, function: Callable[..., Any], jit: Callable[..., Any] = jax.jit, **options: Any) -> None:
        # The text would otherwise not say which arguments it has left out.
        self._jitted = jitted = jit(function, keep_unused=True, **options)
        self._by_arguments: dict[Any, Callable[..., Any]] = {}
        self.eval_shape = jitted.eval_shape
        self.lower = jitted.lower

    def __call__(self, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        if config.jax_disable_jit or config.jax_debug_nans or any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return self._jitted(*arguments)
        signature = (structure, config.jax_default_device, *map(jax.typeof, leaves))
        if (program := self._by_arguments.get(signature)) is None:
            program = self._by_arguments[signature] = _compile(self._jitted.lower(*arguments), leaves)
        return program(*arguments)


def _compile(lowered: jax.stages.Lowered, arguments: list[Any]) -> Callable[..., Any]:
    text = lowered.as_text()
    if len(text) > MAX_TEXT or any(mark in text for mark in NOT_IN_THE_TEXT):
        return lowered.compile()
    places = (config.jax_default_device, *(getattr(leaf, "sharding", None) for leaf in arguments))
    key = (hashlib.sha256(text.encode()).digest(), lowered.in_tree, lowered.out_tree, places)
    program = _compiled[key] = _compiled.pop(key, None) or lowered.compile()
    if len(_compiled) > MAX_PROGRAMS:
        _compiled.popitem(last=False)
    return program
