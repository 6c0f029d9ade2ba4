"""A run's log, as stretches that can be compared."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bellmax.data.specs import EnvSpec
from bellmax.settings.tables import listed
from bellmax.settings.tags import NONE

Row = Mapping[str, float]

CONFIDENCE = 0.99
LEAST_LEAD = 1.5
"""In standard errors."""
ENOUGH = 4
"""Episodes in a stretch."""


class Scores(NamedTuple):
    mean: float
    deviation: float
    size: float
    step: float = 0
    """Where the stretch ends."""

    def exceeds(self, other: "Scores", confidence: float = CONFIDENCE) -> bool:
        """By more than chance, in Welch's test."""
        from scipy.special import stdtrit  # slow to import

        freedoms = np.array([max(each.size - 1, 1) for each in (self, other)])
        variances = np.array([self.deviation, other.deviation]) ** 2 / freedoms
        rounding = 1e-6 * max(abs(self.mean), abs(other.mean))
        if not variances.any():
            return self.mean - other.mean > rounding
        freedom = 1 / ((variances / variances.sum()) ** 2 / freedoms).sum()
        return bool(self.mean - other.mean > stdtrit(freedom, confidence) * math.sqrt(variances.sum()) + rounding)


@dataclass(frozen=True)
class Evidence:
    rows: Sequence[Row]
    settings: Mapping[str, Any]
    """As in the run's configuration, with the agent's among them."""
    spec: EnvSpec | None = None
    arrays: Mapping[str, np.ndarray] | None = None
    """Of the last policy, by their stored names."""
    played: Scores | None = None
    """By the last greedy policy, in the training environment."""
    best_policy: str | None = None

    @property
    def steps(self) -> float:
        return self.rows[-1]["steps"]

    @property
    def gamma(self) -> float | None:
        """The run logs it where it may be lower than the setting."""
        return self.rows[-1].get("gamma", self.settings.get("gamma"))

    def values(self, name: str, start: float = 0, end: float = 1) -> np.ndarray:
        """Of a metric, between two shares of the run."""
        inside = (row for row in self.rows if start * self.steps < row["steps"] <= end * self.steps)
        return np.array([row[name] for row in inside if name in row])

    def mean(self, name: str, start: float = 0, end: float = 1) -> float:
        """NaN if it was not logged there, which no comparison holds for."""
        values = self.values(name, start, end)
        return float(values.mean()) if len(values) else math.nan

    @cached_property
    def largest_reward(self) -> float:
        ends = np.concatenate([self.values("min_reward"), self.values("max_reward")])
        return float(ends[np.abs(ends).argmax()]) if len(ends) else math.nan

    @cached_property
    def reward_delay(self) -> float:
        """The steps between rewards, or from an episode's start to them if that is less. Large rewards count most."""
        paid = [row for row in self.rows if "reward_age" in row]
        if not paid:
            return math.nan
        squares = np.array([row["reward"] ** 2 + row["reward_deviation"] ** 2 for row in paid])
        sizes = self.values("reward_size")
        interval = squares.sum() / len(sizes) / sizes.mean() ** 2  # 1 if all steps pay alike, n if one in n pays
        return float(min(interval, np.average([row["reward_age"] for row in paid], weights=squares)))

    @cached_property
    def _contests(self) -> list[Mapping[str, Any]]:
        env = self.settings.get("env")
        if not isinstance(env, Mapping) or env.get("opponent") not in (NONE, "self", "pool"):
            return []
        evaluations = listed(self.settings.get("evaluate"))
        if any(self._ceased(f"{each['name']}_margin", f"{each['name']}_return") for each in evaluations):
            return []  # The game has turned out not to be zero-sum.
        margins = ("margin", "margin_deviation")
        return [each for each in evaluations if any(self.values(f"{each['name']}_{of}").any() for of in margins)]

    def _ceased(self, name: str, beside: str) -> bool:
        """Whether a metric was once logged beside another, and no longer is."""
        logged = [name in row for row in self.rows if beside in row]
        return any(logged) and not logged[-1]

    @property
    def contest(self) -> Mapping[str, Any] | None:
        """The evaluation that shows progress where a policy's return is won from itself, and so shows none.

        A sampled one goes first, since a good mixed strategy may have a poor greedy form.
        """
        return max(self._contests, key=lambda each: each["sampled"], default=None)

    @cached_property
    def greedy_contest(self) -> "Evidence | None":
        """The same run as its greedy policy shows it, where `contest` is sampled."""
        contest = self.contest or {"sampled": False}
        alike = (each for each in self._contests if not each["sampled"] and each["opponent"] == contest["opponent"])
        greedy = next(alike, None) if contest["sampled"] else None
        return None if greedy is None else dataclasses.replace(self, settings={**self.settings, "evaluate": greedy})

    @property
    def is_against_random(self) -> bool:
        """In every seat in turn, so that random play would have a margin of 0."""
        return bool(self.contest and self.contest["opponent"] in (NONE, "random") and not self.settings["env"]["seats"])

    @property
    def measure(self) -> str:
        if self.contest:
            return "margin over random play" if self.is_against_random else "margin over the opponent"
        return "return" if self.rows[-1]["episodes"] else "reward of a step"

    @cached_property
    def _scores(self) -> list[Scores]:
        """Of each row. Where no episode ends, a row's mean reward stands in for one."""
        if self.contest:
            name, episodes = f"{self.contest['name']}_margin", self.contest["episodes"]
            scored = (row for row in self.rows if name in row)
            return [Scores(row[name], row[f"{name}_deviation"], episodes, row["steps"]) for row in scored]
        if self.measure != "return":
            return [Scores(row["reward"], 0, 1, row["steps"]) for row in self.rows if "reward" in row]
        counts = np.diff([row["episodes"] for row in self.rows], prepend=0)
        ended = ((row, count) for row, count in zip(self.rows, counts, strict=True) if count and "return" in row)
        return [Scores(row["return"], row.get("return_deviation", 0), count, row["steps"]) for row, count in ended]

    def stretch(self, start: float, end: float) -> Scores | None:
        """Between two shares of the run, if enough episodes ended there."""
        inside = [each for each in self._scores if start * self.steps < each.step <= end * self.steps]
        if not inside:
            return None
        means, deviations, sizes, steps = np.array(inside).T
        mean = np.average(means, weights=sizes)
        deviation = math.sqrt(np.average(deviations**2 + (means - mean) ** 2, weights=sizes))
        return Scores(float(mean), deviation, sizes.sum(), steps[-1]) if sizes.sum() >= ENOUGH else None

    @cached_property
    def starts(self) -> list[Scores]:
        """A short one shows quick learning, and a long one shows learning under much noise."""
        if self.is_against_random:
            return [Scores(0, 0, ENOUGH)]
        return list(filter(None, (self.stretch(0, end) for end in (0.0125, 0.025, 0.05, 0.1, 0.25, 0.5))))

    @cached_property
    def end(self) -> Scores | None:
        return self.stretch(0.9, 1) or self.stretch(0.75, 1) or self.stretch(0.5, 1)

    @cached_property
    def is_stuck(self) -> bool:
        """Whether the run is long enough to tell, and ends no better than it began.

        For a policy that it started from, staying as good is no fault.
        """
        if not self.starts or self.end is None:
            return False
        ends = list(filter(None, (self.end, self.stretch(0.5, 1))))
        if self.settings.get("start_from", "none") != "none":
            return self.starts[0].exceeds(self.end)
        if self.is_against_random and self.contest and self.contest["sampled"]:
            # In a game of luck even the best play leads by a small part of a deviation, so less proof must do.
            # Every evaluation has the same seed, so those of a policy that has not changed repeat the same games.
            distinct = len({each[:2] for each in self._scores}) * self.contest["episodes"]
            games = min(ends[-1].size, distinct)
            return ends[-1].mean <= LEAST_LEAD * ends[-1].deviation / math.sqrt(games)
        steady = [end for end in ends if not end.exceeds(self.end)]
        return not any(end.exceeds(start) for end in steady for start in self.starts)

    @cached_property
    def greedy(self) -> Scores | None:
        """From the end of the run. The log has no spread of evaluations, so that of training stands in."""
        if self.played or self.end is None:
            return self.played
        for trigger in listed(self.settings.get("evaluate")):
            is_alike = trigger["env"] in ("none", NONE) and trigger["max_episode_steps"] == "none"
            scores = self.values(f"{trigger['name']}_return", 0.9)
            if is_alike and not trigger["sampled"] and len(scores):
                return Scores(scores[-1], self.end.deviation, trigger["episodes"])
        return None
