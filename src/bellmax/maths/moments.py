"""Running moments, for scaling observations and rewards."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from bellmax.data.naming import stored_as
from bellmax.settings import Natural, Positive, Settings


class Normalizer(Settings):
    """The constants with which running moments normalize a value. They are stored in files."""

    limit: Positive | None = None
    """The largest magnitude of a normalized value."""
    epsilon: Positive | None = None
    """A constant added to the variance, which makes the result depend on the units. None uses the observed range."""
    shared_axes: tuple[Natural, ...] = ()
    """The axes along which elements share their moments, as the pixels of a channel do."""
    margin: Positive = 1.0
    """How far a normalized value may lie outside the observed range."""
    scales: bool = True
    """If this is false, the moments only record the observed range, and networks get the values as they are."""


@stored_as("mean", "variance", "low", "high", rows="count")
class Moments(NamedTuple):
    """The mean and population variance of all rows so far, merged as in Chan, Golub and LeVeque (1979).

    With a range, the variance is in units of its width. No square then overflows or vanishes, whatever the units.
    """

    rows: Float[Array, ""]
    mean: Float[Array, "*shape"]
    variance: Float[Array, "*shape"]
    low: Float[Array, "*shape"] | None = None
    high: Float[Array, "*shape"] | None = None

    @classmethod
    def empty(cls, shape: tuple[int, ...], normalizer: Normalizer | None = None) -> "Moments":
        if normalizer is None or normalizer.epsilon is not None:
            return cls(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape))
        zeros = jnp.zeros([1 if axis in normalizer.shared_axes else size for axis, size in enumerate(shape)])
        return cls(jnp.zeros(()), zeros, zeros, zeros, zeros)

    @property
    def _xp(self) -> Any:
        """NumPy for moments on the host, where JAX would compile a program for each operation."""
        return np if isinstance(self.variance, np.ndarray) else jnp

    @property
    def width(self) -> Any:
        return 1.0 if self.low is None or self.high is None else self.high - self.low

    @property
    def deviation(self) -> Float[Array, "*shape"]:
        return self._xp.sqrt(self.variance) * self.width

    def updated(self, values: Float[Array, "*batch_shape"], valid: Bool[Array, "*batch"]) -> "Moments":
        shape = values.shape[valid.ndim :]
        values = values.reshape(valid.size, *shape).astype(jnp.float32)
        valid = valid.reshape(-1, *(1,) * len(shape))
        axes = (0, *(axis + 1 for axis, size in enumerate(shape) if size != self.mean.shape[axis]))

        def mean_of(terms: Array) -> Array:
            count = jnp.maximum(added, 1) * (values[0].size / max(self.mean.size, 1))
            return jnp.where(valid, terms, 0).sum(axes).reshape(self.mean.shape) / count

        added = valid.sum()
        old = self._widened(values, valid, axes)
        origin = 0.0 if old.low is None else old.low
        unit = _or_one(old.width)
        values = (values - origin) / unit
        mean = mean_of(values)
        variance = mean_of((values - mean) ** 2)
        share = added / jnp.maximum(old.rows + added, 1)
        shift = mean - (old.mean - origin) / unit
        return old._replace(
            rows=old.rows + added,
            mean=old.mean + share * shift * unit,
            variance=(1 - share) * old.variance + share * variance + share * (1 - share) * shift**2,
        )

    def _widened(self, values: Array, valid: Array, axes: tuple[int, ...]) -> "Moments":
        """Returns the same moments, with a range that includes these values."""
        if self.low is None or self.high is None:
            return self
        low = jnp.where(valid, values, jnp.inf).min(axes, initial=jnp.inf).reshape(self.mean.shape)
        high = jnp.where(valid, values, -jnp.inf).max(axes, initial=-jnp.inf).reshape(self.mean.shape)
        is_first = (self.rows == 0) & valid.any()
        low = jnp.where(is_first, low, jnp.minimum(self.low, low))
        high = jnp.where(is_first, high, jnp.maximum(self.high, high))
        variance = self.variance * (self.width / _or_one(high - low)) ** 2
        return Moments(self.rows, jnp.clip(self.mean, low, high), variance, low, high)

    def scale(self, normalizer: Normalizer, centre: Any) -> Float[Array, "*shape"]:
        """Returns the standard deviation, or more to keep the values seen in `limit` (Lee et al. 2025). It may be 0."""
        assert self.low is not None and self.high is not None
        reach = self._xp.maximum(self.high - centre, centre - self.low)
        return self._xp.maximum(self.deviation, reach / (normalizer.limit or jnp.inf))

    def normalize(self, values: Float[Array, "..."], normalizer: Normalizer) -> Array:
        """Returns (x - mean) / scale, clipped a margin beyond the observed range. A constant input becomes 0."""
        if normalizer.epsilon is not None:
            scaled = (values - self.mean) * jax.lax.rsqrt(self.variance + normalizer.epsilon)
            return scaled if normalizer.limit is None else jnp.clip(scaled, -normalizer.limit, normalizer.limit)
        scale = self.scale(normalizer, self.mean)
        near = jnp.clip(values, *self._beyond(normalizer.margin * scale))
        return jnp.where(scale > 0, (near - self.mean) / _or_one(scale), 0.0)

    def held_if_constant(self, labels: Array) -> Array:
        """A label that has never varied keeps its one value, since the weights of the others are untrained."""
        assert self.low is not None and self.high is not None
        return jnp.where((self.rows > 0) & (self.low == self.high), self.low.astype(labels.dtype), labels)

    def clips(self, values: Float[Array, "..."], normalizer: Normalizer) -> Bool[Array, "..."]:
        """Returns where `normalize` clips a value."""
        if normalizer.epsilon is not None:
            return jnp.abs(self.normalize(values, normalizer)) >= (normalizer.limit or jnp.inf)
        low, high = self._beyond(normalizer.margin * self.scale(normalizer, self.mean))
        return (values < low) | (values > high)

    def _beyond(self, distance: Array) -> tuple[Array, Array]:
        assert self.low is not None and self.high is not None
        return self.low - distance, self.high + distance

    def magnitude(self, normalizer: Normalizer) -> Float[Array, "*shape"]:
        """Returns a divisor for scaling without centring. Unlike the standard deviation, it is not 0 for a constant."""
        if normalizer.epsilon is not None:
            return self._xp.sqrt(self.variance + self.mean**2 + normalizer.epsilon)
        return _or_one(self.scale(normalizer, centre=0.0), self._xp)


def _or_one(size: Any, xp: Any = jnp) -> Array:
    return xp.where(size > 0, size, 1.0)
