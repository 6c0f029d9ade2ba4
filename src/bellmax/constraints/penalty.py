"""Subtracts each cost, at its price, from the reward that any agent learns from."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bellmax.data.declarations import Constraint
from bellmax.data.experience import Rollout
from bellmax.data.fields import INFO, IS_PRICED, PENALTY, REWARD_FACTOR, StepField
from bellmax.data.naming import stored_as
from bellmax.learning.wrappers import UpdateWrapper
from bellmax.models.heads import Model


@stored_as("prices", "factor")
class PenaltyState(NamedTuple):
    prices: Float[Array | np.ndarray, " limits"]
    factor: Float[Array | np.ndarray, ""]
    """Shrinks the reward while prices are very high. Its normalizer would otherwise drown it from then on."""


class Penalty(UpdateWrapper):
    """Turns the reward into the Lagrangian. The `PriceController` sets its state.

    Replay stores the plain reward, so old experience is always learned from at today's prices.
    """

    keys: tuple[str, ...]
    constraints: tuple[Constraint, ...]

    name = "prices"
    step_fields = tuple(StepField(name, producer="update") for name in (PENALTY, REWARD_FACTOR, IS_PRICED))

    def init(self, model: Model, agent_state: Any) -> PenaltyState:
        return PenaltyState(jnp.zeros(len(self.keys)), jnp.ones(()))

    def produce(self, own: PenaltyState, rollout: Rollout) -> dict[str, Array]:
        """Each step brings its allowance under a limit per step. That matters where a policy can end an episode."""
        excesses = [
            each.sign * (jnp.nan_to_num(rollout.steps.fields[INFO + key][1:]) - (each.per_step or 0))
            for key, each in zip(self.keys, self.constraints, strict=True)
        ]
        penalty = (jnp.stack(excesses, -1) * own.prices).sum(-1)
        constants = {REWARD_FACTOR: own.factor, IS_PRICED: (own.prices > 0).any()}
        return {PENALTY: penalty} | {name: jnp.full_like(penalty, value) for name, value in constants.items()}
