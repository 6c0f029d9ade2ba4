"""Replay as pure functions over one ring of rows.

Rows of all streams share the ring in order of arrival, and each points to the next of its own stream.
An item is the window of rows that follows from one row. Every row of a window is newer than its
first, so a window is whole for exactly as long as that row is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from bellmax.compute.precision import in_32_bits
from bellmax.data.experience import Rollout, TimeStep
from bellmax.data.naming import stored_as
from bellmax.errors import BellmaxError
from bellmax.replay import tree
from bellmax.replay.config import DEFAULT_BYTES, DEFAULT_CAPACITY, Replay
from bellmax.settings.tables import to_table

FIRST, TERMINATED, TRUNCATED, FLAG_BITS = 1, 2, 4, 3
BOOKKEEPING_BYTES = 8.3
"""The bytes that each row needs for its link and its share of the sum tree."""
MIN_PRIORITY = 1e-6
"""The smallest priority, so that an item with no error can still be sampled."""

Serials = UInt32[Array, "..."]
"""Serial numbers of rows, in order of arrival. They wrap, which is harmless since only differences are used."""


@stored_as("observation", "reward", "mask", "fields", "carry", "action", extras="policy_fields")
class RingRows(NamedTuple):
    observation: Any
    reward: Any
    mask: Any
    fields: Any
    carry: Any
    action: Any
    """The action that led to the row, so that a rollout's last row is complete too."""
    extras: Any

    @classmethod
    def of(cls, rollout: Rollout) -> "RingRows":
        steps = rollout.steps
        return cls(
            steps.observation, steps.reward, steps.mask, steps.fields, rollout.carry, rollout.action, rollout.extras
        )

    def mapped(self, function: Callable[..., Any], slots: Array, *others: "RingRows") -> "RingRows":
        """Maps `function(array, *others, slots)` over the arrays. No action led to a rollout's first row."""
        every = (self, *others)
        of_steps = jax.tree.map(lambda *arrays: function(*arrays, slots), *(each[:-2] for each in every))
        of_actions = jax.tree.map(lambda *arrays: function(*arrays, slots[1:]), *(each[-2:] for each in every))
        return RingRows(*of_steps, *of_actions)


@stored_as("rows", "links", "weights", "written", "cursor", "max_priority")
class RingState(NamedTuple):
    rows: RingRows
    links: UInt32[Array, " capacity"]
    """For each row, the slot of its stream's next row in the high bits, and its three flags in the low ones."""
    weights: tree.SumTree
    """For each row, the weight of the window that starts there; 0 if there is none."""
    written: Serials
    cursor: Int[Array, ""]
    max_priority: Float[Array, ""]


class Drawn(NamedTuple):
    """Windows sampled from replay."""

    rollout: Rollout
    """`[window, N]` time steps, and the actions between them."""
    keys: Serials
    """`[N]` keys that identify the windows when their priorities are updated."""
    weights: Float[Array, " N"]
    """The importance weights, of which the largest is 1."""


def _stored(ring: Array, rows: Any, slots: Array) -> Array:
    """Writes rows to their slots. A row whose slot lies beyond the ring is dropped."""
    return ring.at[slots].set(rows.astype(ring.dtype), mode="drop")


def row_bytes(example: Rollout) -> float:
    return BOOKKEEPING_BYTES + sum(leaf[0, 0].nbytes for leaf in jax.tree.leaves(RingRows.of(example)))


@dataclass(frozen=True)
class Ring:
    replay: Replay
    capacity: int
    window: int
    """The number of rows in one item, which is one more than its transitions."""
    context: int
    """The number of transitions that begin a window and are not learned from. The one after them is always real."""
    whole: bool = True
    """Whether a window must have all its rows. Otherwise each transition leads a window, even at the ends of a
    stream, where rows that are `first` stand in for the missing ones.
    """

    @classmethod
    def holding(cls, example: Rollout, replay: Replay, length: int, context: int = 0, whole: bool = True) -> "Ring":
        """Returns a ring for windows of `length` transitions, with rows like the example's."""
        capacity = replay.capacity or min(DEFAULT_CAPACITY, int(DEFAULT_BYTES / row_bytes(example)))
        if length >= capacity:
            raise BellmaxError(f"A capacity of {capacity} rows cannot hold windows of {length} transitions.")
        return cls(replay, capacity, length + 1, context, whole)

    def description(self) -> dict[str, Any]:
        """Returns the settings that a stored ring depends on. Its device is not among them."""
        window = {"length": self.window - 1, "context": self.context, "whole": self.whole}
        return to_table(self.replay) | {"capacity": self.capacity, "host": False} | window

    @in_32_bits
    def empty(self, example: Rollout) -> RingState:
        rows = jax.tree.map(lambda leaf: jnp.zeros((self.capacity, *leaf.shape[2:]), leaf.dtype), RingRows.of(example))
        links = jnp.zeros(self.capacity, jnp.uint32)
        return RingState(rows, links, tree.empty(self.capacity), jnp.uint32(0), jnp.int32(0), jnp.float32(1))

    def _locate(self, state: RingState, serials: Serials) -> tuple[Int[Array, "..."], Bool[Array, "..."]]:
        """Returns each row's slot, or one beyond the ring if it was overwritten, and whether it is still there."""
        age = state.written - 1 - serials
        alive = age < self.capacity
        return jnp.where(alive, (state.cursor - 1 - age.astype(jnp.int32)) % self.capacity, self.capacity), alive

    @in_32_bits
    def add(
        self, state: RingState, rollout: Rollout, tail: UInt32[Array, "window-1 B"], continues: Bool[Array, " B"]
    ) -> tuple[RingState, Serials]:
        """Stores a rollout, and returns its tail: the rows whose windows the next rollout will complete.

        A column that `continues` the one that left `tail` begins with that one's last row.
        """
        length, columns = rollout.valid.shape
        fillers = 0 if self.whole else self.context
        fresh = jnp.cumsum(~continues, dtype=jnp.uint32) * (fillers + 1)
        opening = jnp.where(continues, tail[-1], state.written + fresh - 1)
        later = state.written + fresh[-1] + jnp.arange(length * columns, dtype=jnp.uint32).reshape(length, columns)
        before = jnp.arange(self.window - 2, 0, -1, dtype=jnp.uint32)[:, None]
        gone = state.written - 1 - self.capacity
        lead_in = jnp.where(continues, tail[:-1], jnp.where(before <= fillers, opening - before, gone))
        chain = jnp.concatenate([lead_in, opening[None], later])
        added = fresh[-1] + length * columns
        cursor = (state.cursor + added.astype(jnp.int32)) % self.capacity
        state = state._replace(written=state.written + added, cursor=cursor)

        chain_slots, alive = self._locate(state, chain)
        start = self.window - 2
        rows = state.rows.mapped(_stored, chain_slots[start:], RingRows.of(rollout))
        links = self._linked(state.links, rollout.steps, chain_slots[start - fillers :], continues)

        # The windows that this rollout makes ready: by their last row, or by their first real transition.
        ready = 0 if self.whole else start - self.context
        real = links[chain_slots[ready + self.context + 1 :][:length]] & FIRST == 0
        weights = jnp.zeros(chain[ready:].shape).at[:length].set(real * self._weight(state.max_priority))
        sums = tree.write(state.weights, chain_slots[ready:].ravel(), weights.ravel(), alive[ready:].ravel())
        return state._replace(rows=rows, links=links, weights=sums), chain[length:]

    def _linked(self, links: Array, steps: TimeStep, slots: Int[Array, "rows B"], continues: Array) -> Array:
        """Writes the links. A stream's last row links to itself, and new streams get filler rows before their steps."""
        flags = (FIRST * steps.first + TERMINATED * steps.terminated + TRUNCATED * steps.truncated).astype(jnp.uint32)
        following = jnp.concatenate([slots[1:], slots[-1:]]).astype(jnp.uint32)
        if fillers := len(slots) - len(flags):
            # Frames and memory are reset at the first step, so what the fillers hold does not matter.
            flags = jnp.asarray(flags).at[0].set(jnp.where(continues, flags[0], FIRST))
            flags = jnp.concatenate([jnp.full((fillers, len(continues)), FIRST, jnp.uint32), flags])
            slots = slots.at[:fillers].set(jnp.where(continues, self.capacity, slots[:fillers]))
        return _stored(links, following << FLAG_BITS | flags, slots)

    def _weight(self, priority: Array) -> Array:
        return priority**self.replay.exponent if self.replay.prioritized else jnp.ones_like(priority)

    def can_draw(self, state: RingState) -> Bool[Array, ""]:
        return tree.total(state.weights) > 0

    @in_32_bits
    def draw(self, state: RingState, count: int, correction: Float[Array, ""], key: PRNGKeyArray) -> Drawn:
        starts = tree.draw(state.weights, count, key)
        weights = jnp.ones(count)
        if self.replay.prioritized:
            probabilities = tree.read(state.weights, starts)
            weights = (probabilities.min() / probabilities) ** correction
        keys = state.written - 1 - ((state.cursor - 1 - starts) % self.capacity).astype(jnp.uint32)
        return Drawn(self.read(state, starts), keys, weights)

    def read(self, state: RingState, starts: Int[Array, " N"]) -> Rollout:
        def follow(slot: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
            link = tree.take(state.links, slot)
            return (link >> FLAG_BITS).astype(jnp.int32), (slot, link)

        _, (slots, links) = jax.lax.scan(follow, starts, length=self.window, unroll=self.window <= 4)
        rows = state.rows.mapped(tree.take, slots)
        first, terminated, truncated = (links & flag != 0 for flag in (FIRST, TERMINATED, TRUNCATED))
        if not self.whole:
            first = first.at[1:].set(first[1:] | (slots[1:] == slots[:-1]))
        steps = TimeStep(rows.observation, rows.reward, first, terminated, truncated, rows.mask, fields=rows.fields)
        return Rollout(steps, rows.action, carry=rows.carry, extras=rows.extras)

    def priorities(self, errors: Float[Array, "L N"], valid: Bool[Array, "L N"]) -> Float[Array, " N"]:
        """Mixes each sequence's largest and mean error (Kapturowski et al. 2019)."""
        sizes = jnp.where(valid, jnp.abs(errors), 0)
        share = self.replay.max_share
        return share * sizes.max(0) + (1 - share) * sizes.sum(0) / jnp.maximum(valid.sum(0), 1)

    @in_32_bits
    def reprioritize(self, state: RingState, keys: Serials, priorities: Float[Array, " N"]) -> RingState:
        """Updates of windows that have been overwritten since they were drawn are dropped."""
        if not self.replay.prioritized:
            return state
        slots, alive = self._locate(state, keys)
        wanted = alive & jnp.isfinite(priorities)
        priorities = jnp.maximum(priorities, MIN_PRIORITY)
        return state._replace(
            weights=tree.write(state.weights, slots, self._weight(priorities), wanted),
            max_priority=jnp.maximum(state.max_priority, jnp.where(wanted, priorities, 0).max()),
        )
