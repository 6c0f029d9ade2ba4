"""Learning from a rollout in several passes of shuffled batches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from bellmax.agents.base import BatchedAgent, Collection, Metrics, RolloutAgent
from bellmax.agents.batches import Trajectories
from bellmax.agents.optimizers import Trainable, Weights
from bellmax.compute import trees
from bellmax.compute.devices import spread
from bellmax.maths.returns import masked_mean
from bellmax.maths.schedules import Clock, Schedule
from bellmax.settings import NonNegative, Positive
from bellmax.settings.schema import Repeats, Rows

Loss = Callable[[Weights, Trajectories, Any], tuple[Array, Metrics]]


class Passes(NamedTuple):
    """The metrics of each batch of each epoch, and whether its update was tried and kept."""

    history: Metrics
    tried: Bool[Array, " updates"]
    kept: Bool[Array, " updates"]

    def metrics(self) -> Metrics:
        means = {name: masked_mean(values, self.tried) for name, values in self.history.items()}
        return means | {"updates": self.kept.sum()}


class OnPolicyAgent(RolloutAgent, BatchedAgent):
    """Learns from each fresh rollout. A subclass gets memory, masks, workers and every kind of environment."""

    learning_rate: NonNegative | Schedule = Schedule(start=5e-4)
    max_grad_norm: Positive | None = 0.5
    rollout_steps: Rows = 256
    """The number of steps in each environment between rounds of learning."""
    epochs: Repeats = 10
    """The number of passes over each rollout."""

    default_batch_sizes = (128, 128)

    def collection(self, num_envs: int) -> Collection:
        return Collection(length=self.rollout_steps)

    def descend_in_batches(
        self,
        trainable: Trainable[Weights],
        loss: Loss[Weights],
        trajectories: Trajectories,
        targets: Any,
        clock: Clock,
        key: PRNGKeyArray,
    ) -> tuple[Trainable[Weights], Metrics]:
        """Descends `loss(model, batch, targets) -> (scalar, metrics)` for `epochs` passes. Returns the mean metrics.

        `targets` is any pytree of `[T, B]` arrays, which are cut into batches with the trajectories.
        """
        trainable, passes = self.descend_while(None, trainable, loss, trajectories, targets, clock, key)
        return trainable, passes.metrics()

    def descend_while(
        self,
        should_continue: Callable[[Metrics], Array] | None,
        trainable: Trainable[Weights],
        loss: Loss[Weights],
        trajectories: Trajectories,
        targets: Any,
        clock: Clock,
        key: PRNGKeyArray,
    ) -> tuple[Trainable[Weights], Passes]:
        """Like `descend_in_batches`, but stops before the first batch whose metrics fail `should_continue`."""
        sequences, targets = trajectories.cut(self.batch_shape.length, targets)
        clock = clock._replace(pace=_pace(trajectories.valid))
        order = _shuffled(sequences.last.shape[1], self.batch_shape.sequences, self.epochs, key)

        def learn(trainable: Trainable[Weights], turn: tuple[Array, Array]) -> tuple[Trainable[Weights], Metrics]:
            number, index = turn

            def chosen(array: Array) -> Array:
                return spread(array[:, index], axis=1)

            batch = sequences.mapped(chosen).only(index >= 0)
            own = jax.tree.map(chosen, targets)
            trainable, metrics, norm = self.descend_and_measure(
                trainable, lambda model: loss(model, batch, own), clock.branched(number)
            )
            return trainable, metrics | {"gradient_norm": norm}

        turns = (jnp.arange(len(order)), order)
        if should_continue is None:
            trainable, history = jax.lax.scan(learn, trainable, turns)
            return trainable, Passes(history, *jnp.ones((2, len(order)), bool))
        blank = trees.zeros_like(jax.eval_shape(learn, trainable, trees.rows(turns, 0))[1])

        def learn_unless_stopped(carry: tuple[Any, Array], turn: Any) -> tuple[Any, Passes]:
            trainable, tried = carry
            learned, metrics = jax.lax.cond(tried, learn, lambda trainable, _: (trainable, blank), trainable, turn)
            kept = tried & should_continue(metrics)
            return (trees.where(kept, learned, trainable), kept), Passes(metrics, tried, kept)

        (trainable, _), passes = jax.lax.scan(learn_unless_stopped, (trainable, jnp.bool(True)), turns)
        return trainable, passes


def _pace(valid: Bool[Array, "T B"]) -> Array:
    """Returns a factor on the step size: the root of the fraction of rows in use. A run's last rollout may be mostly
    padding, and its few transitions must not undo the policy. Any rollout's last row may hold only resets."""
    rows = len(valid) + 1 - valid.any(1)[::-1].argmax()
    return jnp.sqrt(jnp.minimum(rows / len(valid), 1))


def _shuffled(count: int, most: int, epochs: int, key: PRNGKeyArray) -> Int[Array, "updates N"]:
    """Returns the indices of each batch. An epoch has each sequence once, in equal batches padded with -1."""
    batches = -(-count // most)
    size = -(-count // batches)
    # Sorting plain numbers is several times quicker than argsort, so each index is kept in the low bits of its key.
    low_bits = np.uint32(2 ** count.bit_length() - 1)
    keys = jax.random.bits(key, (epochs, count), jnp.uint32) & ~low_bits | jnp.arange(count, dtype=jnp.uint32)
    order = (jnp.sort(keys, stable=False) & low_bits).astype(jnp.int32)
    order = jnp.pad(order, ((0, 0), (0, batches * size - count)), constant_values=-1)
    return order.reshape(epochs, size, batches).swapaxes(1, 2).reshape(-1, size)
