"""A network that chooses by action values, also where a later pick is valued given the earlier ones."""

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
from bellmax.maths.chains import Scores, combinations, in_turn
from bellmax.maths.distributions import ILLEGAL, by_choice, pick
from bellmax.models.heads import Draw, Legal, NeuralModel, only_choices
from bellmax.networks.config import Network
from bellmax.networks.entities import Features
from bellmax.networks.rules import with_rules
from bellmax.networks.scorer import scored
from bellmax.networks.trunk import Inputs

OPENINGS = 16
"""Where the earlier picks are too many to enumerate, this many of the best options of the first pick are tried."""
MAX_JOINT_ACTIONS = 4096


@dataclass(frozen=True)
class ChainedValues:
    """Q = base + the sum of each pick's score. With atoms, that sum gives their logits.

    The best action is found among candidates for the `_fixed` picks. Given those, each other pick is best by itself.
    """

    atoms: np.ndarray | None
    base: Float[Array, "... atoms"]
    terms: Scores
    legal: Bool[Array, "... mask"]

    def of(self, action: Int[Array, "... D"]) -> Array:
        values = self.base + pick(self._table(action), action[..., None, :]).sum(-1)
        return values[..., 0] if self.atoms is None else values

    def best(self) -> Int[Array, "... D"]:
        return _best(jax.vmap(self._completions)(self._candidates()))

    def soft_best(self, temperature: Array, key: PRNGKeyArray) -> Int[Array, "... D"]:
        tables = jax.vmap(self._completions)(self._candidates())
        noisy = tables + temperature * jax.random.gumbel(key, tables.shape)
        return _best(noisy, judge=np.flatnonzero(~self._fixed)[-1])

    def by_option(self) -> Float[Array, "... D K"]:
        """If only some candidates are tried, an option that none of them takes may still be legal, and so gets NaN."""
        options, scores = self.terms.options, self.scores
        if combinations(options, tuple(np.flatnonzero(self._fixed).tolist()), ()) is not None:
            return scores
        is_allowed = by_choice(self.legal[..., : sum(options.sizes)], options.sizes)
        return jnp.where(is_allowed & (scores < ILLEGAL / 2), jnp.nan, scores)

    @property
    def scores(self) -> Float[Array, "... D K"]:
        return jax.vmap(self._completions)(self._candidates()).max(0)

    @property
    def _fixed(self) -> Bool[np.ndarray, " D"]:
        """The picks that candidates fix. The mean over atoms is not a sum over picks, so atoms leave only one free."""
        options = self.terms.options
        fixed = np.isin(np.arange(len(options.sizes)), options.parents)
        return fixed if self.atoms is None else np.arange(len(fixed)) != np.flatnonzero(~fixed)[-1]

    def _table(self, index: Array) -> Float[Array, "... atoms D K"]:
        return by_choice(self.terms.given(index), self.terms.options.sizes)

    def _legal(self, index: Array) -> Bool[Array, "... D K"]:
        options = self.terms.options
        return by_choice(options.given(self.legal, index, jnp), options.sizes)

    def _expected(self, logits: Array, axis: int) -> Array:
        logits = jnp.moveaxis(logits, axis, -1)
        return logits[..., 0] if self.atoms is None else (jax.nn.softmax(logits) * self.atoms).sum(-1)

    def _candidates(self) -> Int[Array, "P ... D"]:
        options, batch = self.terms.options, self.base.shape[:-1]
        fixed = tuple(np.flatnonzero(self._fixed).tolist())
        if (every := combinations(options, fixed, batch)) is not None:
            return every

        def alone(index: Array) -> Float[Array, "... D K"]:
            values = self._expected(self.base[..., None, None] + self._table(index), -3)
            return jnp.where(self._legal(index), values, ILLEGAL)

        first = next(part.picks[0] for part in options.parts if part.after is None and part.picks[0] in fixed)
        scores = alone(in_turn(options, batch, alone))
        openings = jax.lax.top_k(scores[..., first, :], jax.core.min_dim(OPENINGS, scores.shape[-1]))[1]
        is_first = np.arange(len(options.sizes))[:, None] == first

        def completed(opening: Array) -> Array:
            is_other = is_first & (jnp.arange(scores.shape[-1]) != opening[..., None, None])
            return in_turn(options, batch, lambda index: alone(index) + is_other * ILLEGAL / 2)

        return jax.vmap(completed, in_axes=-1)(openings)

    def _completions(self, index: Int[Array, "... D"]) -> Float[Array, "... D K"]:
        """Returns for each option the best value of an action that takes it and has these fixed picks."""
        fixed = self._fixed
        table, legal = self._table(index), self._legal(index)
        taken = jnp.arange(legal.shape[-1]) == index[..., None]
        logits = self.base + (pick(table, index[..., None, :]) * fixed).sum(-1)
        settled = self._expected(logits, -1)[..., None, None]
        gains = jnp.where(fixed[:, None], 0.0, self._expected(logits[..., None, None] + table, -3) - settled)
        gains = jnp.where(legal & (taken | ~fixed[:, None]), gains, ILLEGAL)
        best = gains.max(-1, keepdims=True)
        is_possible = (best > ILLEGAL / 2).all(-2, keepdims=True)
        return jnp.where(is_possible, settled + (best.sum(-2, keepdims=True) - best) + gains, ILLEGAL)


def _best(tables: Float[Array, "P ... D K"], judge: int = 0) -> Int[Array, "... D"]:
    winner = tables[..., judge, :].max(-1).argmax(0)
    return pick(jnp.moveaxis(tables.argmax(-1), 0, -1), winner[..., None])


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
        """Returns the value of an action, or the logits `[..., atoms]` of its return."""
        values = self.base + pick(self.table, self.model.to_table(action)[..., None, :]).sum(-1)
        return values if self.model.support else values[..., 0]

    @property
    def scores(self) -> Float[Array, "... D K"]:
        if not self.model.support:
            return jnp.where(self.legal, self.table[..., 0, :, :], ILLEGAL)
        probabilities = jax.nn.softmax(jnp.moveaxis(self.base[..., None, None] + self.table, -3, -1))
        return jnp.where(self.legal, (probabilities * self.model.atoms).sum(-1), ILLEGAL)

    def best(self) -> Int[Array, "... D"]:
        """Returns the legal action with the highest value."""
        return self.model.from_table(self.scores.argmax(-1))

    def soft_best(self, temperature: Any, key: PRNGKeyArray) -> Int[Array, "... D"]:
        scores = self.scores
        return self.model.from_table((scores + temperature * jax.random.gumbel(key, scores.shape)).argmax(-1))

    def by_option(self) -> Float[Array, "... D K"]:
        """Returns for each option the value of the best legal action that takes it."""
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
        return math.prod(self.spec.layout.sizes) if self.joint else self.spec.outputs.size

    @property
    def atoms(self) -> Float[np.ndarray, " atoms"]:
        return np.linspace(*(self.support or (0, 0, 1)), dtype=np.float32)

    @property
    def _combinations(self) -> Int[np.ndarray, "K D"]:
        return np.indices(self.spec.layout.sizes, np.int32).reshape(-1, self._own_outputs).T

    def expected(self, values: Array) -> Array:
        """Returns the expected return, given the result of `QValues.of`."""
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
        if self.joint:
            scores = Scores(Options((own,)), outputs[..., :own])
        else:
            scores = scored(self.scorers, self.spec.options, features, self.spec.outputs.scores(outputs[..., :own]))
        options = scores.options
        seen = jnp.ones(options.mask_size, bool)
        if options.parts:
            seen = options.playable(None, features.present, base.shape[:-1], jnp)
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
        """Explores by a softmax at the temperature `scale`, or acts greedily if that is None."""
        if scale is None:
            return Draw(self.greedy(features, legal))
        return Draw(only_choices(self.values(features, legal).soft_best(scale, key)))

    def probabilities(self, features: Features, legal: Legal, scale: Any) -> Float[Array, "... D K"]:
        values = self.values(features, legal)
        if scale is None:
            return jax.nn.one_hot(values.best(), max(self.spec.options.among(features.rows).sizes))
        if not isinstance(values, QValues) or self.joint:
            raise BellmaxError("At a temperature, probabilities are known only for choices that are independent.")
        return jax.nn.softmax(values.scores / jnp.maximum(scale, 1e-12))


def too_large_for_joint_head(spec: EnvSpec) -> str | None:
    sizes = spec.layout.sizes
    if len(sizes) > 1 and not spec.choices and math.prod(sizes) > MAX_JOINT_ACTIONS:
        return (
            f"A joint head has an output for each combination of choices, up to {MAX_JOINT_ACTIONS:,}, "
            f"and choices of sizes {list(sizes)!s:.60} make more"
        )
    return None
