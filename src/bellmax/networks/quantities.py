"""Scores for the values of an integer `Box`, from a number of outputs that does not grow with its range."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from bellmax.data.masks import sizes_of
from bellmax.data.options import Options
from bellmax.data.spaces import Space

WAVES, WAVE_GAIN = 8, 0.3
CURVE_OUTPUTS = 2 + WAVES
"""The outputs that all values share: the place and sharpness of a peak, and the weights of the cosines."""
PERIODS = (127, 128)
"""In a wide range, a value's own term is the sum of two outputs, which its remainders by these numbers choose.
No two values within 16,256 of each other share both."""


@dataclass(frozen=True)
class OptionOutputs:
    """Turns a head's outputs into a score for each option that is not a row of a set.

    A label has one output. The values of a quantity lie on a smooth curve, through which neighbours share what is
    learned. Each also adds a term of its own, since a quantity may have special values or really be a label.
    """

    options: Options
    is_quantity: tuple[bool, ...]
    """Whether each pick is a quantity."""

    @classmethod
    def of(cls, action: Space, options: Options, has_quantities: bool) -> "OptionOutputs":
        """A range with fewer values than the curve has outputs gains nothing from it."""
        picks = ((leaf, size) for leaf in action.leaves for size in sizes_of(leaf))
        flags = [has_quantities and not leaf.categorical and size > CURVE_OUTPUTS for leaf, size in picks]
        return cls(options, tuple(flag and pick not in options.among_sets for pick, flag in enumerate(flags)))

    @cached_property
    def size(self) -> int:
        return sum(count * width for count, width, _ in self._groups())

    @property
    def quantities(self) -> Bool[np.ndarray, " D"]:
        return np.array(self.is_quantity, bool)

    def scores(self, outputs: Float[Array, "... size"]) -> Float[Array, "... options"]:
        if not any(self.is_quantity):
            return outputs
        scores, batch = [], outputs.shape[:-1]
        for count, width, values in self._groups():
            own, outputs = outputs[..., : count * width], outputs[..., count * width :]
            if values:
                own = _scores_of_values(own.reshape(*batch, count, width), values).reshape(*batch, count * values)
            scores.append(own)
        return jnp.concatenate(scores, -1)

    def _groups(self) -> Iterator[tuple[int, int, int | None]]:
        """Yields for each run of like picks their number, the outputs of each, and the values of a quantity."""
        picks = enumerate(zip(self.options.sizes, self.is_quantity, strict=True))
        own = (kind for pick, kind in picks if pick not in self.options.among_sets)
        for (size, is_quantity), run in itertools.groupby(own):
            count = len(list(run))
            yield (count, CURVE_OUTPUTS + min(size, sum(PERIODS)), size) if is_quantity else (count, size, None)


def _scores_of_values(outputs: Float[Array, "... width"], values: int) -> Float[Array, "... values"]:
    """The curve starts nearly flat and bends slowly, so that it does not hide a label that has yet to be tried."""
    peak, sharpness, weights, own = jnp.split(outputs, [1, 2, CURVE_OUTPUTS], -1)
    places = jnp.arange(values) / (values - 1)
    parabola = -jnp.exp(jnp.minimum(4 * sharpness - 3, 12)) * (2 * places - 1 - peak) ** 2
    waves = WAVE_GAIN * weights @ jnp.cos(np.pi * np.arange(1, WAVES + 1, dtype=np.float32)[:, None] * places)
    if values > sum(PERIODS):
        tables = jnp.split(own, PERIODS[:1], -1)
        own = jnp.add(*(jnp.tile(table, -(-values // table.shape[-1]))[..., :values] for table in tables))
    return parabola + waves + own
