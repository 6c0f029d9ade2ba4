"""Deterministic policy gradients: TD3 (Fujimoto et al. 2018) and its special case DDPG (Lillicrap et al. 2016)."""

from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from bellmax.agents.base import Metrics, OffPolicyActorCritic
from bellmax.agents.batches import Batch
from bellmax.agents.optimizers import Trainable
from bellmax.compute.keys import split
from bellmax.data.naming import stored_as
from bellmax.data.specs import EnvSpec
from bellmax.maths.schedules import Clock, Schedule
from bellmax.models.critics import ActionCritic, sharing
from bellmax.models.heads import DeterministicModel, Model
from bellmax.policies.function import Exploration
from bellmax.settings import NonNegative, Share
from bellmax.settings.schema import NOT_TRACED, Copies, Period


@stored_as("actor", "critic", "target_actor", "target_critic")
class TD3State(NamedTuple):
    actor: Trainable[DeterministicModel]
    critic: Trainable[ActionCritic]
    target_actor: DeterministicModel
    target_critic: ActionCritic


class TD3(OffPolicyActorCritic):
    """Twin delayed deterministic policy gradients: continuous actions.

    Moves each Q toward reward + discount * min Q'(s', a' + noise), and the action up the first Q.
    Noise is in units of half the action's range. Targets move after every update; the paper's `target_period` is 2.
    """

    noise: Literal["gaussian", "ornstein-uhlenbeck"] = "gaussian"
    noise_scale: NonNegative | Schedule = 0.1
    """The standard deviation of the exploration noise drawn at each step, in units of half the action's range."""
    noise_damping: Annotated[Share, NOT_TRACED] = 0.15
    """The fraction of the Ornstein-Uhlenbeck noise that decays at each step."""
    critics: Copies = 2
    """The number of critics. Targets take the lowest of their values."""
    policy_period: Period = 2
    """The number of updates of the critics for each update of the actor."""
    target_noise: NonNegative = 0.2
    """The standard deviation of the noise on target actions, which smooths the target over nearby actions."""
    target_noise_clip: NonNegative = 0.5
    """The largest magnitude of the noise on target actions."""
    share_encoder: bool = False
    """Gives the actor the critics' encoder, which only the critics' loss trains."""

    def objection(self, spec: EnvSpec) -> str | None:
        return "It needs continuous actions, and this action has discrete parts" if spec.layout.sizes else None

    def init(self, spec: EnvSpec, key: PRNGKeyArray) -> TD3State:
        keys = split(key)
        persistence = 0.0 if self.noise == "gaussian" else 1 - self.noise_damping
        actor = DeterministicModel(self.network, spec, keys[0], persistence=persistence)
        critic = ActionCritic(self.network, spec, keys[1], count=self.critics)
        actor = sharing(actor, critic, self.share_encoder)
        return TD3State(self.trainable(actor), self.trainable(critic), actor, critic)

    def settings_behind(self, model: Model) -> dict[str, Any]:
        if isinstance(model, DeterministicModel) and model.persistence:
            return {"noise": "ornstein-uhlenbeck", "noise_damping": round(1 - model.persistence, 12)}
        return {"noise": "gaussian"}

    def exploration(self, clock: Clock) -> Exploration:
        return Exploration(scale=clock.read(self.noise_scale))

    def update(self, state: TD3State, batch: Batch, clock: Clock, key: PRNGKeyArray) -> tuple[TD3State, Metrics, Array]:
        limit = self.target_noise_clip
        action = state.target_actor(batch.next_inputs)
        action += jnp.clip(self.target_noise * jax.random.normal(key, action.shape), -limit, limit)
        next_features = state.target_critic.trunk.features(batch.next_inputs)
        later = state.target_critic(next_features, state.target_actor.clip(action)).min(0)
        critic, outputs, norm = self.descend_and_measure(state.critic, lambda critic: critic.loss(batch, later), clock)

        def actor_loss(actor: DeterministicModel) -> tuple[Array, None]:
            action = sharing(actor, state.critic.model, self.share_encoder)(batch.inputs)
            return -batch.mean(state.critic.model(outputs.features, action)[0]), None

        actor = jax.lax.cond(
            (clock.updates + 1) % self.policy_period == 0,
            lambda: self.descend(state.actor, actor_loss, clock.branched(0))[0],
            lambda: state.actor,
        )
        actor = actor._replace(model=sharing(actor.model, critic.model, self.share_encoder))
        targets = self.follow((state.target_actor, state.target_critic), (actor.model, critic.model), clock)
        metrics = outputs.metrics(batch) | {"gradient_norm": norm}
        return TD3State(actor, critic, *targets), metrics, outputs.errors


class DDPG(TD3):
    """Deep deterministic policy gradients: continuous actions.

    It is TD3 with one critic, no delay and no smoothing.
    """

    noise: Literal["gaussian", "ornstein-uhlenbeck"] = "ornstein-uhlenbeck"
    critics: Copies = 1
    policy_period: Period = 1
    target_noise: NonNegative = 0.0
