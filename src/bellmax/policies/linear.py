"""A linear estimate of each choice's reward, with its uncertainty."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bellmax.data.experience import Sample
from bellmax.data.naming import stored_as
from bellmax.data.specs import EnvSpec
from bellmax.maths.distributions import masked_scores
from bellmax.networks.config import Network
from bellmax.networks.rules import with_rules
from bellmax.networks.trunk import Features, Trunk
from bellmax.policies.models import Draw, Legal, Model

Vectors = Float[Array, "... F"]


@stored_as("weights", "whitener")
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
        self.network = network
        self.spec = with_rules(spec, network)
        self.sampled = sampled
        self.trunk = Trunk("policy", network, self.spec, key)
        arms = spec.layout.choices
        size = self.trunk.size + 1
        self.weights = jnp.zeros((arms, size))
        self.whitener = jnp.tile(jnp.eye(size) / ridge**0.5, (arms, 1, 1))

    def means(self, features: Vectors) -> Float[Array, "... arms"]:
        return _with_constant(features) @ self.weights.T

    def deviations(self, features: Vectors) -> Float[Array, "... arms"]:
        return jnp.linalg.norm(jnp.einsum("kij,...j->...ki", self.whitener, _with_constant(features)), axis=-1)

    def fitted(
        self, features: Float[Array, "N F"], arm: Int[Array, " N"], reward: Float[Array, " N"], valid: Bool[Array, " N"]
    ) -> "LinearModel":
        """Recursive least squares in Potter's square-root form: the ridge solution over all rows so far."""

        def include(fit: tuple[Array, Array], row: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array], None]:
            weights, whitener = fit
            x, arm, reward = row
            white = whitener[arm] @ x
            share = 1 / (1 + white @ white)
            direction = white @ whitener[arm]
            weights = weights.at[arm].add(share * direction * (reward - weights[arm] @ x))
            whitener = whitener.at[arm].add(-share / (1 + jnp.sqrt(share)) * jnp.outer(white, direction))
            return (weights, whitener), None

        rows = (_with_constant(features) * valid[:, None], arm, reward)
        fit, _ = jax.lax.scan(include, (self.weights, self.whitener), rows)
        fitted: LinearModel = eqx.tree_at(lambda model: (model.weights, model.whitener), self, fit)
        return fitted

    def greedy(self, features: Features, legal: Legal) -> Sample:
        return self._best(self.means(features.pooled), legal)

    def explore(self, features: Features, legal: Legal, scale: Any, noise: Any, key: PRNGKeyArray) -> Draw:
        bonus = scale * self.deviations(features.pooled)
        bonus *= jax.random.normal(key, bonus.shape) if self.sampled else 1
        return Draw(self._best(self.means(features.pooled) + bonus, legal))

    def _best(self, scores: Float[Array, "... arms"], legal: Legal) -> Sample:
        arm: Int[Array, "... 1"] = masked_scores(scores, legal, self.spec.layout.sizes).argmax(-1)
        return Sample(arm, jnp.zeros((*arm.shape[:-1], 0)))


def _with_constant(features: Vectors) -> Vectors:
    return jnp.concatenate([features, jnp.ones_like(features[..., :1])], -1)
