"""What a practitioner would look at in a policy, measured on a small sample of its inputs."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bellmax.agents.base import Metrics
from bellmax.agents.batches import Trajectories
from bellmax.compute.keys import split
from bellmax.data.experience import Sample
from bellmax.maths.amounts import scaled_limits
from bellmax.maths.returns import masked_mean
from bellmax.models.heads import Legal, NeuralModel
from bellmax.networks.layers import Torso
from bellmax.networks.trunk import Inputs
from bellmax.policies.function import PolicyFunction

NAMES = ("dead_units", "exploration", "saturated_actions", "pinned_actions")
SEQUENCES, LENGTH = 16, 16
DORMANT = 0.025
"""A unit is dead if it is this much less active than its layer's mean (Sokar et al. 2023)."""
NEAR_A_BOUND = 0.02
"""In units of half the range."""


def of_trajectories(function: PolicyFunction, trajectories: Trajectories, key: PRNGKeyArray) -> Metrics:
    sequences, _ = trajectories.cut(min(LENGTH, len(trajectories.last)), None)
    stride = max(sequences.last.shape[1] // SEQUENCES, 1)
    sample = sequences.mapped(lambda array: array[:, ::stride])
    return measure(function, sample.inputs, sample.legal, sample.valid, key)


def measure(
    function: PolicyFunction, inputs: Inputs, legal: Legal, valid: Bool[Array, "L N"], key: PRNGKeyArray
) -> Metrics:
    model = function.model
    if not isinstance(model, NeuralModel):
        return {}
    rows = (model.trunk.features(inputs), legal, valid)
    features, legal, valid = jax.tree.map(lambda array: array.reshape(valid.size, *array.shape[2:]), rows)
    keys = split(key)
    _, greedy = function.choose(features, legal, None, None)
    _, exploring = function.choose(features, legal, jnp.zeros_like(greedy.continuous), keys[0])
    uniform = function.sometimes_uniform(greedy, features, legal, 1.0, keys[1])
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
