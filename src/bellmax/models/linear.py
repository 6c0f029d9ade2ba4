"""Bandit models, which explore by the uncertainty of a linear regression on fixed or learned features."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bellmax.compute import trees
from bellmax.data.experience import Sample
from bellmax.data.naming import stored_as
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.maths.distributions import masked_scores, pick
from bellmax.maths.moments import Moments
from bellmax.maths.returns import masked_mean
from bellmax.maths.ridge import Estimates, Fit, affine, changed, included, pull
from bellmax.models.effects import MOST_EFFECTS, STANDARD, Effects
from bellmax.models.heads import Draw, Legal, Model, only_choices
from bellmax.models.values import QModel
from bellmax.networks.config import Network
from bellmax.networks.custom import Custom, output_shape, vector_spec
from bellmax.networks.entities import Entities, Features
from bellmax.networks.rules import MAX_LINEAR_FEATURES, ModelSpec, with_rules
from bellmax.networks.trunk import Trunk

Vectors = Float[Array, "... F"]

SHARING_RIDGE = 2.0
"""The penalty on the weights that all arms share, as a multiple of the penalty on an arm's own weights."""
LEAST_NOISE = 1e-4
NOISE_MEMORY = 12
"""The noise is measured on about the latest twelfth of all rows, since earlier errors were mostly ignorance."""


@stored_as("seen", "basis", "noise", "penalty")
class Scales(NamedTuple):
    """The statistics that standardize a regression. The moments cover the features and, last, the reward."""

    seen: Moments
    basis: Moments
    """The moments that standardize the regression. Updating them to `seen` costs far more than a row, and is rare."""
    noise: Float[Array, ""]
    """The share of the reward's variance that the features do not explain."""
    penalty: Float[Array, ""]
    """The current ridge penalty. It is adjusted to the noise whenever the basis is updated."""


class ExploresByEstimates(abc.ABC):
    """Explores by drawing from its estimate of each arm's reward, and taking the arm with the best draw."""

    @abc.abstractmethod
    def _estimates(self, features: Features, legal: Legal, scale: Any) -> Estimates: ...

    def explore(self, features: Features, legal: Legal, scale: Any, noise: Any, key: PRNGKeyArray) -> Draw:
        return Draw(only_choices(self._estimates(features, legal, scale).best_draw(key)[..., None]))

    def probabilities(self, features: Features, legal: Legal, scale: Any) -> Float[Array, "... 1 arms"]:
        return self._estimates(features, legal, scale).probabilities()[..., None, :]


@stored_as("scales", "pull", "effects", fit="")
class LinearModel(ExploresByEstimates, Model):
    """Ridge regression on the features and a constant. It explores by adding `scale` standard deviations to each
    estimate, which if `sampled` are multiplied by standard normal noise.

    Each arm has its own weights. Where they are `standardized`, a part of them is common to all arms. Arms that are
    rows of a set share all their weights, and their features are the context's and then the row's. The first `crossed`
    features also enter as products with each of the others. A table's many labels are left to `effects`.
    """

    kind = "linear"
    option_names = ("sampled", "standardized", "crossed")
    sampled: bool = eqx.field(static=True)
    crossed: int = eqx.field(static=True)
    fit: Fit
    scales: Scales | None
    pull: Float[Array, "arms F"] | None
    """What the common part adds to the weights that each arm would have alone."""
    effects: Effects | None

    def __init__(
        self,
        network: Network,
        spec: EnvSpec,
        key: PRNGKeyArray,
        *,
        sampled: bool = False,
        standardized: bool = False,
        crossed: int | None = None,
        ridge: float = 1.0,
    ) -> None:
        self.network = network
        self.spec = with_rules(spec, network)
        self.sampled = sampled
        self.trunk = Trunk("policy", network, self.spec, key, mixes=False)
        self.effects = _effects_for(self.spec)
        context = self.trunk.size - sum(self.trunk.encoder.widths[place] for place in _places_of_effects(self.spec))
        row = sum(self.trunk.encoder.row_sizes)
        has_context = len(spec.counts) < len(spec.observation.leaves)
        can_cross = bool(row) and has_context
        if self.spec.rules.linear_shortcuts:
            can_cross &= (context + 1) * (row + 1) <= 1024
        else:
            _require_small(self.trunk, terms=(context + 1) * (row + 1) if can_cross else 0, features=context + row)
        self.crossed = context * can_cross if crossed is None else crossed
        size = (self.crossed + 1) * (context + row - self.crossed + 1)
        self.scales = None
        if standardized:
            ridge *= size  # The weights together are then expected to explain the reward's variance.
            moments = Moments.empty((context + row + 1,), STANDARD)
            self.scales = Scales(moments, moments, noise=jnp.ones(()), penalty=jnp.float32(ridge))
        arms = 1 if spec.sets else spec.layout.choices
        self.pull = jnp.zeros((arms, size)) if standardized and not spec.sets else None
        self.fit = Fit(jnp.zeros((arms, size)), jnp.tile(jnp.eye(size) / ridge**0.5, (arms, 1, 1)))

    @property
    def standardized(self) -> bool:
        return self.scales is not None

    @property
    def weights(self) -> Float[Array, "arms F"]:
        return self.fit.weights if self.pull is None else self.fit.weights + self.pull

    def _split(self, features: Features) -> tuple[Vectors, Vectors]:
        """Returns the features of the regression, and the inputs of the effects."""
        places = _places_of_effects(self.spec)
        if not places:
            return features.pooled, features.pooled
        parts = jnp.split(features.pooled, np.cumsum(self.trunk.encoder.widths)[:-1], -1)
        exact = [part for place, part in enumerate(parts) if place not in places] or [features.pooled[..., :0]]
        return jnp.concatenate(exact, -1), jnp.concatenate([parts[place] for place in places], -1)

    def _raw(self, features: Features) -> Entities:
        """Returns a feature vector for each arm of a set, or else one that serves all arms."""
        context = self._split(features)[0][..., None, :]
        if not features.entities:
            return Entities(context, jnp.ones(context.shape[:-1], bool))
        ((rows, present),) = features.entities.values()
        context = jnp.broadcast_to(context, (*rows.shape[:-1], context.shape[-1]))
        return Entities(jnp.concatenate([context, rows], -1), present)

    def standard(self, raw: Vectors, reward: Any = 0.0) -> tuple[Vectors, Array]:
        """Returns the features with their products and constant, and the reward, as the regression takes them."""
        row = _joined(raw, reward)
        if self.scales is not None:
            row = self.scales.basis.normalize(row, STANDARD)
        inputs = _joined(row[..., self.crossed : -1], 1.0)
        if self.crossed:
            products = _joined(row[..., : self.crossed], 1.0)[..., :, None] * inputs[..., None, :]
            inputs = products.reshape(*row.shape[:-1], self.fit.weights.shape[1])
        return inputs, row[..., -1]

    def means(self, features: Features) -> Float[Array, "... arms"]:
        means = self.standard(self._raw(features).vectors)[0] @ self.weights.T
        means = means[..., 0] if features.entities else means[..., 0, :]
        return means + self.effects.predicted(self._split(features)[1])[0] if self.effects else means

    def deviations(self, features: Features) -> Float[Array, "... arms"]:
        """Returns the standard deviation of each arm's estimate, in units of the reward's noise."""
        inputs, _ = self.standard(self._raw(features).vectors)
        sizes = jnp.linalg.norm(jnp.einsum("kij,...j->...ki", self.fit.whitener, inputs), axis=-1)
        sizes = sizes[..., 0] if features.entities else sizes[..., 0, :]
        return jnp.sqrt(sizes**2 + self.effects.predicted(self._split(features)[1])[1]) if self.effects else sizes

    def fitted(
        self,
        features: Features,
        arm: Int[Array, " N"],
        reward: Float[Array, " N"],
        weight: Float[Array, " N"],
        ridge: float,
    ) -> tuple["LinearModel", Float[Array, " N"]]:
        """Returns the model fitted to these rows too, and the errors that it made on them beforehand."""
        raw, present = self._raw(features)
        # Arms that were not taken are measured too. A feature that has never varied would look alike in all of them.
        model = self._rebased_if_due(_joined(raw, reward[:, None]), present & (weight > 0)[:, None], ridge)
        _, sparse = self._split(features)
        if model.effects:
            model = trees.replaced(model, effects=model.effects.measured(sparse, weight))
        row, own = (arm, 0 * arm) if features.entities else (0, arm)
        inputs, target = model.standard(raw[jnp.arange(len(arm)), row], reward)
        errors = target - pick(model.means(features), arm)
        rest = target - pick(model.effects.predicted(sparse)[0], arm) if model.effects else target
        fit = included(model.fit, inputs * jnp.sqrt(weight)[:, None], own, rest * jnp.sqrt(weight))
        scales = model.scales
        if self.scales and scales:
            surprise = masked_mean(errors**2 / (1 + pick(model.deviations(features), arm) ** 2), weight > 0)
            share = 1 - (self.scales.seen.rows / jnp.maximum(scales.seen.rows, 1)) ** NOISE_MEMORY
            noise = scales.noise + share * (self.scales.seen.rows > 0) * (surprise - scales.noise)
            scales = scales._replace(noise=jnp.clip(noise, LEAST_NOISE, 1))
        model = model.with_fit(fit, scales)
        if model.effects:  # Each of the two parts is fitted to what the other leaves.
            rest = target - (inputs * model.weights[arm]).sum(-1)
            model = trees.replaced(model, effects=model.effects.fitted(sparse, arm, rest, weight))
        return model, errors

    def with_fit(self, fit: Fit, scales: Scales | None) -> "LinearModel":
        if self.pull is None or scales is None:
            return trees.replaced(self, fit=fit, scales=scales)
        return trees.replaced(self, fit=fit, scales=scales, pull=pull(fit, scales.penalty, SHARING_RIDGE))

    def faded(self, weight: Float[Array, ""], ridge: float) -> "LinearModel":
        """Returns the model as if each row so far had had this weight."""
        identity = jnp.eye(self.fit.weights.shape[1])
        penalty = self.scales.penalty if self.scales else ridge

        def fade() -> Fit:
            return changed(self.fit, identity, penalty, penalty, gain=1.0, shift=0.0, weight=weight)

        effects = self.effects and self.effects.changed(weight=weight)
        return trees.replaced(self, fit=jax.lax.cond(weight < 1, fade, lambda: self.fit), effects=effects)

    def _rebased_if_due(self, rows: Float[Array, "N K F"], valid: Bool[Array, "N K"], ridge: float) -> "LinearModel":
        if (old := self.scales) is None:
            return self
        seen = old.seen.updated(rows, valid)
        ridge *= self.fit.weights.shape[1]

        def rebase() -> "LinearModel":
            before, after = (each.scale(STANDARD, each.mean) for each in (old.basis, seen))
            after = jnp.where(after > 0, after, jnp.inf)
            gain, shift = before / after, (old.basis.mean - seen.mean) / after
            features = jnp.kron(*(affine(gain[part], shift[part]) for part in np.s_[: self.crossed, self.crossed : -1]))
            noise = jnp.where(gain[-1] > 0, jnp.clip(old.noise * gain[-1] ** 2, LEAST_NOISE, 1), 1)
            fit = changed(self.fit, features, old.penalty, ridge * noise, gain[-1], shift[-1], weight=1.0)
            effects = self.effects and self.effects.changed(gain=gain[-1])
            return trees.replaced(self, effects=effects).with_fit(fit, Scales(seen, seen, noise, ridge * noise))

        is_outgrown = (seen.rows > 2 * old.basis.rows) | (old.basis.clips(rows, STANDARD) & valid[..., None]).any()
        due = is_outgrown | (jnp.abs(jnp.log2(ridge * old.noise / old.penalty)) > 1)
        rebased: LinearModel = jax.lax.cond(due, rebase, lambda: trees.replaced(self, scales=old._replace(seen=seen)))
        return rebased

    def option_values(self, features: Features, legal: Legal) -> Float[Array, "... 1 arms"]:
        means = self.means(features)
        if self.scales is not None:
            basis = self.scales.basis
            means = basis.mean[-1] + basis.scale(STANDARD, basis.mean)[-1] * means
        return masked_scores(means, legal, means.shape[-1:])

    def greedy(self, features: Features, legal: Legal) -> Sample:
        return only_choices(self._scores(features, legal).argmax(-1))

    def _estimates(self, features: Features, legal: Legal, scale: Any) -> Estimates:
        deviations = scale * self.deviations(features) * (jnp.sqrt(self.scales.noise) if self.scales else 1)
        estimates = Estimates(self._scores(features, legal)[..., 0, :], deviations)
        return estimates if self.sampled else estimates.optimistic(breaks_ties=self.standardized)

    def _scores(self, features: Features, legal: Legal) -> Float[Array, "... 1 arms"]:
        means = self.means(features)
        return masked_scores(means, legal, means.shape[-1:])


def _places_of_effects(spec: ModelSpec) -> list[int]:
    """Returns which arrays of the observation the effects take, with the labels first."""
    places = (place for place, each in enumerate(spec.rules.encodings) if each.encoder == "effects")
    return sorted(places, key=lambda place: not spec.inputs.observation.leaves[place].categorical)


def _effects_for(spec: ModelSpec) -> Effects | None:
    leaves = [spec.inputs.observation.leaves[place] for place in _places_of_effects(spec)]
    counts = tuple(int(high) + 1 for leaf in leaves if leaf.categorical for high in leaf.bounds[1].flat)
    numbers, arms = sum(leaf.size for leaf in leaves if not leaf.categorical), spec.layout.choices
    if (sum(counts) + numbers) * arms > MOST_EFFECTS:
        raise BellmaxError(
            f"A linear bandit takes at most {MOST_EFFECTS:,} pairs of a label and an action, and here are "
            f"{sum(counts):,} labels and {arms:,} actions. Leave out a column, or use NeuralBandit."
        )
    return Effects(counts, numbers, arms) if leaves else None


def _require_small(trunk: Trunk, terms: int, features: int) -> None:
    advice = f"A linear bandit takes at most {MAX_LINEAR_FEATURES:,}. Use NeuralBandit"
    if terms > MAX_LINEAR_FEATURES:
        raise BellmaxError(f"The products of the context and an arm's features make {terms:,} terms. {advice}.")
    for leaf, part in zip(trunk.encoder.spec.inputs.observation.leaves, trunk.encoder.parts, strict=True):
        if not isinstance(part, Custom) and jax.tree.leaves(part):  # Nothing would train its weights.
            raise BellmaxError(f"{leaf.name} has too many features. {advice}, or give it a fixed encoder of your own.")
    if features > MAX_LINEAR_FEATURES:
        raise BellmaxError(f"The observation has {features:,} features. {advice}.")


def _joined(features: Vectors, last: Any) -> Vectors:
    return jnp.concatenate([features, jnp.broadcast_to(last, features.shape[:-1])[..., None]], -1)


@stored_as("whitener")
class NeuralLinearModel(ExploresByEstimates, QModel):
    """A network's rewards for one discrete choice, with the uncertainty of a regression on its last layer (Riquelme et
    al. 2018). It explores as `LinearModel` does, and here too the rows of a set share one regression."""

    kind = "neural linear"
    option_names = ("sampled",)
    sampled: bool = eqx.field(static=True)
    whitener: Float[Array, "arms F F"]
    """A square root W of the covariance W'W. No gradient trains it."""

    def __init__(self, network: Network, spec: EnvSpec, key: PRNGKeyArray, *, sampled: bool = False) -> None:
        super().__init__(network, spec, key, dueling=True)
        self.sampled = sampled
        size = network.set_width if self.scorers else output_shape(self.head.torso, vector_spec(self.trunk.size))[0]
        self.whitener = jnp.tile(jnp.eye(size + 1), (1 if self.scorers else spec.layout.choices, 1, 1))

    def last_layer(self, features: Features) -> Float[Array, "... rows F"]:
        """Returns the last layer with a constant: a row for each entity of a set, or else one that serves all arms."""
        if self.scorers:
            (part,) = self.spec.options.parts
            layer = self.scorers[part.path].hidden(features, part)
        else:
            layer = self.head.torso(features.pooled.reshape(-1, self.trunk.size))
            layer = layer.reshape(*features.pooled.shape[:-1], 1, layer.shape[-1])
        # It is scaled to about unit length, so that the prior means the same at any width.
        return jnp.concatenate([layer / layer.shape[-1] ** 0.5, jnp.ones_like(layer[..., :1])], -1)

    def _estimates(self, features: Features, legal: Legal, scale: Any) -> Estimates:
        means = self.option_values(features, legal)[..., 0, :]
        white = jnp.einsum("kij,...rj->...rki", self.whitener, self.last_layer(features))
        estimates = Estimates(means, scale * jnp.linalg.norm(white, axis=-1).reshape(means.shape))
        return estimates if self.sampled else estimates.optimistic()
