"""Dense layers, and the part of a network that follows its memory."""

import dataclasses
import math
from collections.abc import Iterator
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from bellmax.compute.keys import branch, split
from bellmax.data.naming import stored_as
from bellmax.errors import BellmaxError
from bellmax.networks.config import Network
from bellmax.networks.custom import Custom, custom, output_shape, vector_spec


def orthogonal(key: PRNGKeyArray, inputs: int, outputs: int, gain: float) -> Float[Array, "inputs outputs"]:
    if not inputs * outputs:
        return jnp.zeros((inputs, outputs), jnp.float32)
    return jax.nn.initializers.orthogonal(gain)(key, (inputs, outputs), jnp.float32)


@stored_as("weight", "bias")
class Dense(eqx.Module):
    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]

    def __init__(self, inputs: int, outputs: int, key: PRNGKeyArray, gain: float = math.sqrt(2)) -> None:
        self.weight = orthogonal(key, inputs, outputs, gain)
        self.bias = jnp.zeros(outputs, jnp.float32)

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        # With several batch axes, XLA copies and transposes them for the weight's gradient, at twice the cost.
        *batch, inputs = x.shape
        flat = x.reshape(math.prod(batch), inputs) @ self.weight
        return flat.reshape(*batch, len(self.bias)) + self.bias


@stored_as(layers="")
class Torso(eqx.Module):
    layers: tuple[Dense, ...]
    activation: str = eqx.field(static=True)
    layer_norm: bool = eqx.field(static=True)

    def __init__(self, network: Network, inputs: int, key: PRNGKeyArray) -> None:
        widths = (inputs, *(network.hidden or ()))
        keys = split(key, len(widths) - 1)
        self.layers = tuple(Dense(*pair, own) for pair, own in zip(pairwise(widths), keys, strict=True))
        self.activation = network.activation or "relu"
        self.layer_norm = bool(network.layer_norm)
        if self.layer_norm and self.layers:
            self.layers = (with_random_bias(self.layers[0], branch(key, len(widths))), *self.layers[1:])

    def __call__(self, x: Float[Array, "N inputs"]) -> Float[Array, "N width"]:
        return [x, *self.activations(x)][-1]

    def activations(self, x: Float[Array, "N inputs"]) -> Iterator[Float[Array, "N width"]]:
        for layer in self.layers:
            x = layer(x)
            x = getattr(jax.nn, self.activation)(jax.nn.standardize(x) if self.layer_norm else x)
            yield x


def with_random_bias(layer: Dense, key: PRNGKeyArray) -> Dense:
    """Gives the layer a bias as strong as one input. Without it, layer normalization would erase the inputs' scale."""
    size = jnp.sqrt((layer.weight**2).sum(0).mean() / max(min(layer.weight.shape), 1))
    biased: Dense = eqx.tree_at(lambda layer: layer.bias, layer, size * jax.random.normal(key, layer.bias.shape))
    return biased


@stored_as("torso", "output")
class Head(eqx.Module):
    """The torso and the last layer: everything after the memory."""

    torso: Torso | Custom
    output: Dense | Custom

    def __init__(self, network: Network, inputs: int, outputs: int, key: PRNGKeyArray, gain: float = 1.0) -> None:
        keys = split(key)
        spec = vector_spec(inputs)
        if not outputs:  # All options are rows of a set.
            network = dataclasses.replace(network, hidden=(), torso=None, head=None)
        if network.torso is None:
            self.torso = Torso(network, inputs, keys[0])
        else:
            self.torso = custom("The torso", network.torso, spec, keys[0])
        spec = vector_spec(*output_shape(self.torso, spec))
        if network.head is None:
            self.output = Dense(spec.size, outputs, keys[1], gain)
        else:
            self.output = custom("The head", network.head, spec, outputs, keys[1])
            if (shape := output_shape(self.output, spec)) != (outputs,):
                raise BellmaxError(f"The head was asked for {outputs} outputs, but gives {shape[0]}.")

    def __call__(self, features: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        outputs = self.output(self.torso(features.reshape(-1, features.shape[-1])))
        return outputs.reshape(*features.shape[:-1], outputs.shape[-1])
