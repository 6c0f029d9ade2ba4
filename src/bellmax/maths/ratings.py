"""Ratings from the results of matches."""

import numpy as np
from jaxtyping import Float

ELO = 400 / np.log(10)
ITERATIONS = 10_000


def ratings(points: Float[np.ndarray, "N N"]) -> Float[np.ndarray, " N"]:
    """Bradley and Terry's model on Elo's scale, by Zermelo's iteration, with the last player at 0.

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
