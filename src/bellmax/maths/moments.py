"""Running moments, for scaling observations and rewards."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from bellmax.data.naming import stored_as
from bellmax.settings import NonNegative, Positive, Settings


class Normalizer(Settings):
    """The constants that go with some moments. Files state them."""

    epsilon: NonNegative
    limit: Positive | None = None


@stored_as("mean", "variance", rows="count")
class Moments(NamedTuple):
    """The mean and population variance of all rows so far, merged as in Chan, Golub and LeVeque (1979)."""

    rows: Float[Array, ""]
    mean: Float[Array, "*shape"]
    variance: Float[Array, "*shape"]

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Moments":
        return cls(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape))

    def updated(self, values: Float[Array, "..."], valid: Bool[Array, "*batch"]) -> "Moments":
        values = values.reshape(valid.size, *self.mean.shape).astype(jnp.float32)
        valid = valid.reshape(-1, *(1,) * self.mean.ndim)
        added = valid.sum()
        mean = jnp.where(valid, values, 0).sum(0) / jnp.maximum(added, 1)
        variance = jnp.where(valid, (values - mean) ** 2, 0).sum(0) / jnp.maximum(added, 1)
        share = added / jnp.maximum(self.rows + added, 1)
        shift = mean - self.mean
        return Moments(
            self.rows + added,
            self.mean + share * shift,
            (1 - share) * self.variance + share * variance + share * (1 - share) * shift**2,
        )

    def normalize(self, values: Float[Array, "..."], normalizer: Normalizer) -> Array:
        """(x - mean) / sqrt(variance + epsilon), within the limit."""
        scaled = (values - self.mean) * jax.lax.rsqrt(self.variance + normalizer.epsilon)
        return scaled if normalizer.limit is None else jnp.clip(scaled, -normalizer.limit, normalizer.limit)

    def magnitude(self, normalizer: Normalizer) -> Float[Array, "*shape"]:
        """The root mean square. Unlike the deviation, it does not vanish for a constant signal."""
        return jnp.sqrt(self.variance + self.mean**2 + normalizer.epsilon)
