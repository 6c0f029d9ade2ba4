"""Categorical DQN (Bellemare et al. 2017)."""

from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from bellmax.agents.batches import Batch
from bellmax.agents.dqn import QLearner
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.maths import returns
from bellmax.policies.models import Model
from bellmax.policies.values import QModel, too_large_for_joint_head
from bellmax.settings.given import with_defaults
from bellmax.settings.limits import at_most


class C51(QLearner):
    """Q-learning of the return's whole distribution: discrete actions, with few combinations.

    Minimizes the cross-entropy to the distribution of reward + discount * Z'(s', a'), projected on the atoms.
    """

    normalize_rewards: bool | None = None  # type: ignore[assignment]
    """Divides rewards by the running size of the discounted return. None does so unless `min_return` is given."""
    atoms: Annotated[int, at_most(65_536, least=2)] = 51
    min_return: float | None = None
    """The lowest atom. Returns beyond the atoms are clipped. None spans -10 to 10."""
    max_return: float | None = None
    """The highest atom."""

    def __post_init__(self) -> None:
        super().__post_init__()
        low, high = self.min_return, self.max_return
        if (low, high) != (None, None) and (low is None or high is None or low >= high):
            raise BellmaxError(f"C51 needs a min_return below its max_return, or neither, but has {low} and {high}.")

    def resolved(self) -> Self:
        has_range = self.min_return is not None
        agent = super().resolved()
        if self.normalize_rewards is None:
            agent = with_defaults(agent, normalize_rewards=not has_range)
        return agent if has_range else with_defaults(agent, min_return=-10, max_return=10)

    def objection(self, spec: EnvSpec) -> str | None:
        return super().objection(spec) or too_large_for_joint_head(spec)

    def settings_behind(self, model: Model) -> dict[str, Any]:
        return {"dueling": model.dueling, "atoms": len(model.atoms)} if isinstance(model, QModel) else {}

    def build(self, spec: EnvSpec, key: PRNGKeyArray) -> QModel:
        assert self.min_return is not None and self.max_return is not None
        support = (self.min_return, self.max_return, self.atoms)
        return QModel(self.network, spec, key, dueling=self.dueling, support=support)

    def compare(
        self, predicted: Float[Array, "L N atoms"], later: Float[Array, "L N atoms"], batch: Batch, model: QModel
    ) -> tuple[Array, Array]:
        atoms = jnp.asarray(model.atoms)
        locations = batch.reward[..., None] + batch.discount[..., None] * atoms
        target = returns.project(locations, jax.nn.softmax(later), atoms)
        # The divergence has the cross-entropy's gradient, and as a priority it falls to 0 once all is learned.
        divergence = optax.kl_divergence(jax.nn.log_softmax(predicted), target)
        return divergence, divergence
