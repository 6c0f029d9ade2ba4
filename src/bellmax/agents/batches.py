"""Experience as agents see it: normalized, stacked, and with every invalid row made harmless."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from bellmax.compute import trees
from bellmax.data.experience import Rollout, Sample
from bellmax.data.fields import INFO, PENALTY, REWARD_FACTOR, WEIGHT, info_in
from bellmax.data.specs import EnvSpec
from bellmax.maths import returns
from bellmax.maths.returns import Transitions
from bellmax.models.heads import Legal
from bellmax.networks.preprocessor import Preprocessor
from bellmax.networks.trunk import Inputs


class BatchShape(NamedTuple):
    sequences: int
    length: int
    burn_in: int


def transitions_of(rollout: Rollout, gamma: Any, scale: Any, limit: float | None = None) -> Transitions:
    arrival = rollout.steps[1:]
    reward = arrival.reward if limit is None else jnp.clip(arrival.reward, -limit, limit)
    if PENALTY in (extras := rollout.extras or {}):
        reward = (reward - extras[PENALTY]) * extras[REWARD_FACTOR]
    discount = gamma * ~arrival.terminated * arrival.discount
    return Transitions(jnp.where(rollout.valid, reward * scale, 0), discount, rollout.valid)


def _blank_invalid(valid: Array, tree: Any) -> Any:
    """Zeroes the invalid rows. Masking the loss is too late: an overflow in a masked row still gives a NaN gradient."""
    return trees.where(valid, tree, jax.tree.map(jnp.zeros_like, tree))


def _fields(rollout: Rollout) -> dict[str, Array]:
    """A field is 0 where the transition is not real, and where info gave no number."""
    fields = rollout.fields
    fields |= {INFO + key: jnp.where(jnp.isnan(each), 0, each) for key, each in info_in(fields).items()}
    return dict(_blank_invalid(rollout.valid, fields))


def _seen(rollout: Rollout) -> Any:
    """Returns the observations, with zeros for those that no transition starts from or bootstraps from."""
    edge = jnp.zeros_like(rollout.valid[:1])
    used = jnp.concatenate([rollout.valid, edge]) | (~rollout.steps.first & ~rollout.steps.terminated)
    return _blank_invalid(used, rollout.steps.observation)


class Batch(eqx.Module):
    """`[L, N]` n-step transitions from replay. Without memory, L is 1."""

    inputs: Inputs
    legal: Legal
    action: Sample
    reward: Float[Array, "L N"]
    """The reward, discounted and summed over up to `n_step` steps."""
    discount: Float[Array, "L N"]
    """The factor on the value at `next_inputs`: the product of the steps' discounts, or 0 after a termination."""
    next_inputs: Inputs
    next_legal: Legal
    valid: Bool[Array, "L N"]
    weights: Float[Array, " N"]
    fields: dict[str, Array]
    """`[L, N, ...]`: each field of the first step of each transition, by name."""
    sums: dict[str, Float[Array, "L N"]]
    """Each field that is one float, summed and discounted over the same steps as `reward`."""

    @property
    def info(self) -> dict[str, Float[Array, "L N"]]:
        """The keys of `Env(info=)`, summed like `reward`. A cost's target is `info["cost"] + discount * value`."""
        return info_in(self.sums)

    def mean(self, values: Float[Array, "L N"]) -> Float[Array, ""]:
        """Returns the mean over real transitions, with the importance weights of replay and of a log."""
        return returns.masked_mean(self.weights * values, self.valid)

    @classmethod
    def of(
        cls,
        window: Rollout,
        weights: Array,
        spec: EnvSpec,
        preprocessor: Preprocessor,
        shape: BatchShape,
        steps: Transitions,
    ) -> "Batch":
        """Builds a batch from windows: rows that fill the frame stack, burn-in rows, the sequence, and n steps more."""
        start = preprocessor.frames - 1
        context = start + shape.burn_in
        sequence = slice(context, context + shape.length)
        seen = (preprocessor.of_window(_seen(window), window.steps.first), window.steps.first[start:])
        carry = trees.rows(window.carry, start)
        steps = trees.rows(steps, slice(context, None))
        n_step = len(steps.valid) - shape.length + 1
        (reward, discount, valid), arrival = returns.n_step(steps, n_step)
        fields = trees.rows(_fields(window), slice(context, None))
        floats = {name: each for name, each in fields.items() if each.ndim == 2 and each.dtype == jnp.float32}
        action = spec.layout.encode(trees.rows(window.action, sequence), valid.shape, jnp)
        return cls(
            inputs=Inputs(*trees.rows(seen, slice(sequence.stop - start)), carry, shape.burn_in),
            legal=spec.unpack(trees.rows(window.steps.mask, sequence), jnp),
            action=_blank_invalid(valid, action),
            reward=reward,
            discount=discount,
            next_inputs=Inputs(*seen, carry, shape.burn_in, arrival),
            next_legal=spec.unpack(trees.rows(window.steps.mask, (context + arrival, jnp.arange(len(weights)))), jnp),
            valid=valid,
            weights=weights * fields[WEIGHT][0] if WEIGHT in fields else weights,
            fields=trees.rows(fields, slice(shape.length)),
            sums={name: returns.n_step(steps._replace(reward=each), n_step)[0].reward for name, each in floats.items()},
        )


class Trajectories(eqx.Module):
    """A fresh rollout. Inputs have one row more than the rest, for bootstrapping."""

    spec: EnvSpec = eqx.field(static=True)
    preprocessor: Preprocessor
    observation: Any
    """The stacked observations, not yet normalized, so that images stay bytes until their batch is learned from."""
    first: Bool[Array, "T+1 B"]
    carry: dict[str, Any]
    mask: Any
    sample: Sample
    log_prob: Float[Array, "T B"]
    transitions: Transitions
    last: Bool[Array, "T B"]
    fields: dict[str, Array]
    """`[T, B, ...]`: each field of each transition, by name."""
    trace_decay: Float[Array, ""] | None = None
    """The largest GAE lambda that suits the episodes so far, where that is measured. It is None in a batch."""

    @classmethod
    def of(
        cls, rollout: Rollout, spec: EnvSpec, preprocessor: Preprocessor, transitions: Transitions
    ) -> "Trajectories":
        steps = rollout.steps
        observation, _ = preprocessor.stacked(_seen(rollout), steps.first, rollout.history)
        drawn = rollout.sample or spec.layout.encode(rollout.action, rollout.valid.shape, jnp)
        sample, log_prob = _blank_invalid(rollout.valid, (drawn, rollout.log_prob))
        mask = trees.rows(steps.mask, slice(-1))
        seen = (observation, steps.first, rollout.carry, mask)
        return cls(spec, preprocessor, *seen, sample, log_prob, transitions, steps.last[1:], _fields(rollout))

    @property
    def info(self) -> dict[str, Float[Array, "T B"]]:
        """The keys of `Env(info=)`, from the step that each action led to. A value is 0 where that gave none."""
        return info_in(self.fields)

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.preprocessor.normalized(self.observation), self.first, trees.rows(self.carry, 0))

    @property
    def legal(self) -> Legal:
        return self.spec.unpack(self.mask, jnp)

    @property
    def valid(self) -> Bool[Array, "T B"]:
        return self.transitions.valid

    def mean(self, values: Float[Array, "T B"]) -> Float[Array, ""]:
        """Returns the mean over real transitions, with the importance weights of a log."""
        return returns.masked_mean(values * self.fields[WEIGHT] if WEIGHT in self.fields else values, self.valid)

    def advantages(
        self, values: Float[Array, "T+1 B"], decay: float | Array, reward: Float[Array, "T B"] | None = None
    ) -> Float[Array, "T B"]:
        """Returns the GAE advantages of the environment's reward, or of another signal such as a cost."""
        transitions = self.transitions if reward is None else self.transitions._replace(reward=reward)
        return returns.advantages(transitions, values, decay)

    def only(self, columns: Bool[Array, " B"]) -> "Trajectories":
        return dataclasses.replace(self, transitions=self.transitions._replace(valid=self.valid & columns))

    def cut(self, length: int, beside: Any) -> tuple["Trajectories", Any]:
        """Cuts the trajectories and `beside` into columns of `length` transitions, without a bootstrap row."""
        total = len(self.last)

        def cut(array: Array) -> Array:
            array = jnp.pad(array[:total], [(0, -total % length)] + [(0, 0)] * (array.ndim - 1))
            array = array.reshape(-(-total // length), length, *array.shape[1:]).swapaxes(0, 1)
            return array.reshape(length, array.shape[1] * array.shape[2], *array.shape[3:])

        return self.mapped(cut), jax.tree.map(cut, beside)

    def mapped(self, function: Callable[[Array], Array]) -> "Trajectories":
        """Returns these trajectories with `function` applied to each `[T, B]` array."""
        rows = trees.replaced(self, preprocessor=None, trace_decay=None)
        return trees.replaced(jax.tree.map(function, rows), preprocessor=self.preprocessor)
