"""How games end."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bellmax.data.experience import TimeStep

OUTCOMES = ("wins", "draws", "losses")


class Move(NamedTuple):
    """What one step of a batch of games shows."""

    steps: Sequence[TimeStep]
    """For each seat, `[G]`. A row means something only where the seat has a turn."""
    has_turn: Bool[np.ndarray, "S G"]
    began: Bool[np.ndarray, " G"]
    over: Bool[np.ndarray, " G"]


class Result(NamedTuple):
    """Of one game, for each seat."""

    returns: Float[np.ndarray, " S"]
    decisions: Int[np.ndarray, " S"]
    info: dict[str, Float[np.ndarray, " S"]]

    @property
    def outcomes(self) -> Int[np.ndarray, " S"]:
        """Indices of `OUTCOMES`. A seat wins if it gets more than the seats do on average, which also serves teams."""
        lead = self.returns - self.returns.mean()
        is_level = np.abs(lead) <= 1e-6 * np.abs(self.returns).max()
        return np.where(is_level, 1, np.where(lead > 0, 0, 2))


class Scoreboard:
    def __init__(self, seats: int, games: int, info: Sequence[str] = ()) -> None:
        self.totals = np.zeros((2 + len(info), seats, games))
        """The returns, decisions and kept info of the games under way."""
        self._info = info

    def add(self, move: Move) -> None:
        returns, decisions, *info = self.totals
        self.totals[:2, :, move.began] = 0
        self.totals[2:, :, move.began] = np.nan
        returns += np.where(move.has_turn, [step.reward for step in move.steps], 0)
        decisions += move.has_turn & ~np.array([step.first for step in move.steps])
        for key, values in zip(self._info, info, strict=True):
            np.copyto(values, [step.info[key] for step in move.steps], where=move.has_turn)

    def result(self, game: int) -> Result:
        returns, decisions, *info = self.totals[..., game].copy()
        return Result(returns, decisions.astype(np.int64), dict(zip(self._info, info, strict=True)))
