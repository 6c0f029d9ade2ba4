"""Exact and simple players to measure policies by, for the observations of PettingZoo's board games."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

Player = Callable[[dict[str, np.ndarray]], Any]


def _lines(rows: int, columns: int, length: int) -> np.ndarray:
    """The flat cells of each straight line."""
    ways = ((0, 1), (1, 0), (1, 1), (1, -1))
    lines = (
        [(row + down * i, column + across * i) for i in range(length)]
        for row, column in np.ndindex(rows, columns)
        for down, across in ways
    )
    inside = (line for line in lines if line[-1][0] < rows and 0 <= line[-1][1] < columns)
    return np.array([[row * columns + column for row, column in line] for line in inside])


THREES, FOURS = _lines(3, 3, 3), _lines(6, 7, 4)


def lost_lines(player: Player) -> int:
    """Of all games of tic-tac-toe that can be played against a player without chance, in either seat."""

    @functools.cache
    def lost(cells: tuple[int, ...], mover: int) -> int:
        board = np.array(cells)
        sums = board[THREES].sum(1)
        if np.abs(sums).max() == 3 or board.all():
            return int(sums.min() == -3)
        planes = np.stack([board == 1, board == -1], -1).reshape(3, 3, 2)
        seen = {"observation": planes.astype(np.int8), "action_mask": (board == 0).astype(np.int8)}
        moves = [int(player(seen))] if mover == 1 else np.flatnonzero(board == 0)
        return sum(lost((*cells[:move], mover, *cells[move + 1 :]), -mover) for move in moves)

    return lost((0,) * 9, 1) + lost((0,) * 9, -1)


def searcher(depth: int, seed: int = 0) -> Player:
    """Connect Four by a search that knows only wins and losses, and draws among equal moves.

    At depth 2 it takes a win and blocks a loss, and also never gives a win away by its own move.
    """
    rng = np.random.default_rng(seed)

    def value(board: np.ndarray, column: int, left: int) -> int:
        after = _dropped(board, column)
        if _has_four(after):
            return left
        replies = np.flatnonzero(after[0] == 0) if left > 1 else ()
        return -max((value(-after, reply, left - 1) for reply in replies), default=0)

    def play(seen: dict[str, np.ndarray]) -> int:
        legal = np.flatnonzero(seen["action_mask"])
        values = np.array([value(_board(seen), column, depth) for column in legal])
        return rng.choice(legal[values == values.max()])

    return play


def blocker(seed: int = 0) -> Player:
    """Connect Four: takes a win, or else blocks one, or else plays at random."""
    rng = np.random.default_rng(seed)

    def play(seen: dict[str, np.ndarray]) -> int:
        legal = np.flatnonzero(seen["action_mask"])
        urgent = [column for side in (1, -1) for column in legal if _has_four(_dropped(side * _board(seen), column))]
        return urgent[0] if urgent else rng.choice(legal)

    return play


def _board(seen: dict[str, np.ndarray]) -> np.ndarray:
    return seen["observation"][..., 0] - seen["observation"][..., 1]


def _dropped(board: np.ndarray, column: int) -> np.ndarray:
    after = board.copy()
    after[np.count_nonzero(board[:, column] == 0) - 1, column] = 1
    return after


def _has_four(board: np.ndarray) -> bool:
    return board.ravel()[FOURS].sum(1).max() == 4
