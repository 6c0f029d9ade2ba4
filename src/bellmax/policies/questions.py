"""A policy's probabilities and values for each option, as `[B, D, K]` tables."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from bellmax.compute.precision import in_32_bits
from bellmax.errors import BellmaxError, warn
from bellmax.maths.distributions import ILLEGAL
from bellmax.models.heads import Legal
from bellmax.policies.function import PolicyFunction, PolicyState


def probabilities(
    function: PolicyFunction, observation: Any, legal: Legal, first: Any, state: PolicyState
) -> Float[Array, "B D K"]:
    """Returns the probabilities with which a policy acts. A greedy policy is treated as if it were sampled."""
    if function.exploration is None:
        function.stochastic_model("take probabilities from")
        function = function.sampled()
    return acting_probabilities(function, observation, legal, first, state)


@in_32_bits
def acting_probabilities(
    function: PolicyFunction, observation: Any, legal: Legal, first: Any, state: PolicyState
) -> Float[Array, "B D K"]:
    if not function.model.spec.layout.sizes:
        raise BellmaxError("This action is only continuous, so it has no options. Draw some with policy.sampled().")
    return function.probabilities(function.perceive(observation, first, state)[0], legal)


@in_32_bits
def values(
    function: PolicyFunction, observation: Any, legal: Legal, first: Any, state: PolicyState
) -> Float[Array, "B D K"]:
    """Returns each option's value in the units that the policy learned in."""
    table = function.model.option_values(function.perceive(observation, first, state)[0], legal)
    return jnp.where(table < ILLEGAL / 2, -jnp.inf, table)


def unit_of_values(function: PolicyFunction) -> float:
    """Returns the environment's reward that learning saw as 1."""
    if function.reward_unit is not None:
        if function.reward_unit == 0:
            raise BellmaxError(
                "This policy learned from normalized rewards, and its file does not state their unit. "
                "Resume its run for one more step, which writes a file that does."
            )
        return float(function.reward_unit)
    if function.reward_scale is None:
        warn(
            "This policy's file does not state how rewards were scaled for learning. If its run had reward_scale or "
            "normalize_rewards, these values are not in the environment's units."
        )
        return 1.0
    return 1 / float(function.reward_scale)
