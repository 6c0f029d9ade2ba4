"""Ridge regression for many arms, and choosing among them by the normal errors of its estimates.

The regression is in a square-root form that no rounding can make indefinite.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax.linalg import SvdAlgorithm, svd
from jax.scipy.special import log_ndtr
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bellmax.data.naming import stored_as
from bellmax.maths.distributions import ILLEGAL

GRID = np.linspace(-6, 6, 769, dtype=np.float32)
"""Integration points for a standard normal. Each probability is right to within 0.003, and a small one far closer."""
TINY = 1e-12
TIE = 1e-4


@stored_as("weights", "whitener")
class Fit(NamedTuple):
    """The solution of each arm's regression. The last feature is the constant 1."""

    weights: Float[Array, "arms F"]
    whitener: Float[Array, "arms F F"]
    """A square root W of the covariance W'W."""


def included(fit: Fit, features: Float[Array, "N F"], arm: Int[Array, " N"], target: Float[Array, " N"]) -> Fit:
    """Adds rows to the fit, by recursive least squares in Potter's form. Rows of zeros have no effect."""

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


def changed(
    fit: Fit, features: Float[Array, "F F"], old_ridge: Any, ridge: Any, gain: Any, shift: Any, weight: Any
) -> Fit:
    """Refits under a new ridge as if each row (x, y) had been (features @ x, gain * y + shift), with this weight."""

    def of_arm(algorithm: SvdAlgorithm, weights: Array, whitener: Array) -> Fit:
        _, deviations, axes = svd(whitener, algorithm=algorithm)
        precisions = deviations**-2
        rows = jnp.sqrt(weight * jnp.maximum(precisions - old_ridge, 0))[:, None] * axes  # equivalent to the rows seen
        sums = weight * axes.T @ (precisions * (axes @ weights))  # of target * features
        sums = features @ (gain * sums + shift * rows.T @ rows[:, -1])
        _, sizes, axes = svd(rows @ features.T, algorithm=algorithm)
        whitener = axes * jax.lax.rsqrt(ridge + sizes**2)[:, None]
        return Fit(whitener.T @ (whitener @ sums), whitener)

    fast = jax.vmap(functools.partial(of_arm, SvdAlgorithm.DEFAULT))(*fit)
    # LAPACK's fast method sometimes gives NaN where many singular values are equal, as for labels not yet seen.
    is_sound = jnp.isfinite(fast.whitener).all()
    refitted: Fit = jax.lax.cond(
        is_sound, lambda: fast, lambda: jax.vmap(functools.partial(of_arm, SvdAlgorithm.QR))(*fit)
    )
    return refitted


def pull(fit: Fit, ridge: Any, sharing: float) -> Float[Array, "arms F"]:
    """Returns the change in each arm's weights if all arms also share a part, penalized by `sharing * ridge`.

    The shared part m solves (sharing + arms - ridge * sum of covariances) m = sum of weights.
    """

    def gains(shared: Float[Array, " F"]) -> Float[Array, "arms F"]:
        return ridge * jnp.einsum("ki,kij->kj", fit.whitener @ shared, fit.whitener)

    def product(shared: Float[Array, " F"]) -> Float[Array, " F"]:
        return (sharing + len(fit.weights)) * shared - gains(shared).sum(0)

    return gains(jax.scipy.sparse.linalg.cg(product, fit.weights.sum(0), tol=1e-3, maxiter=30)[0])


def affine(gain: Float[Array, " F"], shift: Float[Array, " F"]) -> Float[Array, "F+1 F+1"]:
    """Returns the matrix that maps (x, 1) to (gain * x + shift, 1)."""
    return jnp.diag(jnp.append(gain, 1)).at[:-1, -1].set(shift)


class Estimates(NamedTuple):
    means: Float[Array, "... arms"]
    """An arm that is masked out has the mean `ILLEGAL`."""
    deviations: Float[Array, "... arms"]

    def optimistic(self, breaks_ties: bool = True) -> "Estimates":
        """Returns the upper confidence bounds. Without random tie-breaking, a whole first batch takes the same arm."""
        return Estimates(self.means + self.deviations, TIE * breaks_ties * self.deviations)

    def best_draw(self, key: PRNGKeyArray) -> Int[Array, "..."]:
        return (self.means + self.deviations * jax.random.normal(key, self.means.shape)).argmax(-1)

    def probabilities(self) -> Float[Array, "... arms"]:
        """Returns each arm's probability in `best_draw`: the product of the others' CDFs, averaged over its draw."""
        count = self.means.shape[-1]
        deviations = jnp.maximum(self.deviations, TINY)

        def probability(arm: Any) -> Float[Array, "..."]:
            leads = self.means[..., arm, None] - self.means
            heights = leads[..., None] + deviations[..., arm, None, None] * GRID
            wins = log_ndtr(jnp.clip(heights / deviations[..., None], -40, 40))
            others = jnp.where(jnp.arange(count)[:, None] == arm, 0, wins).sum(-2)
            return jnp.exp(others - GRID**2 / 2).sum(-1)

        masses = jnp.moveaxis(jax.lax.map(probability, jnp.arange(count)), 0, -1) * (self.means > ILLEGAL / 2)
        is_certain = (self.deviations == 0).all(-1, keepdims=True)
        only_the_best = jax.nn.one_hot(self.means.argmax(-1), count)
        return jnp.where(is_certain, only_the_best, masses / masses.sum(-1, keepdims=True))
