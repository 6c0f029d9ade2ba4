"""Random keys."""

import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, UInt32

KeyData = UInt32[Array | np.ndarray, "2"]
"""A random key as plain numbers, which files can hold."""
HOLD_BLOCK_BITS = 6


def seed_key(seed: int | None, purpose: str) -> KeyData:
    """Returns a key from a seed of any size, independent for each purpose. A seed of None gives a random key."""
    return np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()),)).generate_state(2)


def keys_by_episode(seeds: Sequence[int], purpose: str, rows: int) -> UInt32[np.ndarray, "rows 2"]:
    """Returns a key for each seed, so that an episode's draws do not depend on its batch. Further rows are zeros."""
    keys = np.zeros((rows, 2), np.uint32)
    keys[: len(seeds)] = [seed_key(seed, purpose) for seed in seeds]
    return keys


def as_key(data: KeyData) -> PRNGKeyArray:
    # JAX's default generator is a loop on the CPU, which costs as much as a small forward pass.
    return jax.random.wrap_key_data(jnp.asarray(data), impl="philox4x32")


def next_key(data: KeyData) -> tuple[KeyData, PRNGKeyArray]:
    """Returns the data to keep and a key to use. Call it inside compiled code only."""
    return jnp.add(data, jnp.stack([data[1] == np.uint32(2**32 - 1), True])), as_key(data)


def held_key(data: KeyData, longest: Any) -> PRNGKeyArray:
    """Returns a key that stays the same over several calls of `next_key`.

    Each block of steps holds its keys for a random power of two up to `longest`. Noise from such keys has its usual
    distribution in each step, and power at all time scales, like the pink noise of Eberhard et al. (2023).
    """

    def floored(bits: Any) -> PRNGKeyArray:
        return as_key(jnp.stack([data[0], data[1] >> bits << bits]))

    chosen = jax.random.uniform(branch(floored(HOLD_BLOCK_BITS), 2**31)) * (jnp.log2(longest) + 1)
    return floored(jnp.minimum(chosen, HOLD_BLOCK_BITS).astype(jnp.uint32))


def branch(key: PRNGKeyArray, index: Any) -> PRNGKeyArray:
    """Returns an independent key for each index.

    A counter-based generator gives unrelated numbers for any two different keys (Salmon et al. 2011), so
    a new key needs only to differ. `jax.random.split` runs the whole generator, which is dozens of kernels.
    """
    data, index = jax.random.key_data(key), jnp.asarray(index, jnp.uint32)[..., None]
    mixed = (data ^ (data >> 15)) * np.uint32(0x2C1B3C6D) + (index + 1) * np.uint32(0x9E3779B9)
    return jax.random.wrap_key_data(jnp.where(np.array([True, False]), mixed, data), impl=jax.random.key_impl(key))


def split(key: PRNGKeyArray, count: int = 2) -> list[PRNGKeyArray]:
    return [branch(key, index) for index in range(count)]


def is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
