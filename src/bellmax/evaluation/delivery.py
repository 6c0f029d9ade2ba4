"""Which of a run's policies is delivered, and the evidence for that choice."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from bellmax.evaluation.comparisons import counted
from bellmax.evaluation.scores import (
    Evaluation,
    cost_scores,
    costs_never_given,
    evaluation_from_json,
    evaluation_to_json,
)
from bellmax.maths.intervals import episode_interval, in_digits

CONFIDENCE, CONFIDENCE_TO_REPLACE = 0.9, 0.99
"""A policy meets a limit if its trial shows that with the first one-sided confidence. To take the place of one that has
passed it needs the second, since a higher return often comes from a cost that lies just beyond the limit."""


def cautious_cost(result: Evaluation, key: str, confidence: float = CONFIDENCE) -> float:
    """Returns the end of a cost's interval that lies toward its limit."""
    interval = episode_interval(cost_scores(result, key), (), result.is_deterministic, confidence)
    return interval.low if result.constraints[key].at_least else interval.high


def unmet_in(result: Evaluation, confidence: float = CONFIDENCE) -> list[str]:
    """Returns the keys of the limits that these episodes do not show to be met."""
    costs = {key: cautious_cost(result, key, confidence) for key in result.constraints}
    return [key for key, cost in costs.items() if result.constraints[key].is_exceeded_by(cost)]


@dataclass(frozen=True)
class DeliveryRecord:
    """The policy that a run with limits, or one that started from a rule, has chosen among those that it had."""

    step: int
    """The step at which the run had that policy."""
    evaluation: Evaluation
    """The episodes that it was chosen by."""
    unmet: tuple[str, ...]
    """The keys of the limits that it is not shown to meet. If there are any, no policy met them all."""
    evaluation_steps: int
    """The simulator steps that the choice took after training."""
    is_imitation: bool
    """Whether it is the policy that stood for the rule at the start, which no later one has beaten."""
    last_is_unmet: bool
    """Whether the run's last policy failed to show that it meets the limits."""

    def in_words(self, steps: float) -> Iterator[str]:
        result = self.evaluation
        which = "the last policy" if self.step == steps else f"the policy of step {self.step:,}"
        if self.is_imitation:
            which = "its imitation of the rule" if self.step else "the rule without any correction"
        if self.unmet:
            yield f"The run delivers {which}, which came nearest to the limits."
            return
        if costs_never_given(result):
            yield f"The run delivers {which}, in whose trial no step gave {costs_never_given(result)[0]}."
            return
        costs = ", and ".join(
            f"{key} was {in_digits(result.cost(key).value)} {each.period}" for key, each in result.constraints.items()
        )
        evidence = f" among those that met the limits: in {counted(len(result.returns))}, {costs}" * bool(costs)
        yield f"The run delivers {which}, which was the best in evaluation{evidence}."

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"evaluation": evaluation_to_json(self.evaluation)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "DeliveryRecord":
        fields = {each.name: data[each.name] for each in dataclasses.fields(cls)}
        result = evaluation_from_json(data["evaluation"])
        return dataclasses.replace(cls(**fields), evaluation=result, unmet=tuple(data["unmet"]))
