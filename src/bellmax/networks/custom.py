"""The wrapper that lets a user's module pass through plain `jax.jit`, and its training and inference modes."""

import inspect
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from bellmax.compute import trees
from bellmax.compute.convolution import with_own_convolutions
from bellmax.compute.keys import branch
from bellmax.data.experience import Tree
from bellmax.data.naming import stored_as
from bellmax.data.spaces import ArraySpec
from bellmax.errors import BellmaxError, warn
from bellmax.networks.config import Factory

Result = TypeVar("Result")


@dataclass(eq=False)
class Training:
    """The key and state of one module during `in_training`. Each call of the module advances them."""

    key: PRNGKeyArray
    state: eqx.nn.State | None
    calls: int = 0
    """Calls are counted in Python, so that one inside a user's scan leaks no traced value."""


@stored_as("state", arrays="own")
class Custom(eqx.Module):
    """A user's module. Its arrays are leaves, and all else in it, such as functions, is static."""

    arrays: Any
    state: eqx.nn.State | None
    """The module's state, such as the running moments of batch normalization. It is kept with the weights."""
    rest: tuple[Any, ...] = eqx.field(static=True)
    """The leaves that are not arrays. Equinox's structure is not kept, since it cannot be pickled."""
    can_train: bool = eqx.field(static=True)
    """Whether the module can be put in training mode. If not, it learns in inference mode."""
    training: Training | None = eqx.field(static=True)
    """It is None in inference mode."""

    def __init__(self, module: Any) -> None:
        if isinstance(module, tuple):  # as from `make_with_state`, and perhaps trained
            module, self.state = module
        elif trees.nodes(eqx.nn.StateIndex, module):
            module, self.state = eqx.nn.make_with_state(lambda: module)()
        else:
            self.state = None
        self.arrays, rest = eqx.partition(eqx.nn.inference_mode(module), _is_array)
        self.rest = tuple(jax.tree.leaves(rest, is_leaf=_is_gap))
        self.can_train = _takes_key(module) or self.state is not None
        self.training = None

    @property
    def module(self) -> Any:
        return eqx.combine(self.arrays, jax.tree.unflatten(jax.tree.structure(self.arrays, _is_gap), self.rest))

    def __call__(self, batch: Array) -> Float[Array, "N features"]:
        training = self.training
        if training is None:
            return _call(self.module, batch, self.state, None)[0]
        training.calls += 1
        keys = branch(branch(training.key, training.calls), np.arange(len(batch)))
        module = eqx.nn.inference_mode(self.module, not self.can_train)
        outputs, training.state = _call(module, batch, training.state, keys)
        return outputs


def in_training(model: Tree, key: PRNGKeyArray | None, function: Callable[[Tree], Result]) -> tuple[Result, Tree]:
    """Calls `function(model)` in training mode. Returns its result, and the model with the state that this left.

    The model holds the mode, key and state, so a loss reads the same in either mode, also in a user's agent. A
    recurrent cell runs inside a scan, and stays in inference mode. Without a key, every module does.
    """
    if key is None:
        return function(model), model
    numbers = itertools.count()

    def begin(module: Custom) -> Custom:
        return trees.replaced(module, training=Training(branch(key, next(numbers)), module.state))

    def end(module: Custom) -> Custom:
        assert module.training is not None
        return trees.replaced(module, state=module.training.state, training=None)

    learning = trees.map_nodes(Custom, begin, model)
    return function(learning), trees.map_nodes(Custom, end, learning)


def in_inference(model: Tree) -> Tree:
    return trees.map_nodes(Custom, lambda module: trees.replaced(module, training=None), model)


def with_state_of(source: Tree, model: Tree) -> Tree:
    """Returns the model with the module state of `source`. State is measured, so it is never optimized or averaged."""
    return trees.map_nodes(Custom, lambda module, other: trees.replaced(module, state=other.state), model, source)


def _call(module: Any, batch: Array, state: Any, keys: PRNGKeyArray | None) -> tuple[Array, Any]:
    """Calls `module(x, state, key=key)` on each row, as is Equinox's convention, with only the arguments it has."""
    takes_key = keys is not None and _takes_key(module)
    state = jax.lax.stop_gradient(state)  # Also a copy, since Equinox invalidates the object that a module was given.

    def one(x: Array, key: PRNGKeyArray | None) -> Any:
        options = {"key": key} if takes_key else {}
        return (module(x, **options), None) if state is None else module(x, state, **options)

    on_batch = jax.vmap(one, out_axes=(0, None), axis_name="batch")
    try:
        outputs, new_state = with_own_convolutions(lambda: on_batch(batch, keys))
    except Exception as error:
        if keys is None:
            raise
        raise BellmaxError(
            f"Your module {type(module).__name__} works in inference, but not in training: {error!r:.300}. "
            'For dropout, its __call__ must take key= and pass it on. Batch normalization needs axis_name="batch".'
        ) from error
    return outputs, new_state


def _takes_key(module: Any) -> bool:
    return "key" in inspect.signature(module.__call__).parameters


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
    if layer.state is None and trees.nodes(eqx.nn.Dropout, layer.module) and not _passes_key_on(layer, spec):
        warn(f"{role} has dropout, which stays off: its __call__ must take key= and pass it on.")
        layer = trees.replaced(layer, can_train=False)
    if len(shape) != 1:
        raise BellmaxError(f"{role} must return a vector for one input, but returns shape {shape}. Ravel it.")
    return layer


def _passes_key_on(layer: Custom, spec: ArraySpec) -> bool:
    try:
        output_shape(lambda x: in_training(layer, jax.random.key(0), lambda training: training(x))[0], spec)
    except BellmaxError:
        return False
    return layer.can_train


def output_shape(layer: Callable[[Array], Array], spec: ArraySpec) -> tuple[int, ...]:
    return tuple(jax.eval_shape(lambda x: layer(x), jax.ShapeDtypeStruct((1, *spec.shape), spec.dtype)).shape[1:])
