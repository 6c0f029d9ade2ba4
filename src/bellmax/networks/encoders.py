"""From a batch of nested observations to a batch of vectors."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from bellmax.compute.keys import split
from bellmax.data import spaces
from bellmax.data.spaces import ArraySpec, Space
from bellmax.errors import BellmaxError, suggest
from bellmax.networks.config import Network
from bellmax.networks.layers import Dense, custom, orthogonal, output_shape

MAX_ONE_HOT = 512
"""Labels with more values than this are embedded."""
PART_WIDTH = 64
"""A wider part of a nested observation is projected to this, so that it cannot drown the narrow ones."""


def _floats(spec: ArraySpec, values: Array) -> Array:
    """Floats come normalized. Integers are scaled by their bounds, or compressed when those are wide."""
    values, (low, high) = values.astype(jnp.float32), (min(spec.low), max(spec.high))
    if spec.storage.kind == "f":
        return values
    if high - low >= 2**16:
        return jnp.sign(values) * jnp.log1p(jnp.abs(values))
    if len(spec.low) > 1 or len(spec.high) > 1:
        low, high = (bound.astype(np.float32) for bound in spec.bounds)  # type: ignore[assignment]
    return (values - low) / np.maximum(high - low, 1).astype(np.float32)


class Numbers(eqx.Module):
    spec: ArraySpec = eqx.field(static=True)
    projection: Dense | None

    def __call__(self, values: Array) -> Float[Array, "N features"]:
        flat = _floats(self.spec, values).reshape(values.shape[0], math.prod(values.shape[1:]))
        return jnp.tanh(self.projection(flat)) if self.projection else flat


class Labels(eqx.Module):
    spec: ArraySpec = eqx.field(static=True)
    embedding: Float[Array, "values width"] | None

    def __init__(self, spec: ArraySpec, key: PRNGKeyArray) -> None:
        self.spec = spec
        self.embedding = jax.random.normal(key, (self.values, 32), jnp.float32) if self.values > MAX_ONE_HOT else None

    @property
    def values(self) -> int:
        low, high = self.spec.bounds
        return int((high.astype(np.int64) - low).max(initial=0)) + 1

    def __call__(self, labels: Array) -> Float[Array, "N features"]:
        index = labels.astype(jnp.int32) - self.spec.bounds[0].astype(np.int32)
        if self.embedding is not None:
            features = self.embedding[index]
        else:
            features = (index[..., None] == np.arange(self.values)).astype(jnp.float32)
        return features.reshape(labels.shape[0], math.prod(features.shape[1:]))


def _channel_axis(shape: tuple[int, ...]) -> int:
    return 0 if (shape[0] < shape[2] and shape[0] <= 4 < shape[1]) or shape[1] == shape[2] != shape[0] else 2


def _image_size(spec: ArraySpec) -> tuple[int, ...] | None:
    """Height and width, if the array is an image."""
    if len(spec.shape) == 2 and spec.dtype == np.uint8 and min(spec.shape) >= 16:
        return spec.shape
    if len(spec.shape) == 3:
        size = tuple(np.delete(spec.shape, _channel_axis(spec.shape)).tolist())
        return size if min(size) >= 5 and spec.size and max(spec.high) - min(spec.low) > 0 else None
    return None


def _convolve(x: Float[Array, "N H W C"], kernel: Float[Array, "side side C outputs"], stride: int) -> Array:
    """As a product with patches. Inside a loop on the CPU, XLA's own convolution learns five times slower."""
    side = len(kernel)
    for axis in (2, 1):
        span = (x.shape[axis] - side) // stride * stride + 1
        x = jnp.concatenate([jax.lax.slice_in_dim(x, at, at + span, stride, axis) for at in range(side)], -1)
    return x @ kernel.reshape(-1, kernel.shape[-1])


class Image(eqx.Module):
    """The network of Mnih et al. (2015), or of MinAtar (Young and Tian 2019) for a small grid."""

    spec: ArraySpec = eqx.field(static=True)
    strides: tuple[int, ...] = eqx.field(static=True)
    kernels: list[Float[Array, "H W inputs outputs"]]
    biases: list[Float[Array, " outputs"]]
    projection: Dense

    def __init__(self, spec: ArraySpec, size: tuple[int, ...], frames: int, key: PRNGKeyArray) -> None:
        large = min(size) >= 36
        plan = [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if large else [(16, 3, 1)]
        channels, keys = frames * spec.size // math.prod(size), split(key, len(plan) + 1)
        self.spec, self.strides, self.kernels, self.biases = spec, tuple(step[2] for step in plan), [], []
        for (outputs, side, stride), own in zip(plan, keys, strict=False):
            kernel = orthogonal(own, side * side * channels, outputs, math.sqrt(2))
            self.kernels.append(kernel.reshape(side, side, channels, outputs))
            self.biases.append(jnp.zeros(outputs, jnp.float32))
            channels, size = outputs, tuple((length - side) // stride + 1 for length in size)
        self.projection = Dense(channels * math.prod(size), 512 if large else 128, keys[-1])

    def __call__(self, pixels: Array) -> Float[Array, "N features"]:
        count, shape = pixels.shape[0], self.spec.shape
        x = _floats(self.spec, pixels).reshape(count, -1, *shape, *(1,) * (3 - len(shape)))
        # Frames join the channels, which go last.
        x = x.transpose((0, 3, 4, 1, 2) if len(shape) == 3 and _channel_axis(shape) == 0 else (0, 2, 3, 1, 4))
        x = x.reshape(*x.shape[:3], x.shape[3] * x.shape[4])
        for kernel, bias, stride in zip(self.kernels, self.biases, self.strides, strict=True):
            x = jax.nn.relu(_convolve(x, kernel, stride) + bias)
        return jax.nn.relu(self.projection(x.reshape(count, math.prod(x.shape[1:]))))


def _stacked(spec: ArraySpec, frames: int) -> ArraySpec:
    """The spec of what an encoder receives."""
    if frames > 1:
        low, high = (bound * frames if len(bound) > 1 else bound for bound in (spec.low, spec.high))
        spec = dataclasses.replace(spec, shape=(frames, *spec.shape), low=low, high=high)
    if spec.storage.kind == "f":
        return dataclasses.replace(spec, dtype=np.dtype(np.float32), low=(-math.inf,), high=(math.inf,))
    return dataclasses.replace(spec, dtype=spec.storage)


def _default(spec: ArraySpec, frames: int, alone: bool, key: PRNGKeyArray) -> Any:
    if spec.categorical and (min(spec.low), max(spec.high)) != (0, 1):
        return Labels(spec, key)
    if size := _image_size(spec):
        return Image(spec, size, frames, key)
    wide = not alone and frames * spec.size > PART_WIDTH
    return Numbers(spec, Dense(frames * spec.size, PART_WIDTH, key, gain=1.0) if wide else None)


class Encoder(eqx.Module):
    """Encodes each array of the observation, and sets the results side by side."""

    space: Space = eqx.field(static=True)
    size: int = eqx.field(static=True)
    parts: list[Any]

    def __init__(self, network: Network, space: Space, key: PRNGKeyArray) -> None:
        names = [path or "observation" for path in spaces.paths(space)]
        for name in network.encoders:
            if name not in names:
                raise BellmaxError(
                    f"Network.encoders names {name!r}, which is no array of the observation. {suggest(name, names)}"
                )
        self.space, self.parts, size = space, [], 0
        for name, leaf, own in zip(names, space.leaves, split(key, len(names)), strict=True):
            received = _stacked(leaf, network.frames)
            if name in network.encoders:
                self.parts.append(custom(f"The encoder of {leaf.name}", network.encoders[name], received, own))
            else:
                self.parts.append(_default(leaf, network.frames, len(names) == 1, own))
            size += output_shape(self.parts[-1], received)[0]
        self.size = max(size, 1)

    def __call__(self, observation: Any, batch: tuple[int, ...]) -> Float[Array, "*batch size"]:
        count = math.prod(batch)
        values = (value.reshape(count, *value.shape[len(batch) :]) for value in self.space.flatten(observation))
        features = [part(value) for part, value in zip(self.parts, values, strict=True)]
        if not any(part.shape[-1] for part in features):  # the observation is nothing but a mask
            return jnp.ones((*batch, 1))
        return jnp.concatenate(features, -1).astype(jnp.float32).reshape(*batch, self.size)
