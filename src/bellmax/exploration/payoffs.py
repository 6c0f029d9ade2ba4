"""Tells a reward that says too little to learn from, and names the rare event that would say more."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from bellmax.data.experience import Rollout
from bellmax.data.naming import stored_as
from bellmax.data.spaces import Space

COMMON = 0.4
"""An event is common once it happens this often for each episode."""
EPISODE_STEPS = 1_000
"""Each stretch of this many steps counts as an episode too, since a task may have none."""
SAMPLED_STEPS, SAMPLED_ENDINGS, ENOUGH_ENDINGS = 1_000, 32, 8
FEW = 3
"""No conclusion rests on fewer episodes than this."""
CONSTANT = 0.95
"""A reward counts as constant if this share of the steps have it."""
CORRELATED = 3.5 / SAMPLED_STEPS**0.5
"""Costs are correlated in time beyond this, which is 3.5 standard errors."""
SAMPLE_PARTS = 10
PRICES = 8
"""Costs with at most this many values may be prices of actions, even if an action's price depends on the state."""
EXPLAINED, EXPLAINED_WITH_NOISE = 0.99, 0.9
"""The share of the costs' variance that an action's size must explain, which is lower if the rest is noise."""
SAMPLED_ACTIONS = 64
"""Only this many numbers of an action are looked at."""


@stored_as("level", "floor", "by_termination", "has_costs")
class Payoff(NamedTuple):
    """The event that a run waits for."""

    level: Any = np.float32(np.finfo(np.float32).max)
    """A reward that rises above this is a payoff. The default is never reached."""
    floor: Any = np.float32(np.finfo(np.float32).min)
    """A reward below this is no price of an action, but a penalty."""
    by_termination: Any = np.False_
    """Whether a termination is one too, since it puts an end to a constant cost or gain."""
    has_costs: Any = np.False_
    """Whether ordinary steps have a reward, which says nothing about where the payoff is."""

    def payoffs_in(self, rollout: Rollout) -> Bool[Array, "T B"]:
        steps = rollout.steps
        above = (steps.reward > self.level) & ~steps.first
        return rollout.valid & ((above[1:] & ~above[:-1]) | (steps.terminated[1:] & self.by_termination))

    def penalties_in(self, rollout: Rollout) -> Bool[Array, "T B"]:
        return rollout.valid & (rollout.steps.reward[1:] < self.floor)


@stored_as("steps", "endings", "totals")
class FirstRewards(NamedTuple):
    """A sample of a run's first rewards, which its nearly random actions have earned."""

    steps: Float[Array, "SAMPLED_STEPS 2+actions"]
    """The rewards of two consecutive steps within an episode, and the action of the second."""
    endings: Float[Array, "SAMPLED_ENDINGS 2"]
    """The last reward of an episode, and whether it terminated."""
    totals: Float[Array, "5"]
    """The numbers of pairs, endings, steps, rises above 0, and rows of each stream."""

    @classmethod
    def empty(cls, action: Space) -> "FirstRewards":
        width = 2 + min(sum(leaf.size for leaf in action.leaves), SAMPLED_ACTIONS)
        return cls._make(np.zeros(shape, np.float32) for shape in ((SAMPLED_STEPS, width), (SAMPLED_ENDINGS, 2), 5))

    def updated(self, rollout: Rollout) -> "FirstRewards":
        steps, valid = rollout.steps, rollout.valid
        is_pair, is_ending = valid & ~steps.first[:-1] & ~steps.last[1:], valid & steps.last[1:]
        is_first_stream = jnp.broadcast_to(np.arange(valid.shape[1]) == 0, valid.shape)
        events = jnp.stack([is_pair, is_ending, valid, Payoff(level=0).payoffs_in(rollout), is_first_stream])
        events = events.reshape(len(events), -1)
        # One running sum gives both the totals and the places, since each sum adds to the compiling of every run.
        totals = self.totals[:, None] + jnp.cumsum(events, axis=1, dtype=jnp.float32)
        places = jnp.where(events, totals - 1, SAMPLED_STEPS)
        sampled = (steps.reward[:-1], steps.reward[1:], *jax.tree.leaves(rollout.action))
        return FirstRewards(
            _written(self.steps, places[0], *sampled),
            _written(self.endings, places[1], steps.reward[1:], steps.terminated[1:]),
            totals[:, -1],
        )

    @property
    def has_enough_steps(self) -> Bool[Array, ""]:
        return self.totals[0] >= SAMPLED_STEPS

    @property
    def is_complete(self) -> Bool[Array, ""]:
        _, endings, _, _, rows = self.totals
        return self.has_enough_steps & ((endings >= ENOUGH_ENDINGS) | (rows >= EPISODE_STEPS))

    def awaited_payoff(self) -> Payoff | None:
        """Returns the rare event to explore for, or None if the rewards already guide learning.

        No test depends on a reward's size, which has no meaning before the payoff has been seen.
        """
        _, endings, steps, gains, _ = np.asarray(self.totals)
        pairs, actions = np.split(np.asarray(self.steps, np.float64), [2], axis=1)
        last, terminated = np.asarray(self.endings, np.float64)[: int(endings)].T
        usual = np.median(pairs)
        is_constant = np.mean(pairs == usual) >= CONSTANT
        level = usual if is_constant else 0.0
        floor = usual if is_constant else 2 * min(np.quantile(pairs, 1 - CONSTANT), 0)
        episodes = max(endings + steps / EPISODE_STEPS, FEW)
        often_terminates = terminated.sum() > COMMON * max(len(terminated), FEW)
        # Beside a constant gain, it is the terminations that tell good play from bad.
        is_paid = often_terminates if level > 0 else gains > COMMON * episodes
        penalties = np.mean(pairs < floor) * steps + np.sum(last < floor) * endings / max(len(last), 1)
        if is_paid or penalties > COMMON * episodes:
            return None
        if not is_constant and not _are_prices(np.minimum(pairs, 0), actions):
            return None
        by_termination = is_constant and level != 0 and not often_terminates
        return Payoff(np.float32(level), np.float32(floor), np.bool_(by_termination), np.bool_(floor != 0))


def _are_prices(costs: Float[np.ndarray, "N 2"], actions: Float[np.ndarray, "N actions"]) -> bool:
    """Whether the costs of pairs of steps are prices of actions, as opposed to costs of being in a bad state.

    A state lasts, and so does its cost. The price of a random action says nothing about the next one.
    """
    if not costs.std(0).all():
        return False
    if len(np.unique(costs)) <= PRICES:
        return _are_unrelated(*costs.T)
    kinds = len(np.unique(actions, axis=0))
    if kinds == len(np.unique(np.column_stack([actions, costs[:, 1]]), axis=0)) < len(actions) / 2:
        return True
    actions = actions / np.where(actions.any(0), np.abs(actions).max(0), 1)
    terms = np.column_stack([np.ones(len(actions)), actions, np.abs(actions), actions**2])
    unexplained = costs[:, 1] - terms @ np.linalg.lstsq(terms, costs[:, 1])[0]
    explained = 1 - unexplained.var() / costs[:, 1].var()
    return bool(
        explained > EXPLAINED or (explained > EXPLAINED_WITH_NOISE and _are_unrelated(costs[:, 0], unexplained))
    )


def _are_unrelated(earlier: np.ndarray, later: np.ndarray) -> bool:
    """Centres each part of the sample on its own mean, since a policy that learns to save would look like a state."""
    parts = np.stack([earlier, later]).reshape(2, SAMPLE_PARTS, -1)
    earlier, later = (parts - parts.mean(-1, keepdims=True)).reshape(2, -1)
    return bool(abs(earlier @ later) < CORRELATED * np.linalg.norm(earlier) * np.linalg.norm(later))


def _written(table: Array, places: Float[Array, " steps"], *columns: Array) -> Array:
    """Writes a row for each step into the table, unless its place is past the end."""
    rows = jnp.concatenate([each.reshape(places.size, each.size // places.size) for each in columns], 1, jnp.float32)
    places = jnp.minimum(places, len(table)).astype(jnp.int32)
    return jnp.asarray(table).at[places].set(rows[:, : table.shape[1]], mode="drop")
