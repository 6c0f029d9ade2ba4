"""A batch of games as one policy sees it: a column for each of its seats, while opponents play the others."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool

from bellmax.acting.rules import Player, RuleActor
from bellmax.compute.keys import seed_key
from bellmax.data.experience import TimeStep, concatenated, map_arrays, where
from bellmax.envs.rules import Rule
from bellmax.errors import BellmaxError, warn
from bellmax.games.batch import POOL, Games
from bellmax.games.opponents import OpponentPool, Seat, opponent_for
from bellmax.games.scores import GameResult, Move, Payoffs, Scoreboard
from bellmax.storage.names import fill, named_arrays


class Played(NamedTuple):
    result: GameResult
    seats: Bool[np.ndarray, " S"]
    """The seats that the policy took."""
    game: int = 0
    """The index of the game in its batch."""


class Match:
    """Plays a policy against its opponents. Column `place * G + game` is its seat number `place` in that game."""

    def __init__(self, games: Games, opponent: Any, seed: int) -> None:
        self._games = games
        self._seating = seating = games.seating(opponent)
        count = games.num_envs
        self.has_opponents = bool(seating.opponents)
        self.candidates = [games.seats[seat] for seat in seating.candidates]
        """The names of the seats that the policy may take."""
        self._pool = OpponentPool(count)
        self._has_pool = POOL in seating.opponents.values()
        self._no_actions = dict(enumerate(games.no_actions()))
        self._seed = seed
        self._rule_actors: dict[int, RuleActor] = {}
        self._opponents = {}
        for number, given in seating.opponents.items():
            seat = Seat(games.seats[number], number, games.specs[number], count, seed_key(seed, f"opponent {number}"))
            self._opponents[number] = opponent_for(seat, given, self._pool, self.actor_for)
        self._rng = np.random.default_rng(seed_key(seed, "opponents"))
        self._board = Scoreboard(len(games.seats), count, games.spec.info)
        self._payoffs = Payoffs(len(games.seats))
        """The payoffs of this match's games alone, so that no evaluation can change what training does."""
        self._begun = np.zeros(count, np.int64)
        self._numbers = np.arange(count)
        """The numbers of the games of the first round, by which the policy takes the seats in turn."""
        self.ended: list[Played] = []
        """The games that have ended. The collector clears the list at the start of each `run`."""
        self.is_general_sum = False
        """Whether this match's games have shown that the sum of the seats' returns varies."""
        self.restart(seed)

    def restart(self, seed: int | None = None, players: int | None = None) -> None:
        self._games.restart(seed, players)
        self._await_games(is_endless=players is None)

    def begin(self, episodes: Mapping[int, int]) -> list[int]:
        """Starts one game for each number and seed, as `Envs.begin` does."""
        seeds = list(episodes.values())
        self._begun[:] = 0
        self._numbers[: len(seeds)] = list(episodes)
        for opponent in self._opponents.values():
            opponent.begin(seeds)
        self._await_games(is_endless=False)
        return self._games.begin(seeds)

    def _await_games(self, is_endless: bool) -> None:
        games = self._games
        nowhere = np.zeros(games.num_envs, bool)
        steps = [spec.blank_step((games.num_envs,)) for spec in games.specs]
        self._move = Move(steps, np.zeros((len(steps), games.num_envs), bool), nowhere, nowhere)
        self._is_due = True
        self._is_endless = is_endless

    @property
    def _under_way(self) -> Bool[np.ndarray, " G"]:
        return self._move.has_turn.any(0) & ~self._move.over

    @property
    def is_idle(self) -> bool:
        """Whether the games that a restart allowed have all ended."""
        return not (self._is_endless or self._is_due or self._under_way.any())

    def actor_for(self, rule: Rule) -> RuleActor:
        """Returns the one actor of a rule, which keeps the states of all of its seats apart."""
        if id(rule.function) not in self._rule_actors:
            self._rule_actors[id(rule.function)] = RuleActor(rule, self._games, self._seed)
        return self._rule_actors[id(rule.function)]

    @property
    def plays_side_by_side(self) -> bool:
        return all(actor.plays_side_by_side for actor in self._rule_actors.values())

    def actions_of(self, actor: RuleActor) -> Any:
        """Returns a rule's actions for the columns that `shown` gives."""
        games, steps, due = self._games, self._move.steps, self._move.has_turn & self._own_seats()
        by_seat = [
            actor.act(
                steps[seat], due[seat] & ~steps[seat].last, games.specs[seat], seat, f" in seat {games.seats[seat]!r}"
            )
            for seat in self._seating.candidates
        ]
        return map_arrays(lambda column: column[self._own_rows()], concatenated(by_seat))

    def use_policy(self, policy: Player) -> None:
        if isinstance(policy, Rule):
            if self._has_pool:
                raise BellmaxError("A pool holds earlier versions of a policy, so a rule cannot play against one.")
            return
        self._pool.use_policy(policy)
        for opponent in self._opponents.values():
            opponent.use_policy(policy)

    def count(self, steps: int) -> None:
        if self._has_pool:
            self._pool.count(steps)

    def shown(self) -> tuple[TimeStep, Bool[np.ndarray, " B"]]:
        """Returns the policy's columns of the last move, and which of them have a turn."""
        step, has_turn = columns_of(self._move, self._seating.candidates, np)
        if not self._seating.takes_turns:
            return step, has_turn
        rows = self._own_rows()
        return step[rows], has_turn[rows]

    def _own_rows(self) -> Any:
        """Returns the index of the policy's columns among those of all the seats that it may take."""
        count = self._games.num_envs
        return self._own_candidate() * count + np.arange(count) if self._seating.takes_turns else slice(None)

    def candidate_in_each_column(self) -> np.ndarray:
        """Returns the index into `candidates` of each column that `shown` gives."""
        if self._seating.takes_turns:
            return self._own_candidate()
        return np.arange(len(self._seating.candidates)).repeat(self._games.num_envs)

    def step(self, action: Any) -> None:
        self._move = move = self._games.move(self._actions(action))
        self._board.add(move)
        self._begun += move.began
        self._is_due = False
        if self._has_pool:
            self._pool.choose(move.began, self._rng)
        for result in self._record(move.over):
            self._payoffs.add(result.returns)
            self.is_general_sum = self._payoffs.is_contest is False
            self._games.payoffs.add(result.returns)

    def break_off(self) -> Bool[np.ndarray, " G"]:
        """Stops the games under way, records their scores so far, and returns which they were."""
        under_way = self._under_way
        for result in self._record(under_way):
            self._games.payoffs.add_unfinished(result.returns)
        self.restart(players=0)
        self._is_due = False
        return under_way

    def _record(self, games: Bool[np.ndarray, " G"]) -> list[GameResult]:
        if not games.any():
            return []
        own = self._own_seats()
        played = [Played(self._board.result(game), own[:, game], game) for game in np.flatnonzero(games).tolist()]
        self.ended += played
        in_any_game = np.isin(range(len(own)), self._seating.candidates)
        for result, *_ in played:
            self._games.report_unlearned(result.unlearned(in_any_game))
        return [each.result for each in played]

    def _own_candidate(self) -> np.ndarray:
        """Returns the candidate that the policy plays in each game. Games played in rounds thus rotate the seats."""
        count = self._games.num_envs
        turn: np.ndarray = ((self._begun - 1) * count + self._numbers) % len(self._seating.candidates)
        return turn

    def _own_seats(self) -> Bool[np.ndarray, "S G"]:
        seats = np.arange(len(self._games.seats))[:, None]
        if self._seating.takes_turns:
            return seats == np.take(self._seating.candidates, self._own_candidate())
        return np.isin(seats, self._seating.candidates).repeat(self._games.num_envs, axis=1)

    def _actions(self, action: Any) -> list[Any]:
        games = self._games
        candidates = self._seating.candidates
        own = [action] * len(candidates) if self._seating.takes_turns else by_place(action, len(candidates))
        actions = dict(zip(candidates, own, strict=True))
        if self._opponents:
            actions = self._no_actions | actions
            theirs = self._move.has_turn & ~self._own_seats()
        for seat, opponent in self._opponents.items():
            step = self._move.steps[seat]
            if (due := theirs[seat] & ~step.last).any():
                answer = games.specs[seat].layout.to_env_dtype(opponent.act(step, due, self._rng))
                actions[seat] = where(due, answer, actions[seat])
        return [actions[seat] for seat in range(len(games.seats))]

    def _arrays(self) -> dict[str, Any]:
        memories = {str(seat): opponent.memory for seat, opponent in self._opponents.items()}
        progress = {"begun": self._begun, "scores": self._board.totals}
        return {"move": self._move._asdict(), "memories": memories, **progress}

    def snapshot(self) -> dict[str, Any]:
        pool = self._pool.snapshot() if self._has_pool else None
        return {
            "arrays": named_arrays(self._arrays()),
            "pool": pool,
            "random_state": self._rng.bit_generator.state,
            "opponents": {str(seat): opponent.fingerprint() for seat, opponent in self._opponents.items()},
            "payoffs": [self._payoffs.low, self._payoffs.high] if np.isfinite(self._payoffs.low).all() else None,
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Restores a snapshot. Call `use_policy(policy)` first."""
        arrays = jax.tree.map(np.array, fill(self._arrays(), snapshot["arrays"]))
        self._move = Move(**arrays["move"])
        for seat, opponent in self._opponents.items():
            opponent.memory = arrays["memories"][str(seat)]
        self._begun = arrays["begun"]
        self._board.totals = arrays["scores"]
        self._rng.bit_generator.state = snapshot["random_state"]
        if self._has_pool:
            self._pool.restore(snapshot["pool"])
        if snapshot["payoffs"]:
            self._payoffs.low, self._payoffs.high = snapshot["payoffs"]
            self.is_general_sum = self._payoffs.is_contest is False
            self._games.payoffs.include(self._payoffs)
        for seat, opponent in self._opponents.items():
            if snapshot["opponents"].get(str(seat)) not in (None, opponent.fingerprint()):
                warn(
                    f"The opponent in seat {self._games.seats[seat]!r} is not the one that was playing when the "
                    "checkpoint was saved: it is another policy, or a function whose own state no checkpoint holds. "
                    "This run will differ from an uninterrupted one."
                )
                break


def columns_of(move: Move, seats: tuple[int, ...], xp: Any) -> tuple[TimeStep, Any]:
    """Returns the steps of these seats side by side, and which of them have a turn."""
    step = map_arrays(lambda *parts: xp.concatenate(parts), *(move.steps[seat] for seat in seats))
    return step, move.has_turn[np.array(seats)].ravel()


def by_place(action: Any, places: int) -> list[Any]:
    """Splits a batch of actions for the columns of `columns_of` into one batch for each seat."""
    stacked = map_arrays(lambda leaf: leaf.reshape(places, -1, *leaf.shape[1:]), action)
    return [map_arrays(operator.itemgetter(place), stacked) for place in range(places)]
