"""A batch of games. Its seats move at different times, so each step says who has a turn."""

import abc
import dataclasses
import functools
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from bellmax.acting.collectors import CollectorProvider
from bellmax.data import spaces
from bellmax.data.experience import TimeStep
from bellmax.data.specs import EnvSpec
from bellmax.envs.base import Envs
from bellmax.envs.rules import RANDOM
from bellmax.errors import BellmaxError, suggest
from bellmax.games.scores import GameResult, Move, Payoffs, Scoreboard
from bellmax.games.task import GameTask

SELF, POOL = "self", "pool"
TRIAL_GAMES = 50
TRIAL_MOVES = 1000


class Seating(NamedTuple):
    """The seats that a policy may take, and the opponents in the others."""

    candidates: tuple[int, ...]
    """The seats that the policy may take."""
    takes_turns: bool
    """Whether it takes one of those in each game. Otherwise it takes them all."""
    opponents: dict[int, Any]
    """The opponent for each seat that the policy may leave."""


class RandomGames(NamedTuple):
    """What random play shows of a game."""

    results: list[GameResult]
    moves: float
    """The mean number of moves in a game."""
    is_contest: bool | None
    """Whether one seat's gain is the others' loss, or None if random play gave no evidence either way."""


class Games(Envs, CollectorProvider):
    task: GameTask
    specs: tuple[EnvSpec, ...]
    """The spec of each seat. `spec` is the one of the seats that learn."""
    payoffs: Payoffs
    """What all the games that were played here show about the kind of game."""
    _has_reported_unlearned = False

    @abc.abstractmethod
    def move(self, actions: Sequence[Any]) -> Move:
        """Takes `[G]` actions for each seat, and ignores those without a turn. A game that is over resets."""

    def step(self, action: Any) -> TimeStep:
        raise BellmaxError("The seats of a game move at different times. Step it with an Actor, or with evaluate.")

    @property
    def columns(self) -> int:
        seating = self.seating(self.source.opponent)
        return self.num_envs * (1 if seating.takes_turns else len(seating.candidates))

    def _set_seats(self, seats: Sequence[str], specs: Sequence[EnvSpec], is_symmetric: bool = False) -> None:
        self.seats = tuple(seats)
        self.specs = tuple(specs)
        self.payoffs = Payoffs(len(seats))
        seating = self.seating(self.source.opponent)
        first, *others = seating.candidates
        for other in others:
            self._require_alike(first, other)
        is_fixed = seating.opponents and POOL not in seating.opponents.values()
        names = tuple(self.seats[seat] for seat in seating.candidates)
        self.task = GameTask(not is_fixed, names, is_symmetric)
        self.spec = dataclasses.replace(specs[first], task=self.task)

    def _require_alike(self, first: int, other: int) -> None:
        names = f"seat {self.seats[first]!r}", f"Seat {self.seats[other]!r}"
        try:
            self.specs[first].require_same(self.specs[other], *names)
        except BellmaxError as error:
            alike = [name for name, spec in zip(self.seats, self.specs, strict=True) if spec == self.specs[first]]
            raise BellmaxError(
                f"One policy cannot play seats whose spaces differ. {error} Train some seats against fixed others: "
                f'Env(game, seats={alike}, opponent="random"), or --env.seats {" ".join(alike)} --env.opponent random. '
                "Then give the result to the next run as its opponent."
            ) from None

    def seating(self, opponent: Any) -> Seating:
        everyone = range(len(self.seats))
        own = tuple(sorted({self._number(name) for name in self.source.seats}))
        left = [seat for seat in everyone if seat not in own]
        if opponent in (None, SELF):
            if own and left:
                raise BellmaxError(f'Nobody plays {self._names(left)}. Name an opponent, such as "random".')
            return Seating(tuple(everyone), False, {})
        if not left:
            raise BellmaxError("Env(seats=) names every seat, and so leaves none to the opponent. Leave seats out.")
        if not isinstance(opponent, Mapping):
            return Seating(own or tuple(everyone), not own, dict.fromkeys(left, opponent))
        given = {self._number(name): each for name, each in opponent.items()}
        if missing := [seat for seat in left if seat not in given]:
            raise BellmaxError(f"Nobody plays {self._names(missing)}. Name it among the opponents, or in Env(seats=).")
        return Seating(own or tuple(everyone), not own, {seat: given[seat] for seat in left})

    def _number(self, name: Any) -> int:
        if str(name) not in self.seats:
            raise BellmaxError(f"The game has no seat {name!r}. {suggest(name, self.seats)}")
        return self.seats.index(str(name))

    def _names(self, seats: Sequence[int]) -> str:
        return ", ".join(repr(self.seats[seat]) for seat in seats)

    def no_actions(self) -> list[Any]:
        return [spec.layout.to_env_dtype(spaces.zeros(spec.action, (self.num_envs,))) for spec in self.specs]

    def random_play(self, seed: int) -> Iterator[tuple[Move, float]]:
        rng = np.random.default_rng(seed)
        self.restart(seed)
        actions = self.no_actions()
        while True:
            start = time.perf_counter()
            move = self.move(actions)
            yield move, time.perf_counter() - start
            for seat in np.flatnonzero(move.has_turn.any(1)).tolist():
                spec = self.specs[seat]
                actions[seat] = spec.layout.random(rng, self.num_envs, spec.unpack(move.steps[seat].mask))

    @functools.cached_property
    def trial(self) -> RandomGames:
        """The results of a few random games. Computing them ends the games under way."""
        board = Scoreboard(len(self.seats), self.num_envs)
        results: list[GameResult] = []
        moves = 0
        for move, _ in itertools.islice(self.random_play(seed=0), 0 if self._is_on_screen() else TRIAL_MOVES):
            moves += int(np.count_nonzero(~move.began))
            board.add(move)
            results += map(board.result, np.flatnonzero(move.over).tolist())
            if len(results) >= TRIAL_GAMES:
                break
        self.restart()
        payoffs = Payoffs(len(self.seats))
        for result in results:
            payoffs.add(result.returns)
        if not results:
            payoffs.add_unfinished(board.result(0).returns)
        self.payoffs.include(payoffs)
        return RandomGames(results, max(moves, 1) / max(len(results), 1), payoffs.is_contest)

    def report_unlearned(self, seats: Bool[np.ndarray, " S"]) -> None:
        """Warns once about seats whose returns hold a reward that is part of no transition."""
        if seats.any() and not self._has_reported_unlearned:
            self._has_reported_unlearned = True
            self.warn_once(
                f"Seat {self.seats[seats.argmax()]!r} gets a reward that follows none of its own actions: before its "
                "first turn, on joining, or after it has left. That reward counts in the game's return, but no agent "
                "learns from it. If it should guide play, pay it to the seat whose action earns it, while that seat "
                "is still in the game."
            )

    def _is_on_screen(self) -> bool:
        """Whether the game renders for a person, and so moves at a person's pace."""
        try:
            return "human" in self.call("render_mode")
        except BellmaxError:
            return False

    @property
    def default_opponent(self) -> Any:
        """The opponent against which a policy is scored, unless the user names one.

        It depends on all the games so far, and is None while they give no evidence about the kind of game.
        """
        if not self.task.is_self_play:
            return self.source.opponent
        if 0 < len(self.source.seats) < len(self.seats):
            return RANDOM
        if len(self.seats) == 1 or self.trial.is_contest is False:
            return SELF
        return {True: RANDOM, False: SELF, None: None}[self.payoffs.is_contest]

    @property
    def default_opponent_is_final(self) -> bool:
        """Whether the default is settled. Better play may show that a game is not zero-sum, but never the reverse."""
        has_named_seats = 0 < len(self.source.seats) < len(self.seats)
        return not self.task.is_self_play or self.default_opponent == SELF or has_named_seats
