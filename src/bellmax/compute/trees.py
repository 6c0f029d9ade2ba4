"""Operations on whole pytrees."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from bellmax.compute.keys import is_key
from bellmax.data.experience import Tree


def zeros_like(shapes: Tree) -> Tree:
    return jax.tree.map(lambda leaf: (jnp if is_key(leaf) else np).zeros(leaf.shape, leaf.dtype), shapes)


def where(condition: Array, chosen: Any, other: Tree) -> Tree:
    """Selects between two trees by a condition on their leading axes."""

    def select(a: Array, b: Array) -> Array:
        return jnp.where(condition.reshape(condition.shape + (1,) * (b.ndim - condition.ndim)), a, b)

    return jax.tree.map(select, chosen, other)


def replaced(module: Tree, **fields: Any) -> Tree:
    """Like `dataclasses.replace`, for a module whose `__init__` takes other arguments than its fields."""
    changed = copy.copy(module)
    for name, value in fields.items():
        object.__setattr__(changed, name, value)
    return changed


def nodes(kind: Any, tree: Any) -> list[Any]:
    """Returns the outermost nodes of this type."""
    return [node for node in jax.tree.leaves(tree, lambda node: isinstance(node, kind)) if isinstance(node, kind)]


def map_nodes(kind: Any, function: Callable[..., Any], tree: Tree, *others: Any) -> Tree:
    """Maps a function over the outermost nodes of this type. Everything else stays as it is in `tree`."""

    def change(node: Any, *alike: Any) -> Any:
        return function(node, *alike) if isinstance(node, kind) else node

    return jax.tree.map(change, tree, *others, is_leaf=lambda node: isinstance(node, kind))


def rows(tree: Tree, index: Any) -> Tree:
    return jax.tree.map(lambda array: array[index], tree)


def scan(step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, sequence: Any) -> tuple[Any, Any]:
    """`jax.lax.scan` with no loop for a single step, which keeps acting quick and exports plain."""
    if jax.tree.leaves(sequence)[0].shape[0] > 1:
        return jax.lax.scan(step, carry, sequence)
    carry, output = step(carry, rows(sequence, 0))
    return carry, rows(output, None)
