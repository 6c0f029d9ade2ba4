"""Discrete actions whose picks depend on earlier ones. All is derived from each pick's conditional scores."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bellmax.compute.keys import as_key, branch
from bellmax.data.options import Options
from bellmax.maths.distributions import Categorical, Choices, masked_scores

MOST_ENUMERATED = 256
"""The most combinations of earlier picks that are enumerated. Beyond this number, a sample of them is used."""
QUICK_SAMPLE_SIZE = 8


class Scores(eqx.Module):
    """score(option | earlier picks) = own + mix . (the sum of those picks' queries * the option's key)."""

    options: Options = eqx.field(static=True)
    own: Float[Array, "... outputs choices"]
    queries: dict[int, Float[Array, "... options width"]] = eqx.field(default_factory=dict)
    """Queries, keys and mixes are indexed by the number of the action's part."""
    keys: dict[int, Float[Array, "... options width"]] = eqx.field(default_factory=dict)
    mixes: dict[int, Float[Array, "width outputs"]] = eqx.field(default_factory=dict)

    def given(self, index: Int[Array, "... D"] | None) -> Float[Array, "... outputs choices"]:
        if not self.keys:
            return self.own
        parts = self.options.parts
        picked = {
            number: self.options.taken(parts[number], index, jnp).astype(jnp.float32) @ queries
            for number, queries in self.queries.items()
        }
        scores = self.options.split(self.own)
        for number, keys in self.keys.items():
            part = parts[number]
            seen = 0.0 if part.after is None else picked[part.after]
            if part.distinct:
                seen += picked[number].cumsum(axis=-2) - picked[number]
            seen = jnp.broadcast_to(seen, (*keys.shape[:-2], len(part.picks), keys.shape[-1]))
            weighted = seen[..., None, :, :] * self.mixes[number].T[:, None, :]
            scores[number] += (weighted @ keys.swapaxes(-1, -2)[..., None, :, :]).reshape(scores[number].shape)
        return jnp.concatenate(scores, -1)


def in_turn(options: Options, batch: tuple[int, ...], scores: Callable[[Array], Array]) -> Int[Array, "... D"]:
    """Gives each pick its best `[..., D, K]` score, given the picks before it. Each round settles one more pick."""
    index = jnp.zeros((*batch, len(options.sizes)), jnp.int32)
    for _ in range(options.depth):
        index = scores(index).argmax(-1)
    return index


def combinations(options: Options, picks: tuple[int, ...], batch: tuple[int, ...]) -> Int[Array, "P ... D"] | None:
    """Returns every combination of these picks, with 0 for the other picks, or None if there are too many."""
    sizes = [options.sizes[pick] for pick in picks]
    if not all(isinstance(size, int) for size in sizes) or math.prod(sizes) > MOST_ENUMERATED:
        return None
    grid = np.zeros((math.prod(sizes), len(options.sizes)), np.int32)
    grid[:, picks] = np.indices(sizes).reshape(len(sizes), -1).T
    return jnp.broadcast_to(grid.reshape(len(grid), *(1,) * len(batch), -1), (len(grid), *batch, grid.shape[1]))


class Chain(eqx.Module):
    """The joint distribution of dependent picks, by the chain rule."""

    scores: Scores
    legal: Bool[Array, "... mask"] | None

    def given(self, index: Int[Array, "... D"]) -> Categorical:
        options = self.scores.options
        legal = options.given(self.legal, index, jnp)
        return Categorical(masked_scores(self.scores.given(index)[..., 0, :], legal, options.sizes))

    def sample(self, key: PRNGKeyArray) -> Int[Array, "... D"]:
        sizes = self.scores.options.sizes
        return self.sample_with(jax.random.gumbel(key, (*self._batch, len(sizes), max(sizes))))

    def sample_with(self, gumbel: Any) -> Int[Array, "... D"]:
        return in_turn(self.scores.options, self._batch, lambda index: self.given(index).logits + gumbel)

    def log_prob(self, index: Int[Array, "... D"]) -> Float[Array, "..."]:
        return self.given(index).log_prob(index)

    def entropy(self) -> Float[Array, "..."]:
        return self.mean(lambda picks, _: picks.entropy())

    def kl(self, other: "Chain") -> Float[Array, "..."]:
        return self.mean(lambda picks, index: picks.kl(other.given(index)))

    def mean(self, function: Callable[[Categorical, Any], Array], accurate: bool = False) -> Array:
        """The mean is exact where the earlier picks can be enumerated, and is otherwise estimated from samples."""
        options = self.scores.options
        earlier = combinations(options, options.parents, self._batch)
        is_drawn = earlier is None
        if earlier is None:
            keys = branch(as_key(np.zeros(2, np.uint32)), np.arange(MOST_ENUMERATED if accurate else QUICK_SAMPLE_SIZE))
            earlier = jax.lax.map(self.sample, keys, batch_size=QUICK_SAMPLE_SIZE)

        def term(index: Array) -> tuple[Array, Array]:
            picks = self.given(index)
            parents = Categorical(picks.logits[..., options.parents, :])
            return parents.log_prob(index[..., options.parents]), function(picks, index)

        log_probs, values = jax.vmap(term)(earlier)
        if is_drawn:  # Equal weights, whose gradient is the score function's with the mean as its baseline.
            log_probs -= jax.lax.stop_gradient(log_probs)
        weights = jax.nn.softmax(log_probs, axis=0)
        return (weights.reshape(weights.shape + (1,) * (values.ndim - weights.ndim)) * values).sum(0)

    @property
    def _batch(self) -> tuple[int, ...]:
        return self.scores.own.shape[:-2]


def distribution_of(scores: Scores, legal: Bool[Array, "... mask"] | None) -> Choices:
    if scores.options.parents:
        return Chain(scores, legal)
    return Categorical(masked_scores(scores.own[..., 0, :], legal, scores.options.sizes))
