"""A grid over the observation that follows the values seen, in any units, and leaves out inputs that are noise."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from bellmax.data.experience import Rollout
from bellmax.data.naming import stored_as
from bellmax.data.spaces import Space, pairs

REACH = 16
"""An input's cells double in width whenever a value lies more than this many cells from the first one."""
PAIRS = 7
"""This many pairs of inputs are counted too. They tell rare from usual where nearly every observation is new."""
TABLE_BITS = 18

CLASSES = 5
"""The test for noise sorts each input's cells into this many classes, by their remainders."""
ENOUGH_MOVES, RESTLESS = 100, 0.15
"""An input can be noise only once it has this many moves, and changes in this share of them."""

Inputs = Float[Array, "T+1 B inputs"]


@stored_as("origin", "width", "moves")
class Grid(NamedTuple):
    """The cells of each input. Each number and each label of the observation is one input."""

    origin: Float[Array, " inputs"]
    width: Float[Array, " inputs"]
    """The width of each input's cells. It follows from the values seen, and is 0 until those have varied."""
    moves: Float[Array, "inputs CLASSES CLASSES"]
    """How often each input has gone from one class to another in a step."""

    @classmethod
    def empty(cls, space: Space) -> "Grid":
        inputs = sum(leaf.size for leaf in space.leaves)
        return cls._make(np.zeros(shape, np.float32) for shape in (inputs, inputs, (inputs, CLASSES, CLASSES)))

    def updated(self, space: Space, inputs: Inputs, weights: Float[Array, "T B"]) -> "Grid":
        grid = self._fitted_to(space, inputs[1:], weights > 0)
        classes = jnp.float32(grid.cells(inputs)[..., None] % CLASSES == np.arange(CLASSES))
        return grid._replace(moves=self.moves + jnp.einsum("tb,tbik,tbil->ikl", weights, classes[:-1], classes[1:]))

    def cells(self, inputs: Inputs) -> Inputs:
        return jnp.round((inputs - self.origin) / jnp.where(self.width > 0, self.width, jnp.inf))

    def places(self, inputs: Inputs) -> Int[Array, "T+1 B 1+PAIRS"]:
        """Returns the places in a hash table for the cell of the whole observation, and for that of each pair."""
        centres = self.cells(inputs) * self.width  # Unlike its number, a cell's centre outlasts a doubling.
        bits = jnp.where((centres == 0) | self.is_noise, 0, jax.lax.bitcast_convert_type(centres, jnp.uint32))
        generator, count = np.random.default_rng(0), len(self.origin)
        codes = _scrambled(bits + generator.integers(2**32, size=count, dtype=np.uint32))
        chosen = np.resize(generator.permutation(count), (PAIRS, min(count, 2)))
        sums = jnp.concatenate([codes.sum(-1, keepdims=True), codes[..., chosen].sum(-1)], -1)
        return (_scrambled(sums + np.arange(1 + PAIRS, dtype=np.uint32)) >> 32 - TABLE_BITS).astype(jnp.int32)

    @property
    def is_noise(self) -> Bool[Array, " inputs"]:
        """Whether each input keeps changing, to values that are independent of its last one.

        An input of several classes is judged without its most common one, since noise may rest there between bursts.
        """
        totals = self.moves.sum(2)
        is_rest = (jnp.arange(CLASSES) == totals.argmax(1, keepdims=True)) & ((totals > 0).sum(1, keepdims=True) > 2)
        moves = self.moves * ~is_rest[..., None]
        count = moves.sum((1, 2))
        expected = moves.sum(2, keepdims=True) * moves.sum(1, keepdims=True) / jnp.maximum(count, 1)[:, None, None]
        statistic = ((moves - expected) ** 2 / jnp.maximum(expected, 1)).sum((1, 2))
        freedom = jnp.maximum(moves.any(1).sum(1) - 1, 1) * jnp.maximum(moves.any(2).sum(1) - 1, 1)
        bound = freedom + 7 * jnp.sqrt(freedom) + 7  # Chi-squared exceeds this at most once in 10,000 times.
        changes = count - jnp.trace(moves, axis1=1, axis2=2)
        return (count >= ENOUGH_MOVES) & (changes >= RESTLESS * count) & (statistic < bound)

    def _fitted_to(self, space: Space, inputs: Float[Array, "T B inputs"], valid: Bool[Array, "T B"]) -> "Grid":
        """Returns the grid with cells that are wide enough for these values. Each label keeps a cell of its own."""
        kinds = [(leaf.categorical, leaf.storage.kind != "f") for leaf in space.leaves]
        is_label, is_whole = np.repeat(np.array(kinds, bool).reshape(-1, 2), [each.size for each in space.leaves], 0).T
        first = inputs.reshape(valid.size, len(self.origin))[valid.argmax()]
        origin = jnp.where(self.moves.any(), self.origin, first)
        reach = jnp.where(valid[..., None], jnp.abs(inputs - origin), 0).max((0, 1))
        width = jnp.where(self.width > 0, self.width, jnp.where(is_whole, 1, 2 * reach / REACH))
        doublings = jnp.ceil(jnp.log2(jnp.maximum(reach / jnp.where(width > 0, REACH * width, 1), 1)))
        return self._replace(origin=origin, width=jnp.where(is_label, 1, jnp.ldexp(width, doublings.astype(jnp.int32))))


def inputs_of(space: Space, rollout: Rollout) -> Inputs:
    batch = rollout.steps.first.shape
    arrays = (value.reshape(*batch, leaf.size) for leaf, value in pairs(space, rollout.steps.observation))
    return jnp.concatenate([jnp.zeros((*batch, 0)), *arrays], -1, dtype=jnp.float32)


def _scrambled(bits: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """Mixes the bits of each word, with the constants of MurmurHash3."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits
