"""A policy function as bare arrays, with the compiled programs that all policies of its structure share."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from bellmax.compute.packing import Packed
from bellmax.policies.function import PolicyFunction

Rebuild = Callable[[Packed], PolicyFunction]


class PolicyEngine:
    """It holds bare arrays, since flattening modules on each call would cost more than a small forward pass."""

    def __init__(self, arrays: Packed, rebuild: Rebuild) -> None:
        self.arrays = arrays
        self.rebuild = rebuild
        """The same object for all policies of one structure."""

    @classmethod
    def of(cls, function: PolicyFunction) -> "PolicyEngine":
        leaves, structure = jax.tree.flatten(function)
        return cls(jax.device_put(leaves), _rebuilder(structure))

    @functools.cached_property
    def function(self) -> PolicyFunction:
        return self.rebuild(self.arrays)

    def program(self, work: Callable[..., Any], *static: Any) -> Callable[..., Any]:
        """`work(function, *static, ...)` as a compiled call on `(arrays, ...)`."""
        return _compiled(work, self.rebuild, *static)

    def __reduce__(self) -> tuple[Any, ...]:
        return PolicyEngine.of, (self.function,)


@functools.lru_cache(maxsize=64)
def _compiled(work: Callable[..., Any], rebuild: Rebuild, *static: Any) -> Callable[..., Any]:
    def call(arrays: Packed, *arguments: Any) -> Any:
        return work(rebuild(arrays), *static, *arguments)

    call.__name__ = work.__name__
    return jax.jit(call)


@functools.lru_cache(maxsize=64)
def _rebuilder(structure: Any) -> Rebuild:
    return lambda arrays: structure.unflatten(arrays)
