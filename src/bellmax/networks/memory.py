"""Recurrent cells. `project` is the part that needs no carry, and so runs on all time steps at once."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from bellmax.compute.keys import split
from bellmax.data.naming import stored_as
from bellmax.errors import BellmaxError
from bellmax.networks.config import Factory, Network
from bellmax.networks.custom import Custom, vector_spec
from bellmax.networks.layers import Dense, orthogonal


@stored_as("recurrent", project="input")
class LSTM(eqx.Module):
    """Hochreiter and Schmidhuber (1997), with a forget gate that starts open (Gers et al. 2000)."""

    project: Dense
    recurrent: Float[Array, "size gates"]

    def __init__(self, inputs: int, size: int, key: PRNGKeyArray) -> None:
        keys = split(key)
        self.project, self.recurrent = Dense(inputs, 4 * size, keys[0]), orthogonal(keys[1], size, 4 * size, 1.0)

    def initial_carry(self) -> tuple[Array, Array]:
        return jnp.zeros(len(self.recurrent)), jnp.zeros(len(self.recurrent))

    def __call__(self, projected: Float[Array, "B gates"], carry: tuple[Array, Array]) -> tuple[Array, Any]:
        hidden, cell = carry
        write, forget, read, candidate = jnp.split(projected + hidden @ self.recurrent, 4, axis=-1)
        cell = jax.nn.sigmoid(forget + 1) * cell + jax.nn.sigmoid(write) * jnp.tanh(candidate)
        hidden = jax.nn.sigmoid(read) * jnp.tanh(cell)
        return hidden, (hidden, cell)


@stored_as("recurrent", project="input")
class GRU(eqx.Module):
    """Cho et al. (2014), with the reset gate applied after the product, so that one product serves all gates."""

    project: Dense
    recurrent: Float[Array, "size gates"]

    def __init__(self, inputs: int, size: int, key: PRNGKeyArray) -> None:
        keys = split(key)
        self.project, self.recurrent = Dense(inputs, 3 * size, keys[0]), orthogonal(keys[1], size, 3 * size, 1.0)

    def initial_carry(self) -> Array:
        return jnp.zeros(len(self.recurrent))

    def __call__(self, projected: Float[Array, "B gates"], hidden: Array) -> tuple[Array, Array]:
        now = jnp.split(projected, 3, axis=-1)
        before = jnp.split(hidden @ self.recurrent, 3, axis=-1)
        reset = jax.nn.sigmoid(now[0] + before[0])
        keep = jax.nn.sigmoid(now[1] + before[1] + 1)
        hidden = keep * hidden + (1 - keep) * jnp.tanh(now[2] + reset * before[2])
        return hidden, hidden


@stored_as(cell="")
class CustomCell(eqx.Module):
    cell: Custom

    def __init__(self, factory: Factory, inputs: int, key: PRNGKeyArray) -> None:
        try:
            self.cell = Custom(factory(vector_spec(inputs), key))
            output_size(self, inputs)
        except Exception as error:
            raise BellmaxError(
                "A memory needs initial_carry(), and must map (input, carry) to (output vector, carry). "
                f"This one failed: {error!r}"
            ) from error

    def project(self, features: Array) -> Array:
        return features

    def initial_carry(self) -> Any:
        return self.cell.module.initial_carry()

    def __call__(self, features: Float[Array, "B inputs"], carry: Any) -> tuple[Array, Any]:
        return jax.vmap(self.cell.module)(features, carry)


Cell = LSTM | GRU | CustomCell


def make_cell(network: Network, inputs: int, key: PRNGKeyArray) -> Cell | None:
    if callable(network.memory):
        return CustomCell(network.memory, inputs, key)
    if network.memory is None:
        return None
    return (LSTM if network.memory == "lstm" else GRU)(inputs, network.memory_size, key)


def output_size(cell: Cell, inputs: int) -> int:
    def one_step() -> Array:
        return cell(cell.project(jnp.zeros((1, inputs))), jax.tree.map(lambda x: x[None], cell.initial_carry()))[0]

    _, size = jax.eval_shape(one_step).shape
    return int(size)
