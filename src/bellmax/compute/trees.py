"""Operations on whole pytrees."""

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


def rows(tree: Tree, index: Any) -> Tree:
    return jax.tree.map(lambda array: array[index], tree)


def scan(step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, sequence: Any) -> tuple[Any, Any]:
    """`jax.lax.scan` with no loop for a single step, which keeps acting quick and exports plain."""
    if jax.tree.leaves(sequence)[0].shape[0] > 1:
        return jax.lax.scan(step, carry, sequence)
    carry, output = step(carry, rows(sequence, 0))
    return carry, rows(output, None)
