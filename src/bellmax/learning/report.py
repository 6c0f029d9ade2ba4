"""The metrics that a round of learning reports to the host, with those that show a policy's health."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bellmax.agents.base import Metrics
from bellmax.agents.batches import Trajectories
from bellmax.compute.keys import split
from bellmax.compute.packing import SMALL
from bellmax.data.experience import Sample
from bellmax.maths.continuous import scaled_limits
from bellmax.maths.returns import masked_mean
from bellmax.models.heads import Legal, NeuralModel
from bellmax.networks.layers import Torso
from bellmax.networks.trunk import Inputs
from bellmax.policies.function import PolicyFunction

VITALS = ("dead_units", "exploration", "saturated_actions", "pinned_actions")
MEASURED = "vitals_measured"
"""The metric for the fraction of updates that measured the vitals. The other updates report 0 for them."""
SEQUENCES, LENGTH = 16, 16
DORMANT = 0.025
"""A unit counts as dead if its activity is at most this fraction of its layer's mean (Sokar et al. 2023)."""
NEAR_A_BOUND = 0.02
"""An action this close to a bound, in units of half its range, counts as saturated."""


def vitals_of_trajectories(function: PolicyFunction, trajectories: Trajectories, key: PRNGKeyArray) -> Metrics:
    sequences, _ = trajectories.cut(min(LENGTH, len(trajectories.last)), None)
    stride = max(sequences.last.shape[1] // SEQUENCES, 1)
    sample = sequences.mapped(lambda array: array[:, ::stride])
    return vitals_of(function, sample.inputs, sample.legal, sample.valid, key)


def vitals_of(
    function: PolicyFunction, inputs: Inputs, legal: Legal, valid: Bool[Array, "L N"], key: PRNGKeyArray
) -> Metrics:
    model = function.model
    if not isinstance(model, NeuralModel):
        return {}
    rows = (model.trunk.features(inputs), legal, valid)
    features, legal, valid = jax.tree.map(lambda array: array.reshape(valid.size, *array.shape[2:]), rows)
    keys = split(key)
    _, greedy, _ = function.choose(features, legal, None, None)
    _, exploring, _ = function.choose(features, legal, jnp.zeros_like(greedy.continuous), keys[0])
    uniform, _ = function.sometimes_uniform(greedy, features, legal, 1.0, keys[1])
    most = masked_mean(_distance(uniform, greedy), valid)
    metrics = {"exploration": jnp.where(most > 0, masked_mean(_distance(exploring, greedy), valid) / most, 1)}
    if isinstance(model.head.torso, Torso) and model.head.torso.layers:
        activity = [_column_means(jnp.abs(layer), valid) for layer in model.head.torso.activations(features.pooled)]
        metrics["dead_units"] = jnp.concatenate([units <= DORMANT * units.mean() for units in activity]).mean()
    if model.spec.layout.amounts:
        low, high = scaled_limits(model.spec.layout)
        side = 1.0 * (greedy.continuous >= high - NEAR_A_BOUND) - (greedy.continuous <= low + NEAR_A_BOUND)
        metrics["saturated_actions"] = _column_means(jnp.abs(side), valid).mean()
        metrics["pinned_actions"] = jnp.abs(_column_means(side, valid)).mean()
    return metrics


def _distance(first: Sample, second: Sample) -> Float[Array, " N"]:
    apart = jnp.minimum(jnp.abs(first.continuous - second.continuous), 2)
    return (first.discrete != second.discrete).sum(-1) + apart.sum(-1)


def _column_means(values: Float[Array, "N C"], valid: Bool[Array, " N"]) -> Float[Array, " C"]:
    return jax.vmap(masked_mean, (1, None))(values, valid)


@jax.tree_util.register_dataclass
@dataclass
class Report:
    """A round's metrics in one array, so that they reach the host in one transfer."""

    names: tuple[str, ...] = field(metadata={"static": True})
    values: Float[Array | np.ndarray, " metrics+2"]
    """The metrics, then 1 unless the learner's phase is over, and then 1 if they and the new state are all finite."""

    def read(self) -> tuple[dict[str, float], bool]:
        *values, _, finite = np.asarray(self.values).tolist()
        metrics = dict(zip(self.names, values, strict=True))
        if (share := metrics.pop(MEASURED, 1.0)) != 1:
            rare = {name: metrics.pop(name) for name in VITALS if name in metrics}
            metrics |= {name: total / share for name, total in rare.items() if share}
        return metrics if metrics["updates"] else {"updates": 0.0}, bool(finite)

    @property
    def finite(self) -> bool:
        return bool(np.asarray(self.values)[-1])

    @property
    def goes_on(self) -> Any:
        """Whether the next round may follow without the learner's attention. It also works in compiled code."""
        return self.values[-2] * self.values[-1] == 1

    def merged(self, rows: Sequence[np.ndarray]) -> "Report":
        """Returns one report from the values of several like this one."""
        table = np.array(rows, np.float64)
        column = self.names.index("updates")
        values = table[:, column] @ table / max(table[:, column].sum(), 1)
        values[column] = table[:, column].sum()
        values[-2:] = table[:, -2:].min(0)
        return Report(self.names, values)


def mean_of(rounds: Sequence[dict[str, float]]) -> dict[str, float]:
    """Combines the metrics of several rounds, weighted by their numbers of updates."""

    def mean(name: str) -> float:
        values, updates = zip(*((each[name], each["updates"]) for each in rounds if name in each), strict=True)
        return float(sum(updates) if name == "updates" else np.average(values, weights=updates))

    return {name: mean(name) for name in dict.fromkeys(name for each in rounds for name in each)}


def all_finite(tree: Any) -> Bool[Array, ""]:
    arrays = jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array))
    small = jnp.concatenate([array.ravel() for array in arrays if array.size <= SMALL])  # one kernel for them all
    # XLA sums numbers much faster than it combines flags.
    zeros = sum((array - array).sum() for array in (small, *(array for array in arrays if array.size > SMALL)))
    return jnp.isfinite(zeros)
