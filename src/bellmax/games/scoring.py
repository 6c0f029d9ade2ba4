"""Choosing the opponent, and the number of games, by which a policy is scored."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from bellmax.envs.rules import RANDOM
from bellmax.games.batch import SELF, Games

PROBE_GAMES = 10
"""The number of self-play games that test whether a game is zero-sum, before a policy is scored against random play."""
SHARE = 0.07
"""The moves of a run's default evaluations, as a share of its steps. The rest of a tenth is left for its verdict."""
MOST_EVALUATIONS = 20
ENOUGH_GAMES = 30
"""A run gets fewer evaluations, where more would each have fewer games than this."""
MOST_GAMES = 500

Result = TypeVar("Result")


def against_the_default(games: Games, play: Callable[[Any, int], Result], episodes: int) -> tuple[Result, Any]:
    """Returns the result of `play(opponent, episodes)` against the opponent that suits the game, and that opponent."""
    if games.default_opponent_is_final:
        return play(games.default_opponent, episodes), games.default_opponent
    # Random play may never reach the rewards that show what kind of game this is, so the policy's own games count too.
    probes = min(episodes, PROBE_GAMES)
    against_itself = play(SELF, probes)
    if games.default_opponent != SELF:
        against_random = play(RANDOM, episodes)
        if games.default_opponent == RANDOM:
            return against_random, RANDOM
    return (against_itself if probes == episodes else play(SELF, episodes)), SELF


def default_schedule(games: Games, steps: int, evaluations_at_once: int) -> tuple[int, int] | None:
    """Returns the steps between evaluations and the games in each, for a run whose own return cannot show progress.

    That is self-play in a game that is, or may be, zero-sum.
    """
    if not games.task.is_self_play or games.default_opponent == SELF:
        return None
    if games.default_opponent is None and not games.trial.results and len(games.seats) > 2:  # Its games may never end.
        return None
    affordable = int(SHARE * steps / games.trial.moves / evaluations_at_once)
    count = int(np.clip(affordable // (ENOUGH_GAMES + PROBE_GAMES), 1, MOST_EVALUATIONS))
    played = min(max(affordable // count - PROBE_GAMES, affordable // count // 2), MOST_GAMES)
    seats = len(games.seats) if games.default_opponent == RANDOM else 2  # Only a zero-sum game rotates the seats.
    return (steps // count, played - played % seats) if played >= seats else None
