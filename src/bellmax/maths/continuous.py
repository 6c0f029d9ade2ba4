"""Amounts as an environment gets them, with a gradient that still leads back into their range."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bellmax.data.actions import ActionLayout
from bellmax.data.masks import is_discrete


def scaled_limits(layout: ActionLayout) -> tuple[np.ndarray, np.ndarray]:
    low, high = layout.limits
    centre, radius = layout.scaling
    return (low - centre) / radius, (high - centre) / radius


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def applied(amounts: Float[Array, "... C"], layout: ActionLayout) -> Float[Array, "... C"]:
    """Clipped to their bounds, and whole where the space has integers.

    Beyond a bound, a plain clip has no gradient, and an actor could never return. So the gradient of a loss
    passes there if descending it leads inward, and is 0 otherwise.
    """
    clipped = jnp.clip(amounts, *scaled_limits(layout))
    whole = _whole(layout)
    if not whole.any():
        return clipped
    centre, radius = layout.scaling
    return jnp.where(whole, (jnp.round(centre + radius * clipped) - centre) / radius, clipped)


def _whole(layout: ActionLayout) -> np.ndarray:
    """Which amounts are integers."""
    amounts = (leaf for leaf in layout.space.leaves if not is_discrete(leaf))
    return np.array([leaf.dtype.kind != "f" for leaf in amounts for _ in range(leaf.size)], bool)


def _forward(amounts: Array, layout: ActionLayout) -> tuple[Array, Array]:
    return applied(amounts, layout), amounts


def _backward(layout: ActionLayout, amounts: Array, gradient: Array) -> tuple[Array]:
    low, high = scaled_limits(layout)
    outward = ((amounts < low) & (gradient > 0)) | ((amounts > high) & (gradient < 0))
    return (jnp.where(outward, 0, gradient),)


applied.defvjp(_forward, _backward)
