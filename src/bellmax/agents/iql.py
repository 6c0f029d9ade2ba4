"""Implicit Q-learning (Kostrikov et al. 2022)."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from bellmax.agents.base import ONLINE_SETTINGS, Metrics, OffPolicyActorCritic
from bellmax.agents.batches import Batch
from bellmax.agents.optimizers import Trainable
from bellmax.compute.keys import split
from bellmax.data.naming import stored_as
from bellmax.data.specs import EnvSpec
from bellmax.maths.schedules import Clock
from bellmax.models.critics import ActionCritic, StateCritic
from bellmax.models.heads import StochasticModel
from bellmax.settings import NonNegative, Share

LARGEST_WEIGHT = 100.0


@stored_as("actor", "critic", "target", "value")
class IQLState(NamedTuple):
    actor: Trainable[StochasticModel]
    critic: Trainable[ActionCritic]
    target: ActionCritic
    value: Trainable[StateCritic]


class IQL(OffPolicyActorCritic, without=ONLINE_SETTINGS):
    """Implicit Q-learning from logged data: any action space.

    Fits V to an upper expectile of Q over the logged actions, and so never values another action. The policy clones
    the logged actions, each with the weight exp(sharpness * advantage).
    """

    expectile: Share = 0.8
    """The expectile of Q that V learns. 0.5 values the logging policy, and values toward 1 favour its best actions."""
    sharpness: NonNegative = 3.0
    """The inverse temperature of the cloning weights, per standard deviation of advantage. 0 is behavioural cloning."""

    offline = True

    def init(self, spec: EnvSpec, key: PRNGKeyArray) -> IQLState:
        keys = split(key, 3)
        actor = StochasticModel(self.network, spec, keys[0])
        critic = ActionCritic(self.network, spec, keys[1])
        value = StateCritic(self.network, spec, keys[2], name="value")
        return IQLState(self.trainable(actor), self.trainable(critic), critic, self.trainable(value))

    def update(self, state: IQLState, batch: Batch, clock: Clock, key: PRNGKeyArray) -> tuple[IQLState, Metrics, Array]:
        action = batch.action
        logged = state.target(state.target.trunk.features(batch.inputs), action.continuous, action.discrete).min(0)

        def value_loss(value: StateCritic) -> tuple[Array, Array]:
            advantage = logged - value(batch.inputs)
            return batch.mean(jnp.where(advantage > 0, self.expectile, 1 - self.expectile) * advantage**2), advantage

        value, advantage = self.descend(state.value, value_loss, clock.branched(0))
        later = value.model(batch.next_inputs)
        critic, outputs, norm = self.descend_and_measure(state.critic, lambda critic: critic.loss(batch, later), clock)

        size = jnp.sqrt(batch.mean(advantage**2))
        exponent = self.sharpness * advantage / jnp.where(size > 0, size, 1)
        weight = jnp.exp(jnp.minimum(exponent, jnp.log(LARGEST_WEIGHT)))

        def actor_loss(actor: StochasticModel) -> tuple[Array, Array]:
            loss = batch.mean(-weight * actor(batch.inputs, batch.legal).log_prob(action))
            return loss, loss

        actor, policy_loss = self.descend(state.actor, actor_loss, clock.branched(1))
        metrics = outputs.metrics(batch) | {"policy_loss": policy_loss, "gradient_norm": norm}
        return IQLState(actor, critic, self.follow(state.target, critic.model, clock), value), metrics, outputs.errors
