"""Doubly robust estimates (Dudik et al. 2011) of what a policy would have earned on a log."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bellmax.data.experience import map_arrays
from bellmax.errors import BellmaxError, warn
from bellmax.maths.intervals import bounded_interval
from bellmax.policies import questions
from bellmax.policies.engine import PolicyEngine
from bellmax.policies.policy import Policy, engine_of
from bellmax.tables.data import LogRows
from bellmax.tables.log import Log, decisions_of
from bellmax.tables.predictors import Predictors

FEWEST_ROWS = 30
CHUNK = 2**14
"""The number of action probabilities that one compiled call computes."""
FEW_ROWS = 50
UNCOVERED_SHARE = 0.05
SIDES = np.array([-1, 1])
Values = Float[np.ndarray, " N"]


class Estimate(NamedTuple):
    """What a policy would have earned on a log, as a mean reward per row."""

    value: float
    low: float
    """From `low` to `high` is a 95% interval."""
    high: float
    logged: float
    """What the log's own decisions earned."""
    effective_rows: float
    """How many rows of the policy's own decisions the log is worth."""


class ActionProbabilities(NamedTuple):
    """A sparse table of a policy's probabilities, with an entry for each action that it might take in each row."""

    row: Int[np.ndarray, " M"]
    arm: Int[np.ndarray, " M"]
    probability: Float[np.ndarray, " M"]

    @classmethod
    def joined(cls, parts: Sequence["ActionProbabilities"]) -> "ActionProbabilities":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def expected(self, values: np.ndarray, rows: int) -> Values:
        return np.bincount(self.row, self.probability * values, rows)


class RowScores(NamedTuple):
    """A number for each row whose mean is the estimate, and what the log may have missed below and above."""

    values: Values
    reach: Float[np.ndarray, " 2"]
    """How far from the mean the score of one more row might lie."""
    slack: Float[np.ndarray, " 2"]
    """How far the mean may be off for the decisions that the log never tried."""
    weights: Values
    units: Int[np.ndarray, " N"]
    """The decision that each row belongs to. The rows of one are not independent, and so count as one score."""
    widening: float = 1.0
    """The factor on the interval, for scores that are not independent."""
    shortfall: float = 0.0
    """How much the mean may understate the worth of a policy that has learned from more rows than those scored."""

    def minus(self, other: "RowScores") -> "RowScores":
        reach, slack = np.maximum(self.reach, other.reach[::-1]), self.slack + other.slack[::-1]
        return self._replace(values=self.values - other.values, reach=reach, slack=slack)

    def summary(self, possible: Float[np.ndarray, " 2"]) -> list[float]:
        """Returns the mean and the two ends of its interval, each within the range that is possible."""
        mean = self.values.mean()
        sums = np.bincount(self.units, self.values - mean)
        ends = np.array(
            bounded_interval(mean + sums * len(sums) / len(self.values), mean - self.reach[0], mean + self.reach[1])
        )
        low, high = mean + SIDES * np.hypot(self.widening * (ends - mean), self.slack)
        return list(np.clip([mean, low, high + self.shortfall], *possible).tolist())

    @property
    def effective_rows(self) -> float:
        return float(self.weights.sum() ** 2 / max((self.weights**2).sum(), 1e-300))


def estimate(policy: Policy, log: Log) -> Estimate:
    """Estimates what the policy would have earned in the log's rows. It refuses rows that the policy learned from.

    Args:
        policy: Any policy with one discrete action. A sampled or exploring one is weighted by its probabilities.
        log: The past decisions. Without a propensity column, the propensities are estimated from its context.
    """
    engine, decisions = engine_of(policy), decisions_of(log)
    if len(log) < FEWEST_ROWS:
        raise BellmaxError(f"{decisions.name} has {len(log)} rows, and an estimate needs at least {FEWEST_ROWS}.")
    rows = LogRows(decisions, policy.spec)
    if rows.are_counted_in(engine.function.preprocessor.row_counts):
        raise BellmaxError(
            f"{decisions.name} has rows that the policy has learned from, or the same customers with the same actions, "
            "which would flatter it. Estimate on other rows. For its own, see run.estimate or the run's estimate.json."
        )
    estimator = Estimator(rows)
    (scores,) = estimator.scores([choices_of(engine, rows, np.arange(rows.count))])
    for note in estimator.notes:
        warn(note)
    return estimator.estimate(scores)


def choices_of(engine: PolicyEngine, rows: LogRows, places: Int[np.ndarray, " M"]) -> ActionProbabilities:
    function = engine.function
    size = max(min(CHUNK // len(rows.actions), 64 * CHUNK // max(len(rows.spec.observation.leaves), 1)), 1)
    start_of_episodes = np.ones(size, bool), function.blank_state(size)
    found = []
    for start in range(0, len(places), size):
        padded = places.take(np.arange(start, start + size), mode="clip")
        seen, legal = map_arrays(lambda column: column[padded], (rows.observation, rows.legal))  # noqa: B023
        seen = function.model.spec.joins(seen, np, start_of_episodes[0])
        table = engine.program(questions.acting_probabilities)(engine.arrays, seen, legal, *start_of_episodes)
        table = np.asarray(table)[: len(places) - start, 0]
        row, arm = np.nonzero(table > 1e-9)
        found.append(ActionProbabilities(padded[row], arm, table[row, arm]))
    return ActionProbabilities.joined(found)


class Estimator:
    """Scores policies on one log. What limits the result is gathered in `notes`."""

    def __init__(self, rows: LogRows) -> None:
        self._rows = rows
        self._decisions = decisions = rows.decisions
        self._rewards = decisions.rewards
        self.notes: list[str] = []
        self._predictors = Predictors(list(self._known_beforehand()), rows.arms, decisions.units)
        given = decisions.propensities
        self.propensities = self._estimated_propensities() if given is None else given
        lowest, highest = self._rewards.min(), self._rewards.max()
        is_binary, is_constant = np.isin(self._rewards, (0, 1)).all(), lowest == highest
        seen = (0, 1) if is_binary else (min(lowest, 0), max(highest, 0)) if is_constant else (lowest, highest)
        is_given = np.isfinite(decisions.reward_range)
        self.range = np.where(is_given, decisions.reward_range, seen)
        self._is_bound = is_given | is_binary | is_constant
        """Whether each end of the range is a bound on all rewards, and not just on those of this log."""
        if is_constant and not is_given.all():
            self.notes.append(
                f"{decisions.name} has the reward {lowest:g} in every row, so the interval assumes that rewards lie "
                f"between {self.range[0]:g} and {self.range[1]:g}. If they may not, give reward_range."
            )

    def _known_beforehand(self) -> Iterator[tuple[np.ndarray, bool]]:
        """Yields what the policy sees and what `context` names. Any other column may date from after the decision."""
        decisions, spec, observation = self._decisions, self._rows.spec, self._rows.observation
        if not spec.table:
            yield from ((array, False) for array in spec.observation.flatten(observation))
            return
        columns = [(column, observation) for column in spec.table.columns]
        if decisions.source.context is not None:
            named = filter(None, (decisions.column(name)[0] for name in self._unread()))
            columns += [(column, decisions.read(column)) for column in named]
        for column, inputs in columns:
            if leak := decisions.leak_in(column, inputs):
                self.notes.append(
                    f"{decisions.name}: {column.name!r} {leak}. So the estimate's models leave it out. If it was "
                    "filled in after the decision, a policy that reads it cannot earn this estimate in service."
                )
            else:
                yield from ((inputs[key], each.categorical) for key, each in column.spaces.items() if key in inputs)

    def _unread(self) -> list[str]:
        """Returns the columns of the log's context that the policy does not read."""
        decisions, table = self._decisions, self._rows.spec.table
        read = {decisions.frame.column(each.name) for each in table.columns} if table else decisions.context
        return [name for name in decisions.context if name not in read]

    def _estimated_propensities(self) -> Values:
        unused = ", ".join(map(repr, self._unread())) if self._decisions.source.context is None else ""
        advice = f" It leaves out {unused:.200}, unless context= names them." if unused else ""
        self.notes.append(
            f"{self._decisions.name} has no propensity column, so its actions' probabilities are estimated from the "
            f"context. The estimate is right if that has all that the decisions depended on.{advice}"
        )
        return self._predictors.propensities()

    @property
    def logged(self) -> RowScores:
        """The scores of the log's own decisions, which are its rewards."""
        return RowScores(self._rewards, np.zeros(2), np.zeros(2), np.ones(len(self._rewards)), self._decisions.units)

    def scores(self, policies: Sequence[ActionProbabilities]) -> list[RowScores]:
        """Returns the scores of each policy, and notes where the log hardly covers the first."""
        asked = ActionProbabilities.joined(policies)
        of_logged, predicted = self._predictors.rewards(self._rewards, asked.row, asked.arm)
        errors = self._rewards - of_logged
        tails = np.array([_large_error(side * errors) for side in SIDES])
        extremes = np.array([of_logged.min(), of_logged.max()]) + SIDES * tails
        # A heavy tail goes on beyond what any log shows of it. Normal errors need only Student's allowance.
        rare = np.maximum(2 * (tails - 1.8 * errors.std()), 0.6 * errors.std())
        found = []
        parts = np.split(predicted, np.cumsum([len(each.row) for each in policies])[:-1])
        for choices, part in zip(policies, parts, strict=True):
            weights, uncovered = self._weights(choices)
            direct = choices.expected(part, len(errors))
            room = np.maximum(SIDES * (self.range - direct.mean()), 0)
            reach = max(weights.max(), 1) * np.where(self._is_bound, room, rare)
            unseen = np.where(self._is_bound, room, np.minimum(room, SIDES * (extremes - direct.mean())))
            found.append(
                RowScores(direct + weights * errors, reach, uncovered * unseen.clip(0), weights, self._decisions.units)
            )
            if len(found) == 1:
                self._note_coverage(found[0].effective_rows, uncovered)
        return found

    def _weights(self, choices: ActionProbabilities) -> tuple[Values, float]:
        """Returns the importance weights, and the share of the policy's decisions that the log never tries."""
        arms, count = self._rows.arms, self._rows.count
        agreement = choices.expected(choices.arm == arms[choices.row], count)
        weights = agreement / self.propensities
        if self._decisions.propensities is None:  # True weights average at most 1, so an excess is their error.
            weights /= max(weights.mean(), 1)
        # Where the log all but always did something else, the policy's action would weigh more than any that was seen.
        is_closed = (1 - self.propensities) * 2 * weights.max() < 1 - agreement
        is_new = choices.expected(~np.isin(choices.arm, arms), count)
        uncovered = np.maximum(is_closed * (1 - agreement), is_new).mean()
        # Weights average 1, less the share that is never tried.
        if 1 - weights.mean() > 3 * weights.std() / math.sqrt(count) + weights.max() / count:
            uncovered = max(uncovered, 1 - weights.mean())
        return weights, float(uncovered)

    def _note_coverage(self, effective_rows: float, uncovered: float) -> None:
        if uncovered > UNCOVERED_SHARE and effective_rows:
            cause = f"about {uncovered:.0%} of its decisions were never tried in such rows"
        elif effective_rows < FEW_ROWS:
            cause = f"it is worth {effective_rows:.0f} rows of its decisions"
        else:
            return
        self.notes.append(
            f"{self._decisions.name} hardly covers what this policy does: {cause}. So the interval is wide. "
            "Log more of these actions."
        )

    def estimate(self, scores: RowScores) -> Estimate:
        value, low, high = scores.summary(self.range)
        return Estimate(value, low, high, float(self._rewards.mean()), scores.effective_rows)


def _large_error(errors: Values) -> float:
    """Returns the size of the positive errors that carry the tail: 1.9 deviations of normal ones, or a whole click."""
    top = errors.max()
    sizes = np.maximum(errors, 0) / top if top > 0 else np.ones(1)
    return float(max(top, 0) * (sizes**4).sum() / (sizes**3).sum())
