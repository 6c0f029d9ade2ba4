"""Recurrent cells, and the trunk: the encoders and memory that turn a history into features."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bellmax.compute import trees
from bellmax.compute.keys import split
from bellmax.data.naming import stored_as
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.networks.config import Factory, Network
from bellmax.networks.custom import Custom, vector_spec
from bellmax.networks.encoders import Encoder
from bellmax.networks.entities import Features
from bellmax.networks.layers import Dense, orthogonal
from bellmax.networks.rules import with_rules


@stored_as("recurrent", project="input")
class GatedCell(eqx.Module):
    """The weights of a recurrent cell. `project` needs no recurrent state, and so runs on all time steps at once."""

    gates: ClassVar[int]
    project: Dense
    recurrent: Float[Array, "size gates"]

    def __init__(self, inputs: int, size: int, key: PRNGKeyArray) -> None:
        keys = split(key)
        self.project = Dense(inputs, self.gates * size, keys[0])
        self.recurrent = orthogonal(keys[1], size, self.gates * size, 1.0)


class LSTM(GatedCell):
    """The LSTM of Hochreiter and Schmidhuber (1997), with a forget gate that starts open (Gers et al. 2000)."""

    gates = 4

    def initial_carry(self) -> tuple[Array, Array]:
        return jnp.zeros(len(self.recurrent)), jnp.zeros(len(self.recurrent))

    def __call__(self, projected: Float[Array, "B gates"], carry: tuple[Array, Array]) -> tuple[Array, Any]:
        hidden, cell = carry
        write, forget, read, candidate = jnp.split(projected + hidden @ self.recurrent, 4, axis=-1)
        cell = jax.nn.sigmoid(forget + 1) * cell + jax.nn.sigmoid(write) * jnp.tanh(candidate)
        hidden = jax.nn.sigmoid(read) * jnp.tanh(cell)
        return hidden, (hidden, cell)


class GRU(GatedCell):
    """The GRU of Cho et al. (2014). The reset gate comes after the matrix product, so one product serves all gates."""

    gates = 3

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
CELLS: dict[str, Any] = {"lstm": LSTM, "gru": GRU}


def make_cell(network: Network, inputs: int, key: PRNGKeyArray) -> Cell | None:
    if callable(network.memory):
        return CustomCell(network.memory, inputs, key)
    return None if network.memory is None else CELLS[network.memory](inputs, network.memory_size, key)


def output_size(cell: Cell, inputs: int) -> int:
    def one_step() -> Array:
        return cell(cell.project(jnp.zeros((1, inputs))), jax.tree.map(lambda x: x[None], cell.initial_carry()))[0]

    _, size = jax.eval_shape(one_step).shape
    return int(size)


class Inputs(eqx.Module):
    """Sequences of normalized, stacked observations, as networks take them."""

    observation: Any
    first: Bool[Array, "T B"]
    carry: dict[str, Any]
    """Each trunk's recurrent state before the first row."""
    burn_in: int = eqx.field(static=True, default=0)
    """The number of rows that only refresh the recurrent state. They give no output and no gradient."""
    wanted: Int[Array, "L B"] | None = None
    """The rows after the burn-in to give outputs for. None means all of them."""


@stored_as(encoder="encoders", cell="memory")
class Trunk(eqx.Module):
    name: str = eqx.field(static=True)
    """The key of this trunk's recurrent state, such as "policy" or "critic"."""
    size: int = eqx.field(static=True)
    encoder: Encoder
    cell: Cell | None

    def __init__(self, name: str, network: Network, spec: EnvSpec, key: PRNGKeyArray, mixes: bool = True) -> None:
        keys = split(key)
        self.name = name
        self.encoder = Encoder(network, with_rules(spec, network), keys[0], mixes)
        self.cell = make_cell(network, self.encoder.size, keys[1])
        self.size = self.encoder.size + (output_size(self.cell, self.encoder.size) if self.cell else 0)

    def initial_carry(self) -> Any:
        return self.cell.initial_carry() if self.cell else ()

    def __call__(self, inputs: Inputs) -> Float[Array, "L B size"]:
        return self.features(inputs).pooled

    def features(self, inputs: Inputs) -> Features:
        carry = inputs.carry[self.name] if self.cell else ()
        sequence = (inputs.observation, inputs.first)
        if inputs.burn_in:
            _, carry = jax.lax.stop_gradient(self).unroll(*trees.rows(sequence, slice(inputs.burn_in)), carry)
            sequence = trees.rows(sequence, slice(inputs.burn_in, None))
        if inputs.wanted is None:
            return self.unroll(*sequence, carry)[0]
        wanted = (inputs.wanted, jnp.arange(inputs.first.shape[1]))
        if self.cell is None:  # Rows are independent, so the others need no encoding.
            return self.unroll(*trees.rows(sequence, wanted), carry)[0]
        return trees.rows(self.unroll(*sequence, carry)[0], wanted)

    def unroll(self, observation: Any, first: Bool[Array, "T B"], carry: Any) -> tuple[Features, Any]:
        """Returns each row's features and the last recurrent state. The state is reset wherever `first` is set."""
        encoded = self.encoder(observation, first.shape)
        cell = self.cell
        if cell is None:
            return encoded, carry

        def step(carry: Any, row: tuple[Array, Array]) -> tuple[Any, Array]:
            output, carry = cell(row[0], trees.where(row[1], cell.initial_carry(), carry))
            return carry, output

        carry, remembered = trees.scan(step, carry, (cell.project(encoded.pooled), first))
        # The current observation also bypasses the memory, which then only has to learn the past.
        return encoded._replace(pooled=jnp.concatenate([encoded.pooled, remembered], -1)), carry
