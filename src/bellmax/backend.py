"""How Bellmax uses JAX: dispatch, random keys, and pytrees as named arrays."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, UInt32

from bellmax.errors import BellmaxError
from bellmax.experience import Rollout, TimeStep, Tree

# On a CPU, handing a small program to another thread costs several times more than running it, and
# acting waits for every result anyway. JAX reads this once, on its first computation.
jax.config.update("jax_cpu_enable_async_dispatch", False)

jax.tree_util.register_dataclass(TimeStep)
jax.tree_util.register_dataclass(Rollout)

KeyData = UInt32[Array | np.ndarray, "2"]
"""A random key as plain numbers, which files can hold."""


def seed_key(seed: int | None, purpose: str) -> KeyData:
    """A key from a seed of any size, independent for each purpose. None gives a fresh one."""
    return np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()),)).generate_state(2)


def as_key(data: KeyData) -> PRNGKeyArray:
    # JAX's default generator is a loop on the CPU, which costs as much as a small forward pass.
    return jax.random.wrap_key_data(jnp.asarray(data), impl="philox4x32")


def next_key(data: KeyData) -> tuple[KeyData, PRNGKeyArray]:
    """The data to keep, and a key to use. Call it inside compiled code only."""
    return jnp.add(data, jnp.stack([data[1] == np.uint32(2**32 - 1), True])), as_key(data)


def branch(key: PRNGKeyArray, index: Any) -> PRNGKeyArray:
    """A key of its own for each index.

    A counter-based generator gives unrelated numbers for any two different keys (Salmon et al. 2011), so
    a new key needs only to differ. `jax.random.split` runs the whole generator, which is dozens of kernels.
    """
    data, index = jax.random.key_data(key), jnp.asarray(index, jnp.uint32)[..., None]
    mixed = (data ^ (data >> 15)) * np.uint32(0x2C1B3C6D) + (index + 1) * np.uint32(0x9E3779B9)
    return jax.random.wrap_key_data(jnp.where(np.array([True, False]), mixed, data), impl=jax.random.key_impl(key))


def split(key: PRNGKeyArray, count: int = 2) -> list[PRNGKeyArray]:
    return [branch(key, index) for index in range(count)]


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def named_arrays(tree: Any) -> dict[str, np.ndarray]:
    """The leaves by their path. On a CPU these are views, not copies."""
    return {_name(path): np.asarray(_plain(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)}


def fill(template: Tree, arrays: Mapping[str, np.ndarray]) -> Tree:
    """The inverse of `named_arrays`, given a tree of the right structure, shapes and dtypes."""
    expected = {_name(path): _plain(leaf) for path, leaf in jax.tree.leaves_with_path(template)}
    for name in {**expected, **arrays}:
        wanted, found = (_describe(source.get(name)) for source in (expected, arrays))
        if wanted != found:
            raise BellmaxError(f"The stored array {name!r} is {found}, but here it must be {wanted}.")

    def filled(path: Any, leaf: Any) -> Any:
        array: Any = arrays[_name(path)]
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf)) if _is_key(leaf) else array

    return jax.tree.map_with_path(filled, template)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _plain(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _describe(array: Any) -> str:
    return "absent" if array is None else f"{array.dtype}{list(array.shape)}"


def zeros_like(shapes: Tree) -> Tree:
    return jax.tree.map(lambda leaf: (jnp if _is_key(leaf) else np).zeros(leaf.shape, leaf.dtype), shapes)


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
