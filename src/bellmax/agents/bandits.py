"""Contextual bandits with linear rewards: LinUCB (Li et al. 2010) and Thompson sampling (Agrawal and Goyal 2013)."""

from typing import Any, ClassVar

from jaxtyping import PRNGKeyArray

from bellmax.agents.base import RETURN_SETTINGS, Collection, Metrics, RolloutAgent
from bellmax.agents.batches import Trajectories
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.maths.returns import masked_mean
from bellmax.maths.schedules import Clock, Schedule
from bellmax.networks.config import Network
from bellmax.policies.function import Exploration
from bellmax.policies.linear import LinearModel
from bellmax.policies.models import Model
from bellmax.settings import NonNegative, Positive
from bellmax.settings.limits import Rows

MAX_ARMS = 4096
# Nothing descends a gradient or looks ahead, and the model standardizes for itself.
MEANINGLESS = (
    "learning_rate",
    "optimizer",
    "encoder_rates",
    "max_grad_norm",
    "normalize_observations",
    *RETURN_SETTINGS,
)


class LinearBandit(RolloutAgent, without=MEANINGLESS):
    exploration_scale: NonNegative | Schedule = 1.0
    """How many deviations of an arm's estimate exploring adds to it."""
    ridge: Positive = 1.0
    """The precision of the prior on each weight."""
    standardize: bool = True
    """Measures features and rewards in their own deviations, and so `ridge` and `exploration_scale` too."""
    rollout_steps: Rows = 2
    """Steps in each environment between rounds of learning."""

    fit_gamma = normalize_observations = normalize_rewards = needs_own_rollouts = False
    default_network = Network(hidden=(), activation="relu")
    default_num_envs = 1
    encoder_rates = {}  # noqa: RUF012
    sampled: ClassVar[bool]

    def __post_init__(self) -> None:
        super().__post_init__()
        if unused := [name for name in ("hidden", "memory", "torso", "head") if getattr(self.network, name)]:
            raise BellmaxError(f"{type(self).__name__} is linear in fixed features, so it has no network.{unused[0]}.")

    def collection(self, num_envs: int) -> Collection:
        return Collection(length=self.rollout_steps)

    def objection(self, spec: EnvSpec) -> str | None:
        if spec.sets:
            return "It is linear in fixed features, and a set has none"
        is_one_choice = len(spec.layout.sizes) == 1 and not spec.layout.amounts and spec.layout.choices <= MAX_ARMS
        return None if is_one_choice else f"It needs an action that is one choice among at most {MAX_ARMS:,}"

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
        features = state.trunk(trajectories.inputs)[:-1].reshape(len(valid), -1)
        arm = trajectories.sample.discrete.ravel()
        state, errors = state.fitted(features, arm, reward, valid, self.ridge)
        return state, {"value_loss": masked_mean(errors**2, valid)}


class LinUCB(LinearBandit):
    """A contextual bandit that takes the arm of the highest upper confidence bound: one choice."""

    sampled = False


class LinearThompson(LinearBandit):
    """A contextual bandit that takes the best arm under a draw from its posterior: one choice."""

    exploration_scale: NonNegative | Schedule = 0.25

    sampled = True
