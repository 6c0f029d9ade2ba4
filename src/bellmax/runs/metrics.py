"""Aggregates rounds into rows of metrics."""

import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from bellmax.acting.episodes import STEP_COST
from bellmax.drivers.base import Round
from bellmax.storage.folder import Row

RAW = ("reward", "age", "cut")
"""The samples that feed `reward_sums`, and are not logged themselves."""
HIDDEN = ("_square", "_log_size", "_square_of_return", "_square_of_untrained_return")


class Meter:
    """Accumulates means over the episodes and updates since the last row."""

    kind = "meter"

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        self._extremes: Row = {}
        self._sums: dict[str, list[float]] = {}
        self._counts: Row = {"episodes": 0, "updates": 0}
        self.latest: Row = {}
        """The newest value of every metric."""
        self.start(0)

    def start(self, steps: int) -> None:
        self._since = (steps, time.perf_counter())

    def add(self, outcome: Round) -> None:
        samples = outcome.samples
        metrics = dict(outcome.metrics)
        updates = metrics.pop("updates")
        if not self._counts["updates"] and len(returns := samples.get("return", ())):
            self._include("untrained_return", float(np.sum(returns)), len(returns))
            self._include("_square_of_untrained_return", float(np.dot(returns, returns)), len(returns))
            self._counts["untrained_episodes"] = self._counts.get("untrained_episodes", 0) + len(returns)
        self._counts["updates"] += int(updates)
        self._counts["episodes"] += len(samples.get("return", ()))
        for name, values in samples.items():
            if len(values) and name not in RAW and not name.startswith(STEP_COST):
                given = values[~np.isnan(values)]
                self._include(name, float(given.sum()), len(given))
        if "gamma" in metrics:
            self._counts["gamma"] = metrics.pop("gamma")
        for name, (total, count) in reward_sums(samples, self._counts.get("gamma", self._gamma)).items():
            self._include(name, total, count)
        for name, value in reward_extremes(samples).items():
            self._extremes[name] = max(value, self._extremes.get(name, value))
        if "regret" in samples:
            self._counts["total_regret"] = self._counts.get("total_regret", 0) + float(np.nansum(samples["regret"]))
        for name, value in metrics.items():
            self._include(name, value * updates, updates)

    def _include(self, name: str, total: float, count: float) -> None:
        sums = self._sums.setdefault(name, [0.0, 0.0])
        sums[0] += total
        sums[1] += count

    def row(self, steps: int, extra: Row) -> Row:
        """Returns the row that would be logged at this point."""
        rate = (steps - self._since[0]) / (time.perf_counter() - self._since[1])
        means = {name: total / count for name, (total, count) in self._sums.items() if count}
        means = _derived_metrics(means, self._extremes)
        position = {"steps": steps, "time": time.time()}
        row = {**position, **self._counts, **means, "steps_per_second": rate, **extra} | position
        return {name: value for name, value in row.items() if math.isfinite(value)}  # JSON has no NaN.

    def take_row(self, steps: int, extra: Row) -> Row:
        row = self.row(steps, extra)
        self._sums = {}
        self._extremes = {}
        self.latest = self.latest | row
        self.start(steps)
        return row

    def snapshot(self) -> dict[str, Any]:
        return {"sums": self._sums, "extremes": self._extremes, "counts": self._counts, "latest": self.latest}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._sums = snapshot["sums"]
        self._extremes = snapshot["extremes"]
        self._counts = snapshot["counts"]
        self.latest = snapshot["latest"]


def reward_sums(samples: Mapping[str, np.ndarray], gamma: float) -> dict[str, tuple[float, float]]:
    """Returns the total and the count for each statistic of the rewards.

    The sample `age` is each step's number in its episode, from 1. `cut` has the return and length of each episode
    that reached a time limit.
    """
    if not len(reward := samples.get("reward", np.zeros(0))):
        return {}
    size, square = np.abs(reward), reward * reward
    paid, squares = size[size > 0], square.sum()
    found = {
        "reward": (reward.sum(), len(size)),
        "reward_size": (size.sum(), len(size)),
        "_square": (squares, len(size)),
        "_log_size": (np.log(paid).sum(), len(paid)),
    }
    if "age" in samples:
        found["reward_age"] = (square.dot(samples["age"]), squares)
        found["_square_of_return"] = (samples["return"].dot(samples["return"]), len(samples["return"]))
        found["earned_value"] = (_returns_to_go(samples, gamma), len(size))
    return {name: (float(total), float(count)) for name, (total, count) in found.items()}


def _returns_to_go(samples: Mapping[str, np.ndarray], gamma: float) -> float:
    """Returns the discounted return to go, summed over states. A reward counts for all earlier states of its episode.

    Value estimates bootstrap at a time limit, so an episode that reached one is assumed to go on at its mean reward.
    """
    if gamma == 1:
        return float(samples["reward"].dot(samples["age"]))
    total = samples["reward"].dot(1 - gamma ** samples["age"])
    if len(samples["cut"]):
        returns, lengths = samples["cut"].T
        total += (returns / lengths / (1 - gamma) * gamma * (1 - gamma**lengths)).sum()
    return float(total / (1 - gamma))


def reward_extremes(samples: Mapping[str, np.ndarray]) -> Row:
    """Returns the extremes of the rewards and returns. The minimum is negated, so that `max` combines them all."""
    found = {f"max_{of}": float(samples[of].max()) for of in ("return", "reward") if len(samples.get(of, ()))}
    return found | {"min_reward": -float(samples["reward"].min())} if "max_reward" in found else found


def _derived_metrics(means: Row, largest: Row) -> Row:
    """Returns one row's metrics, with the hidden means turned into deviations and the typical reward."""
    row = {name: value for name, value in means.items() if name not in HIDDEN}
    row |= {name: -value if name == "min_reward" else value for name, value in largest.items()}
    for name in ("return", "untrained_return"):
        if f"_square_of_{name}" in means:
            row[f"{name}_deviation"] = math.sqrt(max(means[f"_square_of_{name}"] - means[name] ** 2, 0))
    if "_log_size" in means:
        row["typical_reward"] = math.exp(means["_log_size"])
    if "_square" in means:
        row["reward_deviation"] = math.sqrt(max(means["_square"] - means["reward"] ** 2, 0))
    return row
