"""Wins, draws and losses: as samples for a log, as shares, and in words."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float

from bellmax.games.match import Played
from bellmax.games.scores import OUTCOMES
from bellmax.models.heads import StochasticModel
from bellmax.policies.function import PolicyFunction

ELO = 400 / np.log(10)
ITERATIONS = 10_000

Shares = dict[str, dict[str, float]]
"""For each seat, the share of each outcome."""


def samples(games: Sequence[Played], seats: Sequence[str]) -> dict[str, np.ndarray]:
    """Returns the return and length of each seat that the policy took, and flags named like `wins/SEAT`."""
    own = np.array([game.seats for game in games], bool).reshape(-1, len(seats))

    def table(rows: list[np.ndarray]) -> np.ndarray:
        return np.array(rows, np.float64).reshape(own.shape)

    outcomes = table([game.result.outcomes for game in games])
    found = {
        "return": table([game.result.returns for game in games])[own],
        "length": table([game.result.decisions for game in games])[own],
    }
    for seat, name in enumerate(seats):
        for number, outcome in enumerate(OUTCOMES):
            found[f"{outcome}/{name}"] = (outcomes[own[:, seat], seat] == number).astype(np.float64)
    return found


def shares(games: Sequence[Played], seats: Sequence[str]) -> Shares:
    flags = samples(games, seats)
    taken = (name for name in seats if len(flags[f"wins/{name}"]))
    return {name: {outcome: float(flags[f"{outcome}/{name}"].mean()) for outcome in OUTCOMES} for name in taken}


def as_metrics(table: Shares) -> dict[str, float]:
    return {f"{outcome}/{seat}": share for seat, row in table.items() for outcome, share in row.items()}


def in_metrics(metrics: Mapping[str, float], prefix: str) -> Shares:
    seats = (name.removeprefix(f"{prefix}wins/") for name in metrics if name.startswith(f"{prefix}wins/"))
    return {seat: {outcome: metrics[f"{prefix}{outcome}/{seat}"] for outcome in OUTCOMES} for seat in seats}


def about_mixed_strategies(policy: PolicyFunction) -> str:
    """Returns the caution for a zero-sum game, where no score against random play shows if a policy is exploitable."""
    if isinstance(policy.model, StochasticModel):
        remedy = "use policy.sampled(), or --sampled"
    else:
        remedy = "train an agent that can play a mixed strategy, such as PPO"
    return f"The policy is greedy. If players move at once or hide information, it can be exploited, so {remedy}."


def in_words(table: Shares) -> str:
    return "; ".join(
        f"as {seat} it wins {row['wins']:.0%}, draws {row['draws']:.0%} and loses {row['losses']:.0%}"
        for seat, row in table.items()
    )


def ratings(points: Float[np.ndarray, "N N"]) -> Float[np.ndarray, " N"]:
    """Returns Bradley-Terry ratings on the Elo scale, fitted by Zermelo's iteration, with the last player at 0.

    `points[i, j]` is what i won from j, where a draw is half a point. Each pair is given one more draw, so that a
    player who never lost has a finite rating.
    """
    points = points + 0.5 * (1 - np.eye(len(points)))
    games = points + points.T
    strength = np.ones(len(points))
    for _ in range(ITERATIONS):
        strength = points.sum(1) / (games / (strength[:, None] + strength)).sum(1)
        strength /= strength[-1]
    rated: np.ndarray = ELO * np.log(strength)
    return rated
