"""Encoders and memory: the part of a network that turns a history into features."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bellmax.compute import trees
from bellmax.compute.keys import split
from bellmax.data.naming import stored_as
from bellmax.data.specs import EnvSpec
from bellmax.networks.config import Network
from bellmax.networks.encoders import Encoder
from bellmax.networks.entities import Features
from bellmax.networks.memory import Cell, make_cell, output_size
from bellmax.networks.rules import with_rules


class Inputs(eqx.Module):
    """Sequences of normalized, stacked observations, as networks take them."""

    observation: Any
    first: Bool[Array, "T B"]
    carry: dict[str, Any]
    """What each trunk's memory held on entering the first row."""
    burn_in: int = eqx.field(static=True, default=0)
    """Rows that only refresh the carry. They give no output and no gradient."""
    wanted: Int[Array, "L B"] | None = None
    """Which of the other rows to give outputs for, if not all."""


@stored_as(encoder="encoders", cell="memory")
class Trunk(eqx.Module):
    name: str = eqx.field(static=True)
    """Which carry is this trunk's own, such as "policy" or "critic"."""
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
        """Features for each row, and the carry after the last. The carry starts anew wherever `first` is set."""
        encoded = self.encoder(observation, first.shape)
        cell = self.cell
        if cell is None:
            return encoded, carry

        def step(carry: Any, row: tuple[Array, Array]) -> tuple[Any, Array]:
            output, carry = cell(row[0], trees.where(row[1], cell.initial_carry(), carry))
            return carry, output

        carry, remembered = trees.scan(step, carry, (cell.project(encoded.pooled), first))
        # The present bypasses the memory, which then has only the past to learn.
        return encoded._replace(pooled=jnp.concatenate([encoded.pooled, remembered], -1)), carry
