"""What happens to raw observations before any network sees them: joining, stacking frames and normalizing."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from bellmax.compute import trees
from bellmax.data import spaces
from bellmax.data.experience import Rollout
from bellmax.data.fields import BUCKET, BUCKETS, StepField
from bellmax.data.joins import Joins
from bellmax.data.naming import stored_as
from bellmax.data.sets import SetSpec, by_path
from bellmax.data.spaces import ArraySpec, Space
from bellmax.maths.moments import Moments, Normalizer
from bellmax.networks.config import Network
from bellmax.networks.rules import Encoding, ModelSpec, encoded_leaves, encoder_paths

LIMIT = 10.0
PIXEL_LIMIT = 1.0
"""Most of an image is background, so dividing by its standard deviation would make the other pixels huge."""

Normalizers = tuple[Normalizer | None, ...]
"""One entry for each array of the observation."""


def normalizers_for(spec: ModelSpec, network: Network, is_scaled: Callable[[str], bool]) -> Normalizers:
    """Chooses the normalizers of a new model; a stored one keeps its own. Unscaled arrays record their range too."""

    def chosen(path: str, leaf: ArraySpec, encoding: Encoding) -> Normalizer | None:
        is_unseen_label = spec.task.has_unseen_label and leaf.categorical
        if encoding.encoder in ("structure", "task") or not leaf.size or is_unseen_label:
            return None
        may_be_indices = path in network.encoders and leaf.storage.kind != "f"
        scales = is_scaled(path) and not leaf.categorical and not may_be_indices
        return dataclasses.replace(_normalizer(leaf, encoding), scales=scales)

    return tuple(map(chosen, encoder_paths(spec.inputs), encoded_leaves(spec.inputs), spec.rules.encodings))


def _normalizer(leaf: ArraySpec, encoding: Encoding) -> Normalizer:
    if encoding.encoder != "image":
        return Normalizer(limit=LIMIT)
    may_be_a_table = len(leaf.shape) == 2 and leaf.dtype.itemsize > 1  # whose columns have units of their own
    plane = () if may_be_a_table else (encoding.height_axis, encoding.height_axis + 1)
    return Normalizer(limit=PIXEL_LIMIT, shared_axes=plane)


class TaskInput(eqx.Module):
    """An input that a task adds after the observation's arrays, with what is measured about it during training."""

    field: ClassVar[StepField]
    """Its first element is a position in `Rules.task_labels`."""
    encoder: ClassVar[type]
    """The class of the input's encoder, which is made with the number of labels."""

    @abc.abstractmethod
    def __init__(self, spec: ModelSpec) -> None: ...

    @abc.abstractmethod
    def updated(self, rollout: Rollout) -> Self: ...

    @abc.abstractmethod
    def __call__(self, values: Array) -> Array:
        """Returns what the encoder takes."""


@stored_as("task_input", "row_counts", moments="")
class Preprocessor(eqx.Module):
    joins: Joins = eqx.field(static=True)
    sets: tuple[SetSpec, ...] = eqx.field(static=True)
    frames: int = eqx.field(static=True)
    normalizers: Normalizers = eqx.field(static=True)
    moments: list[Moments | None]
    """The moments of each array that has a normalizer. All rows of a set share theirs."""
    task_input: TaskInput | None = None
    row_counts: Int[Array, " BUCKETS"] | None = None
    """How many logged decisions with each hash have been learned from."""

    @classmethod
    def fresh(cls, spec: ModelSpec, frames: int, normalizers: Normalizers) -> "Preprocessor":
        pairs = zip(encoded_leaves(spec.inputs), normalizers, strict=True)
        moments = [None if each is None else Moments.empty(leaf.shape, each) for leaf, each in pairs]
        task_input = spec.task.input_class(spec) if spec.rules.task_labels else None
        row_counts = jnp.zeros(BUCKETS, jnp.int32) if spec.is_logged else None
        return cls(spec.joins, spec.sets, frames, normalizers, moments, task_input, row_counts)

    @property
    def space(self) -> Space:
        return self.joins.space

    @property
    def scales_any(self) -> bool:
        return any(each and each.scales for each in self.normalizers)

    def updated(self, rollout: Rollout) -> "Preprocessor":
        observed = self.in_use(trees.rows(rollout.steps.observation, slice(-1)), rollout.valid, jnp)
        moments = [old and old.updated(*seen) for old, seen in zip(self.moments, observed, strict=True)]
        task_input = self.task_input and self.task_input.updated(rollout)
        counts = self.row_counts
        if counts is not None:
            buckets = rollout.fields[BUCKET]
            counts = jnp.asarray(counts).at[buckets].add((rollout.valid & (buckets >= 0)).astype(jnp.int32))
        return dataclasses.replace(self, moments=moments, task_input=task_input, row_counts=counts)

    def where_empty(self, other: "Preprocessor") -> "Preprocessor":
        """Returns this preprocessor, with the other one's moments for each array of which it has seen nothing."""
        pairs = zip(self.moments, other.moments, strict=True)
        return dataclasses.replace(self, moments=[own and trees.where(own.rows == 0, new, own) for own, new in pairs])

    def clipped_share(self, observation: Any, valid: Bool[Array, "T B"]) -> Float[Array, ""] | None:
        """Returns the fraction of the normalized numbers in these observations that are clipped."""
        clipped, counts = [], []
        arrays = zip(self.normalizers, self.moments, self.in_use(observation, valid, jnp), strict=True)
        for normalizer, moments, (values, used) in arrays:
            if normalizer and normalizer.scales and moments:
                clips = moments.clips(values, normalizer).reshape(*used.shape, -1)
                clipped.append((clips & used[..., None]).sum(dtype=jnp.float32))
                counts.append(used.sum(dtype=jnp.float32) * clips.shape[-1])
        return jnp.stack(clipped).sum() / jnp.maximum(jnp.stack(counts).sum(), 1) if counts else None

    def in_use(self, observation: Any, valid: Any, xp: Any) -> list[tuple[Any, Any]]:
        """Returns each array, with flags for its steps or rows that are valid."""
        arrays = by_path(self.space, self.joins(observation, xp, valid))
        flags: dict[str, Array] = {}
        for each in self.sets:
            flags |= dict.fromkeys(each.rows, valid[..., None] & each.flags(arrays, valid.ndim, xp))
            if each.link_features:
                flags |= dict.fromkeys(each.link_features, valid[..., None] & each.link_flags(arrays, valid.ndim, xp))
        return [(values, flags.get(path, valid)) for path, values in arrays.items()]

    def blank_history(self, count: int) -> Any:
        return spaces.zeros(self.space, (count, self.frames - 1)) if self.frames > 1 else None

    def __call__(self, observation: Any, first: Bool[Array, "T B"], history: Any) -> tuple[Any, Any]:
        """Returns the network inputs for `[T, B]` observations, and the frame history after the last."""
        observation, history = self.stacked(observation, first, history)
        return self.normalized(observation), history

    def of_window(self, observation: Any, first: Bool[Array, "T B"]) -> Any:
        """Returns the network inputs for all rows but the first `frames - 1`, which only fill the frame stacks."""
        observation = self.joins(observation, jnp, first)
        if self.frames > 1:
            observation = jax.tree.map(lambda frames: _stacks(frames, first, self.frames), observation)
        return self.normalized(observation)

    def stacked(self, observation: Any, first: Bool[Array, "T B"], history: Any) -> tuple[Any, Any]:
        observation = self.joins(observation, jnp, first)
        history = self.joins(history, jnp)
        if self.frames == 1:
            return observation, history
        if len(first) == 1:
            stacks = _pushed(history, observation, first[0])
        else:
            window = jax.tree.map(lambda old, new: jnp.concatenate([old.swapaxes(0, 1), new]), history, observation)
            first = jnp.pad(first, [(self.frames - 1, 0), (0, 0)])
            stacks = jax.tree.map(lambda frames: _stacks(frames, first, self.frames), window)
        return stacks, trees.rows(stacks, (-1, slice(None), slice(1, None)))

    def normalized(self, observation: Any) -> Any:
        values = []
        arrays = spaces.pairs(self.space, observation)
        for normalizer, moments, (leaf, value) in zip(self.normalizers, self.moments, arrays, strict=True):
            if moments and normalizer and normalizer.scales:
                value = moments.normalize(value.astype(jnp.float32), normalizer)
            elif moments and leaf.categorical:
                value = moments.held_if_constant(value)
            elif self.task_input and leaf is self.space.leaves[-1]:
                value = self.task_input(value)
            values.append(value.astype(jnp.float32) if jnp.issubdtype(value.dtype, jnp.floating) else value)
        return self.space.unflatten(values)


def _pushed(history: Any, observation: Any, first: Bool[Array, " B"]) -> Any:
    """Does what `_stacks` does for a single step, in the plain operations that exports need."""
    newest = jax.tree.map(lambda frame: frame[0][:, None], observation)
    history = trees.where(first, newest, history)
    return jax.tree.map(lambda *frames: jnp.concatenate(frames, 1)[None], history, newest)


def _stacks(frames: Array, first: Bool[Array, "T B"], count: int) -> Array:
    """Returns `[T - count + 1, B, count, ...]` stacks. An episode's first frame stands in for those before it."""
    rows = jnp.arange(len(first))[:, None]
    start = jax.lax.cummax(jnp.where(first, rows, 0))
    taken = jnp.maximum(rows[..., None] + jnp.arange(1 - count, 1), start[..., None])[count - 1 :]
    return jnp.asarray(frames).at[taken, jnp.arange(first.shape[1])[:, None]].get(mode="promise_in_bounds")
