"""A linear estimate of each choice's reward, with its uncertainty."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bellmax.data.experience import Sample
from bellmax.data.naming import stored_as
from bellmax.data.specs import EnvSpec
from bellmax.maths.distributions import masked_scores, pick
from bellmax.maths.moments import Moments, Normalizer
from bellmax.maths.ridge import Fit, included, rescaled
from bellmax.networks.config import Network
from bellmax.networks.rules import with_rules
from bellmax.networks.things import Features
from bellmax.networks.trunk import Trunk
from bellmax.policies.models import Draw, Legal, Model

Vectors = Float[Array, "... F"]


STANDARD = Normalizer(limit=10.0)


@stored_as("seen", "basis")
class Scales(NamedTuple):
    """Of the features and, last, the reward."""

    seen: Moments
    basis: Moments
    """What the regression is standardized by. Following `seen` costs far more than a row, and so happens seldom."""


@stored_as("scales", fit="")
class LinearModel(Model):
    """Ridge regression for each arm, on the features and a constant. It explores by adding each estimate's
    deviation times `scale`: as it is, or `sampled` times a normal number.
    """

    kind = "linear"
    option_names = ("sampled", "standardized")
    sampled: bool = eqx.field(static=True)
    fit: Fit
    scales: Scales | None

    def __init__(
        self,
        network: Network,
        spec: EnvSpec,
        key: PRNGKeyArray,
        *,
        sampled: bool = False,
        standardized: bool = False,
        ridge: float = 1.0,
    ) -> None:
        self.network = network
        self.spec = with_rules(spec, network)
        self.sampled = sampled
        self.trunk = Trunk("policy", network, self.spec, key)
        arms = spec.layout.choices
        size = self.trunk.size + 1
        self.fit = Fit(jnp.zeros((arms, size)), jnp.tile(jnp.eye(size) / ridge**0.5, (arms, 1, 1)))
        self.scales = Scales(*[Moments.empty((size,), STANDARD)] * 2) if standardized else None

    @property
    def standardized(self) -> bool:
        return self.scales is not None

    def means(self, features: Vectors) -> Float[Array, "... arms"]:
        return _standard(self.scales, features)[0] @ self.fit.weights.T

    def deviations(self, features: Vectors) -> Float[Array, "... arms"]:
        return jnp.linalg.norm(
            jnp.einsum("kij,...j->...ki", self.fit.whitener, _standard(self.scales, features)[0]), axis=-1
        )

    def fitted(
        self,
        features: Float[Array, "N F"],
        arm: Int[Array, " N"],
        reward: Float[Array, " N"],
        valid: Bool[Array, " N"],
        ridge: float,
    ) -> tuple["LinearModel", Float[Array, " N"]]:
        """The model with these rows too, and the errors that it made on them before."""
        model = self._rebased_if_due(_joined(features, reward), valid, ridge)
        inputs, target = _standard(model.scales, features, reward)
        errors = target - pick(model.means(features), arm)
        fit = included(model.fit, inputs * valid[:, None], arm, target)
        return eqx.tree_at(lambda model: model.fit, model, fit), errors

    def _rebased_if_due(self, rows: Float[Array, "N F"], valid: Bool[Array, " N"], ridge: float) -> "LinearModel":
        if self.scales is None:
            return self
        old = self.scales.basis
        seen = self.scales.seen.updated(rows, valid)

        def rebase() -> tuple[Fit, Moments]:
            before, after = (each.scale(STANDARD, each.mean) for each in (old, seen))
            after = jnp.where(after > 0, after, jnp.inf)
            return rescaled(self.fit, ridge, before / after, (old.mean - seen.mean) / after), seen

        due = (seen.rows > 2 * old.rows) | (old.clips(rows, STANDARD) & valid[:, None]).any()
        fit, basis = jax.lax.cond(due, rebase, lambda: (self.fit, old))
        rebased: LinearModel = eqx.tree_at(lambda model: (model.fit, model.scales), self, (fit, Scales(seen, basis)))
        return rebased

    def option_values(self, features: Features, legal: Legal) -> Float[Array, "... 1 arms"]:
        means = self.means(features.pooled)
        if self.scales is not None:
            basis = self.scales.basis
            means = basis.mean[-1] + basis.scale(STANDARD, basis.mean)[-1] * means
        return masked_scores(means, legal, self.spec.layout.sizes)

    def greedy(self, features: Features, legal: Legal) -> Sample:
        return self._best(self.means(features.pooled), legal)

    def explore(self, features: Features, legal: Legal, scale: Any, noise: Any, key: PRNGKeyArray) -> Draw:
        bonus = scale * self.deviations(features.pooled)
        bonus *= jax.random.normal(key, bonus.shape) if self.sampled else 1
        return Draw(self._best(self.means(features.pooled) + bonus, legal))

    def _best(self, scores: Float[Array, "... arms"], legal: Legal) -> Sample:
        arm: Int[Array, "... 1"] = masked_scores(scores, legal, self.spec.layout.sizes).argmax(-1)
        return Sample(arm, jnp.zeros((*arm.shape[:-1], 0)))


def _standard(scales: Scales | None, features: Vectors, reward: Any = 0.0) -> tuple[Vectors, Array]:
    """The features with their constant, and the reward, as the regression takes them."""
    row = _joined(features, reward)
    if scales is not None:
        row = scales.basis.normalize(row, STANDARD)
    return _joined(row[..., :-1], 1.0), row[..., -1]


def _joined(features: Vectors, last: Any) -> Vectors:
    return jnp.concatenate([features, jnp.broadcast_to(last, features.shape[:-1])[..., None]], -1)
