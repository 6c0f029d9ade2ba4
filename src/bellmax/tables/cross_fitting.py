"""Estimates what a run's policy earns from its own log, by learning again without each part of the log in turn."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from bellmax.maths.intervals import Interval
from bellmax.policies.engine import PolicyEngine
from bellmax.tables.cells import Label
from bellmax.tables.data import LogData
from bellmax.tables.estimation import ActionProbabilities, Estimate, Estimator, choices_of
from bellmax.tables.units import parts_of

WIDENING = 1.15
"""Each part both scores one policy and teaches the others, which makes the parts' errors agree more than chance does.
For two actions that are equally good, that raises the variance by 1 / pi, which is the case that this allows for."""


class CrossFitted(NamedTuple):
    """A policy's estimate beside those of the log's own decisions and of the best single action."""

    policy: Estimate
    gain_over_log: Interval
    best_action: Label | None
    """The action that would be best for all rows. Under action masks there is none."""
    best_action_estimate: Estimate | None
    gain_over_best_action: Interval | None
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        return {
            name: each._asdict() if isinstance(each, Estimate | Interval) else each
            for name, each in self._asdict().items()
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "CrossFitted":
        def part(value: Any) -> Any:
            return (Estimate if "logged" in value else Interval)(**value) if isinstance(value, dict) else value

        return cls(*(part(data[name]) for name in cls._fields))

    def in_words(self) -> Iterator[str]:
        yield (
            f"On rows that it had not learned from, the policy would have earned {Interval(*self.policy[:3])} a row, "
            f"where the log earned {self.policy.logged:,.4g}. That is a gain of {self.gain_over_log}."
        )
        if self.best_action_estimate and self.gain_over_best_action:
            earned = Interval(*self.best_action_estimate[:3])
            verdict = "beats" if self.gain_over_best_action.low > 0 else "is not shown to beat"
            yield (
                f"The best single action, {self.best_action!r}, would have earned {earned}. "
                f"The policy {verdict} it, with a gain of {self.gain_over_best_action}."
            )
        yield from self.notes


def cross_fitted(
    data: LogData, final: PolicyEngine, folds: int, learned_from: Callable[[LogData], PolicyEngine]
) -> CrossFitted:
    """The best single action is also chosen without the rows that score it, since the luckiest looks too good."""
    rows, every = data.rows, np.arange(data.rows.count)
    estimator = Estimator(rows)
    part_of = parts_of(rows.decisions.units, folds, seed=1)

    def best_action(among: np.ndarray) -> int:
        return _best_action(rows.arms[among], data.rewards()[among], 1 / estimator.propensities[among])

    held_out = [part_of == each for each in range(folds)]
    unseen = ActionProbabilities.joined(
        [choices_of(learned_from(data.only(~part)), rows, every[part]) for part in held_out]
    )
    single = ActionProbabilities(
        every, np.array([best_action(~part) for part in held_out])[part_of], np.ones(rows.count)
    )
    policy, constant, flattered = estimator.scores([unseen, single, choices_of(final, rows, every)])
    # The final policy has more rows. If its deficit falls as 1 / rows, it gains this share of its flattery by them.
    shortfall = max(flattered.values.mean() - policy.values.mean(), 0) / (2 * folds - 1)
    policy, constant = policy._replace(widening=WIDENING, shortfall=shortfall), constant._replace(widening=WIDENING)
    own, gain = (
        estimator.estimate(policy),
        Interval(*policy.minus(estimator.logged).summary(estimator.range - data.rewards().mean())),
    )
    if rows.legal is not None:
        return CrossFitted(own, gain, None, None, None, estimator.notes)
    label, lead = (
        rows.actions[best_action(every)],
        Interval(*policy.minus(constant).summary(estimator.range - estimator.range[::-1])),
    )
    return CrossFitted(own, gain, label, estimator.estimate(constant), lead, estimator.notes)


def _best_action(arms: Int[np.ndarray, " N"], rewards: np.ndarray, weights: np.ndarray) -> int:
    """Returns the action whose weighted mean reward is highest after taking off its standard error."""
    totals = np.maximum(np.bincount(arms, weights), 1e-300)
    margins = rewards.std() * np.sqrt(np.bincount(arms, weights**2)) / totals
    means = np.bincount(arms, weights * rewards) / totals
    return int(np.where(np.bincount(arms) > 0, means - margins, -np.inf).argmax())
