"""Soft actor-critic (Haarnoja et al. 2018), with discrete choices summed exactly (Christodoulou 2019)."""

from typing import Annotated, Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bellmax.agents.base import Metrics, OffPolicyActorCritic, stochastic_actor, stochastic_settings
from bellmax.agents.batches import Batch
from bellmax.agents.optimizers import Trainable
from bellmax.compute.keys import split
from bellmax.data.naming import stored_as
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.maths.distributions import ActionDistribution, Categorical
from bellmax.maths.schedules import Clock
from bellmax.models.critics import ActionCritic, CriticOutputs, sharing
from bellmax.models.heads import Model, StochasticModel
from bellmax.networks.entities import Features
from bellmax.settings import Positive, Share
from bellmax.settings.schema import at_most

RESOLUTION = 64
"""A quantity with more values explores as widely, relative to its range, as one with this many."""


@stored_as("actor", "critic", "target", "log_temperatures")
class SACState(NamedTuple):
    actor: Trainable[StochasticModel]
    critic: Trainable[ActionCritic]
    target: ActionCritic
    log_temperatures: Trainable[Float[Array, "2"]]
    """One for the discrete actions and one for the continuous. If they shared one, either could use all the entropy."""


class SAC(OffPolicyActorCritic):
    """Soft actor-critic: any action space.

    Maximizes min(Q1, Q2) + temperature * entropy, and moves the temperature to hold a target entropy.
    """

    initial_temperature: Positive = 0.01
    """The initial weight of the entropy."""
    learn_temperature: bool = True
    """Adjusts the temperature to hold the entropy at its target."""
    entropy_per_amount: float = -0.5
    """The target entropy of each continuous action, when it is scaled to the range from -1 to 1."""
    entropy_share: Share = 0.3
    """The target entropy of the discrete actions, as a fraction of the largest that the action mask allows."""
    squash: bool = True
    """Brings bounded continuous actions into range with a tanh, rather than by clipping."""
    state_dependent_std: bool = True
    """Lets the network choose the standard deviation of each continuous action."""
    share_encoder: bool = False
    """Gives the actor the critics' encoder, which only the critics' loss trains."""
    atoms: Annotated[int, at_most(4_096, least=8)] | None = None
    """Has the critics learn values as histograms of this many atoms. None regresses on them directly."""

    entropy_in_targets: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.atoms and (not self.normalizes_rewards or self.reward_scale != 1):
            raise BellmaxError(
                f"{type(self).__name__}'s atoms span the returns of normalized rewards. Set normalize_rewards=True and "
                "leave out reward_scale, or leave out atoms."
            )

    def counts_on_reward_units(self) -> bool:
        return super().counts_on_reward_units() or not self.learn_temperature

    def settings_behind(self, model: Model) -> dict[str, Any]:
        return stochastic_settings(model)

    def init(self, spec: EnvSpec, key: PRNGKeyArray) -> SACState:
        keys = split(key)
        actor = stochastic_actor(self, spec, keys[0])
        critic = ActionCritic(self.network, spec, keys[1], atoms=self.atoms or 1)
        actor = sharing(actor, critic, self.share_encoder)
        log_temperatures = jnp.full(2, jnp.log(self.initial_temperature), jnp.float32)
        return SACState(self.trainable(actor), self.trainable(critic), critic, self.trainable(log_temperatures))

    def critic_loss(
        self, critic: ActionCritic, actor: StochasticModel, batch: Batch, later: Array, key: PRNGKeyArray
    ) -> tuple[Array, CriticOutputs]:
        return critic.loss(batch, later)

    def _target_entropy(self, picks: Categorical, quantities: Bool[np.ndarray, " D"]) -> Float[Array, "L N"]:
        most = picks.most_entropies()
        finer = quantities * jnp.maximum(most - np.log(RESOLUTION), 0)
        return self.entropy_share * (most - finer).sum(-1) + finer.sum(-1)

    def update(self, state: SACState, batch: Batch, clock: Clock, key: PRNGKeyArray) -> tuple[SACState, Metrics, Array]:
        keys = split(key, 3)
        temperatures = jnp.exp(state.log_temperatures.model)
        layout = state.actor.model.spec.layout

        def soft_value(
            critic: ActionCritic, features: Features, policy: ActionDistribution, key: Array, soft: bool = True
        ) -> tuple[Array, Array]:
            latent = policy.continuous.sample(key)
            sampled_entropy = -policy.continuous.scaled().log_prob(latent)
            entropies = jnp.stack([policy.discrete.entropy(), sampled_entropy], -1)
            value = critic(features, policy.continuous.squash(latent), policy.discrete).min(0)
            return value + (entropies * temperatures).sum(-1) if soft else value, entropies

        next_policy = state.actor.model(batch.next_inputs, batch.next_legal)
        next_features = state.target.trunk.features(batch.next_inputs)
        later, _ = soft_value(state.target, next_features, next_policy, keys[0], self.entropy_in_targets)
        critic, outputs, norm = self.descend_and_measure(
            state.critic, lambda critic: self.critic_loss(critic, state.actor.model, batch, later, keys[2]), clock
        )

        def actor_loss(actor: StochasticModel) -> tuple[Array, tuple[Array, Array, Array]]:
            policy = sharing(actor, state.critic.model, self.share_encoder)(batch.inputs, batch.legal)
            value, entropies = soft_value(state.critic.model, outputs.features, policy, keys[1])
            target = policy.discrete.mean(lambda picks, _: self._target_entropy(picks, actor.spec.outputs.quantities))
            return -batch.mean(value), (-batch.mean(value), entropies, target)

        actor, (policy_loss, entropies, target) = self.descend(state.actor, actor_loss, clock.branched(0))
        actor = actor._replace(model=sharing(actor.model, critic.model, self.share_encoder))

        log_temperatures = state.log_temperatures
        if self.learn_temperature:
            wanted = (target, self.entropy_per_amount * layout.amounts)
            excess = jnp.stack([batch.mean(entropies[..., part] - wanted[part]) for part in (0, 1)])
            log_temperatures, _ = self.descend(log_temperatures, lambda logs: ((logs * excess).sum(), None), clock)

        metrics = outputs.metrics(batch) | {"policy_loss": policy_loss, "gradient_norm": norm}
        metrics["entropy"] = batch.mean(entropies.sum(-1))
        if layout.sizes:
            metrics["choice_temperature"] = temperatures[0]
        if layout.amounts:
            metrics["amount_temperature"] = temperatures[1]
        state = SACState(actor, critic, self.follow(state.target, critic.model, clock), log_temperatures)
        return state, metrics, outputs.errors
