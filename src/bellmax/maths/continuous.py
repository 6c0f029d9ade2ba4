"""Continuous actions as an environment receives them, with a gradient that still leads back into their range."""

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
def applied(actions: Float[Array, "... C"], layout: ActionLayout) -> Float[Array, "... C"]:
    """Clips continuous actions to their bounds, and rounds them where the space has integers.

    Beyond a bound, a plain clip has no gradient, and an actor could never return. So the gradient of a loss
    passes there if descending it leads inward, and is 0 otherwise.
    """
    clipped = jnp.clip(actions, *scaled_limits(layout))
    is_integer = _is_integer(layout)
    if not is_integer.any():
        return clipped
    centre, radius = layout.scaling
    return jnp.where(is_integer, (jnp.round(centre + radius * clipped) - centre) / radius, clipped)


def _is_integer(layout: ActionLayout) -> np.ndarray:
    """Returns which elements of the continuous actions are integers."""
    leaves = (leaf for leaf in layout.space.leaves if not is_discrete(leaf))
    return np.array([leaf.dtype.kind != "f" for leaf in leaves for _ in range(leaf.size)], bool)


def _forward(actions: Array, layout: ActionLayout) -> tuple[Array, Array]:
    return applied(actions, layout), actions


def _backward(layout: ActionLayout, actions: Array, gradient: Array) -> tuple[Array]:
    low, high = scaled_limits(layout)
    outward = ((actions < low) & (gradient > 0)) | ((actions > high) & (gradient < 0))
    return (jnp.where(outward, 0, gradient),)


applied.defvjp(_forward, _backward)
