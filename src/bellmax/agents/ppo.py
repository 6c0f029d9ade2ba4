"""Proximal policy optimization (Schulman et al. 2017)."""

from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from bellmax.agents.base import Metrics, entropy_of, is_fixed_at, moved, stochastic_actor, stochastic_settings
from bellmax.agents.batches import Trajectories
from bellmax.agents.on_policy import OnPolicyAgent
from bellmax.agents.optimizers import Trainable
from bellmax.compute.keys import split
from bellmax.data.naming import stored_as
from bellmax.data.specs import EnvSpec
from bellmax.maths import returns
from bellmax.maths.returns import masked_mean
from bellmax.maths.schedules import Clock, Schedule
from bellmax.models.critics import SharedCritic, StateCritic, critic_beside, state_values
from bellmax.models.heads import Model, StochasticModel
from bellmax.networks.trunk import Inputs
from bellmax.settings import NonNegative, Positive, Range, Share
from bellmax.settings.schema import LossWeight

GAE_LAMBDA = 0.95


@stored_as("actor", "critic")
class PPONetworks(NamedTuple):
    actor: StochasticModel
    critic: StateCritic | SharedCritic

    def values(self, inputs: Inputs) -> Float[Array, "T B"]:
        return state_values(self.critic, inputs, self.actor.trunk.features(inputs))


@stored_as("networks", "kl_weight", "magnet")
class PPOState(NamedTuple):
    networks: Trainable[PPONetworks]
    kl_weight: Float[Array, ""]
    magnet: StochasticModel | None = None


class ValueEstimates(NamedTuple):
    value: Float[Array, "T B"]
    advantage: Float[Array, "T B"]


class PPO(OnPolicyAgent):
    """Proximal policy optimization: any action space.

    Maximizes min(ratio * A, clip(ratio, 1 - clip, 1 + clip) * A) - kl_weight * KL(old, new).
    """

    gae_lambda: Share | None = None
    """GAE's lambda, from 0 (one step) to 1 (whole returns). None is 0.95, or less if fit_gamma finds short episodes."""
    clip: Positive | Schedule | None = 0.2
    """How far the ratio of new to old probability may move from 1 before the objective is clipped."""
    min_ratio: Annotated[float, Range("a number between 0 and 1", lambda value: 0 < value < 1)] | None = 0.6
    """Below this probability ratio, an action that was not clearly bad is pulled back up. With clipping alone, the
    gradients of other states can push it down without limit, and undo a task that is solved."""
    value_clip: Positive | None = None
    """How far a value may move in one round before its loss is clipped."""
    value_weight: NonNegative = 0.5
    """The weight of the squared value error in the loss."""
    entropy_weight: LossWeight | Schedule = 0.0
    """The weight of the entropy bonus."""
    initial_kl_weight: LossWeight = 0.0
    """The initial weight of the KL penalty, which then adapts to reach `kl_target`. 0 turns the penalty off."""
    kl_target: Positive = 0.01
    """The KL divergence of one round that the penalty aims for."""
    magnet_weight: LossWeight | Schedule = 0.0
    """The weight of KL(new, magnet), where the magnet is a slow copy of the policy (Sokota et al. 2023)."""
    magnet_rate: Share = 0.1
    """The fraction of the way that the magnet moves toward the policy after each round."""
    max_kl: Positive | None = None
    """Ends a round of learning once a batch's KL divergence exceeds this."""
    normalize_advantages: bool = True
    """Normalizes the advantages of each batch to a mean of 0 and a standard deviation of 1."""
    min_advantage_scale: NonNegative = 0.1
    """The smallest divisor of advantages, in units of normalized reward. Once every episode has the same return,
    advantages are only the critic's error, which must not be scaled up."""
    squash: bool = False
    """Brings bounded continuous actions into range with a tanh, rather than by clipping."""
    state_dependent_std: bool = False
    """Lets the network choose the standard deviation of each continuous action."""
    initial_log_std: float = -0.7
    """The initial log standard deviation of continuous actions, in units of half their range."""
    share_encoder: bool | None = None
    """Gives actor and critic one encoder and memory. None is on if the observation has an image or a set."""

    def init(self, spec: EnvSpec, key: PRNGKeyArray) -> PPOState:
        keys = split(key)
        actor = stochastic_actor(self, spec, keys[0], initial_log_std=self.initial_log_std)
        critic = critic_beside(actor, self.share_encoder, keys[1])
        magnet = None if is_fixed_at(self.magnet_weight, 0) else actor
        return PPOState(self.trainable(PPONetworks(actor, critic)), jnp.float32(self.initial_kl_weight), magnet)

    def settings_behind(self, model: Model) -> dict[str, Any]:
        return stochastic_settings(model)

    def model(self, state: PPOState) -> StochasticModel:
        return state.networks.model.actor

    def update(
        self, state: PPOState, trajectories: Trajectories, clock: Clock, key: PRNGKeyArray
    ) -> tuple[PPOState, Metrics]:
        values = state.networks.model.values(trajectories.inputs)
        estimates = ValueEstimates(values[:-1], trajectories.advantages(values, self._decay(trajectories)))

        def loss(networks: PPONetworks, batch: Trajectories, estimates: ValueEstimates) -> tuple[Array, Metrics]:
            return self.loss(networks, state, batch, estimates, clock)

        within_kl = None if self.max_kl is None else lambda metrics: metrics["kl"] <= self.max_kl
        networks, passes = self.descend_while(within_kl, state.networks, loss, trajectories, estimates, clock, key)
        metrics = passes.metrics() | returns.value_metrics(*estimates, trajectories.valid)
        kl_weight = state.kl_weight
        if self._penalizes:
            tried = passes.tried
            last_epoch = tried & (jnp.arange(len(tried)) >= tried.sum() - len(tried) // self.epochs)
            kl = masked_mean(passes.history["kl"], last_epoch)
            factor = jnp.where(kl > 1.5 * self.kl_target, 2, jnp.where(kl < self.kl_target / 1.5, 0.5, 1))
            kl_weight = metrics["kl_weight"] = jnp.clip(kl_weight * factor, 1e-4, 1e4)
        magnet = None if state.magnet is None else moved(state.magnet, networks.model.actor, self.magnet_rate)
        return PPOState(networks, kl_weight, magnet), metrics

    @property
    def _penalizes(self) -> bool:
        return not is_fixed_at(self.initial_kl_weight, 0)

    def _decay(self, trajectories: Trajectories) -> float | Array:
        if self.gae_lambda is not None:
            return self.gae_lambda
        return GAE_LAMBDA if trajectories.trace_decay is None else jnp.minimum(trajectories.trace_decay, GAE_LAMBDA)

    def loss(
        self, networks: PPONetworks, old: PPOState, batch: Trajectories, estimates: ValueEstimates, clock: Clock
    ) -> tuple[Array, Metrics]:
        valid = batch.valid
        features = networks.actor.trunk.features(batch.inputs)
        distribution = networks.actor.distribution(features, batch.legal)
        advantage = estimates.advantage
        if self.normalize_advantages:
            advantage = advantage - masked_mean(advantage, valid)
            least = self.min_advantage_scale if self.normalize_rewards else 0
            advantage = advantage / jnp.maximum(jnp.sqrt(masked_mean(advantage**2, valid)) + 1e-8, least)
        log_ratio = jnp.where(valid, distribution.log_prob(batch.sample) - batch.log_prob, 0)
        ratio = clipped = jnp.exp(jnp.minimum(log_ratio, 20))
        if self.clip is not None:
            clipped = jnp.clip(ratio, 1 - clock.read(self.clip), 1 + clock.read(self.clip))

        value = state_values(networks.critic, batch.inputs, features)
        target = estimates.value + estimates.advantage
        value_error = (value - target) ** 2
        if self.value_clip is not None:
            near = estimates.value + jnp.clip(value - estimates.value, -self.value_clip, self.value_clip)
            value_error = jnp.maximum(value_error, (near - target) ** 2)

        # The penalty needs the exact divergence. Otherwise an unbiased estimate saves a forward pass.
        kl = self.model(old)(batch.inputs, batch.legal).kl(distribution) if self._penalizes else ratio - 1 - log_ratio
        terms = {
            "policy_loss": -jnp.minimum(ratio * advantage, clipped * advantage),
            "value_loss": value_error,
            "entropy": entropy_of(distribution, batch.sample, self.entropy_weight),
            "kl": kl,
            "clip_share": (ratio != clipped).astype(jnp.float32),
        }
        metrics = {name: masked_mean(term, valid) for name, term in terms.items()}
        loss = metrics["policy_loss"] + self.value_weight * metrics["value_loss"]
        if self.min_ratio is not None:
            fall = jnp.maximum(jnp.log(self.min_ratio) - log_ratio, 0)
            loss += masked_mean(jnp.clip(advantage + 1, 0, 1) * fall, valid)
        if not is_fixed_at(self.entropy_weight, 0):
            loss -= clock.read(self.entropy_weight) * metrics["entropy"]
        if self._penalizes:
            loss += old.kl_weight * metrics["kl"]
        if old.magnet is not None:
            metrics["magnet_kl"] = masked_mean(distribution.kl(old.magnet(batch.inputs, batch.legal)), valid)
            loss += clock.read(self.magnet_weight) * metrics["magnet_kl"]
        return loss, metrics
