"""A policy's probabilities and values for each option, as `[B, D, K]` tables, and its value of a state."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from bellmax.compute import trees
from bellmax.compute.precision import in_32_bits
from bellmax.errors import BellmaxError, warn
from bellmax.maths.distributions import ILLEGAL
from bellmax.models.critics import ActionCritic, StateCritic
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


def objection_to_state_value(function: PolicyFunction) -> str | None:
    """Returns the reason why the policy cannot give the value of a state, or None if it can."""
    model = function.model
    if model.spec.constraints:
        return "This policy learned within limits, so its values would include the prices of its costs."
    if function.critic is not None or model.has_option_values:
        return None
    if model.network.memory is not None:
        return (
            "This policy has no critic that it can ask. A critic with a memory of its own needs a recurrent state that "
            "the policy does not keep. With share_encoder=True, PPO and REINFORCE give both the same memory."
        )
    return (
        "This policy has no critic. Files from before Bellmax 0.3 hold none, and neither do a collect_policy or the "
        "policies of BC, of your own agent, or of a run with reward_clip. An older run saves its critic once it is "
        "resumed for more steps."
    )


@in_32_bits
def state_value(
    function: PolicyFunction, observation: Any, legal: Legal, first: Any, state: PolicyState
) -> Float[Array, " B"]:
    """Returns the value of each state in the units that the policy learned in."""
    if objection := objection_to_state_value(function):
        raise BellmaxError(objection)
    model, critic = function.model, function.critic
    features = own = function.perceive(observation, first, state)[0]
    if critic is None:
        return jnp.nanmax(model.option_values(features, legal)[:, 0], -1)
    if isinstance(critic, StateCritic | ActionCritic):
        own = trees.rows(critic.trunk.unroll(function.inputs(observation, first, state)[0], first[None], ())[0], 0)
    if isinstance(critic, ActionCritic):
        action = model.squash(model.greedy(features, legal))
        return critic(own, action.continuous, action.discrete).mean(0)
    return critic.head(own.pooled)[..., 0]


def unit_of_values(function: PolicyFunction) -> float:
    """Returns the environment's reward that learning saw as 1."""
    if function.reward_unit is not None:
        if function.reward_unit == 0:
            raise BellmaxError(
                "The unit of this policy's values is not known. If it is a collect_policy, they hold a novelty bonus: "
                "ask the learner's policy. Otherwise its file does not state the unit of its normalized rewards. "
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
