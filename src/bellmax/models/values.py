"""A network that chooses by action values."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bellmax.data.experience import Sample
from bellmax.data.options import Options
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.maths.distributions import ILLEGAL, by_choice, pick
from bellmax.models.chained_values import ChainedValues
from bellmax.models.heads import Draw, Legal, NeuralModel, only_choices
from bellmax.networks.config import Network
from bellmax.networks.entities import Features
from bellmax.networks.rules import with_rules
from bellmax.networks.scorer import scored
from bellmax.networks.trunk import Inputs

MAX_JOINT_ACTIONS = 4096


@dataclass(frozen=True)
class QValues:
    """Q = base + the sum of one entry of the table for each choice, so the best legal action is exact.

    A joint head is one choice among all combinations. With atoms, the same sum gives their logits.
    """

    model: "QModel"
    base: Float[Array, "... atoms"]
    table: Float[Array, "... atoms D K"]
    legal: Bool[Array, "... D K"]

    def of(self, action: Int[Array, "... D"]) -> Array:
        """The value of an action, or the logits `[..., atoms]` of its return."""
        values = self.base + pick(self.table, self.model.to_table(action)[..., None, :]).sum(-1)
        return values if self.model.support else values[..., 0]

    @property
    def scores(self) -> Float[Array, "... D K"]:
        if not self.model.support:
            return jnp.where(self.legal, self.table[..., 0, :, :], ILLEGAL)
        probabilities = jax.nn.softmax(jnp.moveaxis(self.base[..., None, None] + self.table, -3, -1))
        return jnp.where(self.legal, (probabilities * self.model.atoms).sum(-1), ILLEGAL)

    def best(self) -> Int[Array, "... D"]:
        """The legal action of the highest value."""
        return self.model.from_table(self.scores.argmax(-1))

    def soft_best(self, temperature: Any, key: PRNGKeyArray) -> Int[Array, "... D"]:
        scores = self.scores
        return self.model.from_table((scores + temperature * jax.random.gumbel(key, scores.shape)).argmax(-1))

    def by_option(self) -> Float[Array, "... D K"]:
        """For each option, the value of the best legal action that takes it."""
        scores = self.scores
        if not self.model.support:
            best = scores.max(-1, keepdims=True)
            scores = self.base[..., None] + (best.sum(-2, keepdims=True) - best) + scores
        if not self.model.joint:
            return scores
        sizes = self.model.spec.layout.sizes
        grid = scores.reshape(*scores.shape[:-2], *sizes)
        axes = set(range(-len(sizes), 0))
        return by_choice(jnp.concatenate([grid.max(tuple(axes - {axis})) for axis in sorted(axes)], -1), sizes, ILLEGAL)


class QModel(NeuralModel):
    """Action values for discrete actions. `support` is the low end, high end and count of a return's atoms."""

    kind = "values"
    option_names: ClassVar[tuple[str, ...]] = ("dueling", "joint", "support")
    dueling: bool = eqx.field(static=True)
    joint: bool = eqx.field(static=True)
    support: tuple[float, float, int] | None = eqx.field(static=True)

    def __init__(
        self,
        network: Network,
        spec: EnvSpec,
        key: PRNGKeyArray,
        *,
        dueling: bool = False,
        joint: bool = False,
        support: tuple[float, float, int] | None = None,
    ) -> None:
        self.spec = with_rules(spec, network)
        self.dueling = dueling
        self.joint = (joint or bool(support)) and len(spec.layout.sizes) > 1 and not spec.choices
        self.support = (float(support[0]), float(support[1]), int(support[2])) if support else None
        if self.joint and (objection := too_large_for_joint_head(spec)):
            raise BellmaxError(f"{objection}.")
        atoms = len(self.atoms)
        self._build(network, self.spec, (self._own_outputs + dueling) * atoms, 0.1, key, per_option=atoms)

    @property
    def _own_outputs(self) -> int:
        return math.prod(self.spec.layout.sizes) if self.joint else self.spec.options.own_outputs

    @property
    def atoms(self) -> Float[np.ndarray, " atoms"]:
        return np.linspace(*(self.support or (0, 0, 1)), dtype=np.float32)

    @property
    def _combinations(self) -> Int[np.ndarray, "K D"]:
        return np.indices(self.spec.layout.sizes, np.int32).reshape(-1, self._own_outputs).T

    def expected(self, values: Array) -> Array:
        """The mean return, from what `QValues.of` gives."""
        return (jax.nn.softmax(values) * self.atoms).sum(-1) if self.support else values

    def to_table(self, action: Int[Array, "... D"]) -> Array:
        if not self.joint:
            return action
        return jnp.ravel_multi_index(jnp.unstack(action, axis=-1), self.spec.layout.sizes, mode="clip")[..., None]

    def from_table(self, index: Array) -> Int[Array, "... D"]:
        return jnp.asarray(self._combinations)[index[..., 0]] if self.joint else index

    def __call__(self, inputs: Inputs, legal: Legal) -> QValues | ChainedValues:
        return self.values(self.trunk.features(inputs), legal)

    def values(self, features: Features, legal: Legal) -> QValues | ChainedValues:
        own = self._own_outputs
        outputs = self.head(features.pooled)
        outputs = outputs.reshape(*outputs.shape[:-1], len(self.atoms), own + self.dueling)
        base = outputs[..., own] if self.dueling else jnp.zeros(outputs.shape[:-1])
        scores = scored(
            self.scorers, Options((own,)) if self.joint else self.spec.options, features, outputs[..., :own]
        )
        options = scores.options
        seen = options.playable(None, features.present, base.shape[:-1], jnp) if options.parts else jnp.ones(own, bool)
        if legal is None:
            legal = seen
        elif self.joint:
            legal = legal[..., self.spec.layout.offsets + self._combinations].all(-1)

        table = by_choice(scores.own, options.sizes)
        centres = jnp.zeros(table.shape[:-1])
        if self.dueling:  # Wang et al. (2016)
            counted = seen if self.spec.rules.dueling_centre == "all" else legal
            counted = by_choice(counted[..., : sum(options.sizes)], options.sizes).astype(jnp.float32)
            shares = counted / jnp.maximum(counted.sum(-1, keepdims=True), 1.0)
            centres = (table * shares[..., None, :, :]).sum(-1)
        if options.parents or (self.support and len(options.sizes) > 1):
            return ChainedValues(self.atoms if self.support else None, base - centres.sum(-1), scores, legal)
        return QValues(self, base, table - centres[..., None], by_choice(legal, options.sizes))

    def option_values(self, features: Features, legal: Legal) -> Float[Array, "... D K"]:
        return self.values(features, legal).by_option()

    def greedy(self, features: Features, legal: Legal) -> Sample:
        return only_choices(self.values(features, legal).best())

    def explore(self, features: Features, legal: Legal, scale: Any, noise: Any, key: PRNGKeyArray) -> Draw:
        """Boltzmann exploration at the temperature `scale`, if there is one."""
        if scale is None:
            return Draw(self.greedy(features, legal))
        return Draw(only_choices(self.values(features, legal).soft_best(scale, key)))

    def probabilities(self, features: Features, legal: Legal, scale: Any) -> Float[Array, "... D K"]:
        values = self.values(features, legal)
        if scale is None:
            return jax.nn.one_hot(values.best(), max(self.spec.options.among(features.rows).sizes))
        if not isinstance(values, QValues) or self.joint:
            raise BellmaxError("At a temperature, chances are known only for choices that do not depend on each other.")
        return jax.nn.softmax(values.scores / jnp.maximum(scale, 1e-12))


def too_large_for_joint_head(spec: EnvSpec) -> str | None:
    sizes = spec.layout.sizes
    if len(sizes) > 1 and not spec.choices and math.prod(sizes) > MAX_JOINT_ACTIONS:
        return (
            f"A joint head has an output for each combination of choices, up to {MAX_JOINT_ACTIONS:,}, "
            f"and choices of sizes {list(sizes)!s:.60} make more"
        )
    return None
