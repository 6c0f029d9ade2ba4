"""Easing a policy that is already good into learning. Its critics start from nothing, and would lead it astray."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bellmax.agents.critics import ActionCritic, Critic
from bellmax.agents.optimizers import Trainable
from bellmax.compute import trees
from bellmax.learning.statistics import Statistics
from bellmax.policies.values import QModel
from bellmax.settings import NonNegative, Positive, Settings, Share


class Handover(Settings):
    """The schedule by which a policy from `start_from` begins to learn.

    Durations are multiples of `Update.critic_needs`, the number of updates that a fresh critic needs to become useful.
    """

    hold: NonNegative = 1.0
    """The duration of the first phase, in which the critics learn and the policy's weights stay fixed."""
    ramp: Positive = 4.0
    """The duration of the second phase, in which the size of the policy's updates grows from 0 to `pace`."""
    longest: Share | None = 0.2
    """The largest share of a run that each of those two phases takes."""
    earliest: NonNegative = 0.0
    """The shortest duration of both phases together, however short the run is."""
    epsilon: Share = 0.0
    """The probability of a uniformly random action during both phases."""
    pace: Share = 1.0
    """The size of the policy's updates after both phases, as a share of their size in a run from scratch."""
    averaging: Share = 0.15
    """The greedy policy averages its weights over this share of the run, beginning with those that it started from."""

    @classmethod
    def needed_by(cls, state: Any) -> "Handover | None":
        """An agent needs none unless it acts on values that it learns, and without critics it has none to wait for."""
        if trees.nodes(ActionCritic, state):
            # The policy follows its slope, which it can learn only from other actions than the policy's own.
            return cls(earliest=1.5, epsilon=0.25)
        if trees.nodes(Critic, state):
            return cls()
        return cls(hold=0) if trees.nodes(QModel, state) else None

    def share(self, done: Any, planned: Any, unit: int) -> Float[Array, ""]:
        """How much of each change is taken, after `done` of the run's `planned` updates or rounds."""
        most = jnp.inf if self.longest is None else self.longest * planned
        hold = jnp.minimum(self.hold * unit, most - 1)  # A run of very few rounds learns from its first.
        ramp = jnp.maximum(jnp.minimum(self.ramp * unit, most), self.earliest * unit - hold)
        return self.pace * jnp.clip((done - hold) / ramp, 0, 1) ** 2


def eased(old: Any, new: Any, share: Float[Array, ""]) -> Any:
    """Critics and optimizers as they are now, and all else only that share of its way."""

    def ease(before: Any, after: Any) -> Any:
        if isinstance(after, Trainable):
            return Trainable(eased(before.model, after.model, share), after.optimizer_state)
        return before + share * (after - before) if eqx.is_inexact_array(after) else after

    return jax.tree.map(ease, old, new, is_leaf=lambda node: isinstance(node, Trainable | Critic))


def eased_statistics(old: Statistics, new: Statistics, share: Float[Array, ""]) -> Statistics:
    """A change of the inputs' scale changes the policy too."""
    moments = eased(old.preprocessor.where_empty(new.preprocessor).moments, new.preprocessor.moments, share)
    return dataclasses.replace(new, preprocessor=dataclasses.replace(new.preprocessor, moments=moments))
