"""Choosing the opponent, and the number of games, by which a policy is scored."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bellmax.data.experience import Rollout
from bellmax.games.batch import RANDOM, SELF, Games
from bellmax.games.collector import GameCollector
from bellmax.games.match import Match
from bellmax.policies.engine import PolicyEngine

PROBE_GAMES = 10
"""The number of self-play games that test whether a game is zero-sum, before a policy is scored against random play."""
DEFAULT_EVALUATIONS = (10, 20)
"""The least and the most evaluations in a run. A run gets fewer if more would each be too small to trust."""
DEFAULT_SHARES = (0.05, 0.2)
"""The usual and the largest ratio of evaluation moves to steps. A short run needs more to reach `ENOUGH_GAMES`."""
ENOUGH_GAMES = 100
MOST_GAMES = 500


def scored_games(
    games: Games,
    policy: PolicyEngine,
    opponent: Any,
    episodes: int,
    limit: int,
    seed: int,
    observer: Callable[[Rollout], None],
) -> Match:
    """Plays whole games against the opponent, or by default against the one that suits the kind of game."""

    def play(other: Any, count: int) -> Match:
        collector = GameCollector(games, seed, other)
        for piece in collector.play(policy, count, limit):
            observer(piece)
        return collector.match

    if opponent is not None or games.default_opponent_is_final:
        return play(games.default_opponent if opponent is None else opponent, episodes)
    # Random play may never reach the rewards that show what kind of game this is, so the policy's own games count too.
    probes = min(episodes, PROBE_GAMES)
    against_itself = play(SELF, probes)
    if games.default_opponent != SELF:
        against_random = play(RANDOM, episodes)
        if games.default_opponent == RANDOM:
            return against_random
    return against_itself if probes == episodes else play(SELF, episodes)


def default_schedule(games: Games, steps: int) -> tuple[int, int] | None:
    """Returns the steps between evaluations and the games in each, for a run whose own return cannot show progress.

    That is self-play in a game that is, or may be, zero-sum.
    """
    if not games.task.is_self_play or games.default_opponent == SELF:
        return None
    if games.default_opponent is None and not games.trial.results and len(games.seats) > 2:  # Its games may never end.
        return None
    usual, most = (share * steps / games.trial.moves for share in DEFAULT_SHARES)
    count = int(np.clip(usual // ENOUGH_GAMES, *DEFAULT_EVALUATIONS))
    played = np.clip(ENOUGH_GAMES, usual / count, most / count)
    seats = len(games.seats) if games.default_opponent == RANDOM else 2  # Only a zero-sum game rotates the seats.
    return max(steps // count, 1), seats * max(int(min(played, MOST_GAMES)) // seats, 2)
