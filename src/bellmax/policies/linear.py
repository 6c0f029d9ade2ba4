"""A linear estimate of each choice's reward, with its uncertainty."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bellmax.data.experience import Sample
from bellmax.data.specs import EnvSpec
from bellmax.maths.distributions import masked_scores
from bellmax.networks.config import Network
from bellmax.networks.trunk import Trunk
from bellmax.policies.models import Draw, Features, Legal, Model


class LinearModel(Model):
    """Ridge regression for each arm, on the features and a constant. It explores by adding each estimate's
    deviation times `scale`: as it is, or `sampled` times a normal number.
    """

    kind = "linear"
    option_names = ("sampled",)
    sampled: bool = eqx.field(static=True)
    weights: Float[Array, "arms F"]
    whitener: Float[Array, "arms F F"]
    """A square root W of the covariance W'W, which unlike the covariance itself no rounding can make indefinite."""

    def __init__(
        self, network: Network, spec: EnvSpec, key: PRNGKeyArray, *, sampled: bool = False, ridge: float = 1.0
    ) -> None:
        self.network, self.spec, self.sampled = network, spec, sampled
        self.trunk = Trunk("policy", network, spec.observation, key)
        arms, size = spec.layout.choices, self.trunk.size + 1
        self.weights, self.whitener = jnp.zeros((arms, size)), jnp.tile(jnp.eye(size) / ridge**0.5, (arms, 1, 1))

    def means(self, features: Features) -> Float[Array, "... arms"]:
        return _with_constant(features) @ self.weights.T

    def deviations(self, features: Features) -> Float[Array, "... arms"]:
        return jnp.linalg.norm(jnp.einsum("kij,...j->...ki", self.whitener, _with_constant(features)), axis=-1)

    def fitted(
        self, features: Float[Array, "N F"], arm: Int[Array, " N"], reward: Float[Array, " N"], valid: Bool[Array, " N"]
    ) -> "LinearModel":
        """Recursive least squares in Potter's square-root form: the ridge solution over all rows so far."""

        def include(fit: tuple[Array, Array], row: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array], None]:
            (weights, whitener), (x, arm, reward) = fit, row
            white = whitener[arm] @ x
            share, direction = 1 / (1 + white @ white), white @ whitener[arm]
            weights = weights.at[arm].add(share * direction * (reward - weights[arm] @ x))
            return (weights, whitener.at[arm].add(-share / (1 + jnp.sqrt(share)) * jnp.outer(white, direction))), None

        rows = (_with_constant(features) * valid[:, None], arm, reward)
        fit, _ = jax.lax.scan(include, (self.weights, self.whitener), rows)
        fitted: LinearModel = eqx.tree_at(lambda model: (model.weights, model.whitener), self, fit)
        return fitted

    def greedy(self, features: Features, legal: Legal) -> Sample:
        return self._best(self.means(features), legal)

    def explore(self, features: Features, legal: Legal, scale: Any, noise: Any, key: PRNGKeyArray) -> Draw:
        bonus = scale * self.deviations(features)
        bonus *= jax.random.normal(key, bonus.shape) if self.sampled else 1
        return Draw(self._best(self.means(features) + bonus, legal))

    def _best(self, scores: Float[Array, "... arms"], legal: Legal) -> Sample:
        arm: Int[Array, "... 1"] = masked_scores(scores, legal, self.spec.layout.sizes).argmax(-1)
        return Sample(arm, jnp.zeros((*arm.shape[:-1], 0)))


def _with_constant(features: Features) -> Features:
    return jnp.concatenate([features, jnp.ones_like(features[..., :1])], -1)
