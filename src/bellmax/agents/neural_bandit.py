"""A contextual bandit whose rewards a network learns from replay."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from bellmax.agents.bandits import needs_one_choice
from bellmax.agents.base import Metrics, OffPolicyAgent
from bellmax.agents.batches import Batch
from bellmax.agents.optimizers import Trainable
from bellmax.compute import trees
from bellmax.data.naming import stored_as
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.maths.returns import masked_mean
from bellmax.maths.schedules import Clock, Schedule, float_count
from bellmax.models.linear import NeuralLinearModel
from bellmax.models.values import QModel
from bellmax.networks.config import Network
from bellmax.policies.function import Exploration
from bellmax.settings import Natural, NonNegative, Positive, Share
from bellmax.settings.schema import Period

MAX_ARMS = 256
"""The number of arms is limited because each has a covariance matrix of its own."""
GRAM_RATE = 0.02
WHITENING_PERIOD = 16
ABOUT_THE_FUTURE = ("gamma", "fit_gamma", "n_step", "target_rate", "target_period", "novelty_bonus")


@stored_as("online", "gram")
class NeuralBanditState(NamedTuple):
    online: Trainable[QModel]
    gram: Float[Array, "arms F F"] | None
    """The mean of x x' over replay, for the last layer x where the arm was taken. It follows the network."""


class NeuralBandit(OffPolicyAgent, without=ABOUT_THE_FUTURE):
    """A contextual bandit with a network: discrete actions.

    It explores by the uncertainty of its last layer, unless it is given an `epsilon` or a `temperature`.
    """

    learning_rate: NonNegative | Schedule = 2e-3
    normalize_rewards: bool | None = None
    warmup_steps: Natural = 100
    uncertainty: Literal["thompson", "ucb"] = "thompson"
    """Explores by drawing each arm's reward from its posterior, or by taking its upper confidence bound."""
    exploration_scale: NonNegative | Schedule = 1.0
    """How many standard deviations exploration adds to each arm's estimated reward."""
    ridge: Positive = 1.0
    """The ridge penalty, which is the precision of the prior on each weight of the last layer."""
    epsilon: Share | Schedule | None = None
    """The probability of a uniformly random legal action."""
    temperature: Positive | Schedule | None = None
    """Explores by a softmax over rewards at this temperature."""
    window: Period | None = None
    """The number of recent steps to learn from, for rewards that drift. It sets the default capacity of replay."""

    gamma = 0.0
    fit_gamma = False
    listed_under = "as a bandit "
    default_network = Network(hidden=(64, 64), activation="relu", layer_norm=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epsilon is not None and self.temperature is not None:
            raise BellmaxError("NeuralBandit explores by epsilon or at a temperature, but has both.")

    @property
    def default_capacity(self) -> int | None:
        return self.window and 2 * self.window  # A step is an episode, of two rows.

    @property
    def _is_uncertain(self) -> bool:
        return self.epsilon is None and self.temperature is None

    def objection(self, spec: EnvSpec) -> str | None:
        if spec.layout.amounts:
            return "It needs discrete actions, and this action has continuous parts"
        objection = needs_one_choice(spec, MAX_ARMS) if self._is_uncertain else None
        return objection and f"{objection}, unless it is given an epsilon or a temperature"

    def settings_behind(self, model: Any) -> dict[str, Any]:
        return {"uncertainty": "thompson" if model.sampled else "ucb"} if isinstance(model, NeuralLinearModel) else {}

    def init(self, spec: EnvSpec, key: PRNGKeyArray) -> NeuralBanditState:
        if not self._is_uncertain:
            return NeuralBanditState(self.trainable(QModel(self.network, spec, key, dueling=True)), None)
        model = NeuralLinearModel(self.network, spec, key, sampled=self.uncertainty == "thompson")
        return NeuralBanditState(self.trainable(model), jnp.zeros_like(model.whitener))

    def model(self, state: NeuralBanditState) -> QModel:
        return state.online.model

    def counts_on_reward_units(self) -> bool:
        return super().counts_on_reward_units() or self.temperature is not None

    def exploration(self, clock: Clock) -> Exploration:
        if self.epsilon is not None:
            return Exploration(epsilon=clock.read(self.epsilon))
        return Exploration(scale=clock.read(self.exploration_scale if self.temperature is None else self.temperature))

    def update(
        self, state: NeuralBanditState, batch: Batch, clock: Clock, key: PRNGKeyArray
    ) -> tuple[NeuralBanditState, Metrics, Array]:
        def loss(model: QModel) -> tuple[Array, tuple[Metrics, Array, Array | None]]:
            features = model.trunk.features(batch.inputs)
            predicted = model.values(features, batch.legal).of(batch.action.discrete)
            errors = batch.reward - predicted
            metrics = {"value_loss": batch.mean(errors**2), "value": masked_mean(predicted, batch.valid)}
            layer = model.last_layer(features) if isinstance(model, NeuralLinearModel) else None
            return metrics["value_loss"], (metrics, errors, layer)

        online, (metrics, errors, layer), norm = self.descend_and_measure(state.online, loss, clock)
        state = state._replace(online=online)
        if layer is not None:
            state = self._with_uncertainty(state, layer, batch, clock)
        return state, metrics | {"gradient_norm": norm}, errors

    def _with_uncertainty(
        self, state: NeuralBanditState, layer: Float[Array, "L N rows F"], batch: Batch, clock: Clock
    ) -> NeuralBanditState:
        model: Any = state.online.model
        assert state.gram is not None
        arm = batch.action.discrete
        taken = jnp.take_along_axis(layer, (arm if model.scorers else 0 * arm)[..., None], -2)[..., 0, :]
        own = jax.nn.one_hot(0 * arm[..., 0] if model.scorers else arm[..., 0], len(state.gram))
        shares = own * (batch.valid * batch.weights / jnp.maximum((batch.valid * batch.weights).sum(), 1e-9))[..., None]
        rate = jnp.maximum(GRAM_RATE, 1 / (clock.updates + 1.0))
        gram = state.gram + rate * (jnp.einsum("lnk,lni,lnj->kij", shares, taken, taken) - state.gram)

        def whitener() -> Array:
            steps = jnp.minimum(float_count(clock.words), self.window or jnp.inf)
            identity = jnp.broadcast_to(jnp.eye(gram.shape[-1]), gram.shape)
            rounding = 1e-5 * jnp.trace(gram, axis1=1, axis2=2)[:, None, None]  # keeps it definite in 32 bits
            root = jnp.linalg.cholesky(steps * gram + jnp.maximum(self.ridge, steps * rounding) * identity)
            return jax.scipy.linalg.solve_triangular(root, identity, lower=True)

        fresh = jax.lax.cond(clock.updates % WHITENING_PERIOD == 0, whitener, lambda: model.whitener)
        return NeuralBanditState(state.online._replace(model=trees.replaced(model, whitener=fresh)), gram)
