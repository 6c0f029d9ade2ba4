"""Deep Q-learning (Mnih et al. 2015), and what it shares with its distributional form."""

import abc
from typing import Annotated, Any, Literal, NamedTuple

import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bellmax.agents.base import Lookahead, Metrics, OffPolicyAgent, Rate, TargetRate
from bellmax.agents.batches import Batch
from bellmax.agents.optimizers import Trainable
from bellmax.data.naming import stored_as
from bellmax.data.specs import EnvSpec
from bellmax.maths.returns import masked_mean
from bellmax.maths.schedules import Clock, Schedule
from bellmax.models.heads import Model
from bellmax.models.values import QModel, too_large_for_joint_head
from bellmax.networks.config import Network
from bellmax.policies.function import Exploration
from bellmax.settings import NonNegative, Positive, Share
from bellmax.settings.schema import Period, Traced


@stored_as("online", "target")
class QLearnerState(NamedTuple):
    online: Trainable[QModel]
    target: QModel


class QLearner(OffPolicyAgent):
    learning_rate: NonNegative | Schedule = Schedule(start=1e-3)
    max_grad_norm: Positive | None = 10.0
    normalize_rewards: bool | None = None
    n_step: Lookahead = 3
    updates_per_step: Rate = 0.25
    target_rate: TargetRate = 1.0
    target_period: Period = 100
    double: bool = True
    """Uses double Q-learning: the trained network picks the action that the target values (van Hasselt et al. 2016)."""
    dueling: bool = True
    """Uses a dueling head, which learns the state's value and each action's advantage separately (Wang et al. 2016)."""
    epsilon: Share | Schedule = Schedule(start=1.0, end=0.05, steps=10_000)
    """The probability of a uniformly random legal action."""
    temperature: Positive | Schedule | None = None
    """Explores by a softmax over values at this temperature, in place of `epsilon`."""
    weight_averaging: Annotated[Share, Traced(when=lambda share: share != 0)] = 0.1  # type: ignore[misc]
    """The greedy policy averages its weights over about this fraction of the updates so far. Where two actions are
    worth nearly the same, the noise of single updates would otherwise decide between them."""

    default_network = Network(hidden=(128, 128), activation="relu", layer_norm=True)

    @abc.abstractmethod
    def build(self, spec: EnvSpec, key: PRNGKeyArray) -> QModel: ...

    @abc.abstractmethod
    def compare(self, predicted: Array, later: Array, batch: Batch, model: QModel) -> tuple[Array, Array]:
        """Returns each transition's loss and error, given the target network's output for the best next action."""

    def target_metrics(self, later: Array, batch: Batch, model: QModel) -> Metrics:
        return {}

    def objection(self, spec: EnvSpec) -> str | None:
        return "It needs discrete actions, and this action has continuous parts" if spec.layout.amounts else None

    def counts_on_reward_units(self) -> bool:
        return super().counts_on_reward_units() or self.temperature is not None

    def init(self, spec: EnvSpec, key: PRNGKeyArray) -> QLearnerState:
        model = self.build(spec, key)
        return QLearnerState(self.trainable(model), model)

    def model(self, state: QLearnerState) -> QModel:
        return state.online.model

    def exploration(self, clock: Clock) -> Exploration:
        if self.temperature is None:
            return Exploration(epsilon=clock.read(self.epsilon))
        return Exploration(scale=clock.read(self.temperature))

    def update(
        self, state: QLearnerState, batch: Batch, clock: Clock, key: PRNGKeyArray
    ) -> tuple[QLearnerState, Metrics, Array]:
        later = state.target(batch.next_inputs, batch.next_legal)
        chooser = state.online.model(batch.next_inputs, batch.next_legal) if self.double else later
        best: Int[Array, "L N D"] = chooser.best()

        def loss(model: QModel) -> tuple[Array, tuple[Metrics, Array]]:
            predicted = model(batch.inputs, batch.legal).of(batch.action.discrete)
            losses, errors = self.compare(predicted, later.of(best), batch, model)
            value = masked_mean(model.expected(predicted), batch.valid)
            return batch.mean(losses), ({"value_loss": batch.mean(losses), "value": value}, errors)

        online, (metrics, errors), norm = self.descend_and_measure(state.online, loss, clock)
        metrics |= {"gradient_norm": norm, **self.target_metrics(later.of(best), batch, state.target)}
        return QLearnerState(online, self.follow(state.target, online.model, clock)), metrics, errors


class DQN(QLearner):
    """Deep Q-learning: discrete actions.

    Moves Q(s, a) toward the n-step reward + discount * Q'(s', a'), for the best legal a'.
    """

    loss: Literal["huber", "squared"] = "huber"
    joint: bool = False
    """Learns a value for each combination of several discrete choices, instead of summing one for each choice."""

    def objection(self, spec: EnvSpec) -> str | None:
        if self.joint and spec.choices:
            return "A joint head cannot follow Env(choices=). Leave joint out, and tie choices with Choice(after=)"
        too_large = self.joint and too_large_for_joint_head(spec)
        return super().objection(spec) or (f"{too_large}. Set joint=False" if too_large else None)

    def settings_behind(self, model: Model) -> dict[str, Any]:
        return {"dueling": model.dueling, "joint": model.joint} if isinstance(model, QModel) else {}

    def build(self, spec: EnvSpec, key: PRNGKeyArray) -> QModel:
        return QModel(self.network, spec, key, dueling=self.dueling, joint=self.joint)

    def compare(
        self, predicted: Float[Array, "L N"], later: Float[Array, "L N"], batch: Batch, model: QModel
    ) -> tuple[Array, Array]:
        errors = batch.reward + batch.discount * later - predicted
        return optax.huber_loss(errors) if self.loss == "huber" else errors**2, errors
