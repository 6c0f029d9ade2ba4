"""What is measured of experience as it arrives, by a learner, by a replay server, or from a dataset."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from bellmax.agents.base import Agent
from bellmax.agents.batches import transitions_of
from bellmax.compute.precision import in_32_bits
from bellmax.data.checks import REWARD
from bellmax.data.experience import Rollout
from bellmax.data.fields import WEIGHT
from bellmax.data.naming import stored_as
from bellmax.data.spaces import ArraySpec
from bellmax.maths import returns
from bellmax.maths.moments import Moments, Normalizer
from bellmax.networks.preprocessor import Normalizers, Preprocessor, normalizers_for
from bellmax.networks.rules import ModelSpec
from bellmax.settings import Count, Positive, Settings, Share


class Horizon(Settings):
    """The constants of the rule that fits the discount to the length of the episodes. Files store them.

    Values that look far past a time limit hold mostly the noise of a future that never comes, which hides the
    difference between two actions. The rule is that of Hansen et al. (2024), kept to tasks where it cannot hide a goal.
    """

    share: Positive = 0.2
    """The horizon, 1 / (1 - gamma), as a fraction of an episode's length."""
    shortest: Positive = 20.0
    trace_share: Positive = 0.1
    """The fraction of an episode's length over which advantages sum real rewards before they rely on a value."""
    shortest_trace: Positive = 5.0
    density: Share = 0.5
    """The least share of steps whose reward differs from the one before. Rarer rewards may need all of gamma."""
    episodes: Count = 100
    """The number of episodes after which their length is taken as known, and counting stops."""


@stored_as("steps", "changes", "truncations", "ruled_out")
class Tally(NamedTuple):
    steps: Float[Array, ""]
    changes: Float[Array, ""]
    """The number of steps whose reward differs from the one before."""
    truncations: Float[Array, ""]
    ruled_out: Bool[Array, ""]
    """Whether fitting is ruled out: by the settings, by a termination, or by a step with a discount of its own."""

    def updated(self, rollout: Rollout, horizon: Horizon) -> "Tally":
        steps = rollout.steps
        counted = rollout.valid & (self.truncations < horizon.episodes)
        return Tally(
            self.steps + counted.sum(),
            self.changes + (counted & ~steps.first[:-1] & (steps.reward[1:] != steps.reward[:-1])).sum(),
            self.truncations + (counted & steps.truncated[1:]).sum(),
            self.ruled_out | (rollout.valid & (steps.terminated[1:] | (steps[1:].discount != 1))).any(),
        )

    def decay(self, horizon: Horizon, share: float, shortest: float, most: float) -> Float[Array, ""]:
        """Returns 1 - 1 / (share * length) if only time limits end episodes and rewards are dense, or else `most`."""
        length = self.steps / jnp.maximum(self.truncations, 1)
        fitted = 1 - 1 / jnp.maximum(share * length, shortest)
        applies = (self.truncations > 0) & ~self.ruled_out & (self.changes > horizon.density * self.steps)
        return jnp.where(applies, jnp.minimum(fitted, most), most)


REWARD_NORMALIZER = Normalizer(limit=returns.NORMALIZED_LIMIT)
HORIZON = Horizon()
RETURN = dataclasses.replace(REWARD, name="the sum of rewards")
RUNNING_RETURNS = 64
SENTINEL = 9.9e29
"""No quantity is this large in any units. Such a value stands for "none" or "never", and would drown all others."""


class Normalization(Settings):
    """The constants of all normalizers. Files store them."""

    observation: Normalizers
    reward: Normalizer | None
    horizon: Horizon

    @classmethod
    def chosen_for(cls, agent: Agent, spec: ModelSpec) -> "Normalization":
        def is_scaled(path: str) -> bool:
            return agent.normalize_observations and path not in agent.pretrained_paths

        return cls(
            observation=normalizers_for(spec, agent.network, is_scaled),
            reward=REWARD_NORMALIZER if agent.normalize_rewards else None,
            horizon=HORIZON,
        )


@stored_as("running_returns", "tally", "log_weights", preprocessor="observation", return_moments="returns")
class Statistics(eqx.Module):
    reward_normalizer: Normalizer | None = eqx.field(static=True)
    horizon: Horizon = eqx.field(static=True)
    preprocessor: Preprocessor
    return_moments: Moments
    running_returns: Float[Array, " RUNNING_RETURNS"]
    """The discounted return under way in each column. It only feeds a statistic, so columns may share one."""
    tally: Tally
    log_weights: Float[Array, "actions 2"] | None = None
    """Each action has a row, which holds the number of logged decisions that took it and the sum of their weights."""

    @classmethod
    def fresh(cls, agent: Agent, spec: ModelSpec, normalization: Normalization) -> "Statistics":
        preprocessor = Preprocessor.fresh(spec, agent.network.frames, normalization.observation)
        running = jnp.zeros(RUNNING_RETURNS if normalization.reward else 0)
        moments = Moments.empty((), normalization.reward)
        fit_gamma: Any = agent.fit_gamma  # It may be traced.
        tally = Tally(jnp.zeros(()), jnp.zeros(()), jnp.zeros(()), ruled_out=jnp.logical_not(fit_gamma))
        log_weights = jnp.zeros((spec.layout.choices, 2)) if spec.is_logged else None
        return cls(normalization.reward, normalization.horizon, preprocessor, moments, running, tally, log_weights)

    @in_32_bits
    def updated(self, agent: Agent, rollout: Rollout) -> "Statistics":
        tally = self.tally.updated(rollout, self.horizon)
        statistics = dataclasses.replace(self, preprocessor=self.preprocessor.updated(rollout), tally=tally)
        if self.log_weights is not None:
            added = jnp.stack([rollout.valid, rollout.valid * rollout.fields[WEIGHT]], -1)
            sums = jnp.asarray(self.log_weights).at[_action_index(rollout, len(self.log_weights))].add(added)
            statistics = dataclasses.replace(statistics, log_weights=sums)
        if self.reward_normalizer is None:
            return statistics
        gamma = statistics.gamma(agent)
        reward, _, valid = transitions_of(rollout, gamma, 1.0, agent.reward_clip)
        decay = gamma * valid * rollout.steps[1:].discount
        reward = reward.at[0].add(decay[0] * jnp.resize(self.running_returns, reward.shape[1:]))
        sums = returns.discounted_sums(reward, decay, reverse=False)
        running = jnp.resize(sums[-1], self.running_returns.shape)
        moments = self.return_moments.updated(sums, valid)
        return dataclasses.replace(statistics, return_moments=moments, running_returns=running)

    def balanced(self, windows: Rollout) -> Rollout:
        """Scales a log's weights to a mean of 1 for each action, so that the favoured ones are learned as quickly."""
        if self.log_weights is None:
            return windows
        rows, total = jnp.unstack(self.log_weights[_action_index(windows, len(self.log_weights))], axis=-1)
        weights = windows.steps.fields[WEIGHT].at[1:].multiply(rows / jnp.where(total > 0, total, 1))
        steps = dataclasses.replace(windows.steps, fields=windows.steps.fields | {WEIGHT: weights})
        return dataclasses.replace(windows, steps=steps)

    def gamma(self, agent: Agent) -> Float[Array, ""]:
        return self.tally.decay(self.horizon, self.horizon.share, self.horizon.shortest, most=agent.gamma)

    @property
    def trace_decay(self) -> Float[Array, ""]:
        return self.tally.decay(self.horizon, self.horizon.trace_share, self.horizon.shortest_trace, most=1.0)

    def reward_unit(self, agent: Agent) -> Float[Array, ""] | None:
        """Returns the environment's reward that learning sees as 1, if that is measured."""
        if self.reward_normalizer is None:
            return None
        return self.return_moments.magnitude(self.reward_normalizer) / agent.reward_scale

    def with_reward_unit(self, agent: Agent, unit: Float[Array, ""]) -> "Statistics":
        """Returns the statistics as if one return had been seen that gives this reward unit."""
        if self.reward_normalizer is None or self.reward_normalizer.limit is None:
            return self
        largest = unit * agent.reward_scale * self.reward_normalizer.limit
        return dataclasses.replace(self, return_moments=self.return_moments.updated(largest[None], largest[None] > 0))

    def transitions(self, agent: Agent, rollout: Rollout) -> returns.Transitions:
        """Returns a rollout's transitions, with the rewards and discounts that learning sees."""
        size = 1.0 if self.reward_normalizer is None else self.return_moments.magnitude(self.reward_normalizer)
        return transitions_of(rollout, self.gamma(agent), agent.reward_scale / size, agent.reward_clip)

    def extremes(self) -> list[tuple[ArraySpec, Float[Array, "2 numbers"]]]:
        """Returns the spec and the two ends of each range that is measured."""
        leaves = [*self.preprocessor.space.leaves, RETURN]
        return [
            (leaf, jnp.stack([each.low.ravel(), each.high.ravel()]))
            for leaf, each in zip(leaves, [*self.preprocessor.moments, self.return_moments], strict=True)
            if each and each.low is not None and each.high is not None
        ]


def _action_index(rollout: Rollout, count: int) -> Array:
    """A log's action is one choice, whose options may start at any number."""
    index: Array = jax.tree.leaves(rollout.action)[0].reshape(rollout.valid.shape).astype(jnp.int32) % count
    return index
