"""Summarizes a run's log as stretches of episodes whose scores can be compared."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bellmax.acting.episodes import VIOLATION
from bellmax.constraints.controller import PRICE
from bellmax.data.declarations import Constraint
from bellmax.data.specs import EnvSpec
from bellmax.evaluation.delivery import DeliveryRecord
from bellmax.evaluation.verdict import POLICY, START, Verdict
from bellmax.maths.intervals import Interval
from bellmax.settings.tables import listed
from bellmax.settings.tags import NONE
from bellmax.storage.folder import Row, RunFolder
from bellmax.tables.cross_fitting import CrossFitted

CONFIDENCE = 0.99
LEAST_LEAD = 1.5
"""The lead over random play, in standard errors, that a sampled policy needs to count as having learned."""
STILL_RISING = 0.05
"""A run is still rising if its last quarter brought this share of its whole gain."""
LATE = 0.75
"""The fraction of a run at which its last quarter begins, which shows how the run ended."""
ENOUGH = 4
"""The fewest episodes that make a stretch."""
STEADY_PRICE = 3
"""A price has settled if four fifths of its late values lie within this factor of each other."""
CLEAR_GAIN = 0.25
"""A linear bandit has learned something if it expects to beat random choice by this many deviations of the reward."""


class ScoreSummary(NamedTuple):
    mean: float
    deviation: float
    size: float
    step: float = 0
    """The step at which the stretch ends."""

    def exceeds(self, other: "ScoreSummary", confidence: float = CONFIDENCE) -> bool:
        """Whether this mean is significantly above the other, by Welch's test."""
        from scipy.special import stdtrit  # slow to import

        freedoms = np.array([max(each.size - 1, 1) for each in (self, other)])
        variances = np.array([self.deviation, other.deviation]) ** 2 / freedoms
        rounding = 1e-6 * max(abs(self.mean), abs(other.mean))
        if not variances.any():
            return self.mean - other.mean > rounding
        freedom = 1 / ((variances / variances.sum()) ** 2 / freedoms).sum()
        return bool(self.mean - other.mean > stdtrit(freedom, confidence) * math.sqrt(variances.sum()) + rounding)


def _pooled(parts: Sequence[ScoreSummary]) -> ScoreSummary | None:
    """Pools the episodes of several rows into one stretch. Returns None if there are too few."""
    if sum(each.size for each in parts) < ENOUGH:
        return None
    means, deviations, sizes, steps = np.array(parts).T
    mean = np.average(means, weights=sizes)
    deviation = math.sqrt(np.average(deviations**2 + (means - mean) ** 2, weights=sizes))
    return ScoreSummary(float(mean), deviation, sizes.sum(), steps[-1])


def constraints_in(settings: Mapping[str, Any]) -> dict[str, Constraint]:
    """Returns the limits in a run's configuration."""
    env = settings.get("env")
    tables = env.get("constraints", {}) if isinstance(env, Mapping) else {}
    return {key: Constraint(**table) for key, table in tables.items()}


@dataclass(frozen=True)
class Evidence:
    """What is known about a run, and the statistics that findings are drawn from."""

    rows: Sequence[Row]
    configuration: Mapping[str, Any]
    spec: EnvSpec | None = None
    arrays: Mapping[str, np.ndarray] | None = None
    """The arrays of the last policy, by their stored names."""
    folder: RunFolder | None = None
    verdict: Verdict = dataclasses.field(default_factory=Verdict)
    """How the last greedy policy fared in fresh copies of the training environment."""
    estimate: CrossFitted | None = None
    """What the policy would have earned in the log that it learned from."""
    delivery: DeliveryRecord | None = None
    """Which policy the run delivers, if it has limits or started from a rule, and so chooses one."""

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        """The run's settings together with the agent's, which the configuration keeps apart for a user's own agent."""
        agent = self.configuration.get("agent")
        return {**self.configuration, **agent} if isinstance(agent, Mapping) else self.configuration

    @cached_property
    def constraints(self) -> dict[str, Constraint]:
        return constraints_in(self.settings)

    @property
    def steps(self) -> float:
        return self.rows[-1]["steps"]

    @property
    def gamma(self) -> float | None:
        """The discount in use. The run logs it wherever it may be lower than the setting."""
        return self.rows[-1].get("gamma", self.settings.get("gamma"))

    def values(self, name: str, start: float = 0, end: float = 1) -> np.ndarray:
        """Returns a metric's values between two fractions of the run."""
        inside = (row for row in self.rows if start * self.steps < row["steps"] <= end * self.steps)
        return np.array([row[name] for row in inside if name in row])

    def mean(self, name: str, start: float = 0, end: float = 1) -> float:
        """Returns the mean of those values. Without any it is NaN, so that every comparison with it is false."""
        values = self.values(name, start, end)
        return float(values.mean()) if len(values) else math.nan

    def settled_price(self, key: str) -> float | None:
        """Returns a limit's price in the last quarter, if it was steady then and the delivered policy is a late one."""
        prices = self.values(PRICE + key, LATE)
        if not len(prices) or not prices.any():
            return 0.0 if len(prices) else None
        low, high = np.quantile(prices, [0.1, 0.9])
        is_late = self.delivery is not None and self.delivery.step > self.steps / 2
        is_binding = self.mean(VIOLATION + key, LATE) > 0.05  # A policy far within its limit still feels an old price.
        return float(prices.mean()) if high <= STEADY_PRICE * low and is_late and is_binding else None

    def violations(self, key: str) -> float:
        """Returns the share of all training episodes in which this cost exceeded its limit, or NaN without any."""
        counts = np.diff([row["episodes"] for row in self.rows], prepend=0)
        beyond = sum(row.get(VIOLATION + key, 0) * count for row, count in zip(self.rows, counts, strict=True))
        return float(beyond / counts.sum()) if counts.sum() else math.nan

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
        """The evaluations of a zero-sum game that is trained by self-play."""
        env = self.settings.get("env")
        if not isinstance(env, Mapping) or env.get("opponent") not in (NONE, "self", "pool"):
            return []
        evaluations = listed(self.settings.get("evaluate"))
        for name in (each["name"] for each in evaluations):
            has_margin = [f"{name}_margin" in row for row in self.rows if f"{name}_return" in row]
            if any(has_margin) and not has_margin[-1]:  # The game has turned out not to be zero-sum.
                return []
        margins = ("margin", "margin_deviation")
        return [each for each in evaluations if any(self.values(f"{each['name']}_{of}").any() for of in margins)]

    @property
    def contest(self) -> Mapping[str, Any] | None:
        """The evaluation that shows progress in zero-sum self-play, where the training return cannot.

        A sampled evaluation is preferred, since a good mixed strategy may have a poor greedy form.
        """
        return max(self._contests, key=lambda each: each["sampled"], default=None)

    @cached_property
    def greedy_contest(self) -> "Evidence | None":
        """The same run judged by its greedy evaluation, if `contest` is a sampled one."""
        contest = self.contest or {"sampled": False}
        alike = (each for each in self._contests if not each["sampled"] and each["opponent"] == contest["opponent"])
        greedy = next(alike, None) if contest["sampled"] else None
        return dataclasses.replace(self, configuration={**self.settings, "evaluate": greedy}) if greedy else None

    @property
    def is_against_random(self) -> bool:
        """Whether the policy meets random play from every seat in turn, so that a random policy's margin is 0."""
        return bool(self.contest and self.contest["opponent"] in (NONE, "random") and not self.settings["env"]["seats"])

    @property
    def measure(self) -> str:
        if self.contest:
            return "margin over random play" if self.is_against_random else "margin over the opponent"
        return "return" if self.rows[-1]["episodes"] else "reward of a step"

    @cached_property
    def _scores(self) -> list[ScoreSummary]:
        """The score of each row. Where no episode ends, a row's mean reward takes the place of a return."""
        if self.contest:
            name, episodes = f"{self.contest['name']}_margin", self.contest["episodes"]
            scored = (row for row in self.rows if name in row)
            return [ScoreSummary(row[name], row[f"{name}_deviation"], episodes, row["steps"]) for row in scored]
        if self.measure != "return":
            return [ScoreSummary(row["reward"], 0, 1, row["steps"]) for row in self.rows if "reward" in row]
        return self._returns("")

    def _returns(self, prefix: str) -> list[ScoreSummary]:
        counts = np.diff([row.get(f"{prefix}episodes", 0) for row in self.rows], prepend=0)
        name = f"{prefix}return"
        ended = ((row, count) for row, count in zip(self.rows, counts, strict=True) if count and name in row)
        return [ScoreSummary(row[name], row.get(f"{name}_deviation", 0), count, row["steps"]) for row, count in ended]

    def stretch(self, start: float, end: float) -> ScoreSummary | None:
        """Returns the score between two fractions of the run, if enough episodes ended there."""
        return _pooled([each for each in self._scores if start * self.steps < each.step <= end * self.steps])

    @cached_property
    def starts(self) -> list[ScoreSummary]:
        """Early stretches of several lengths. A short one reveals fast learning, and a long one noisy learning."""
        if self.is_against_random:
            return [ScoreSummary(0, 0, ENOUGH)]
        untrained = _pooled(self._returns("untrained_")) if self.measure == "return" else None
        return list(filter(None, (untrained, *(self.stretch(0, end) for end in (0.0125, 0.025, 0.05, 0.1, 0.25, 0.5)))))

    @cached_property
    def end(self) -> ScoreSummary | None:
        return self.stretch(0.9, 1) or self.stretch(0.75, 1) or self.stretch(0.5, 1)

    @property
    def started_from_a_policy(self) -> bool:
        return bool(self.settings.get("start_from", "none") != "none") or self.started_from_a_rule

    @property
    def started_from_a_rule(self) -> bool:
        return any(self.settings.get(name, "none") != "none" for name in ("imitation_steps", "max_correction"))

    @property
    def chooses_policy(self) -> bool:
        """Whether the run delivers the best of its policies, so that the course of training says little about that."""
        return self.started_from_a_rule or bool(self.constraints)

    @property
    def has_paid_for_costs(self) -> bool:
        """Whether a limit has had a price, for which learning gives up return."""
        return any(self.values(PRICE + key).any() for key in self.constraints)

    @property
    def is_offline(self) -> bool:
        return bool(self.settings.get("dataset", "none") != "none")

    @cached_property
    def gain(self) -> Interval | None:
        """In a run that started from a policy, the last greedy policy's gain over that one."""
        gain = self.verdict.lead_over(START) if self.started_from_a_policy else None
        return gain if gain and math.isfinite(gain.low) else None

    @cached_property
    def has_improved(self) -> bool:
        if self.started_from_a_policy:
            return self.gain is not None and self.gain.low > 0
        if not self.starts or self.end is None:
            return False
        if self.mean("expected_gain", 0.75) > CLEAR_GAIN * self.mean("reward_deviation", 0.75):
            return True  # A linear bandit learns within a few steps, which are too few to measure a start.
        steady = [end for end in (self.end, self.stretch(0.5, 1)) if end and not end.exceeds(self.end)]
        return any(end.exceeds(start) for end in steady for start in self.starts)

    @cached_property
    def is_stuck(self) -> bool:
        """Whether the run shows that it ends no better than it began. Too little evidence shows no such thing.

        A run that started from a policy is not stuck if it merely stays as good.
        """
        if self.started_from_a_rule or self.has_paid_for_costs:
            return False
        if self.started_from_a_policy and self.gain is not None:
            # A few long episodes prove little by themselves, so a fall in training counts as further evidence.
            has_fallen = self.gain.value < 0 and self.end and any(start.exceeds(self.end) for start in self.starts)
            return self.gain.high < 0 or bool(has_fallen)
        trained_episodes = self.rows[-1]["episodes"] - self.rows[-1].get("untrained_episodes", 0)
        if not self.starts or self.end is None or (self.measure == "return" and trained_episodes < ENOUGH):
            return False
        ends = list(filter(None, (self.end, self.stretch(0.5, 1))))
        if self.started_from_a_policy:
            return self.starts[0].exceeds(self.end)
        if self.is_against_random and self.contest and self.contest["sampled"]:
            # In a game of luck even the best play leads by a small part of a deviation, so less proof must do.
            # Every evaluation has the same seed, so those of a policy that has not changed repeat the same games.
            distinct = len({each[:2] for each in self._scores}) * self.contest["episodes"]
            games = min(ends[-1].size, distinct)
            return ends[-1].mean <= LEAST_LEAD * ends[-1].deviation / math.sqrt(games)
        # No start may lie a deviation below the end, and some start must rule out a gain of that size.
        rounding = 1e-6 * abs(self.end.mean)
        lowered = [end._replace(mean=end.mean - end.deviation - 2 * rounding) for end in ends]
        is_near = all(lowered[0].mean <= start.mean for start in self.starts)
        is_sure = any(not end.deviation or start.exceeds(end, 0.95) for end in lowered for start in self.starts)
        return is_near and is_sure and not self.has_improved

    @cached_property
    def is_rising(self) -> bool:
        before, late = self.stretch(0.5, LATE), self.stretch(LATE, 1)
        if before is None or late is None or not self.starts or not late.exceeds(before, confidence=0.95):
            return False
        return late.mean - before.mean >= STILL_RISING * (late.mean - self.starts[0].mean)

    @cached_property
    def greedy(self) -> ScoreSummary | None:
        """The greedy policy's final score. The log has no deviation for evaluations, so training's is used."""
        if self.verdict.comparison and len(returns := self.verdict.comparison.returns[POLICY]) > 1:
            return ScoreSummary(returns.mean(), returns.std(), len(returns))
        if self.end is None:
            return None
        for trigger in listed(self.settings.get("evaluate")):
            is_alike = trigger["env"] in ("none", NONE) and trigger["max_episode_steps"] == "none"
            scores = self.values(f"{trigger['name']}_return", 0.9)
            if is_alike and not trigger["sampled"] and len(scores):
                return ScoreSummary(scores[-1], self.end.deviation, trigger["episodes"])
        return None
