"""Ridge regression for many arms, in a square-root form that no rounding can make indefinite."""

from typing import Any, NamedTuple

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


class Change(NamedTuple):
    """Of all rows so far: their features become `features @ x`, and their targets `gain * y + shift`."""

    features: Float[Array, "F F"]
    gain: Any = 1.0
    shift: Any = 0.0
    weight: Any = 1.0
    """How often each row then counts."""


def changed(fit: Fit, change: Change, old_ridge: Any, ridge: Any) -> Fit:
    """The solution if the rows had been so all along, under a new penalty."""
    features, gain, shift, weight = change

    def of_arm(weights: Array, whitener: Array) -> Fit:
        _, deviations, axes = jnp.linalg.svd(whitener)
        precisions = deviations**-2
        rows = jnp.sqrt(weight * jnp.maximum(precisions - old_ridge, 0))[:, None] * axes  # as good as all the rows seen
        sums = weight * axes.T @ (precisions * (axes @ weights))  # of target * features
        sums = features @ (gain * sums + shift * rows.T @ rows[:, -1])
        _, sizes, axes = jnp.linalg.svd(rows @ features.T)
        whitener = axes * jax.lax.rsqrt(ridge + sizes**2)[:, None]
        return Fit(whitener.T @ (whitener @ sums), whitener)

    return jax.vmap(of_arm)(*fit)


def pull(fit: Fit, ridge: Any, sharing: float) -> Float[Array, "arms F"]:
    """What each arm's weights gain if they are a shared part, under `sharing` times the penalty, plus its own.

    The shared part m solves (sharing + arms - ridge * sum of covariances) m = sum of weights.
    """

    def gains(shared: Float[Array, " F"]) -> Float[Array, "arms F"]:
        return ridge * jnp.einsum("ki,kij->kj", fit.whitener @ shared, fit.whitener)

    def product(shared: Float[Array, " F"]) -> Float[Array, " F"]:
        return (sharing + len(fit.weights)) * shared - gains(shared).sum(0)

    return gains(jax.scipy.sparse.linalg.cg(product, fit.weights.sum(0), tol=1e-3, maxiter=30)[0])


def affine(gain: Float[Array, " F"], shift: Float[Array, " F"]) -> Float[Array, "F+1 F+1"]:
    """The matrix that takes (x, 1) to (gain * x + shift, 1)."""
    return jnp.diag(jnp.append(gain, 1)).at[:-1, -1].set(shift)
