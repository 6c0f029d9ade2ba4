"""Opponents, which play the seats that do not learn. Each acts for one seat of all the games at once."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from bellmax.acting.rules import RuleActor, names_a_function, player_of
from bellmax.acting.steps import ActingState, act
from bellmax.compute import trees
from bellmax.compute.keys import KeyData, keys_by_episode
from bellmax.data import experience, spaces
from bellmax.data.experience import TimeStep
from bellmax.data.specs import EnvSpec
from bellmax.envs.rules import RANDOM, Rule
from bellmax.errors import BellmaxError
from bellmax.games.batch import POOL, SELF
from bellmax.games.seat_input import UNKNOWN, with_seats
from bellmax.policies.engine import PolicyEngine, Structure
from bellmax.policies.function import Decision, PolicyFunction
from bellmax.storage.names import checksum_of, fill, named_arrays

ByGame = Bool[np.ndarray, " G"]
MAX_MEMBERS = 16
FIRST_PERIOD = 1000
"""The steps between new members. It doubles whenever the pool is full, so members stay spread over the whole run."""
NEWEST_SHARE = 0.5
"""The share of games that are played against the current policy."""
NEWEST = -1
OPPONENT = f'An opponent other than "{POOL}"'


class OpponentPool:
    newest: PolicyEngine

    def __init__(self, games: int) -> None:
        self.structure: Structure | None = None
        self._members: list[PolicyEngine] = []
        self._period = FIRST_PERIOD
        self._steps = 0
        self._chosen = np.full(games, NEWEST)

    def use_policy(self, learner: PolicyEngine) -> None:
        """Takes the policy that is about to collect. A policy with another structure starts a new pool."""
        self.newest = learner
        if learner.structure is not self.structure:
            self.structure = learner.structure
            self._members = []
            self._steps = 0
            self._chosen[:] = NEWEST

    def count(self, steps: int) -> None:
        """Counts the steps that the newest policy has collected, and adds it to the pool when a member is due."""
        if self._steps >= len(self._members) * self._period:
            self._members.append(PolicyEngine.of(self.newest.function))  # without the rest of a learner's state
        if len(self._members) > MAX_MEMBERS:
            self._members = self._members[::2]
            self._period *= 2
            self._chosen //= 2
        self._steps += steps

    def choose(self, began: ByGame, rng: np.random.Generator) -> None:
        """Draws a member for each game that began. It plays the whole game, in all of the opponents' seats."""
        if self._members:
            drawn = rng.integers(len(self._members), size=len(began))
            self._chosen = np.where(began, np.where(rng.random(len(began)) < NEWEST_SHARE, NEWEST, drawn), self._chosen)

    def playing(self, games: ByGame) -> Iterator[tuple[PolicyEngine, ByGame]]:
        for member in np.unique(self._chosen[games]):
            yield self.newest if member == NEWEST else self._members[member], games & (self._chosen == member)

    def snapshot(self) -> dict[str, Any]:
        members = [named_arrays(member.function) for member in self._members]
        return {"members": members, "period": self._period, "steps": self._steps, "chosen": self._chosen}

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Restores the members. Call `use_policy` first, with a policy of their structure."""
        self._members = [PolicyEngine.of(fill(self.newest.function, arrays)) for arrays in snapshot["members"]]
        self._period = snapshot["period"]
        self._steps = snapshot["steps"]
        self._chosen = np.array(snapshot["chosen"])


class Seat(NamedTuple):
    name: str
    number: int
    spec: EnvSpec
    games: int
    key: KeyData


class Opponent(abc.ABC):
    memory: ActingState | None = None

    def __init__(self, seat: Seat) -> None:
        self.seat = seat

    def use_policy(self, learner: PolicyEngine) -> None:  # noqa: B027 (most do not care)
        """Receives the learner's policy before each rollout."""

    def begin(self, seeds: Sequence[int]) -> None:  # noqa: B027 (a pool never plays such games)
        """Makes the random draws in each of the next games depend on that game's seed alone."""

    @abc.abstractmethod
    def act(self, step: TimeStep, due: ByGame, rng: np.random.Generator) -> Any:
        """Returns `[G]` actions. Only those of the games that are `due` are used."""

    def fingerprint(self) -> int | None:
        """Returns a checksum of any state that decides this opponent's play and is in no checkpoint, or else None."""
        return None


class PolicyOpponent(Opponent):
    def __init__(self, seat: Seat, policy: PolicyEngine) -> None:
        super().__init__(seat)
        self._policy = policy.for_python_environments()
        self.memory = _fresh_memory(seat, policy)
        self._number = seat_numbers(policy, [seat.name])

    def begin(self, seeds: Sequence[int]) -> None:
        if self.memory and self._policy.function.exploration is not None:
            keys = keys_by_episode(seeds, f"opponent {self.seat.number}", self.seat.games)
            self.memory = self.memory._replace(key=keys)

    def act(self, step: TimeStep, due: ByGame, rng: np.random.Generator) -> Any:
        step = _in_seat(step, self._number)
        decision, self.memory = self._policy.program(take_turns)(self._policy.arrays, step, due, self.memory)
        return jax.tree.map(np.asarray, decision.action)

    def fingerprint(self) -> int:
        return checksum_of(self._policy.function)


class PoolOpponent(Opponent):
    def __init__(self, seat: Seat, pool: OpponentPool) -> None:
        super().__init__(seat)
        self._pool = pool
        self._structure: Structure | None = None
        self._number: np.ndarray | None = None

    def use_policy(self, learner: PolicyEngine) -> None:
        if self._pool.structure is not self._structure:
            self._structure = self._pool.structure
            self.memory = _fresh_memory(self.seat, self._pool.newest)
            self._number = seat_numbers(self._pool.newest, [self.seat.name])

    def act(self, step: TimeStep, due: ByGame, rng: np.random.Generator) -> Any:
        action = spaces.zeros(self.seat.spec.action, due.shape)
        step = _in_seat(step, self._number)
        for policy, games in self._pool.playing(due):
            decision, self.memory = policy.program(take_turns)(policy.arrays, step, games, self.memory)
            action = experience.where(games, decision.action, action)
        return action


class RuleOpponent(Opponent):
    def __init__(self, seat: Seat, actor: RuleActor) -> None:
        super().__init__(seat)
        self._actor = actor

    def begin(self, seeds: Sequence[int]) -> None:
        self._actor.begin(seeds)

    def act(self, step: TimeStep, due: ByGame, rng: np.random.Generator) -> Any:
        seat = self.seat
        return self._actor.act(step, due, seat.spec, seat.number, f" of the opponent in seat {seat.name!r}")

    def fingerprint(self) -> int | None:
        """Returns a checksum only once play has changed the rule's state, since code may differ by process."""
        return self._actor.copies.checksum() if self._actor.copies else None


class RandomOpponent(RuleOpponent):
    """Draws from the match's generator, which checkpoints hold, unless each game has its own seed."""

    _has_own_seeds = False

    def begin(self, seeds: Sequence[int]) -> None:
        super().begin(seeds)
        self._has_own_seeds = True

    def act(self, step: TimeStep, due: ByGame, rng: np.random.Generator) -> Any:
        if self._has_own_seeds:
            return super().act(step, due, rng)
        return self.seat.spec.layout.random(rng, len(due), self.seat.spec.unpack(step.mask))


def opponent_for(seat: Seat, given: Any, pool: OpponentPool, actor_for: Callable[[Rule], RuleActor]) -> Opponent:
    if isinstance(given, str) and given == POOL:
        return PoolOpponent(seat, pool)
    player = player_of(given, OPPONENT)
    if isinstance(player, PolicyEngine):
        return PolicyOpponent(seat, player)
    return (RuleOpponent if player.function else RandomOpponent)(seat, actor_for(player))


def names_a_policy(text: str) -> bool:
    """Whether an opponent's name is the path of a policy file or run folder."""
    return not names_a_function(text) and text not in (RANDOM, POOL, SELF)


def seat_numbers(policy: PolicyEngine, seats: Sequence[str]) -> np.ndarray | None:
    """Returns the numbers by which a policy knows these seats, or None if its networks take no seat."""
    known = policy.function.model.spec.rules.task_labels
    if (unknown := [name for name in seats if name not in known]) and policy.objection:
        raise BellmaxError(
            f"This policy acts differently in the seats {list(known)!s:.300}, and has never played {unknown[0]!r}. "
            f"Say which of its own it should play there, as in policy.seat({known[0]!r})."
        )
    return np.array([known.index(name) if name in known else UNKNOWN for name in seats]) if known else None


def _in_seat(step: TimeStep, number: np.ndarray | None) -> TimeStep:
    return step if number is None else with_seats(step, number, False, np)


def _fresh_memory(seat: Seat, policy: PolicyEngine) -> ActingState:
    policy.function.model.spec.require_playable(seat.spec, "the opponent", f"Seat {seat.name!r}")
    return ActingState(policy.function.blank_state(seat.games), seat.key)


def take_turns(
    function: PolicyFunction, step: TimeStep, has_turn: Any, state: ActingState
) -> tuple[Decision, ActingState]:
    """Calls `act`, but leaves the state of a seat unchanged while it waits for its turn."""
    observation = function.model.spec.joins.in_steps(step, jnp).observation
    decision, after = act(function, observation, step.mask, step.first, state)
    key = after.key if state.key.ndim == 1 else trees.where(has_turn, after.key, state.key)
    return decision, ActingState(trees.where(has_turn, after.policy, state.policy), key)
