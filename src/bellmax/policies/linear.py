"""A linear estimate of each choice's reward, with its uncertainty."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bellmax.distributions import masked_scores
from bellmax.experience import Sample
from bellmax.networks.config import Network
from bellmax.networks.trunk import Trunk
from bellmax.policies.models import Draw, Features, Legal, Model
from bellmax.specs import EnvSpec


class LinearModel(Model):
    """Ridge regression for each arm, on the features and a constant. It explores by adding each estimate's
    deviation times `scale`: as it is, or `sampled` times a normal number.
    """

    kind = "linear"
    option_names = ("sampled",)
    sampled: bool = eqx.field(static=True)
    weights: Float[Array, "arms F"]
    precision: Float[Array, "arms F F"]
    whitener: Float[Array, "arms F F"]
    """The inverse of the precision's Cholesky factor."""

    def __init__(
        self, network: Network, spec: EnvSpec, key: PRNGKeyArray, *, sampled: bool = False, ridge: float = 1.0
    ) -> None:
        self.network, self.spec, self.sampled = network, spec, sampled
        self.trunk = Trunk("policy", network, spec.observation, key)
        arms, size = spec.layout.choices, self.trunk.size + 1
        identity = jnp.tile(jnp.eye(size), (arms, 1, 1))
        self.weights, self.precision, self.whitener = jnp.zeros((arms, size)), ridge * identity, identity / ridge**0.5

    def means(self, features: Features) -> Float[Array, "... arms"]:
        return _with_constant(features) @ self.weights.T

    def deviations(self, features: Features) -> Float[Array, "... arms"]:
        return jnp.linalg.norm(jnp.einsum("kij,...j->...ki", self.whitener, _with_constant(features)), axis=-1)

    def fitted(self, features: Float[Array, "N F"], taken: Float[Array, "N arms"], reward: Array) -> "LinearModel":
        """Recursive least squares, which gives exactly the ridge solution over all rows so far."""
        rows, errors = _with_constant(features), taken * (reward[:, None] - self.means(features))
        precision = self.precision + jnp.einsum("nk,ni,nj->kij", taken, rows, rows)
        identity = jnp.broadcast_to(jnp.eye(rows.shape[-1]), precision.shape)
        whitener = jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(precision), identity, lower=True)
        step = jnp.einsum("kji,kj->ki", whitener, jnp.einsum("kij,kj->ki", whitener, errors.T @ rows))
        fields = (self.weights + step, precision, whitener)
        fitted: LinearModel = eqx.tree_at(lambda model: (model.weights, model.precision, model.whitener), self, fields)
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
