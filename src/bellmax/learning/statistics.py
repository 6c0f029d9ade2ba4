"""What is measured of experience as it arrives, by a learner, by a replay server, or from a dataset."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from bellmax.agents.base import Agent
from bellmax.agents.batches import transitions_of
from bellmax.compute import trees
from bellmax.compute.precision import in_32_bits
from bellmax.data.experience import Rollout
from bellmax.data.naming import stored_as
from bellmax.data.specs import EnvSpec
from bellmax.maths import returns
from bellmax.maths.moments import Moments, Normalizer
from bellmax.networks.preprocessor import Normalizers, Preprocessor, normalizers_for
from bellmax.settings import Settings

REWARD_NORMALIZER = Normalizer(epsilon=1e-12)
RUNNING_RETURNS = 64


class Normalization(Settings):
    """The constants of all that is normalized. Files state them."""

    observation: Normalizers
    reward: Normalizer | None

    @classmethod
    def chosen_for(cls, agent: Agent, spec: EnvSpec) -> "Normalization":
        observation = normalizers_for(spec.observation, agent.normalize_observations)
        return cls(observation=observation, reward=REWARD_NORMALIZER if agent.normalize_rewards else None)


class RewardSettings(NamedTuple):
    gamma: float
    scale: float
    clip: float | None


@stored_as("running_returns", preprocessor="observation", return_moments="returns")
class Statistics(eqx.Module):
    rewards: RewardSettings = eqx.field(static=True)
    reward_normalizer: Normalizer | None = eqx.field(static=True)
    preprocessor: Preprocessor
    return_moments: Moments
    running_returns: Float[Array, " RUNNING_RETURNS"]
    """The discounted return under way in each column. It only feeds a statistic, so columns may share one."""

    @classmethod
    def fresh(cls, agent: Agent, spec: EnvSpec, normalization: Normalization) -> "Statistics":
        preprocessor = Preprocessor.fresh(spec.observation, agent.network.frames, normalization.observation)
        running = jnp.zeros(RUNNING_RETURNS if normalization.reward else 0)
        rewards = RewardSettings(agent.gamma, agent.reward_scale, agent.reward_clip)
        return cls(rewards, normalization.reward, preprocessor, Moments.empty(()), running)

    @in_32_bits
    def updated(self, rollout: Rollout) -> "Statistics":
        observations = trees.rows(rollout.steps.observation, slice(-1))
        statistics = dataclasses.replace(self, preprocessor=self.preprocessor.updated(observations, rollout.valid))
        if self.reward_normalizer is None:
            return statistics
        reward, _, valid = transitions_of(rollout, self.rewards.gamma, 1.0, self.rewards.clip)
        decay = self.rewards.gamma * valid
        reward = reward.at[0].add(decay[0] * jnp.resize(self.running_returns, reward.shape[1:]))
        sums = returns.discounted_sums(reward, decay, reverse=False)
        running = jnp.resize(sums[-1], self.running_returns.shape)
        moments = self.return_moments.updated(sums, valid)
        return dataclasses.replace(statistics, return_moments=moments, running_returns=running)

    def transitions(self, rollout: Rollout) -> returns.Transitions:
        """With the rewards that learning sees."""
        size = 1.0 if self.reward_normalizer is None else self.return_moments.magnitude(self.reward_normalizer)
        return transitions_of(rollout, self.rewards.gamma, self.rewards.scale / size, self.rewards.clip)
