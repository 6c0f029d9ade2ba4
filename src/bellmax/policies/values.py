"""A network that chooses by action values."""

import math
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bellmax.data.experience import Sample
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.maths.distributions import ILLEGAL, by_choice, pick
from bellmax.networks.config import Network
from bellmax.networks.rules import with_rules
from bellmax.networks.trunk import Features, Inputs
from bellmax.policies.models import Draw, Legal, NeuralModel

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
        chances = jax.nn.softmax(jnp.moveaxis(self.base[..., None, None] + self.table, -3, -1))
        return jnp.where(self.legal, (chances * self.model.atoms).sum(-1), ILLEGAL)

    def best(self) -> Int[Array, "... D"]:
        """The legal action of the highest value."""
        return self.model.from_table(self.scores.argmax(-1))


class QModel(NeuralModel):
    """Action values for discrete actions. `support` is the low end, high end and count of a return's atoms."""

    kind = "values"
    option_names = ("dueling", "joint", "support")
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
        self.joint = (joint or bool(support)) and len(spec.layout.sizes) > 1
        self.support = (float(support[0]), float(support[1]), int(support[2])) if support else None
        if self.joint and (objection := too_large_for_joint_head(spec)):
            raise BellmaxError(f"{objection}.")
        self._build(network, self.spec, (sum(self.sizes) + dueling) * (support[2] if support else 1), 0.1, key)

    @property
    def sizes(self) -> tuple[int, ...]:
        return (math.prod(self.spec.layout.sizes),) if self.joint else self.spec.layout.sizes

    @property
    def atoms(self) -> Float[np.ndarray, " atoms"]:
        return np.linspace(*(self.support or (0, 0, 1)), dtype=np.float32)

    @property
    def _combinations(self) -> Int[np.ndarray, "K D"]:
        return np.indices(self.spec.layout.sizes, np.int32).reshape(-1, *self.sizes).T

    def expected(self, values: Array) -> Array:
        """The mean return, from what `QValues.of` gives."""
        return (jax.nn.softmax(values) * self.atoms).sum(-1) if self.support else values

    def to_table(self, action: Int[Array, "... D"]) -> Array:
        if not self.joint:
            return action
        return jnp.ravel_multi_index(jnp.unstack(action, axis=-1), self.spec.layout.sizes, mode="clip")[..., None]

    def from_table(self, index: Array) -> Int[Array, "... D"]:
        return jnp.asarray(self._combinations)[index[..., 0]] if self.joint else index

    def __call__(self, inputs: Inputs, legal: Legal) -> QValues:
        return self.values(self.trunk.features(inputs), legal)

    def values(self, features: Features, legal: Legal) -> QValues:
        choices = sum(self.sizes)
        outputs = self.head(features.pooled)
        outputs = outputs.reshape(*outputs.shape[:-1], len(self.atoms), choices + self.dueling)
        if legal is None:
            legal = jnp.ones(choices, bool)
        elif self.joint:
            legal = legal[..., self.spec.layout.offsets + self._combinations].all(-1)
        table = by_choice(outputs[..., :choices], self.sizes)
        legal = by_choice(legal, self.sizes)
        if self.dueling:  # Wang et al. (2016)
            options = by_choice(jnp.ones(choices, bool), self.sizes)
            counted = options if self.spec.rules.dueling_centre == "all" else legal
            shares = counted / jnp.maximum(counted.sum(-1, keepdims=True), 1)
            table = table - (table * shares[..., None, :, :]).sum(-1, keepdims=True)
        return QValues(self, outputs[..., choices] if self.dueling else jnp.zeros(outputs.shape[:-1]), table, legal)

    def option_values(self, features: Features, legal: Legal) -> Float[Array, "... D K"]:
        """For each option, the value of the best legal action that takes it."""
        values = self.values(features, legal)
        scores = values.scores
        if not self.support:
            best = scores.max(-1, keepdims=True)
            scores = values.base[..., None] + (best.sum(-2, keepdims=True) - best) + scores
        if not self.joint:
            return scores
        sizes = self.spec.layout.sizes
        grid = scores.reshape(*scores.shape[:-2], *sizes)
        axes = set(range(-len(sizes), 0))
        return by_choice(jnp.concatenate([grid.max(tuple(axes - {axis})) for axis in sorted(axes)], -1), sizes, ILLEGAL)

    def greedy(self, features: Features, legal: Legal) -> Sample:
        return self._sample(self.values(features, legal).best())

    def explore(self, features: Features, legal: Legal, scale: Any, noise: Any, key: PRNGKeyArray) -> Draw:
        """Boltzmann exploration at the temperature `scale`, if there is one."""
        if scale is None:
            return Draw(self.greedy(features, legal))
        scores = self.values(features, legal).scores
        return Draw(self._sample(self.from_table((scores + scale * jax.random.gumbel(key, scores.shape)).argmax(-1))))

    def _sample(self, action: Int[Array, "... D"]) -> Sample:
        return Sample(action, jnp.zeros((*action.shape[:-1], 0)))


def too_large_for_joint_head(spec: EnvSpec) -> str | None:
    sizes = spec.layout.sizes
    if len(sizes) > 1 and math.prod(sizes) > MAX_JOINT_ACTIONS:
        return (
            f"A joint head has an output for each combination of choices, up to {MAX_JOINT_ACTIONS:,}, "
            f"and choices of sizes {list(sizes)!s:.60} make more"
        )
    return None
