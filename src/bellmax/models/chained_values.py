"""Action values where a later pick is valued given the earlier ones."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bellmax.maths.chains import Scores, combinations, in_turn
from bellmax.maths.distributions import ILLEGAL, by_choice, pick

OPENINGS = 16
"""Where earlier picks are too many to enumerate, the best so many of the first are tried."""


@dataclass(frozen=True)
class ChainedValues:
    """Q = base + the sum of each pick's score. With atoms, that sum gives their logits.

    The best action is found among candidates for the `_fixed` picks. Given those, each other pick is best by itself.
    """

    atoms: np.ndarray | None
    base: Float[Array, "... atoms"]
    terms: Scores
    legal: Bool[Array, "... mask"]

    def of(self, action: Int[Array, "... D"]) -> Array:
        values = self.base + pick(self._table(action), action[..., None, :]).sum(-1)
        return values[..., 0] if self.atoms is None else values

    def best(self) -> Int[Array, "... D"]:
        return _best(jax.vmap(self._completions)(self._candidates()))

    def soft_best(self, temperature: Array, key: PRNGKeyArray) -> Int[Array, "... D"]:
        tables = jax.vmap(self._completions)(self._candidates())
        noisy = tables + temperature * jax.random.gumbel(key, tables.shape)
        return _best(noisy, judge=np.flatnonzero(~self._fixed)[-1])

    def by_option(self) -> Float[Array, "... D K"]:
        """Where only some candidates are tried, an option that none of them has may be legal, and so gets NaN."""
        options, scores = self.terms.options, self.scores
        if combinations(options, tuple(np.flatnonzero(self._fixed).tolist()), ()) is not None:
            return scores
        is_allowed = by_choice(self.legal[..., : sum(options.sizes)], options.sizes)
        return jnp.where(is_allowed & (scores < ILLEGAL / 2), jnp.nan, scores)

    @property
    def scores(self) -> Float[Array, "... D K"]:
        return jax.vmap(self._completions)(self._candidates()).max(0)

    @property
    def _fixed(self) -> Bool[np.ndarray, " D"]:
        """The mean of a softmax is no sum, so with atoms only one pick is free."""
        options = self.terms.options
        fixed = np.isin(np.arange(len(options.sizes)), options.parents)
        return fixed if self.atoms is None else np.arange(len(fixed)) != np.flatnonzero(~fixed)[-1]

    def _table(self, index: Array) -> Float[Array, "... atoms D K"]:
        return by_choice(self.terms.given(index), self.terms.options.sizes)

    def _legal(self, index: Array) -> Bool[Array, "... D K"]:
        options = self.terms.options
        return by_choice(options.given(self.legal, index, jnp), options.sizes)

    def _expected(self, logits: Array, axis: int) -> Array:
        logits = jnp.moveaxis(logits, axis, -1)
        return logits[..., 0] if self.atoms is None else (jax.nn.softmax(logits) * self.atoms).sum(-1)

    def _candidates(self) -> Int[Array, "P ... D"]:
        options, batch = self.terms.options, self.base.shape[:-1]
        fixed = tuple(np.flatnonzero(self._fixed).tolist())
        if (every := combinations(options, fixed, batch)) is not None:
            return every

        def alone(index: Array) -> Float[Array, "... D K"]:
            return jnp.where(
                self._legal(index), self._expected(self.base[..., None, None] + self._table(index), -3), ILLEGAL
            )

        first = next(part.picks[0] for part in options.parts if part.after is None and part.picks[0] in fixed)
        scores = alone(in_turn(options, batch, alone))
        openings = jax.lax.top_k(scores[..., first, :], jax.core.min_dim(OPENINGS, scores.shape[-1]))[1]
        is_first = np.arange(len(options.sizes))[:, None] == first

        def completed(opening: Array) -> Array:
            is_other = is_first & (jnp.arange(scores.shape[-1]) != opening[..., None, None])
            return in_turn(options, batch, lambda index: alone(index) + is_other * ILLEGAL / 2)

        return jax.vmap(completed, in_axes=-1)(openings)

    def _completions(self, index: Int[Array, "... D"]) -> Float[Array, "... D K"]:
        """For each option, the best value of an action that takes it and has these fixed picks."""
        fixed = self._fixed
        table, legal = self._table(index), self._legal(index)
        taken = jnp.arange(legal.shape[-1]) == index[..., None]
        logits = self.base + (pick(table, index[..., None, :]) * fixed).sum(-1)
        settled = self._expected(logits, -1)[..., None, None]
        gains = jnp.where(fixed[:, None], 0.0, self._expected(logits[..., None, None] + table, -3) - settled)
        gains = jnp.where(legal & (taken | ~fixed[:, None]), gains, ILLEGAL)
        best = gains.max(-1, keepdims=True)
        is_possible = (best > ILLEGAL / 2).all(-2, keepdims=True)
        return jnp.where(is_possible, settled + (best.sum(-2, keepdims=True) - best) + gains, ILLEGAL)


def _best(tables: Float[Array, "P ... D K"], judge: int = 0) -> Int[Array, "... D"]:
    winner = tables[..., judge, :].max(-1).argmax(0)
    return pick(jnp.moveaxis(tables.argmax(-1), 0, -1), winner[..., None])
