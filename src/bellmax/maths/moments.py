"""Running moments, for scaling observations and rewards."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


class Moments(NamedTuple):
    """The mean and population variance of all rows so far, merged as in Chan, Golub and LeVeque (1979)."""

    rows: Float[Array, ""]
    mean: Float[Array, "*shape"]
    variance: Float[Array, "*shape"]

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Moments":
        return cls(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape))

    def updated(self, values: Float[Array, "..."], valid: Bool[Array, "*batch"]) -> "Moments":
        values = values.reshape(-1, *self.mean.shape).astype(jnp.float32)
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

    def normalize(self, values: Float[Array, "..."], epsilon: float = 1e-8, limit: float = 10.0) -> Array:
        return jnp.clip((values - self.mean) * jax.lax.rsqrt(self.variance + epsilon), -limit, limit)

    @property
    def magnitude(self) -> Float[Array, "*shape"]:
        """The root mean square. Unlike the deviation, it does not vanish for a constant signal."""
        return jnp.sqrt(self.variance + self.mean**2 + 1e-12)
