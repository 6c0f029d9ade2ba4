"""A wide sum tree. Parents are recomputed from their children, so no error can build up."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

WIDTH = 16

SumTree = list[Float[Array, "nodes WIDTH"]]
"""The levels of the tree, leaves first. Row i of a level holds the children of entry i of the next."""


def take(array: Array, index: Int[Array, "..."]) -> Array:
    """Gathers whole rows by an index that is known to be in range, which saves a check for each element."""
    rows = array.at[index.ravel()].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return rows.reshape(index.shape + array.shape[1:])


def empty(leaves: int) -> SumTree:
    rows = -(-leaves // WIDTH)
    return [jnp.zeros((rows, WIDTH), jnp.float32), *(empty(rows) if rows > 1 else [])]


def total(tree: SumTree) -> Float[Array, ""]:
    return tree[-1].sum()


def read(tree: SumTree, index: Int[Array, " N"]) -> Float[Array, " N"]:
    return tree[0][index // WIDTH, index % WIDTH]


def write(tree: SumTree, index: Int[Array, " N"], values: Float[Array, " N"], wanted: Array) -> SumTree:
    index = jnp.where(wanted, index, 0)
    levels = [tree[0].at[jnp.where(wanted, index // WIDTH, len(tree[0])), index % WIDTH].set(values, mode="drop")]
    for level in tree[1:]:
        index, children = index // WIDTH, levels[-1]
        if len(children) <= 4 * len(index):  # Summing them all is cheaper than scattering.
            levels.append(jnp.pad(children.sum(-1), (0, level.size - len(children))).reshape(level.shape))
        else:
            levels.append(level.at[index // WIDTH, index % WIDTH].set(take(children, index).sum(-1)))
    return levels


def draw(tree: SumTree, count: int, key: PRNGKeyArray) -> Int[Array, " count"]:
    """Samples leaves in proportion to their values. Whatever the rounding, a leaf of 0 is never drawn."""
    index, positions = jnp.zeros(count, jnp.int32), np.arange(WIDTH, dtype=np.int32)
    up_to = (positions[:, None] <= positions).astype(np.float32)
    # A separate random number for each level keeps the full precision all the way down.
    for level, uniform in zip(reversed(tree), jax.random.uniform(key, (len(tree), count, 1)), strict=True):
        children = take(level, index) if len(level) > 1 else level
        ends = jnp.matmul(children, up_to, precision="highest")
        reached = (children > 0) & (ends - children <= uniform * ends[:, -1:])
        index = index * WIDTH + jnp.where(reached, positions, 0).max(-1)
    return index
