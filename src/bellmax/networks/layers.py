"""Dense layers, and the holder that lets a user's module pass through plain `jax.jit`."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from bellmax.compute.keys import split
from bellmax.data.spaces import ArraySpec
from bellmax.errors import BellmaxError
from bellmax.networks.config import Factory, Network


def orthogonal(key: PRNGKeyArray, inputs: int, outputs: int, gain: float) -> Float[Array, "inputs outputs"]:
    return jax.nn.initializers.orthogonal(gain)(key, (inputs, outputs), jnp.float32)


class Dense(eqx.Module):
    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]

    def __init__(self, inputs: int, outputs: int, key: PRNGKeyArray, gain: float = math.sqrt(2)) -> None:
        self.weight, self.bias = orthogonal(key, inputs, outputs, gain), jnp.zeros(outputs, jnp.float32)

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        return x @ self.weight + self.bias


class Torso(eqx.Module):
    layers: tuple[Dense, ...]
    activation: str = eqx.field(static=True)
    layer_norm: bool = eqx.field(static=True)

    def __init__(self, network: Network, inputs: int, key: PRNGKeyArray) -> None:
        widths = (inputs, *(network.hidden or ()))
        keys = split(key, len(widths) - 1)
        self.layers = tuple(Dense(*pair, own) for pair, own in zip(pairwise(widths), keys, strict=True))
        self.activation, self.layer_norm = network.activation or "relu", network.layer_norm

    def __call__(self, x: Float[Array, "N inputs"]) -> Float[Array, "N width"]:
        for layer in self.layers:
            x = layer(x)
            x = getattr(jax.nn, self.activation)(jax.nn.standardize(x) if self.layer_norm else x)
        return x


class Custom(eqx.Module):
    """A user's module. Its arrays are leaves, and all else in it, such as functions, is static."""

    arrays: Any
    rest: tuple[Any, ...] = eqx.field(static=True)
    """What stands in each gap among the arrays. Equinox's structure is not kept, since it cannot be pickled."""

    def __init__(self, module: Any) -> None:
        self.arrays, rest = eqx.partition(
            eqx.nn.inference_mode(module), lambda x: isinstance(x, jax.Array | np.ndarray)
        )
        self.rest = tuple(jax.tree.leaves(rest, is_leaf=_is_gap))

    @property
    def module(self) -> Any:
        return eqx.combine(self.arrays, jax.tree.unflatten(jax.tree.structure(self.arrays, _is_gap), self.rest))

    def __call__(self, batch: Array) -> Float[Array, "N features"]:
        return jax.vmap(self.module)(batch)


def _is_gap(node: Any) -> bool:
    return node is None


def vector_spec(size: int) -> ArraySpec:
    return ArraySpec("features", (size,), np.dtype(np.float32), (-math.inf,), (math.inf,))


def custom(role: str, factory: Factory, spec: ArraySpec, *arguments: Any) -> Custom:
    """Builds a user's module and tries it on one input."""
    try:
        layer = Custom(factory(spec, *arguments))
        shape = output_shape(layer, spec)
    except Exception as error:
        raise BellmaxError(f"{role} failed on one input of shape {spec.shape} and {spec.dtype}: {error!r}") from error
    if len(shape) != 1:
        raise BellmaxError(f"{role} must return a vector for one input, but returns shape {shape}. Ravel it.")
    return layer


def output_shape(layer: Callable[[Array], Array], spec: ArraySpec) -> tuple[int, ...]:
    return tuple(jax.eval_shape(lambda x: layer(x), jax.ShapeDtypeStruct((1, *spec.shape), spec.dtype)).shape[1:])


class Head(eqx.Module):
    """The torso and the last layer: everything after the memory."""

    torso: Torso | Custom
    output: Dense | Custom

    def __init__(self, network: Network, inputs: int, outputs: int, key: PRNGKeyArray, gain: float = 1.0) -> None:
        keys, spec = split(key), vector_spec(inputs)
        self.torso = (
            custom("The torso", network.torso, spec, keys[0]) if network.torso else Torso(network, inputs, keys[0])
        )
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
