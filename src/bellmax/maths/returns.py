"""Returns and targets as pure functions of time-major arrays.

Throughout, `discount` is gamma times the step's own, or 0 after a termination; a time limit keeps its discount, and so
bootstraps from the final observation. `valid` is false where a row is no real transition, and cuts every trace.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

NORMALIZED_LIMIT = 4.0
"""Rewards are normalized so that no discounted return seen so far is larger than this."""
NORMALIZED_REACH = 5.0
"""The largest return that values must be able to express, since a policy may soon do better than it ever did."""
HISTOGRAM_BLUR = 0.75
"""The standard deviation of a histogram's target, in atoms (Farebrother et al. 2024)."""


class Transitions(NamedTuple):
    reward: Float[Array, "T B"]
    discount: Float[Array, "T B"]
    valid: Bool[Array, "T B"]


def masked_mean(values: Float[Array, "..."], valid: Bool[Array, "..."]) -> Float[Array, ""]:
    return jnp.where(valid, values, 0).sum() / jnp.maximum(valid.sum(), 1)


def discounted_sums(values: Float[Array, "T B"], decay: Float[Array, "T B"], reverse: bool = True) -> Array:
    """Returns x with x[t] = values[t] + decay[t] * x[t+1], or with x[t-1] when not reversed."""

    def step(total: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        total = row[0] + row[1] * total
        return total, total

    return jax.lax.scan(step, jnp.zeros_like(values[0]), (values, decay), reverse=reverse)[1]


def advantages(transitions: Transitions, values: Float[Array, "T+1 B"], decay: float | Array) -> Float[Array, "T B"]:
    """GAE (Schulman et al. 2016): the sum over k of (gamma * decay)^k * (r + gamma * V(s') - V(s))."""
    reward, discount, valid = transitions
    errors = jnp.where(valid, reward + discount * values[1:] - values[:-1], 0)
    return discounted_sums(errors, decay * discount * valid)


def value_metrics(
    value: Float[Array, "T B"], advantage: Float[Array, "T B"], valid: Bool[Array, "T B"]
) -> dict[str, Float[Array, ""]]:
    """Returns the mean value and the explained variance, 1 - Var(target - value) / Var(target), clipped at -1."""

    def variance(values: Array) -> Array:
        return masked_mean((values - masked_mean(values, valid)) ** 2, valid)

    total = variance(value + advantage)
    explained = jnp.where(total > 0, 1 - jnp.minimum(variance(advantage) / total, 2), 0)
    return {"value": masked_mean(value, valid), "explained_variance": explained}


def n_step(transitions: Transitions, n: int) -> tuple[Transitions, Int[Array, "T-n+1 B"]]:
    """Returns transitions of up to n steps that stop at an episode's end, and the row that each bootstraps from."""
    length = len(transitions.valid) - n + 1
    going = transitions.valid[:length]
    reward, discount = jnp.zeros(going.shape), jnp.ones(going.shape)
    arrival = jnp.broadcast_to(jnp.arange(length)[:, None], going.shape)
    for ahead in range(n):
        step = Transitions(*(part[ahead : ahead + length] for part in transitions))
        going &= step.valid
        reward += jnp.where(going, discount * step.reward, 0)
        discount *= jnp.where(going, step.discount, 1)
        arrival += going
    return Transitions(reward, discount, transitions.valid[:length]), arrival


def histogram_mean(logits: Float[Array, "... K"]) -> Float[Array, "..."]:
    """Returns the mean of a histogram whose atoms span all returns of normalized rewards."""
    atoms = np.linspace(-NORMALIZED_REACH, NORMALIZED_REACH, logits.shape[-1], dtype=np.float32)
    return (jax.nn.softmax(logits) * atoms).sum(-1)


def histogram_loss(logits: Float[Array, "... K"], target: Float[Array, "..."]) -> Float[Array, "..."]:
    """Returns the cross-entropy between such a histogram and a narrow normal distribution around the target."""
    count = logits.shape[-1]
    place = (jnp.clip(target / NORMALIZED_REACH, -1, 1) + 1) / 2 * (count - 1)
    wanted = jax.nn.softmax(-0.5 * ((np.arange(count) - place[..., None]) / HISTOGRAM_BLUR) ** 2)
    return -(wanted * jax.nn.log_softmax(logits)).sum(-1)


def project(
    locations: Float[Array, "... K"], weights: Float[Array, "... K"], atoms: Float[Array, " K"]
) -> Float[Array, "... K"]:
    """Splits each weight between the two nearest of evenly spaced atoms (Bellemare et al. 2017, equation 7)."""
    place = ((jnp.clip(locations, atoms[0], atoms[-1]) - atoms[0]) / (atoms[1] - atoms[0])).reshape(-1, len(atoms))
    below = jnp.minimum(place.astype(jnp.int32), len(atoms) - 2)
    upward, flat = jnp.minimum(place - below, 1), weights.reshape(place.shape)
    rows = jnp.arange(len(place))[:, None]
    projected = jnp.zeros(place.shape).at[rows, below].add(flat * (1 - upward)).at[rows, below + 1].add(flat * upward)
    return projected.reshape(weights.shape)
