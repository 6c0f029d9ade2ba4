"""The best trials on fresh seeds. A trial that won among many was partly lucky, and only these scores are not."""

from typing import NamedTuple

import numpy as np

from bellmax.maths.intervals import interval
from bellmax.tuning.record import BASE, StudyRecord, Trial

FINALISTS = 3


class Final(NamedTuple):
    trial: Trial
    scores: np.ndarray
    """One for each fresh seed, and NaN where that run failed."""

    @property
    def name(self) -> str:
        return "stock" if self.trial.number == BASE else f"trial {self.trial.number}"

    def __str__(self) -> str:
        if failures := np.isnan(self.scores).sum():
            return f"failed on {failures} of {len(self.scores)} seeds"
        low, high = interval(self.scores)
        return f"{self.scores.mean():,.5g} (95% interval {low:,.5g} to {high:,.5g})"


def finalists(record: StudyRecord, sign: int) -> list[Trial]:
    """The stock trial first."""
    base = [trial for trial in record.trials if trial.number == BASE]
    others = [trial for trial in record.trials if trial.number != BASE and trial.state == "complete"]
    return base + sorted(others, key=lambda trial: (-sign * trial.score, trial.number))[:FINALISTS]


def finals(record: StudyRecord, sign: int) -> list[Final]:
    def scores(trial: Trial) -> np.ndarray:
        return np.array([trial.repeats[str(index)] for index in range(record.repeats)], float)

    return [Final(trial, scores(trial)) for trial in finalists(record, sign)]


def winner(results: list[Final], sign: int) -> Final:
    """The stock setting wins a tie."""
    return max(results, key=lambda final: np.nan_to_num(sign * final.scores.mean(), nan=-np.inf))


def verdict(best: Final, base: Final, sign: int) -> str:
    if best is base:
        return "No trial beats the stock setting on fresh seeds."
    if np.isnan(base.scores).any():
        return f"The best is {best.name}, and the stock setting {base}."
    gains = sign * (best.scores - base.scores)
    low, high = interval(gains)
    numbers = f"by {gains.mean():,.4g} (95% interval {low:,.4g} to {high:,.4g})"
    if low > 0:
        return f"{best.name.capitalize()} beats the stock setting {numbers}."
    return f"{best.name.capitalize()} is ahead of the stock setting {numbers}, which may be chance."
