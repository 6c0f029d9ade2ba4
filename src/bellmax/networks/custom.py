"""The holder that lets a user's module pass through plain `jax.jit`, and the mode in which it is called."""

import copy
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from bellmax.compute.keys import branch
from bellmax.data.experience import Tree
from bellmax.data.naming import stored_as
from bellmax.data.spaces import ArraySpec
from bellmax.errors import BellmaxError
from bellmax.networks.config import Factory

Result = TypeVar("Result")


@dataclass(eq=False)
class Training:
    """What one module has for the length of `in_training`. Each call of it moves both on."""

    key: PRNGKeyArray
    state: eqx.nn.State | None


@stored_as("state", arrays="own")
class Custom(eqx.Module):
    """A user's module. Its arrays are leaves, and all else in it, such as functions, is static."""

    arrays: Any
    state: eqx.nn.State | None
    """Such as the running moments of batch normalization. It travels with the weights."""
    rest: tuple[Any, ...] = eqx.field(static=True)
    """What stands in each gap among the arrays. Equinox's structure is not kept, since it cannot be pickled."""
    training: Training | None = eqx.field(static=True)
    """None is inference."""

    def __init__(self, module: Any) -> None:
        has_state = any(map(_is_state_index, jax.tree.leaves(module, is_leaf=_is_state_index)))
        module, self.state = eqx.nn.make_with_state(lambda: module)() if has_state else (module, None)
        self.arrays, rest = eqx.partition(eqx.nn.inference_mode(module), _is_array)
        self.rest = tuple(jax.tree.leaves(rest, is_leaf=_is_gap))
        self.training = None

    @property
    def module(self) -> Any:
        return eqx.combine(self.arrays, jax.tree.unflatten(jax.tree.structure(self.arrays, _is_gap), self.rest))

    def __call__(self, batch: Array) -> Float[Array, "N features"]:
        training = self.training
        if training is None:
            return _call(self.module, batch, self.state, None)[0]
        keys = branch(training.key, 1 + np.arange(len(batch)))
        outputs, training.state = _call(eqx.nn.inference_mode(self.module, False), batch, training.state, keys)
        training.key = branch(training.key, 0)
        return outputs

    def changed(self, **fields: Any) -> "Custom":
        layer = copy.copy(self)
        for name, value in fields.items():
            object.__setattr__(layer, name, value)
        return layer


def in_training(model: Tree, key: PRNGKeyArray, function: Callable[[Tree], Result]) -> tuple[Result, Tree]:
    """Calls `function(model)` in training mode. Returns its result, and the model with the state that this left.

    Mode, key and state ride on the model rather than in its arguments, so that a loss reads the same in either
    mode, also in a user's agent. A memory's cell runs inside a scan, and stays in inference.
    """
    nodes, structure = jax.tree.flatten(model, is_leaf=lambda node: isinstance(node, Custom))
    modules = {index: node for index, node in enumerate(nodes) if isinstance(node, Custom)}
    modes = {index: Training(branch(key, index), module.state) for index, module in modules.items()}

    def with_modules(change: Callable[[Custom, Training], Custom]) -> Any:
        changed = [change(node, modes[index]) if index in modes else node for index, node in enumerate(nodes)]
        return jax.tree.unflatten(structure, changed)

    result = function(with_modules(lambda module, mode: module.changed(training=mode)))
    return result, with_modules(lambda module, mode: module.changed(state=jax.lax.stop_gradient(mode.state)))


def _call(module: Any, batch: Array, state: Any, keys: PRNGKeyArray | None) -> tuple[Array, Any]:
    """By Equinox's convention: `module(x, state, key=key)`, with only those arguments that the module has."""
    takes_key = keys is not None and "key" in inspect.signature(module.__call__).parameters
    state = jax.tree.map(lambda leaf: leaf, state)  # Equinox voids the object that a module was given.

    def one(x: Array, key: PRNGKeyArray | None) -> Any:
        options = {"key": key} if takes_key else {}
        return (module(x, **options), None) if state is None else module(x, state, **options)

    outputs, new_state = jax.vmap(one, out_axes=(0, None), axis_name="batch")(batch, keys)
    return outputs, new_state


def _is_state_index(node: Any) -> bool:
    return isinstance(node, eqx.nn.StateIndex)


def _is_array(node: Any) -> bool:
    return isinstance(node, jax.Array | np.ndarray)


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
    if layer.state is not None:
        raise BellmaxError(f"{role} has state of its own, such as batch normalization, which no agent would update.")
    if len(shape) != 1:
        raise BellmaxError(f"{role} must return a vector for one input, but returns shape {shape}. Ravel it.")
    return layer


def output_shape(layer: Callable[[Array], Array], spec: ArraySpec) -> tuple[int, ...]:
    return tuple(jax.eval_shape(lambda x: layer(x), jax.ShapeDtypeStruct((1, *spec.shape), spec.dtype)).shape[1:])
