"""Optimizers, and their state in the form that files hold."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from bellmax.compute import trees
from bellmax.data.experience import Tree
from bellmax.data.naming import stored_as

Weights = TypeVar("Weights")

OPTIMIZERS = {
    "adam": lambda rate: optax.adam(rate, eps=1e-5),
    "adamw": lambda rate: optax.adamw(rate, eps=1e-5),
    "rmsprop": optax.rmsprop,
    "sgd": optax.sgd,
}
MOMENTS = {"first_moment": "mu", "second_moment": "nu"}
"""The names under which moments are stored, with Optax's names for them."""
LARGEST_JOINED = 2**15
"""Copying a larger array into the vector costs more than kernels of its own."""


class Flat(NamedTuple):
    """The state of an optimizer that sees all small weights as one vector."""

    state: optax.OptState


@stored_as("model", optimizer_state="optimizer")
class Trainable(NamedTuple, Generic[Weights]):
    """A model with its optimizer's state."""

    model: Weights
    optimizer_state: Any


def optimizer_for(choice: Any, rate: Any, max_grad_norm: float | None) -> optax.GradientTransformation:
    """Builds the optimizer. `choice` is a name, an Optax optimizer, or a function from the learning rate to one."""
    clip = optax.clip_by_global_norm(max_grad_norm) if max_grad_norm is not None else optax.identity()
    if isinstance(choice, optax.GradientTransformation):
        return optax.chain(clip, choice)
    if not isinstance(choice, str):
        return optax.chain(clip, choice(rate))
    # These work element by element, so one flat vector does the same in far fewer kernels.
    inner = optax.chain(clip, OPTIMIZERS[choice](rate))

    def update(gradient: Any, held: Any, weights: Any = None) -> tuple[Any, Flat]:
        updates, state = inner.update(_joined(gradient, jnp), held.state, _joined(weights, jnp))
        return _apart(updates, gradient), Flat(state)

    return optax.GradientTransformation(lambda weights: Flat(inner.init(_joined(weights, jnp))), update)


def norm(gradient: Any) -> Any:
    """Returns the gradient's norm, computed as the clipping does so that XLA computes it only once."""
    return optax.tree.norm(_joined(gradient, jnp))


def _joined(weights: Any, xp: Any) -> list[Any]:
    """Returns the small arrays joined into one vector, followed by the large arrays."""
    arrays = jax.tree.leaves(weights)
    small = [array.ravel() for array in arrays if array.size <= LARGEST_JOINED]
    vector = xp.concatenate(small) if small else xp.zeros(0, np.float32)
    return [vector, *(array for array in arrays if array.size > LARGEST_JOINED)]


def _apart(joined: list[Any], like: Tree) -> Tree:
    vector, *large = joined
    start = 0

    def take(array: Any) -> Any:
        nonlocal start
        if array.size > LARGEST_JOINED:
            return large.pop(0)
        start += array.size
        return vector[start - array.size : start].reshape(array.shape)

    return jax.tree.map(take, like)


def by_weight(tree: Tree) -> Tree:
    """Gives each optimizer's moments the shape of its model, so that their names say which weight they belong to."""

    def convert(trainable: Trainable[Any]) -> Any:
        if not isinstance(trainable.optimizer_state, Flat):
            return trainable.optimizer_state[1]  # The clipping before it has no state.
        weights = eqx.filter(trainable.model, eqx.is_inexact_array)
        stored = {"count": optax.tree.get(trainable.optimizer_state, "count")}
        for name, field in MOMENTS.items():
            if (joined := optax.tree.get(trainable.optimizer_state, field)) is not None:
                stored[name] = _apart(list(map(np.asarray, joined)), weights)
        return stored

    return _with_optimizer_states(convert, tree)


def from_by_weight(stored: Tree, template: Tree) -> Tree:
    """The inverse of `by_weight(template)`."""

    def convert(trainable: Trainable[Any], fresh: Trainable[Any]) -> Any:
        state = trainable.optimizer_state
        if not isinstance(fresh.optimizer_state, Flat):
            return fresh.optimizer_state[0], state
        fields = {} if state["count"] is None else {"count": state["count"]}
        for name in MOMENTS.keys() & state.keys():
            fields[MOMENTS[name]] = _joined(state[name], np)
        return optax.tree.set(fresh.optimizer_state, **fields)

    return _with_optimizer_states(convert, stored, template)


def _with_optimizer_states(convert: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    return trees.map_nodes(Trainable, lambda node, *alike: Trainable(node.model, convert(node, *alike)), tree, *others)
