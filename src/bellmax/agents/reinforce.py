"""REINFORCE (Williams 1992)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from bellmax.agents.base import Collection, Metrics, RolloutAgent, entropy_of, stochastic_actor, stochastic_settings
from bellmax.agents.batches import Trajectories
from bellmax.agents.optimizers import Trainable
from bellmax.compute import trees
from bellmax.compute.keys import split
from bellmax.data.naming import stored_as
from bellmax.data.specs import EnvSpec
from bellmax.maths import returns
from bellmax.maths.returns import masked_mean
from bellmax.maths.schedules import Clock, Schedule
from bellmax.models.critics import SharedCritic, StateCritic, critic_beside, state_values
from bellmax.models.heads import Model, StochasticModel
from bellmax.settings import NonNegative
from bellmax.settings.schema import LossWeight, Repeats


@stored_as("actor", "baseline")
class ReinforceNetworks(NamedTuple):
    actor: StochasticModel
    baseline: StateCritic | SharedCritic | None


class REINFORCE(RolloutAgent):
    """The policy gradient on whole episodes: any action space.

    Ascends the mean over episodes of the sum of (return - baseline) * log-probability.
    """

    learning_rate: NonNegative | Schedule = Schedule(start=3e-3)
    episodes: Repeats = 8
    """The number of whole episodes in one update."""
    baseline: bool = True
    """Learns a state value to subtract from returns, and to bootstrap from at a time limit."""
    entropy_weight: LossWeight | Schedule = 0.0
    """The weight of the entropy bonus."""
    squash: bool = False
    """Brings bounded continuous actions into range with a tanh, rather than by clipping."""
    state_dependent_std: bool = False
    """Lets the network choose the standard deviation of each continuous action."""
    initial_log_std: float = 0.0
    """The initial log standard deviation of continuous actions, in units of half their range."""
    share_encoder: bool | None = None
    """Gives actor and critic one encoder and memory. None is on if the observation has an image or a set."""

    def collection(self, num_envs: int) -> Collection:
        return Collection(episodes=self.episodes)

    def init(self, spec: EnvSpec, key: PRNGKeyArray) -> Trainable[ReinforceNetworks]:
        keys = split(key)
        actor = stochastic_actor(self, spec, keys[0], initial_log_std=self.initial_log_std)
        baseline = critic_beside(actor, self.share_encoder, keys[1]) if self.baseline else None
        return self.trainable(ReinforceNetworks(actor, baseline))

    def settings_behind(self, model: Model) -> dict[str, Any]:
        return stochastic_settings(model)

    def model(self, state: Trainable[ReinforceNetworks]) -> StochasticModel:
        return state.model.actor

    def update(
        self, state: Trainable[ReinforceNetworks], trajectories: Trajectories, clock: Clock, key: PRNGKeyArray
    ) -> tuple[Trainable[ReinforceNetworks], Metrics]:
        state, metrics, norm = self.descend_and_measure(state, lambda new: self.loss(new, trajectories, clock), clock)
        return state, metrics | {"gradient_norm": norm}

    def loss(self, networks: ReinforceNetworks, trajectories: Trajectories, clock: Clock) -> tuple[Array, Metrics]:
        inputs = trajectories.inputs
        valid = trajectories.valid
        endings = (trajectories.last & valid).astype(jnp.float32)
        whole = returns.discounted_sums(endings, valid.astype(jnp.float32)) > 0  # an unfinished episode has no return
        features = networks.actor.trunk.features(inputs)
        baseline = networks.baseline
        values = state_values(baseline, inputs, features) if baseline else jnp.zeros(inputs.first.shape)
        fixed = jax.lax.stop_gradient(values)
        advantage = trajectories.advantages(fixed, decay=1.0)
        distribution = networks.actor.distribution(trees.rows(features, slice(-1)), trajectories.legal)
        entropy = entropy_of(distribution, trajectories.sample, self.entropy_weight)
        gain = advantage * distribution.log_prob(trajectories.sample) + clock.read(self.entropy_weight) * entropy
        # Dividing by the steps instead would give batches of short episodes more weight.
        policy_loss = -jnp.where(whole, gain, 0).sum() / jnp.maximum(endings.sum(), 1)
        metrics = {"policy_loss": policy_loss, "entropy": masked_mean(entropy, whole)}
        if baseline:
            metrics["value_loss"] = masked_mean((values[:-1] - fixed[:-1] - advantage) ** 2, whole)
            metrics |= returns.value_metrics(fixed[:-1], advantage, whole)
        return policy_loss + metrics.get("value_loss", 0), metrics
