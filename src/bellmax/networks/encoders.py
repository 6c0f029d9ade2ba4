"""Encoders, which turn a batch of nested observations into a batch of vectors."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from bellmax.compute import trees
from bellmax.compute.convolution import convolve
from bellmax.compute.keys import branch, split
from bellmax.data.naming import stored_as
from bellmax.data.sets import array_paths, by_path, stacked
from bellmax.data.spaces import ArraySpec
from bellmax.errors import BellmaxError
from bellmax.networks.config import Network
from bellmax.networks.custom import custom, output_shape
from bellmax.networks.entities import Entities, Features, Links, Mixer, SetForm
from bellmax.networks.layers import Dense, orthogonal
from bellmax.networks.rules import (
    Convolution,
    Encoding,
    ModelSpec,
    encoded_leaves,
    encoder_paths,
    label_count,
    require_encoder_paths,
)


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


def _padded(x: Float[Array, "N H W C"], layer: Convolution) -> Array:
    covered = ((length - 1) * layer.stride + layer.side for length in layer.output_size(x.shape[1:3]))
    extra = [max(needed - length, 0) for needed, length in zip(covered, x.shape[1:3], strict=True)]
    return jnp.pad(x, [(0, 0), (0, extra[0]), (0, extra[1]), (0, 0)]) if any(extra) else x


@stored_as("kernels", "biases", "projection")
class Image(eqx.Module):
    """Encodes an image with convolutions and then a dense layer."""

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
        x = _scaled(pixels, self.spec, self.encoding.scaling)
        x = x.reshape(pixels.shape[0], -1, height, width, math.prod(trailing))
        x = jnp.moveaxis(x, 1, 3).reshape(pixels.shape[0], height, width, -1)  # Frames join the channels, last.
        for kernel, bias, layer in zip(self.kernels, self.biases, self.encoding.convolutions, strict=True):
            x = jax.nn.relu(convolve(_padded(x, layer), kernel, layer.stride) + bias)
        return jax.nn.relu(self.projection(_flat(x)))


ENCODERS: dict[str, Any] = {
    "numbers": Numbers,
    "labels": Labels,
    "image": Image,
    "effects": Numbers,
    "structure": lambda *_: None,
}


def _input_spec(spec: ArraySpec, frames: int) -> ArraySpec:
    """Returns the spec of an encoder's input."""
    if frames > 1:
        spec = stacked(spec, frames)
    if spec.storage.kind == "f":
        return dataclasses.replace(spec, dtype=np.dtype(np.float32), low=(-math.inf,), high=(math.inf,))
    return dataclasses.replace(spec, dtype=spec.storage)


@stored_as(parts="", mixer="sets")
class Encoder(eqx.Module):
    """Encodes each array of the observation, or each row of a set, and concatenates the results.

    Unless `mixes` is true, the vectors of a set's entities are just their encoded rows.
    """

    spec: ModelSpec = eqx.field(static=True)
    size: int = eqx.field(static=True)
    row_sizes: tuple[int, ...] = eqx.field(static=True)
    widths: tuple[int, ...] = eqx.field(static=True)
    """The number of features that each array gives."""
    parts: list[Any]
    mixer: Mixer | None

    def __init__(self, network: Network, spec: ModelSpec, key: PRNGKeyArray, mixes: bool = True) -> None:
        require_encoder_paths(network.encoders, spec.env, "Network.encoders")
        if spec.sets and network.frames > 1:
            raise BellmaxError("Entities may change rows between steps, so sets cannot stack frames. Use a memory.")
        self.spec = spec
        self.parts = []
        widths = {}
        inputs = spec.inputs
        paths = array_paths(inputs.observation)
        arrays = zip(paths, encoder_paths(inputs), encoded_leaves(inputs), spec.rules.encodings, strict=True)
        for (path, name, leaf, encoding), own in zip(arrays, split(key, len(paths)), strict=True):
            received = _input_spec(leaf, network.frames)
            if name in network.encoders:
                part = custom(f"The encoder of {leaf.name}", network.encoders[name], received, own)
            elif encoding.encoder == "task":
                part = spec.task.input_class.encoder(len(spec.rules.task_labels))
            else:
                part = ENCODERS[encoding.encoder](leaf, encoding, network.frames, own)
            self.parts.append(part)
            widths[path] = 0 if part is None else output_shape(part, received)[0]

        context = max(sum(width for path, width in widths.items() if path not in spec.counts), 1)
        sets = {
            each.path: SetForm(
                sum(widths[path] for path in each.rows),
                sum(widths[path] for path in each.link_features) if each.links else None,
                spec.rows[each.path],
                each.path in spec.rules.ordered,
            )
            for each in spec.sets
        }
        self.mixer = Mixer(network, context, sets, branch(key, len(paths))) if sets and mixes else None
        self.widths = tuple(widths.values())
        self.row_sizes = tuple(each.row for each in sets.values())
        self.size = self.mixer.size if self.mixer else context

    def __call__(self, observation: Any, batch: tuple[int, ...]) -> Features:
        count = math.prod(batch)
        arrays = by_path(self.spec.inputs.observation, observation)
        arrays = {path: value.reshape(count, *value.shape[len(batch) :]) for path, value in arrays.items()}
        parts = dict(zip(arrays, self.parts, strict=True))
        encoded = [parts[path](value) for path, value in arrays.items() if path not in self.spec.counts]
        if any(each.shape[-1] for each in encoded):
            features = Features(jnp.concatenate(encoded, -1).astype(jnp.float32), {})
        else:  # There is nothing but a mask, or sets.
            features = Features(jnp.ones((count, 1)), {})
        rows, links = self._sets(arrays, parts)
        features = features._replace(entities=rows) if self.mixer is None else self.mixer(features.pooled, rows, links)
        return jax.tree.map(lambda array: array.reshape(*batch, *array.shape[1:]), features)

    def _sets(self, arrays: dict[str, Array], parts: dict[str, Any]) -> tuple[dict[str, Entities], dict[str, Links]]:
        def by_row(paths: tuple[str, ...], present: Array) -> Float[Array, "N rows width"]:
            """Padding is zeroed first, since its values could overflow in an encoder."""
            if not paths:  # jax2onnx cannot make zeros of a free size.
                return present[..., None][..., :0].astype(jnp.float32)
            used = (trees.where(present, arrays[path], jnp.zeros_like(arrays[path])) for path in paths)
            encoded = [parts[path](each.reshape(-1, *each.shape[2:])) for path, each in zip(paths, used, strict=True)]
            joined = jnp.concatenate(encoded, -1)
            return joined.astype(jnp.float32).reshape(*present.shape, joined.shape[-1])

        rows, links = {}, {}
        for each in self.spec.sets:
            present = each.flags(arrays, 1, jnp)
            rows[each.path] = Entities(by_row(each.rows, present), present)
            if each.links:
                ends, linked = arrays[each.links].astype(jnp.int32), each.link_flags(arrays, 1, jnp)
                links[each.path] = Links(ends, by_row(each.link_features, linked), linked)
        return rows, links
