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
from bellmax.data.naming import stored_as
from bellmax.data.spaces import ArraySpec, Space
from bellmax.errors import BellmaxError
from bellmax.networks.config import Network
from bellmax.networks.custom import custom, output_shape
from bellmax.networks.layers import Dense, orthogonal
from bellmax.networks.rules import Convolution, Encoding, ModelSpec, encoder_paths, label_count, require_encoder_paths


def _scaled(values: Array, spec: ArraySpec, scaling: str) -> Float[Array, "..."]:
    is_normalized = jnp.issubdtype(values.dtype, jnp.floating)
    values = values.astype(jnp.float32)
    if scaling == "none" or is_normalized:
        return values
    if scaling == "log":
        return jnp.sign(values) * jnp.log1p(jnp.abs(values))
    low: Any = spec.low[0]
    high: Any = spec.high[0]
    if len(spec.low) > 1 or len(spec.high) > 1:
        low, high = (bound.astype(np.float32) for bound in spec.bounds)
    return (values - low) / np.maximum(high - low, 1).astype(np.float32)


def _flat(batch: Array) -> Float[Array, "N features"]:
    return batch.reshape(batch.shape[0], math.prod(batch.shape[1:]))


@stored_as("projection")
class Numbers(eqx.Module):
    spec: ArraySpec = eqx.field(static=True)
    scaling: str = eqx.field(static=True)
    projection: Dense | None

    def __init__(self, spec: ArraySpec, encoding: Encoding, frames: int, key: PRNGKeyArray) -> None:
        self.spec = spec
        self.scaling = encoding.scaling
        self.projection = Dense(frames * spec.size, encoding.width, key, gain=1.0) if encoding.width else None

    def __call__(self, values: Array) -> Float[Array, "N features"]:
        flat = _flat(_scaled(values, self.spec, self.scaling))
        return jnp.tanh(self.projection(flat)) if self.projection else flat


@stored_as("embedding")
class Labels(eqx.Module):
    spec: ArraySpec = eqx.field(static=True)
    embedding: Float[Array, "values width"] | None

    def __init__(self, spec: ArraySpec, encoding: Encoding, frames: int, key: PRNGKeyArray) -> None:
        self.spec = spec
        width = encoding.width
        self.embedding = jax.random.normal(key, (label_count(spec), width), jnp.float32) if width else None

    def __call__(self, labels: Array) -> Float[Array, "N features"]:
        index = labels.astype(jnp.int32) - self.spec.bounds[0].astype(np.int32)
        if self.embedding is not None:
            return _flat(self.embedding[index])
        return _flat((index[..., None] == np.arange(label_count(self.spec))).astype(jnp.float32))


def convolve(x: Float[Array, "N H W C"], kernel: Float[Array, "side side C outputs"], stride: int) -> Array:
    """As a product with patches. Inside a loop on the CPU, XLA's own convolution learns five times slower."""
    side = len(kernel)
    for axis in (2, 1):
        span = (x.shape[axis] - side) // stride * stride + 1
        x = jnp.concatenate([jax.lax.slice_in_dim(x, at, at + span, stride, axis) for at in range(side)], -1)
    return x @ kernel.reshape(-1, kernel.shape[-1])


def _padded(x: Float[Array, "N H W C"], layer: Convolution) -> Array:
    covered = ((length - 1) * layer.stride + layer.side for length in layer.output_size(x.shape[1:3]))
    extra = [max(needed - length, 0) for needed, length in zip(covered, x.shape[1:3], strict=True)]
    return jnp.pad(x, [(0, 0), (0, extra[0]), (0, extra[1]), (0, 0)]) if any(extra) else x


@stored_as("kernels", "biases", "projection")
class Image(eqx.Module):
    """Convolutions, and then a dense layer."""

    spec: ArraySpec = eqx.field(static=True)
    encoding: Encoding = eqx.field(static=True)
    kernels: list[Float[Array, "H W inputs outputs"]]
    biases: list[Float[Array, " outputs"]]
    projection: Dense

    def __init__(self, spec: ArraySpec, encoding: Encoding, frames: int, key: PRNGKeyArray) -> None:
        if encoding.width is None:
            raise BellmaxError(f"The encoding of the image {spec.name} needs a width.")
        self.spec = spec
        self.encoding = encoding
        self.kernels = []
        self.biases = []
        size = spec.shape[encoding.height_axis :][:2]
        channels = frames * spec.size // math.prod(size)
        *keys, last_key = split(key, len(encoding.convolutions) + 1)
        for layer, own in zip(encoding.convolutions, keys, strict=True):
            kernel = orthogonal(own, layer.side**2 * channels, layer.channels, math.sqrt(2))
            self.kernels.append(kernel.reshape(layer.side, layer.side, channels, layer.channels))
            self.biases.append(jnp.zeros(layer.channels, jnp.float32))
            channels = layer.channels
            size = layer.output_size(size)
        self.projection = Dense(channels * math.prod(size), encoding.width, last_key)

    def __call__(self, pixels: Array) -> Float[Array, "N features"]:
        height, width, *trailing = self.spec.shape[self.encoding.height_axis :]
        x = _scaled(pixels, self.spec, self.encoding.scaling).reshape(
            pixels.shape[0], -1, height, width, math.prod(trailing)
        )
        x = jnp.moveaxis(x, 1, 3).reshape(
            pixels.shape[0], height, width, -1
        )  # Frames join the channels, which go last.
        for kernel, bias, layer in zip(self.kernels, self.biases, self.encoding.convolutions, strict=True):
            x = jax.nn.relu(convolve(_padded(x, layer), kernel, layer.stride) + bias)
        return jax.nn.relu(self.projection(_flat(x)))


ENCODERS = {"numbers": Numbers, "labels": Labels, "image": Image}


def _stacked(spec: ArraySpec, frames: int) -> ArraySpec:
    """The spec of what an encoder receives."""
    if frames > 1:
        low, high = (bound * frames if len(bound) > 1 else bound for bound in (spec.low, spec.high))
        spec = dataclasses.replace(spec, shape=(frames, *spec.shape), low=low, high=high)
    if spec.storage.kind == "f":
        return dataclasses.replace(spec, dtype=np.dtype(np.float32), low=(-math.inf,), high=(math.inf,))
    return dataclasses.replace(spec, dtype=spec.storage)


@stored_as(parts="")
class Encoder(eqx.Module):
    """Encodes each array of the observation, and sets the results side by side."""

    space: Space = eqx.field(static=True)
    size: int = eqx.field(static=True)
    parts: list[Any]

    def __init__(self, network: Network, spec: ModelSpec, key: PRNGKeyArray) -> None:
        names = encoder_paths(spec.observation)
        require_encoder_paths(network.encoders, spec.observation, "Network.encoders")
        self.space = spec.observation
        self.parts = []
        size = 0
        keys = split(key, len(names))
        for name, leaf, encoding, own in zip(names, self.space.leaves, spec.rules.encodings, keys, strict=True):
            received = _stacked(leaf, network.frames)
            if name in network.encoders:
                self.parts.append(custom(f"The encoder of {leaf.name}", network.encoders[name], received, own))
            else:
                self.parts.append(ENCODERS[encoding.encoder](leaf, encoding, network.frames, own))
            size += output_shape(self.parts[-1], received)[0]
        self.size = max(size, 1)

    def __call__(self, observation: Any, batch: tuple[int, ...]) -> Float[Array, "*batch size"]:
        count = math.prod(batch)
        values = (value.reshape(count, *value.shape[len(batch) :]) for value in self.space.flatten(observation))
        features = [part(value) for part, value in zip(self.parts, values, strict=True)]
        if not any(part.shape[-1] for part in features):  # the observation is nothing but a mask
            return jnp.ones((*batch, 1))
        return jnp.concatenate(features, -1).astype(jnp.float32).reshape(*batch, self.size)
