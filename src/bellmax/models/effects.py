"""The part of a linear bandit whose cost is linear in its inputs: an effect for each label, and for each number."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from bellmax.compute import trees
from bellmax.data.naming import stored_as
from bellmax.maths.moments import Moments, Normalizer

STANDARD = Normalizer(limit=3.0)
MOST_EFFECTS = 2**24
WIDEST_PRIOR = 1e4
TINY = 1e-20
Inputs = Float[Array, "... inputs"]
"""The index of each label, and then the numbers."""


@stored_as("sums", "prior", "noise", "moments")
class Effects(eqx.Module):
    """Random effects on the reward. Each label and number has one that all arms share, and one for each arm.

    They are filtered row by row with a diagonal covariance (Graepel et al. 2010). Their prior variance is fitted for
    each column of labels and for all numbers together, so a column that says nothing adds no noise.
    """

    counts: tuple[int, ...] = eqx.field(static=True)
    """The number of values of each column of labels."""
    sums: Float[Array, "effects 1+arms 2"]
    """The weight of the rows behind each effect, and their weighted sum of what the other effects left unexplained."""
    prior: Float[Array, "groups 1+arms"]
    """The prior variances. All variances here are in units of that of the noise."""
    noise: Float[Array, " 2"]
    """The weight of all rows, and their weighted sum of squared errors."""
    moments: Moments

    def __init__(self, counts: tuple[int, ...], numbers: int, arms: int) -> None:
        self.counts = counts
        self.sums = jnp.zeros((sum(counts) + numbers, 1 + arms, 2))
        self.prior = jnp.full((len(counts) + 1, 1 + arms), 0.5 / (len(counts) + numbers))
        self.noise = jnp.zeros(2)
        self.moments = Moments.empty((numbers,), STANDARD)

    @property
    def _numbers(self) -> int:
        return len(self.moments.mean)

    @property
    def _prior_of_inputs(self) -> Float[Array, "inputs 1+arms"]:
        return self.prior[np.minimum(np.arange(len(self.counts) + self._numbers), len(self.counts))]

    def _places(self, inputs: Inputs) -> tuple[Int[Array, "... inputs"], Inputs]:
        """Returns the effect that each input has, and the factor on it."""
        labels, numbers = inputs[..., : len(self.counts)], inputs[..., len(self.counts) :]
        starts = np.cumsum([0, *self.counts, *[1] * self._numbers], dtype=np.int32)[:-1]
        if not self._numbers:  # Exports cannot hold empty arrays.
            return inputs.astype(jnp.int32) + starts, 0 * inputs + 1
        is_label = np.arange(len(starts)) < len(self.counts)
        factors = self.moments.normalize(numbers, STANDARD)
        factors = jnp.concatenate([0 * labels + 1, factors], -1) if self.counts else factors
        return (inputs * is_label).astype(jnp.int32) + starts, factors

    def predicted(self, inputs: Inputs) -> tuple[Float[Array, "... arms"], Float[Array, "... arms"]]:
        """Returns the sum of the effects on each arm, and the variance of those that are the arm's own."""
        places, factors = self._places(inputs)
        sums = self.sums[places]
        variances = 1 / (sums[..., 0] + 1 / self._prior_of_inputs)
        means = (factors[..., None] * sums[..., 1] * variances).sum(-2)
        return means[..., :1] + means[..., 1:], (factors[..., None] ** 2 * variances).sum(-2)[..., 1:]

    def measured(self, inputs: Inputs, weight: Float[Array, " N"]) -> "Effects":
        if not self._numbers:
            return self
        return trees.replaced(self, moments=self.moments.updated(inputs[:, len(self.counts) :], weight > 0))

    def fitted(
        self, inputs: Inputs, arm: Int[Array, " N"], target: Float[Array, " N"], weight: Float[Array, " N"]
    ) -> "Effects":
        precisions = 1 / self._prior_of_inputs

        def include(sums: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
            places, factors, arm, target, weight = row
            x, columns = factors[:, None], jnp.stack([0, 1 + arm])
            own = sums[places[:, None], columns]
            variances = 1 / (own[..., 0] + precisions[:, columns])
            parts, spreads = x * own[..., 1] * variances, x**2 * variances
            error = target - parts.sum()
            share = weight / (1 + weight * (spreads.sum() - spreads))  # The other effects' uncertainty acts as noise.
            added = jnp.stack([share * x**2, share * x * (error + parts)], -1)
            return sums.at[places[:, None], columns].set(own + added), error**2 / (1 + spreads.sum())

        sums, squares = jax.lax.scan(include, self.sums, (*self._places(inputs), arm, target, weight))
        noise = self.noise + jnp.stack([weight.sum(), weight**2 @ squares])
        return trees.replaced(self, sums=sums, noise=noise, prior=self._prior_for(sums, noise))

    def _prior_for(self, sums: Array, noise: Array) -> Float[Array, "groups 1+arms"]:
        """Takes one step of Fisher scoring. A variance stays above its own error, so that exploration goes on."""
        groups = np.repeat(np.arange(len(self.counts) + 1), [*self.counts, self._numbers])
        weights, totals = sums[..., 0], sums[..., 1]
        noise = jnp.maximum(noise[1] / jnp.maximum(noise[0], TINY), TINY)
        damping = 1 / (1 + self.prior[groups] * weights)

        def pooled(terms: Array) -> Array:
            sums = jax.ops.segment_sum(terms, groups, len(self.prior), indices_are_sorted=True)
            return jnp.where(np.arange(sums.shape[1]) == 0, sums, sums[:, 1:].sum(1, keepdims=True))

        information = jnp.maximum(pooled((weights * damping) ** 2), TINY)
        estimate = pooled((totals * damping) ** 2 / noise - weights * damping**2) / information
        floor = jnp.minimum(0.3 * jax.lax.rsqrt(information), 0.5 / (len(self.counts) + self._numbers))
        return jnp.clip(estimate, floor, WIDEST_PRIOR)

    def changed(self, gain: Any = 1.0, weight: Any = 1.0) -> "Effects":
        """Returns the effects as if each row so far had had this weight, and a target `gain` times as large."""
        sums, noise = self.sums * weight * jnp.stack([1.0, gain]), self.noise * weight * jnp.stack([1.0, gain**2])
        return trees.replaced(self, sums=sums, noise=noise)
