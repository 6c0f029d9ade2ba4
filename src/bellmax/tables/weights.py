"""The weight of each row in learning, which undoes the way in which the log favoured some actions in some rows.

Inverse propensities remove that bias and add variance. So they are applied only as far as they change the fit.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int

HEAVIEST = 10
"""However short a log is, a row may count this many times as much as under uniform choice."""
ENOUGH_ROWS = 20
NEEDLESS, NEEDED = 0.3, 0.02
"""The p-values from which the weights are not applied at all, and up to which they are applied in full."""
Values = Float[np.ndarray, " N"]
Arms = Int[np.ndarray, " N"]


def typical_propensities(arms: Arms, propensities: Values | None, count: int) -> tuple[float, ...]:
    """Returns for each action the propensity that gives its rows a mean weight of 1, or else the action's share."""
    rows = np.bincount(arms, minlength=count)
    totals = len(arms) if propensities is None else np.bincount(arms, _inverses(propensities, count), count)
    return tuple((rows / totals).tolist())


def learning_weights(
    arms: Arms, rewards: Values, propensities: Values, typical: Float[np.ndarray, " K"], features: Callable[[], Any]
) -> Values:
    """Returns stabilized weights (Robins et al. 2000). `features` gives the context as a sparse matrix.

    Each action always keeps its mean weight, since that is what balances this log against earlier ones.
    """
    weights = typical[arms] * _inverses(propensities, len(typical))
    level = np.bincount(arms, weights)[arms] / np.bincount(arms)[arms]
    if np.allclose(weights, level, rtol=1e-3):
        return weights
    p_value = _chance_that_needless(arms, rewards, weights / level, features())
    share = np.clip(math.log(NEEDLESS / max(p_value, 1e-300)) / math.log(NEEDLESS / NEEDED), 0, 1)
    blend: np.ndarray = level + share * (weights - level)
    return blend


def _inverses(propensities: Values, count: int) -> Values:
    """The limit grows with the root of the rows, so that bias and variance both vanish (Ionides 2008)."""
    return np.minimum(1 / propensities, max(HEAVIEST * count, math.sqrt(count * len(propensities))))


def _chance_that_needless(arms: Arms, rewards: Values, weights: Values, features: Any) -> float:
    """Tests whether the errors of each action's unweighted regression go with the weights (DuMouchel and Duncan 1983).

    One test pools the actions' mean errors, and the other looks for the one feature whose fit would change most.
    """
    from scipy.sparse.linalg import lsmr  # slow to import
    from scipy.special import chdtrc

    scores = []
    for rows in np.split(np.argsort(arms, kind="stable"), np.bincount(arms).cumsum()):
        if len(rows) < ENOUGH_ROWS or weights[rows].std() < 1e-3 or not rewards[rows].std():
            continue
        x = features[rows]
        centred = ((each[rows] - each[rows].mean()) / each[rows].std() for each in (rewards, weights))
        error, excess = (each - x @ lsmr(x, each, damp=0.3, maxiter=50)[0] for each in centred)
        squares = x.multiply(x).T
        # With rare rewards either estimate of the variance alone would be far too small at times.
        variance = np.maximum(squares @ (error * excess) ** 2, squares @ excess**2 * error.var())
        scores.append((x.T @ (error * excess)) ** 2 / np.where(variance > 0, variance, np.nan))
    if not scores:
        return 1.0
    table = np.array(scores)
    pooled = chdtrc(len(table), np.nansum(table[:, 0]))
    single = chdtrc(1, np.nanmax(table, initial=0)) * np.isfinite(table).sum()
    return float(min(pooled, single) * min(table.shape[1], 2))
