"""Fits an agent's acting model to a rule's actions."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from bellmax.agents.base import Agent
from bellmax.agents.batches import Trajectories, transitions_of
from bellmax.agents.optimizers import Trainable
from bellmax.compute import trees
from bellmax.compute.keys import branch, split
from bellmax.compute.precision import in_32_bits
from bellmax.data import spaces
from bellmax.data.experience import Rollout, Sample
from bellmax.maths.chains import Scores, distribution_of
from bellmax.maths.continuous import applied
from bellmax.maths.returns import masked_mean
from bellmax.maths.schedules import Clock
from bellmax.models.heads import Legal, Model, StochasticModel
from bellmax.models.values import QModel
from bellmax.networks.entities import Features
from bellmax.networks.rules import has_image
from bellmax.policies.function import PolicyFunction

BATCH_SIZE, SEQUENCE_LENGTH = 128, 32
EPOCHS, MOST_UPDATES = 250, 6_000
ROUNDS = 20
"""A recurrent model's states are computed anew this many times during the fit."""
LEARNING_RATE = 3e-3
MIXUP_WEIGHT, SPREAD_WEIGHT = 0.1, 0.1
"""These weights are small, so that the two further losses decide only what the labels leave open."""
SMOOTHING = 0.05
"""The probability that a stochastic model leaves to the options that the rule did not take, to explore them later."""
MARGIN = 0.05
"""How much less than the rule's option any other is taken to be worth, in units of normalized reward."""
EDGE = 0.99
"""An action at a bound is imitated only this far where a tanh produces it, since a saturated tanh learns nothing."""


def imitation_loss(
    model: Model, features: Features, legal: Legal, label: Sample, key: PRNGKeyArray
) -> Float[Array, "L N"]:
    """Returns how far the model is from taking the labelled action.

    Continuous actions count by their absolute error. A controller's rare large moves would dominate a squared one, and
    leave it imprecise near its set point, where it spends its time.
    """
    options = model.spec.options.among(features.rows)
    even = jnp.zeros((*features.pooled.shape[:-1], 1, sum(options.sizes)))
    other = distribution_of(Scores(options, even), legal).sample(key)
    if isinstance(model, QModel):  # the large-margin loss of Hester et al. (2018)
        values = model.values(features, legal)
        own = model.expected(values.of(label.discrete))
        rivals = (jax.lax.stop_gradient(values.best()), other)
        gaps = (model.expected(values.of(each)) - own + MARGIN * (each != label.discrete).any(-1) for each in rivals)
        return jax.nn.relu(jnp.stack(list(gaps))).sum(0) / MARGIN
    loss = _continuous_error(model, features, legal, label.continuous)
    if isinstance(model, StochasticModel):
        discrete = model.distribution(features, legal).discrete
        loss -= (1 - SMOOTHING) * discrete.log_prob(label.discrete) + SMOOTHING * discrete.log_prob(other)
    return loss


@in_32_bits
def cloned(agent: Agent, start: PolicyFunction, labelled: Rollout, key: PRNGKeyArray) -> PolicyFunction:
    """Returns the policy, fitted to the actions of a rollout that begins with a reset."""
    frames, columns = start.preprocessor.frames, labelled.valid.shape[1]
    history = spaces.zeros(start.preprocessor.space, (columns, frames - 1)) if frames > 1 else None
    updates = min(EPOCHS * labelled.valid.size // BATCH_SIZE, MOST_UPDATES) // ROUNDS + 1
    fitter = trees.replaced(agent, optimizer="adam", max_grad_norm=1.0)
    model = eqx.filter_jit(_fit)(fitter, start, dataclasses.replace(labelled, history=history), updates, key)
    return PolicyFunction(start.preprocessor, model)


def _fit(agent: Agent, start: PolicyFunction, labelled: Rollout, updates: int, key: PRNGKeyArray) -> Model:
    spec = start.model.spec
    whole = Trajectories.of(labelled, spec, start.preprocessor, transitions_of(labelled, 1.0, 1.0))
    length = SEQUENCE_LENGTH if start.model.trunk.cell else 1
    rate = optax.cosine_decay_schedule(LEARNING_RATE, ROUNDS * updates)

    def one_round(trainable: Trainable[Model], number: Array) -> tuple[Trainable[Model], None]:
        sequences, _ = dataclasses.replace(whole, carry=_carries(trainable.model, whole)).cut(length, ())

        def update(trainable: Trainable[Model], count: Array) -> tuple[Trainable[Model], None]:
            keys = split(branch(key, count), 3)
            chosen = jax.random.randint(keys[0], (max(BATCH_SIZE // length, 8),), 0, sequences.last.shape[1])
            batch = sequences.mapped(lambda array: array[:, chosen])

            def loss(model: Model) -> tuple[Array, None]:
                return _loss_of_fit(model, start.model, batch, keys[1]), None

            clock = Clock.at(0)._replace(key=keys[2] if spec.rules.module_mode == "training" else None)
            return trees.replaced(agent, learning_rate=rate(count)).descend(trainable, loss, clock)

        return jax.lax.scan(update, trainable, number * updates + jnp.arange(updates))

    return jax.lax.scan(one_round, agent.trainable(start.model), jnp.arange(ROUNDS))[0].model


def _loss_of_fit(model: Model, start: Model, batch: Trajectories, key: PRNGKeyArray) -> Float[Array, ""]:
    spec, features, keys = model.spec, model.trunk.features(batch.inputs), split(key)
    loss = batch.mean(imitation_loss(model, features, batch.legal, batch.sample, keys[0]))
    if isinstance(model, StochasticModel) and isinstance(start, StochasticModel) and model.state_dependent_std:
        # The fit changes the features, and that must not change how widely the policy explores.
        change = model.distribution(features, batch.legal).continuous.log_std - start.log_std
        loss += SPREAD_WEIGHT * batch.mean((change**2).sum(-1))
    if spec.layout.amounts and not spec.sets and not has_image(spec, model.network):
        loss += MIXUP_WEIGHT * _mixup_loss(model, batch, keys[1])
    return loss


def _mixup_loss(model: Model, batch: Trajectories, key: PRNGKeyArray) -> Float[Array, ""]:
    """Asks the continuous actions to be linear along the line through any two states (Zhang et al. 2018).

    A few long episodes show only a few set points, and most controllers are nearly linear between those.
    """
    shares = jax.random.uniform(key, batch.last.shape[1:], minval=-1, maxval=2)

    def mixed(array: Array) -> Array:
        share = shares.reshape(-1, *[1] * (array.ndim - 2))
        return array + share * (jnp.roll(array, 1, 1) - array) if eqx.is_inexact_array(array) else array

    inputs = batch.inputs
    features = model.trunk.features(dataclasses.replace(inputs, observation=jax.tree.map(mixed, inputs.observation)))
    errors = _continuous_error(model, features, batch.legal, mixed(batch.sample.continuous))
    return masked_mean(errors, batch.valid & jnp.roll(batch.valid, 1, 1))


def _continuous_error(model: Model, features: Features, legal: Legal, label: Array) -> Float[Array, "L N"]:
    layout = model.spec.layout
    wanted = jnp.where(layout.bounded & getattr(model, "squashed", True), jnp.clip(label, -EDGE, EDGE), label)
    taken = model.squash(model.greedy(features, legal)).continuous
    return jnp.abs(applied(taken, layout) - wanted).sum(-1)


def _carries(model: Model, whole: Trajectories) -> dict[str, Any]:
    """Returns the recurrent state with which the model enters each row."""
    trunk = model.trunk
    if trunk.cell is None:
        return {trunk.name: ()}

    def step(carry: Any, row: Any) -> tuple[Any, Any]:
        observation, first = trees.rows(row, None)
        return trunk.unroll(whole.preprocessor.normalized(observation), first, carry)[1], carry

    blank = jax.tree.map(lambda leaf: jnp.stack([leaf] * whole.first.shape[1]), trunk.initial_carry())
    return {trunk.name: jax.lax.scan(step, blank, (whole.observation, whole.first))[1]}
