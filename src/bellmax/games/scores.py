"""How games end, and what their returns show about the kind of game."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bellmax.data.experience import TimeStep
from bellmax.data.fields import INFO

OUTCOMES = ("wins", "draws", "losses")
ROUNDING = 1e-4
"""Returns that differ by less than this share of the largest one count as equal."""
UNPAID_SHARE = 0.1
"""In an unfinished zero-sum game, the returns may miss a sum of 0 by this share of their range."""


class Move(NamedTuple):
    """What one step of a batch of games shows."""

    steps: Sequence[TimeStep]
    """A `[G]` step for each seat. A row is meaningful only where the seat has a turn."""
    has_turn: Bool[np.ndarray, "S G"]
    began: Bool[np.ndarray, " G"]
    over: Bool[np.ndarray, " G"]


class GameResult(NamedTuple):
    """The result of one game, with a value for each seat."""

    returns: Float[np.ndarray, " S"]
    decisions: Int[np.ndarray, " S"]
    info: dict[str, Float[np.ndarray, "3 S"]]
    """Maps each key in `Env(info=)` to three rows with a column for each seat. They hold the last value of
    `info[key]`, its sum over the seat's steps, and the number of steps whose info had that key."""
    unearned: Bool[np.ndarray, " S"]
    """Whether the seat got a reward that follows none of its actions, and so is part of no transition."""

    @property
    def outcomes(self) -> Int[np.ndarray, " S"]:
        """Each seat's index into `OUTCOMES`. A seat wins if its return is above the mean, which suits teams too."""
        lead = self.returns - self.returns.mean()
        is_level = np.abs(lead) <= 1e-6 * np.abs(self.returns).max()
        return np.where(is_level, 1, np.where(lead > 0, 0, 2))

    def unlearned(self, own: Bool[np.ndarray, " S"]) -> Bool[np.ndarray, " S"]:
        """Returns the seats among `own` with a reward that a policy which plays them all cannot learn from.

        The winner of a hand that the other player folded is not one of them, if the policy made that fold and saw
        the loss. The same holds for a seat that never moved in a team whose seats all get the same return.
        """
        rounding = ROUNDING * np.abs(self.returns).max()
        is_mirrored = min(abs(self.returns.sum()), np.ptp(self.returns)) <= rounding
        learns_it = own & ~self.unearned & (self.returns != 0)
        return own & self.unearned & ~((self.decisions == 0) & is_mirrored & learns_it.any())


class Payoffs:
    """What the games so far show about whether one seat's gain is the others' loss."""

    def __init__(self, seats: int) -> None:
        self.low = np.full(seats + 1, np.inf)
        """The lowest return of each seat, followed by the lowest sum over the seats."""
        self.high = -self.low
        self.looks_like_contest = False

    def add(self, returns: Float[np.ndarray, " S"]) -> None:
        """Takes the returns of a finished game."""
        values = np.append(returns, returns.sum())
        self.low, self.high = np.minimum(self.low, values), np.maximum(self.high, values)

    def add_unfinished(self, returns: Float[np.ndarray, " S"]) -> None:
        """Seats are paid on their turns, so a game that was cut off can suggest a contest, but cannot refute one."""
        self.looks_like_contest |= bool(abs(returns.sum()) < UNPAID_SHARE * np.ptp(returns))

    def include(self, other: "Payoffs") -> None:
        self.low, self.high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        self.looks_like_contest |= other.looks_like_contest

    @property
    def is_contest(self) -> bool | None:
        """Whether the sum of the returns is constant. It is None until a game has given evidence either way."""
        if np.isfinite(self.low).all():
            rounding = ROUNDING * np.abs([self.low[:-1], self.high[:-1]]).max()
            varies = self.high - self.low > rounding
            if varies[-1]:
                return False
            if varies.any() or abs(self.low[-1]) < rounding:
                return True
        return self.looks_like_contest or None

    @property
    def is_mixed(self) -> bool:
        """Whether the game is known to be neither a contest nor one in which all seats get the same return."""
        ends = np.array([self.low, self.high])
        return self.is_contest is False and not np.allclose(ends[:, :-1], ends[:, -1:] / (len(self.low) - 1))


class Scoreboard:
    def __init__(self, seats: int, games: int, info: Sequence[str] = ()) -> None:
        self.totals = np.zeros((2 + 3 * len(info), seats, games))
        """The returns, decisions and kept info of the games under way. Info is laid out as in `GameResult`."""
        self._info = info
        self._unearned = np.zeros((seats, games), bool)

    def add(self, move: Move) -> None:
        returns, decisions = self.totals[:2]
        last, sums, counts = np.split(self.totals[2:], 3)
        self.totals[:, :, move.began] = 0
        last[:, :, move.began] = np.nan
        self._unearned[:, move.began] = False
        rewards = np.where(move.has_turn, [step.reward for step in move.steps], 0)
        first = np.array([step.first for step in move.steps])
        returns += rewards
        decisions += move.has_turn & ~first
        self._unearned |= first & (rewards != 0)
        for number, key in enumerate(self._info):
            values = np.array([step.fields[INFO + key] for step in move.steps])
            is_given = move.has_turn & ~first & np.isfinite(values)
            np.copyto(last[number], values, where=move.has_turn)
            sums[number] += np.where(is_given, values, 0)
            counts[number] += is_given

    def result(self, game: int) -> GameResult:
        totals = self.totals[..., game].copy()
        returns, decisions = totals[:2]
        kept = {key: totals[2 + number :: len(self._info)] for number, key in enumerate(self._info)}
        return GameResult(returns, decisions.astype(np.int64), kept, self._unearned[:, game].copy())
