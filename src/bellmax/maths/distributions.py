"""Action distributions. Log-probabilities, entropies and divergences are summed over an action's elements."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from bellmax.compute.keys import split
from bellmax.data.experience import Sample

ILLEGAL = -1e20
"""The score of a masked option. It is finite, so that probability 0 times its logarithm is 0 and not NaN."""


def by_choice(flat: Shaped[Array, "... N"], sizes: tuple[int, ...], fill: float = 0.0) -> Array:
    """Reshapes one value for each option into `[..., D, K]`. Choices with fewer than K options are padded."""
    if len(set(sizes)) <= 1:
        return flat.reshape(*flat.shape[:-1], len(sizes), sizes[0] if sizes else 1)
    if not all(isinstance(size, int) for size in sizes):  # an export, in which a set has any size
        return _padded_choices(flat, sizes, fill)
    widest = max(sizes)
    real = np.arange(widest) < np.array(sizes)[:, None]
    spread = flat[..., real.cumsum().reshape(real.shape) - 1]
    return spread & real if flat.dtype == bool else jnp.where(real, spread, fill)  # ONNX cannot select booleans


def _padded_choices(flat: Array, sizes: tuple[Any, ...], fill: float) -> Array:
    widest = functools.reduce(jax.core.max_dim, sizes)
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    parts = (jax.lax.slice_in_dim(flat, start, end, axis=-1) for start, end in edges)
    before = [(0, 0)] * (flat.ndim - 1)
    return jnp.stack(
        [jnp.pad(part, [*before, (0, widest - part.shape[-1])], constant_values=fill) for part in parts], -2
    )


def masked_scores(scores: Float[Array, "... N"], legal: Bool[Array, "... N"] | None, sizes: tuple[int, ...]) -> Array:
    return by_choice(scores if legal is None else jnp.where(legal, scores, ILLEGAL), sizes, ILLEGAL)


def pick(values: Float[Array, "... D K"], index: Int[Array, "... D"]) -> Float[Array, "... D"]:
    # A select fuses with its neighbours, forward and backward, where a gather and its scatter do not.
    return jnp.where(jnp.arange(values.shape[-1]) == index[..., None], values, 0).sum(-1)


def squash(latent: Float[Array, "... C"], squashed: Bool[np.ndarray, " C"] | np.bool_) -> Float[Array, "... C"]:
    return jnp.where(squashed, jnp.tanh(latent), latent) if squashed.any() else latent


class Choices(Protocol):
    """A distribution over all D discrete choices of an action."""

    def given(self, index: Int[Array, "... D"]) -> "Categorical":
        """Returns each pick's distribution, given the picks before it in `index`."""

    def sample(self, key: PRNGKeyArray) -> Int[Array, "... D"]: ...

    def sample_with(self, gumbel: Any) -> Int[Array, "... D"]: ...

    def log_prob(self, index: Int[Array, "... D"]) -> Float[Array, "..."]: ...

    def entropy(self) -> Float[Array, "..."]: ...

    def kl(self, other: Any) -> Float[Array, "..."]: ...

    def mean(self, function: Callable[["Categorical", Any], Array], accurate: bool = False) -> Array:
        """Returns the mean of `function(each pick's distribution given the earlier picks, those picks)`."""


def marginals(choices: Choices) -> Float[Array, "... D K"]:
    """Returns the marginal probability of each option of each choice."""
    return choices.mean(lambda picks, _: jnp.exp(picks.log_probs), accurate=True)


class Categorical(NamedTuple):
    """The distribution of D independent discrete choices."""

    logits: Float[Array, "... D K"]

    @property
    def log_probs(self) -> Float[Array, "... D K"]:
        return jax.nn.log_softmax(self.logits)

    def given(self, index: Int[Array, "... D"]) -> "Categorical":
        return self

    def sample(self, key: PRNGKeyArray) -> Int[Array, "... D"]:
        return jax.random.categorical(key, self.logits)

    def sample_with(self, gumbel: Any) -> Int[Array, "... D"]:
        return (self.logits + gumbel).argmax(-1)

    def mean(self, function: Callable[["Categorical", Any], Array], accurate: bool = False) -> Array:
        return function(self, None)

    def most_entropies(self) -> Float[Array, "... D"]:
        return jnp.log(jnp.maximum((self.logits > ILLEGAL).sum(-1), 1))

    def typical(self, reach: Int[np.ndarray, " D"]) -> Int[Array, "... D"]:
        """Returns the median of ordered options where it lies on the heaviest peak, and otherwise the mode.

        Noise decides which option of a broad peak is the mode, and a single option may be the mode though such a peak
        holds more. A peak is the options within `reach`, and those on it are likelier than under a uniform choice.
        """
        probabilities = jnp.exp(self.log_probs)
        median, mode = (jnp.cumsum(probabilities, axis=-1) < 0.5).sum(-1), self.logits.argmax(-1)
        options = jnp.arange(probabilities.shape[-1])
        near_median, near_mode = (jnp.abs(options - each[..., None]) <= reach[:, None] for each in (median, mode))
        surplus = jnp.where(near_mode, -probabilities, jnp.where(near_median, probabilities, 0)).sum(-1)
        is_likely = pick(self.log_probs, median) > -self.most_entropies()
        return jnp.where(is_likely & ((jnp.abs(median - mode) <= reach) | (surplus > 0)), median, mode)

    def log_prob(self, index: Int[Array, "... D"]) -> Float[Array, "..."]:
        return pick(self.log_probs, index).sum(-1)

    def expect(self, values: Float[Array, "... D K"]) -> Float[Array, "..."]:
        return (jnp.exp(self.log_probs) * values).sum((-2, -1))

    def entropy(self) -> Float[Array, "..."]:
        return -self.expect(self.log_probs)

    def kl(self, other: "Categorical") -> Float[Array, "..."]:
        return self.expect(self.log_probs - other.log_probs)


class Normal(NamedTuple):
    """C independent continuous actions, each `radius * u`, or `radius * tanh(u)` where squashed, for a normal u.

    A sample is u itself, since a saturated tanh cannot be inverted.
    """

    mean: Float[Array, "... C"]
    log_std: Float[Array, "... C"]
    squashed: Bool[np.ndarray, " C"] | np.bool_ = np.False_
    radius: Float[np.ndarray, " C"] | float = 1.0

    def scaled(self) -> "Normal":
        """Returns the same distribution in units of half of each action's range."""
        return self._replace(radius=1.0)

    def sample(self, key: PRNGKeyArray) -> Float[Array, "... C"]:
        return self.mean + jnp.exp(self.log_std) * jax.random.normal(key, self.mean.shape)

    def squash(self, latent: Float[Array, "... C"]) -> Float[Array, "... C"]:
        return squash(latent, self.squashed)

    def log_prob(self, latent: Float[Array, "... C"]) -> Float[Array, "..."]:
        deviations = (latent - self.mean) * jnp.exp(-self.log_std)
        return (-0.5 * deviations**2 - self.log_std - 0.5 * math.log(2 * math.pi) - self._log_slope(latent)).sum(-1)

    def entropy(self) -> Float[Array, "..."]:
        """The entropy is exact without a tanh. The tanh's term has no closed form, so it uses Gauss-Hermite nodes."""
        nodes, weights = np.polynomial.hermite_e.hermegauss(16 if self.squashed.any() else 1)
        latents = self.mean[..., None, :] + jnp.exp(self.log_std)[..., None, :] * nodes[:, None]
        slope = (self._log_slope(latents) * (weights / weights.sum())[:, None]).sum(-2)
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e) + slope).sum(-1)

    def kl(self, other: "Normal") -> Float[Array, "..."]:
        """Squashing and scaling are invertible, so they do not change the divergence."""
        log_ratio = self.log_std - other.log_std
        shift = (self.mean - other.mean) * jnp.exp(-other.log_std)
        return (0.5 * (jnp.exp(2 * log_ratio) + shift**2 - 1) - log_ratio).sum(-1)

    def _log_slope(self, latent: Float[Array, "... C"]) -> Float[Array, "... C"]:
        # log(1 - tanh(u)^2), in a form that stays finite for a large u.
        tanh = 2 * (math.log(2) - latent - jax.nn.softplus(-2 * latent))
        return jnp.add(np.log(self.radius), jnp.where(self.squashed, tanh, 0) if self.squashed.any() else 0)


class ActionDistribution(NamedTuple):
    """The joint distribution of a whole nested action. The discrete or the continuous part may be empty."""

    discrete: Choices
    continuous: Normal

    def sample(self, key: PRNGKeyArray) -> Sample:
        keys = split(key)
        return Sample(self.discrete.sample(keys[0]), self.continuous.sample(keys[1]))

    def sample_with(self, gumbel: Float[Array, "... D K"], normal: Float[Array, "... C"]) -> Sample:
        """Returns the sample for this standard Gumbel and standard normal noise. Zeros give the mode."""
        latent = self.continuous.mean + jnp.exp(self.continuous.log_std) * normal
        return Sample(self.discrete.sample_with(gumbel), latent)

    def mode(self) -> Sample:
        return Sample(self.discrete.sample_with(0.0), self.continuous.mean)

    def log_prob(self, sample: Sample) -> Float[Array, "..."]:
        return self.discrete.log_prob(sample.discrete) + self.continuous.log_prob(sample.continuous)

    def entropy(self) -> Float[Array, "..."]:
        return self.discrete.entropy() + self.continuous.entropy()

    def kl(self, other: "ActionDistribution") -> Float[Array, "..."]:
        return self.discrete.kl(other.discrete) + self.continuous.kl(other.continuous)
