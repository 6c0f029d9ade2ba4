"""The seat as an input of the networks. It stays at zero until the games show that the observation is not enough.

That is so once two seats have had the same observation, unless the game is zero-sum and pays all seats alike for the
same action. In such a game one strategy is the best for every seat.
"""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8, UInt32

from bellmax.compute import trees
from bellmax.data import spaces
from bellmax.data.experience import Rollout, TimeStep, with_fields
from bellmax.data.fields import StepField
from bellmax.data.joins import path_of
from bellmax.data.naming import stored_as
from bellmax.networks.preprocessor import TaskInput
from bellmax.networks.rules import ModelSpec

UNKNOWN = -1
SEAT = StepField("seat", shape=(2,), default=(UNKNOWN, 0), producer="environment", is_input=True)
"""The seat's position in the policy's own list, and 1 if the games have shown that the sum of the returns varies."""
SEAT_PATH = path_of(SEAT)
SLOTS = 1024
"""The size of the hash tables of observations and of decisions."""
MOST_COMPARED = 8
"""When rewards are compared, all seats from this one on count as one."""
DECAY = 0.998
"""The weight of older comparisons after each new one, so that play in a new part of the game soon counts."""
SIGNIFICANT = 6.0
"""The z-score above which rewards are taken to depend on the seat. It is high because the test is repeated often."""
ENOUGH_SHARED = 256
LEAST_COMPARED = 0.05
"""If a smaller share of the shared observations recurs, rewards cannot be compared, so the seat becomes an input."""
RAMP = 64
"""The input grows to its full size over this many shared observations, so a rare coincidence hardly changes play."""
PROBES = (8, 256)
PROBE_NUMBERS = 2**14


def with_seats(step: TimeStep, seat: Any, general_sum: Any, xp: Any) -> TimeStep:
    """Adds the seat field to a step. `seat` and `general_sum` may be single numbers, or have one value for each row."""
    columns = [xp.broadcast_to(xp.asarray(value, np.float32), step.first.shape) for value in (seat, general_sum)]
    return with_fields(step, {SEAT.name: xp.stack(columns, -1)})


@stored_as()
class SeatEncoder(eqx.Module):
    """Turns a seat's number into a centred one-hot vector, times the strength. For two seats it has unit variance."""

    count: int = eqx.field(static=True)

    def __call__(self, values: Float[Array, "N ..."]) -> Float[Array, "N count"]:
        newest = values if values.ndim == 2 else values[:, -1]
        one_hot = (newest[:, :1] == np.arange(self.count, dtype=np.float32)).astype(jnp.float32)
        return 2 * (one_hot - 1 / self.count) * newest[:, 1:]


@stored_as("observed", "observer", "decided", "decider", "rewards", "rewarded", "shared", "compared", "votes")
class SeatEvidence(eqx.Module):
    """Two hash tables of recent turns, and the counts that come from looking each new turn up in them."""

    observed: UInt32[Array, " SLOTS"]
    observer: Int[Array, " SLOTS"]
    """The seat that last had each observation."""
    decided: UInt32[Array, " SLOTS"]
    """Hashes of an observation together with the action that followed."""
    decider: Int[Array, " SLOTS"]
    rewards: Float[Array, "SLOTS S"]
    """What each seat last got for that decision, where `rewarded` is set."""
    rewarded: Bool[Array, "SLOTS S"]
    shared: Float[Array, ""]
    compared: Float[Array, ""]
    votes: Float[Array, "2"]
    """The sum, and the sum of squares, of a sign test: whether a reward is nearer the seat's own last or another's."""

    @classmethod
    def empty(cls, seats: int) -> "SeatEvidence":
        hashes, nobody = jnp.zeros(SLOTS, jnp.uint32), jnp.full(SLOTS, UNKNOWN, jnp.int32)
        rewards = jnp.zeros((SLOTS, min(seats, MOST_COMPARED)))
        return cls(hashes, nobody, hashes, nobody, rewards, rewards > 0, jnp.zeros(()), jnp.zeros(()), jnp.zeros(2))

    def after(self, turn: tuple[Array, ...]) -> tuple["SeatEvidence", Bool[Array, ""]]:
        """Takes in one turn, and also says whether another seat had its observation last."""
        valid, seat, observation, decision, reward = turn

        def written(table: Array, slot: Array, value: Array) -> Array:
            return table.at[jnp.where(valid, slot, SLOTS)].set(value, mode="drop")

        place, cell = (observation % SLOTS).astype(jnp.int32), (decision % SLOTS).astype(jnp.int32)
        is_shared = valid & (self.observed[place] == observation) & (self.observer[place] != seat)
        is_shared &= self.observer[place] != UNKNOWN

        # The other seat's reward is always the newer one, so a drift in play cannot pass for a difference in seats.
        own, other = jnp.minimum(seat, self.rewards.shape[1] - 1), self.decider[cell]
        rewards, rewarded = self.rewards[cell], self.rewarded[cell] & (self.decided[cell] == decision)
        compares = valid & (other != own) & rewarded[own]
        vote = jnp.sign(jnp.abs(reward - rewards[other]) - jnp.abs(reward - rewards[own]))
        votes = DECAY ** np.array([1, 2], np.float32) * self.votes + jnp.stack([vote, vote**2])
        return SeatEvidence(
            written(self.observed, place, observation),
            written(self.observer, place, seat),
            written(self.decided, cell, decision),
            written(self.decider, cell, own),
            written(self.rewards, cell, rewards.at[own].set(reward)),
            written(self.rewarded, cell, rewarded.at[own].set(True)),
            self.shared + is_shared,
            self.compared + compares,
            jnp.where(compares & (vote != 0), votes, self.votes),
        ), is_shared

    @property
    def may_be_asymmetric(self) -> Bool[Array, ""]:
        cannot_tell = (self.shared >= ENOUGH_SHARED) & (self.compared < LEAST_COMPARED * self.shared)
        return cannot_tell | (self.votes[0] > SIGNIFICANT * jnp.sqrt(self.votes[1]))


@stored_as("evidence", "strength", "trained", "general_sum", "probes", "probe_masks")
class SeatInput(TaskInput):
    field = SEAT
    encoder = SeatEncoder

    evidence: SeatEvidence
    strength: Float[Array, ""]
    """The size of the one-hot input, from 0 to 1. It never falls."""
    trained: Bool[Array, " S"]
    """The seats that have had a turn. Any other one plays as the first of these."""
    general_sum: Bool[Array, ""]
    probes: dict[str, Any]
    """A sample of distinct turns, on which a policy can be asked whether it acts by its seat."""
    probe_masks: UInt8[Array, "probes bytes"] | None

    def __init__(self, spec: ModelSpec) -> None:
        space, seats = spec.inputs.observation, len(spec.rules.task_labels)
        count = int(np.clip(PROBE_NUMBERS // sum(leaf.size for leaf in space.leaves), *PROBES))
        probes = spaces.zeros(space, (count,)) | {SEAT_PATH: np.full((count, 2), UNKNOWN, np.float32)}
        self.evidence = SeatEvidence.empty(seats)
        self.strength, self.trained, self.general_sum = jnp.zeros(()), jnp.zeros(seats, bool), jnp.zeros((), bool)
        self.probes = jax.tree.map(jnp.asarray, probes)
        self.probe_masks = jnp.full((count, spec.mask_bytes), 255, jnp.uint8) if spec.mask_bytes else None

    def updated(self, rollout: Rollout) -> Self:
        """Returns the input updated with a rollout, whose observations must already be joined with the seat field."""
        steps = rollout.steps
        turns = (steps[:-1].observation, steps[:-1].mask, rollout.action, steps.reward[1:], rollout.valid)
        count = rollout.valid.size
        observation, mask, action, reward, valid = jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), turns)
        seat = observation[SEAT_PATH][:, 0].astype(jnp.int32)
        valid &= seat != UNKNOWN
        seen = _hashed([part for path, part in sorted(observation.items()) if path != SEAT_PATH], count)
        decided = _hashed([seen, *jax.tree.leaves(action)], count)
        evidence, is_shared = jax.lax.scan(SeatEvidence.after, self.evidence, (valid, seat, seen, decided, reward))

        general_sum = self.general_sum | (steps.observation[SEAT_PATH][..., 1] > 0).any()
        growth = (general_sum | evidence.may_be_asymmetric) * is_shared.sum() / RAMP
        trained = self.trained | (valid[:, None] & (seat[:, None] == np.arange(len(self.trained)))).any(0)

        # A turn's hash picks its place, so a rare observation is kept as surely as a common one.
        places = len(self.probes[SEAT_PATH])
        place = (_hashed([seen, seat], count) % places).astype(jnp.int32)
        newest = jnp.full(places, -1).at[place].max(jnp.where(valid, jnp.arange(count), -1))
        kept = trees.where(newest >= 0, trees.rows((observation, mask), newest), (self.probes, self.probe_masks))
        strength = jnp.minimum(self.strength + growth, 1)
        counts = {"evidence": evidence, "strength": strength, "trained": trained, "general_sum": general_sum}
        return trees.replaced(self, **counts, probes=kept[0], probe_masks=kept[1])

    def __call__(self, values: Float[Array, "... 2"]) -> Float[Array, "... 2"]:
        """Returns the seat's number and the strength, as `SeatEncoder` takes them."""
        seat, numbers = values[..., :1], np.arange(len(self.trained), dtype=np.float32)
        trained = self.trained.astype(jnp.float32)
        is_trained = ((seat == numbers).astype(jnp.float32) * trained).sum(-1, keepdims=True) > 0
        seat = jnp.where(is_trained, seat, trained.argmax().astype(jnp.float32))
        first, second = np.eye(2, dtype=np.float32)
        return seat * first + self.strength * second


def _hashed(arrays: list[Array], count: int) -> UInt32[Array, " count"]:
    """Returns a hash of each row of the arrays, taken together."""

    def mixed(words: Any) -> Any:
        for factor in (0x9E3779B1, 0x85EBCA77):
            words = (words ^ (words >> 15)) * np.uint32(factor)
        return words ^ (words >> 15)

    def as_words(array: Array) -> Array:
        if jnp.issubdtype(array.dtype, jnp.floating):
            array = jax.lax.bitcast_convert_type(array.astype(jnp.float32), jnp.uint32)
        return array.astype(jnp.uint32).reshape(count, array.size // count)

    words = jnp.concatenate([jnp.zeros((count, 1), jnp.uint32), *map(as_words, arrays)], axis=1)
    hashes: Array = mixed(words + mixed(np.arange(1, words.shape[1] + 1, dtype=np.uint32))).sum(1, dtype=jnp.uint32)
    return hashes
