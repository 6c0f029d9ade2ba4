"""Contextual bandits with linear rewards: LinUCB (Li et al. 2010) and Thompson sampling (Agrawal and Goyal 2013)."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from bellmax.agents.base import OPTIMIZER_SETTINGS, RETURN_SETTINGS, Collection, Metrics, RolloutAgent
from bellmax.agents.batches import Trajectories
from bellmax.data.fields import WEIGHT
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.maths.distributions import ILLEGAL
from bellmax.maths.returns import masked_mean
from bellmax.maths.schedules import Clock, Schedule
from bellmax.models.heads import Model
from bellmax.models.linear import LinearModel
from bellmax.networks.config import Network
from bellmax.policies.function import Exploration
from bellmax.settings import NonNegative, Positive
from bellmax.settings.schema import Period, Rows

MAX_ARMS = 4096
FADES = 8
"""How often old rows are discounted in each window. That is costly, so in between new rows gain weight instead."""
# Nothing descends a gradient or looks ahead, and the model standardizes for itself.
MEANINGLESS = (*OPTIMIZER_SETTINGS, *RETURN_SETTINGS, "normalize_observations", "novelty_bonus")


class LinearBandit(RolloutAgent, without=MEANINGLESS):
    exploration_scale: NonNegative | Schedule = 1.0
    """How many standard deviations exploration adds to each arm's estimated reward."""
    ridge: Positive = 1.0
    """The ridge penalty, which is the precision of the prior on each weight."""
    standardize: bool = True
    """Standardizes the features, the rewards and their noise, so that `ridge` and `exploration_scale` have no units."""
    window: Period | None = None
    """Forgets old steps, for rewards that drift over time. A step that is this many steps old has the weight 1 / e."""
    rollout_steps: Rows = 2
    """The number of steps in each environment between rounds of learning."""

    fit_gamma = normalize_observations = normalize_rewards = needs_own_rollouts = False
    default_network = Network(hidden=(), activation="relu")
    default_num_envs = 1
    encoder_rates = {}  # noqa: RUF012
    listed_under = "as a bandit "
    sampled: ClassVar[bool]

    def __post_init__(self) -> None:
        super().__post_init__()
        if unused := [name for name in ("hidden", "memory", "torso", "head") if getattr(self.network, name)]:
            raise BellmaxError(
                f"{type(self).__name__} is linear in fixed features, so it has no network.{unused[0]}. "
                "NeuralBandit explores in the same way on features that it learns."
            )

    @property
    def needs_raw_features(self) -> bool:
        return self.standardize

    def collection(self, num_envs: int) -> Collection:
        return Collection(length=self.rollout_steps)

    def objection(self, spec: EnvSpec) -> str | None:
        if any(each.links for each in spec.sets) or set(spec.rows) - {part.among for part in spec.options.parts}:
            return "It is linear in fixed features, so its only set can be its arms, without links"
        return needs_one_choice(spec, MAX_ARMS)

    def init(self, spec: EnvSpec, key: PRNGKeyArray) -> LinearModel:
        return LinearModel(
            self.network, spec, key, sampled=self.sampled, standardized=self.standardize, ridge=self.ridge
        )

    def settings_behind(self, model: Model) -> dict[str, Any]:
        return {"standardize": model.standardized} if isinstance(model, LinearModel) else {}

    def model(self, state: LinearModel) -> LinearModel:
        return state

    def exploration(self, clock: Clock) -> Exploration:
        return Exploration(scale=clock.read(self.exploration_scale))

    def update(
        self, state: LinearModel, trajectories: Trajectories, clock: Clock, key: PRNGKeyArray
    ) -> tuple[LinearModel, Metrics]:
        reward, _, valid = (part.ravel() for part in trajectories.transitions)
        features = state.trunk.features(trajectories.inputs)
        features = jax.tree.map(lambda array: array[:-1].reshape(len(valid), *array.shape[2:]), features)
        legal = jax.tree.map(lambda array: array.reshape(len(valid), -1), trajectories.legal)
        values = state.option_values(features, legal)[:, 0]
        gains = (values.max(-1) - jax.vmap(masked_mean)(values, values > ILLEGAL / 2)) / self.reward_scale
        weight = valid * trajectories.fields.get(WEIGHT, jnp.ones(())).ravel()
        if self.window is not None:
            period = max(self.window // FADES, 1)
            since_fade = (clock.words[0] % period).astype(jnp.int32) + jnp.cumsum(valid)
            faded_steps = since_fade[-1] // period * period
            state = state.faded(jnp.exp(-faded_steps / self.window), self.ridge)
            weight *= jnp.exp((since_fade - faded_steps) / self.window)
        state, errors = state.fitted(features, trajectories.sample.discrete.ravel(), reward, weight, self.ridge)
        return state, {"value_loss": masked_mean(errors**2, valid), "expected_gain": masked_mean(gains, valid)}


def needs_one_choice(spec: EnvSpec, most: int) -> str | None:
    """Objects unless the action is one choice. Arms that are rows of a set share weights, and so have no limit."""
    layout = spec.layout
    is_one_choice = (
        len(layout.sizes) == 1 and not layout.amounts and (spec.options.among_sets or layout.choices <= most)
    )
    return None if is_one_choice else f"It needs an action that is one choice among at most {most:,}"


class LinUCB(LinearBandit):
    """A contextual bandit that takes the arm of the highest upper confidence bound: one choice."""

    sampled = False


class LinearThompson(LinearBandit):
    """A contextual bandit that takes the best arm under a draw from its posterior: one choice."""

    exploration_scale: NonNegative | Schedule = 0.25

    sampled = True
