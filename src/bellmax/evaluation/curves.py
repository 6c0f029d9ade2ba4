"""Learning curves, and the baseline's line beside them."""

from collections.abc import Mapping, Sequence

import numpy as np

from bellmax.acting.episodes import COST
from bellmax.data.declarations import Constraint
from bellmax.evaluation.scores import cost_scores, finite_means, metrics_of
from bellmax.evaluation.verdict import BASELINE, Verdict
from bellmax.storage.folder import UNNAMED, Row

POINTS = 100
EPISODES_PER_POINT = 10


def curves(runs: Sequence[Sequence[Row]], metric: str, points: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Returns a grid of the steps that all runs have reached, and `[runs, steps]` means of the metric around them."""
    tables = [[row for row in rows if metric in row] for rows in runs]
    logs = [np.array([(row["steps"], row[metric]) for row in rows], float).T for rows in tables]
    if points is None and metric.partition("/")[0] in (
        "return",
        "length",
        "info",
        "cost",
        "violation",
    ):  # Single episodes are mostly noise.
        points = int(np.clip(sum(rows[-1]["episodes"] for rows in tables) // EPISODES_PER_POINT, 10, POINTS))
    end, count = min(steps[-1] for steps, _ in logs), min(points or POINTS, *map(len, tables))
    grid = np.linspace(min(max(steps[0] for steps, _ in logs), end), end, count)

    def around(steps: np.ndarray, values: np.ndarray) -> np.ndarray:
        bins = np.digitize(steps, (grid[1:] + grid[:-1]) / 2) + len(grid) * (steps > end)
        counts = np.bincount(bins)
        means = [np.bincount(bins, column)[counts > 0] / counts[counts > 0] for column in (steps, values)]
        return np.asarray(np.interp(grid, means[0], means[1]))

    return grid, np.array([around(*log) for log in logs])


def baseline_level(verdict: Verdict, metric: str) -> float | None:
    """Returns the baseline's mean for a metric of training or of the unnamed `Evaluate`, if it has one."""
    if not verdict.comparison or not (result := verdict.comparison.evaluations.get(BASELINE)):
        return None
    margins = {} if result.opponent_returns is None else {"margin": result.returns - result.opponent_returns}
    costs = {COST + key: cost_scores(result, key) for key in result.constraints}
    return finite_means(metrics_of(result) | margins | costs).get(
        metric.removeprefix(f"{UNNAMED}_").removeprefix("greedy_")
    )


def limit_level(constraints: Mapping[str, Constraint], metric: str) -> float | None:
    """Returns the limit on a metric such as `cost/KEY` or `greedy_cost/KEY`, if it has one."""
    kind, _, key = metric.partition("/")
    return constraints[key].limit if f"{kind}/".endswith(COST) and key in constraints else None
