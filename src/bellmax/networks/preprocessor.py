"""What happens to raw observations before any network sees them: normalizing, and stacking frames."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from bellmax.compute import trees
from bellmax.data import spaces
from bellmax.data.naming import stored_as
from bellmax.data.spaces import ArraySpec, Space
from bellmax.maths.moments import Moments, Normalizer
from bellmax.maths.returns import masked_mean
from bellmax.networks.config import Network
from bellmax.networks.rules import Encoding, ModelSpec, encoder_paths

LIMIT = 10.0
PIXEL_LIMIT = 1.0
"""Most of a picture is background, so its deviation would make giants of the rest."""

Normalizers = tuple[Normalizer | None, ...]
"""For each array of the observation."""


def normalizers_for(spec: ModelSpec, network: Network) -> Normalizers:
    """Today's choice, which a stored policy does not depend on."""
    space = spec.observation
    own = (path in network.encoders for path in encoder_paths(space))
    return tuple(map(_normalizer, space.leaves, spec.rules.encodings, own))


def _normalizer(leaf: ArraySpec, encoding: Encoding, has_own_encoder: bool) -> Normalizer | None:
    if leaf.categorical or (has_own_encoder and leaf.storage.kind != "f"):  # It may take integers for indices.
        return None
    if encoding.encoder != "image":
        return Normalizer(limit=LIMIT)
    may_be_a_table = len(leaf.shape) == 2 and leaf.dtype.itemsize > 1  # whose columns have units of their own
    plane = () if may_be_a_table else (encoding.height_axis, encoding.height_axis + 1)
    return Normalizer(limit=PIXEL_LIMIT, shared_axes=plane)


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
        moments = [None if each is None else Moments.empty(leaf.shape, each) for leaf, each in pairs]
        return cls(space, frames, normalizers, moments)

    def updated(self, observation: Any, valid: Bool[Array, "T B"]) -> "Preprocessor":
        pairs = zip(self.moments, self.space.flatten(observation), strict=True)
        moments = [None if old is None else old.updated(values, valid) for old, values in pairs]
        return Preprocessor(self.space, self.frames, self.normalizers, moments)

    def clipped_share(self, observation: Any, valid: Bool[Array, "T B"]) -> Float[Array, ""] | None:
        """Of the normalized numbers in these observations."""
        arrays = zip(self.normalizers, self.moments, self.space.flatten(observation), strict=True)
        clips = [
            moments.clips(values, each).reshape(*valid.shape, -1)
            for each, moments, values in arrays
            if each and moments
        ]
        size = sum(part.shape[-1] for part in clips)
        return masked_mean(jnp.stack([part.sum(-1) for part in clips]).sum(0) / size, valid) if size else None

    def blank_history(self, count: int) -> Any:
        return spaces.zeros(self.space, (count, self.frames - 1)) if self.frames > 1 else None

    def __call__(self, observation: Any, first: Bool[Array, "T B"], history: Any) -> tuple[Any, Any]:
        """Network inputs for `[T, B]` observations, and the history after the last."""
        if self.frames > 1:
            history, observation = trees.scan(_push, history, (observation, first))
        values = []
        arrays = self.space.flatten(observation)
        for normalizer, moments, value in zip(self.normalizers, self.moments, arrays, strict=True):
            value = value.astype(jnp.float32) if normalizer or jnp.issubdtype(value.dtype, jnp.floating) else value
            values.append(moments.normalize(value, normalizer) if moments and normalizer else value)
        return self.space.unflatten(values), history


def _push(history: Any, row: tuple[Any, Bool[Array, " B"]]) -> tuple[Any, Any]:
    """An episode's first frame stands in for those before it."""
    newest = jax.tree.map(lambda frame: frame[:, None], row[0])
    history = trees.where(row[1], newest, history)
    stack = jax.tree.map(lambda *frames: jnp.concatenate(frames, 1), history, newest)
    return trees.rows(stack, (slice(None), slice(1, None))), stack
