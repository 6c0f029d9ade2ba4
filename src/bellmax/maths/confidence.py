"""Choosing among arms whose rewards are known up to a normal error."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bellmax.maths.distributions import ILLEGAL

GRID = np.linspace(-6, 6, 769, dtype=np.float32)
"""Of a standard normal number. It gives each chance to within 0.003, and small ones far more closely."""
TINY = 1e-12
TIE = 1e-4


class Estimates(NamedTuple):
    means: Float[Array, "... arms"]
    """`ILLEGAL` for an arm that is masked out."""
    deviations: Float[Array, "... arms"]

    def optimistic(self, breaks_ties: bool = True) -> "Estimates":
        """The upper confidence bounds. Unless chance breaks ties, a whole batch of first decisions takes one arm."""
        return Estimates(self.means + self.deviations, TIE * breaks_ties * self.deviations)

    def best_draw(self, key: PRNGKeyArray) -> Int[Array, "..."]:
        return (self.means + self.deviations * jax.random.normal(key, self.means.shape)).argmax(-1)

    def probabilities(self) -> Float[Array, "... arms"]:
        """Of each result of `best_draw`. One arm's draw wins with the product of the others' Phi at that height."""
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
        return jnp.where(
            is_certain, jax.nn.one_hot(self.means.argmax(-1), count), masses / masses.sum(-1, keepdims=True)
        )
