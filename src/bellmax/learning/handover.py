"""Easing a policy that is already good into learning. Its critics start from nothing, and would lead it astray."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from bellmax.agents.critics import Critic
from bellmax.agents.optimizers import Trainable
from bellmax.compute import trees
from bellmax.learning.statistics import Statistics
from bellmax.policies.values import QModel

UPDATES = 2_000
"""From replay, for which only the critics learn."""
ROUNDS = 3
"""The same for an on-policy agent."""
RAMP = 4
"""The rest then takes this many times as long to reach its pace."""
PACE = 0.25
"""Of the steps that a fresh policy takes. Those suit one that has nothing to lose."""


def is_needed(state: Any) -> bool:
    """Whether the agent acts on values that it learns."""
    return bool(trees.nodes(Critic | QModel, state))


def share(done: UInt32[Array, ""], held: int) -> Float[Array, ""]:
    """How much of each change is taken."""
    return PACE * jnp.clip((done / held - 1) / RAMP, 0, 1) ** 2


def eased(old: Any, new: Any, share: Float[Array, ""]) -> Any:
    """Critics and optimizers as they are now, and all else only that share of its way."""

    def ease(before: Any, after: Any) -> Any:
        if isinstance(after, Trainable):
            return Trainable(eased(before.model, after.model, share), after.optimizer_state)
        return before + share * (after - before) if eqx.is_inexact_array(after) else after

    return jax.tree.map(ease, old, new, is_leaf=lambda node: isinstance(node, Trainable | Critic))


def eased_statistics(old: Statistics, new: Statistics, share: Float[Array, ""]) -> Statistics:
    """A change of the inputs' scale changes the policy too."""
    preprocessor = dataclasses.replace(eased(old.preprocessor, new.preprocessor, share), seats=new.preprocessor.seats)
    return dataclasses.replace(new, preprocessor=preprocessor)
