"""Rounds summed up into rows."""

import collections
import math
import time
from typing import Any

import numpy as np

from bellmax.drivers.base import Round
from bellmax.runs import rewards
from bellmax.storage.folder import Row

RECENT_EPISODES = 20


class Meter:
    """Means over the episodes and updates since the last row."""

    kind = "meter"

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        self._extremes: Row = {}
        self._sums: dict[str, list[float]] = {}
        self._counts: Row = {"episodes": 0, "updates": 0}
        self.latest: Row = {}
        """The newest value of every metric."""
        self.recent_returns = collections.deque[float](maxlen=RECENT_EPISODES)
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
        self.recent_returns.extend(samples.get("return", ())[-RECENT_EPISODES:])
        for name, values in samples.items():
            if len(values) and name not in rewards.RAW:
                given = values[~np.isnan(values)]
                self._include(name, float(given.sum()), len(given))
        if "gamma" in metrics:
            self._counts["gamma"] = metrics.pop("gamma")
        for name, (total, count) in rewards.sums(samples, self._counts.get("gamma", self._gamma)).items():
            self._include(name, total, count)
        for name, value in rewards.extremes(samples).items():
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
        """The row that would be logged now."""
        rate = (steps - self._since[0]) / (time.perf_counter() - self._since[1])
        means = {name: total / count for name, (total, count) in self._sums.items() if count}
        means = rewards.finished(means, self._extremes)
        place = {"steps": steps, "time": time.time()}
        row = {**place, **self._counts, **means, "steps_per_second": rate, **extra} | place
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
