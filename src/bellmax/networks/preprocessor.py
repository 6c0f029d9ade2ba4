"""What happens to raw observations before any network sees them: normalizing, and stacking frames."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from bellmax.compute import trees
from bellmax.data import spaces
from bellmax.data.naming import stored_as
from bellmax.data.spaces import Space
from bellmax.maths.moments import Moments, Normalizer

OBSERVATION_NORMALIZER = Normalizer(epsilon=1e-8, limit=10.0)

Normalizers = tuple[Normalizer | None, ...]
"""For each array of the observation."""


def normalizers_for(space: Space, normalize: bool) -> Normalizers:
    """Today's choice, which a stored policy does not depend on."""
    return tuple(OBSERVATION_NORMALIZER if normalize and leaf.storage.kind == "f" else None for leaf in space.leaves)


@stored_as(moments="")
class Preprocessor(eqx.Module):
    space: Space = eqx.field(static=True)
    frames: int = eqx.field(static=True)
    normalizers: Normalizers = eqx.field(static=True)
    moments: list[Moments | None]
    """For each array that has a normalizer."""

    @classmethod
    def fresh(cls, space: Space, frames: int, normalizers: Normalizers) -> "Preprocessor":
        pairs = zip(space.leaves, normalizers, strict=True)
        moments = [None if normalizer is None else Moments.empty(leaf.shape) for leaf, normalizer in pairs]
        return cls(space, frames, normalizers, moments)

    def updated(self, observation: Any, valid: Bool[Array, "T B"]) -> "Preprocessor":
        pairs = zip(self.moments, self.space.flatten(observation), strict=True)
        moments = [None if old is None else old.updated(values, valid) for old, values in pairs]
        return Preprocessor(self.space, self.frames, self.normalizers, moments)

    def blank_history(self, count: int) -> Any:
        return spaces.zeros(self.space, (count, self.frames - 1)) if self.frames > 1 else None

    def __call__(self, observation: Any, first: Bool[Array, "T B"], history: Any) -> tuple[Any, Any]:
        """Network inputs for `[T, B]` observations, and the history after the last."""
        if self.frames > 1:
            history, observation = trees.scan(_push, history, (observation, first))
        values = []
        arrays = self.space.flatten(observation)
        for normalizer, moments, value in zip(self.normalizers, self.moments, arrays, strict=True):
            value = value.astype(jnp.float32) if jnp.issubdtype(value.dtype, jnp.floating) else value
            values.append(moments.normalize(value, normalizer) if moments and normalizer else value)
        return self.space.unflatten(values), history


def _push(history: Any, row: tuple[Any, Bool[Array, " B"]]) -> tuple[Any, Any]:
    """An episode's first frame stands in for those before it."""
    newest = jax.tree.map(lambda frame: frame[:, None], row[0])
    history = trees.where(row[1], newest, history)
    stack = jax.tree.map(lambda *frames: jnp.concatenate(frames, 1), history, newest)
    return trees.rows(stack, (slice(None), slice(1, None))), stack
