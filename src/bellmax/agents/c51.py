"""Categorical DQN (Bellemare et al. 2017)."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from bellmax.agents.base import Metrics
from bellmax.agents.batches import Batch
from bellmax.agents.dqn import QLearner
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.maths import returns
from bellmax.maths.returns import NORMALIZED_REACH
from bellmax.models.heads import Model
from bellmax.models.values import QModel, too_large_for_joint_head
from bellmax.settings.schema import NOT_TRACED, at_most


class C51(QLearner):
    """Q-learning of the return's whole distribution: discrete actions, with few combinations.

    Minimizes the cross-entropy to the distribution of reward + discount * Z'(s', a'), projected on the atoms.
    """

    atoms: Annotated[int, at_most(65_536, least=2)] = 51
    min_return: Annotated[float, NOT_TRACED] | None = None
    """The lowest atom. Returns beyond the atoms are clipped. None covers every return of normalized rewards."""
    max_return: Annotated[float, NOT_TRACED] | None = None
    """The highest atom."""

    def __post_init__(self) -> None:
        super().__post_init__()
        low, high = self.min_return, self.max_return
        if (low, high) != (None, None) and (low is None or high is None or low >= high):
            raise BellmaxError(f"C51 needs a min_return below its max_return, or neither, but has {low} and {high}.")

    def derived_defaults(self) -> dict[str, Any]:
        reach = NORMALIZED_REACH if self.normalizes_rewards else 10
        return super().derived_defaults() | {"min_return": -reach, "max_return": reach}

    def counts_on_reward_units(self) -> bool:
        return super().counts_on_reward_units() or self.min_return is not None

    def objection(self, spec: EnvSpec) -> str | None:
        return super().objection(spec) or too_large_for_joint_head(spec)

    def settings_behind(self, model: Model) -> dict[str, Any]:
        if not isinstance(model, QModel) or model.support is None:
            return {}
        low, high, atoms = model.support
        return {"dueling": model.dueling, "min_return": low, "max_return": high, "atoms": atoms}

    def build(self, spec: EnvSpec, key: PRNGKeyArray) -> QModel:
        assert self.min_return is not None and self.max_return is not None
        support = (self.min_return, self.max_return, self.atoms)
        return QModel(self.network, spec, key, dueling=self.dueling, support=support)

    def target_metrics(self, later: Float[Array, "L N atoms"], batch: Batch, model: QModel) -> Metrics:
        target = batch.reward + batch.discount * model.expected(later)
        beyond = (target < model.atoms[0]) | (target > model.atoms[-1])
        return {"clipped_targets": returns.masked_mean(beyond, batch.valid)}

    def compare(
        self, predicted: Float[Array, "L N atoms"], later: Float[Array, "L N atoms"], batch: Batch, model: QModel
    ) -> tuple[Array, Array]:
        atoms = jnp.asarray(model.atoms)
        locations = batch.reward[..., None] + batch.discount[..., None] * atoms
        target = returns.project(locations, jax.nn.softmax(later), atoms)
        # The divergence has the cross-entropy's gradient, and as a priority it falls to 0 once all is learned.
        divergence = optax.kl_divergence(jax.nn.log_softmax(predicted), target)
        return divergence, divergence
