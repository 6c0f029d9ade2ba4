"""Ridge regression for many arms, in a square-root form that no rounding can make indefinite."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from bellmax.data.naming import stored_as


@stored_as("weights", "whitener")
class Fit(NamedTuple):
    """The last feature is the constant 1."""

    weights: Float[Array, "arms F"]
    whitener: Float[Array, "arms F F"]
    """A square root W of the covariance W'W."""


def included(fit: Fit, features: Float[Array, "N F"], arm: Int[Array, " N"], target: Float[Array, " N"]) -> Fit:
    """Recursive least squares in Potter's form: the solution over all rows so far. Rows of zeros do not count."""

    def include(fit: Fit, row: tuple[Array, Array, Array]) -> tuple[Fit, None]:
        weights, whitener = fit
        x, arm, target = row
        white = whitener[arm] @ x
        share = 1 / (1 + white @ white)
        direction = white @ whitener[arm]
        weights = weights.at[arm].add(share * direction * (target - weights[arm] @ x))
        whitener = whitener.at[arm].add(-share / (1 + jnp.sqrt(share)) * jnp.outer(white, direction))
        return Fit(weights, whitener), None

    return jax.lax.scan(include, fit, (features, arm, target))[0]


def rescaled(fit: Fit, ridge: float, gain: Float[Array, " F"], shift: Float[Array, " F"]) -> Fit:
    """The solution if each feature had been gain * x + shift in all rows so far, under the same prior.

    The last gain and shift are the target's, since the constant stays 1.
    """
    change = jnp.diag(gain.at[-1].set(1)).at[:-1, -1].set(shift[:-1])

    def of_arm(weights: Array, whitener: Array) -> Fit:
        _, deviations, axes = jnp.linalg.svd(whitener)
        precisions = deviations**-2
        rows = jnp.sqrt(jnp.maximum(precisions - ridge, 0))[:, None] * axes  # as good as all the rows seen
        sums = axes.T @ (precisions * (axes @ weights))  # of target * features
        sums = change @ (gain[-1] * sums + shift[-1] * rows.T @ rows[:, -1])
        _, sizes, axes = jnp.linalg.svd(rows @ change.T)
        whitener = axes * jax.lax.rsqrt(ridge + sizes**2)[:, None]
        return Fit(whitener.T @ (whitener @ sums), whitener)

    return jax.vmap(of_arm)(*fit)
