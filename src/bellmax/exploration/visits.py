"""Counts the visits to each cell of a grid over the observation, in a hash table (Tang et al. 2017)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from bellmax.data.experience import Rollout
from bellmax.data.naming import stored_as
from bellmax.data.spaces import Space
from bellmax.exploration.grid import PAIRS, TABLE_BITS, Grid, inputs_of

LOOKBACK = 128
"""An observation earns nothing if its episode has shown it within this many steps."""
WELL_KNOWN = 100
"""After this many visits to a cell, the cells that it leads to have probably been seen too."""
PATIENCE = 5_000
"""Before this many steps, a lack of rare cells may only mean that the first policy has yet to leave its habits."""


@stored_as("grid", "counts")
class Visits(NamedTuple):
    grid: Grid
    counts: Float[Array | np.ndarray, " table"]

    @classmethod
    def empty(cls, space: Space) -> "Visits":
        return cls(Grid.empty(space), np.zeros(2**TABLE_BITS, np.float32))

    def updated(self, space: Space, rollout: Rollout, weight: Any) -> "Visits":
        inputs, weights = inputs_of(space, rollout), weight * rollout.valid
        grid = self.grid.updated(space, inputs, weights)
        return Visits(grid, jnp.asarray(self.counts).at[grid.places(inputs[1:])].add(weights[..., None]))

    def novelty(self, space: Space, rollout: Rollout) -> Float[Array, "T B"]:
        """Returns 1 / sqrt(visits) for the state that each step reaches, if that is new to its episode.

        Leaving out repeats keeps the bonus useful where each episode has another layout (Zhang et al. 2021).
        """
        places = self.grid.places(inputs_of(space, rollout))
        rarity = jax.lax.rsqrt(jnp.maximum(jnp.asarray(self.counts)[places[1:]], 1))
        states = places[..., 0] + (jnp.cumsum(rollout.steps.first, axis=0) << TABLE_BITS)
        rows = np.arange(1, len(states))
        earlier = np.maximum(rows[:, None] - rows[:LOOKBACK], 0)
        is_repeat = (states[earlier] == states[1:, None]).any(1)
        return jnp.where(is_repeat, 0, (rarity[..., 0] + rarity[..., 1:].mean(-1)) / 2)

    @property
    def are_exhausted(self) -> Bool[Array, ""]:
        """Whether no cell is rare any more."""
        is_rare = jnp.greater(self.counts, 0) & (self.counts < WELL_KNOWN)
        return ~is_rare.any() & (self.counts.sum() >= PATIENCE * (1 + PAIRS))
