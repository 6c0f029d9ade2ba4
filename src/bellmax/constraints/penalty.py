"""Subtracts each cost, at its price, from the reward that any agent learns from."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from bellmax.data.declarations import Constraint
from bellmax.data.experience import Rollout
from bellmax.data.fields import INFO, PENALTY, StepField
from bellmax.learning.wrappers import UpdateWrapper
from bellmax.models.heads import Model


class Penalty(UpdateWrapper):
    """Turns the reward into the Lagrangian. Its state is the price of each cost, which `Prices` sets.

    Replay stores the plain reward, so old experience is always learned from at today's prices.
    """

    keys: tuple[str, ...]
    constraints: tuple[Constraint, ...]

    name = "prices"
    step_fields = (StepField(PENALTY, producer="update"),)

    def init(self, model: Model) -> Float[Array, " limits"]:
        return jnp.zeros(len(self.keys))

    def produce(self, own: Float[Array, " limits"], rollout: Rollout) -> dict[str, Array]:
        """Each step brings its allowance under a limit per step. That matters where a policy can end an episode."""
        excesses = [
            each.sign * (jnp.nan_to_num(rollout.steps.fields[INFO + key][1:]) - (each.per_step or 0))
            for key, each in zip(self.keys, self.constraints, strict=True)
        ]
        return {PENALTY: (jnp.stack(excesses, -1) * own).sum(-1)}
