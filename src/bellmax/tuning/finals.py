"""The best trials' scores on fresh seeds, with the verdict and the picture that end a study.

A trial that won among many was partly lucky, so only its scores on fresh seeds are unbiased.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bellmax.evaluation.figures import drawing, tidy
from bellmax.maths.intervals import Interval, interval
from bellmax.tuning.record import BASE, StudyRecord, Trial

FINALISTS = 3
COLUMNS = 3
MARKS = {"complete": {"color": "C0", "marker": "o"}, "pruned": {"color": "0.6", "marker": "x"}}


class Final(NamedTuple):
    trial: Trial
    scores: np.ndarray
    """The score on each fresh seed, or NaN where that run failed."""

    @property
    def name(self) -> str:
        return "default" if self.trial.number == BASE else f"trial {self.trial.number}"

    def __str__(self) -> str:
        if failures := np.isnan(self.scores).sum():
            return f"failed on {failures} of {len(self.scores)} seeds"
        low, high = interval(self.scores)
        return f"{self.scores.mean():,.5g} (95% interval {low:,.5g} to {high:,.5g})"


def finalists(record: StudyRecord, sign: int) -> list[Trial]:
    """Returns the trial with the default settings, followed by the best of the others."""
    base = [trial for trial in record.trials if trial.number == BASE]
    others = [trial for trial in record.trials if trial.number != BASE and trial.state == "complete"]
    return base + sorted(others, key=lambda trial: (-sign * trial.score, trial.number))[:FINALISTS]


def verdict(best: Final, base: Final, sign: int) -> str:
    if best is base:
        return "No trial beats the default settings on fresh seeds."
    if np.isnan(base.scores).any():
        return f"The best is {best.name}, and the default settings {base}."
    gains = sign * (best.scores - base.scores)
    low, high = interval(gains)
    numbers = f"by {gains.mean():,.4g} (95% interval {low:,.4g} to {high:,.4g})"
    if low > 0:
        return f"{best.name.capitalize()} beats the default settings {numbers}."
    return f"{best.name.capitalize()} is ahead of the default settings {numbers}, but not significantly."


def against_the_baseline(best: Final, baseline: np.ndarray, sign: int) -> str:
    if np.isnan(best.scores).any():
        return "The best settings cannot be compared with the baseline, because they failed on some seeds."
    gains = sign * (best.scores - baseline)
    lead = Interval(gains.mean(), *map(float, interval(gains)))
    if lead.low > 0:
        return f"The best settings beat the baseline by {lead}."
    if lead.high < 0:
        return f"Even the best settings lose to the baseline, by {Interval(-lead.value, -lead.high, -lead.low)}."
    return f"These seeds cannot tell the best settings from the baseline: their lead is {lead}. More repeats may."


def draw(record: StudyRecord, results: list[Final], baseline: np.ndarray | None, metric: str, path: Path) -> None:
    """Draws the trials in order, the finalists, and the scores against each setting."""
    rows = -(-len(record.space) // COLUMNS)
    with drawing(path, (11, 3.6 + 2.5 * rows), extra="tune") as figure:
        top, bottom = figure.subfigures(2, height_ratios=(3.6, 2.5 * rows))
        order, fresh = top.subplots(1, 2, width_ratios=(2, 1))
        _trials(order, record.trials, [trial.number for trial in record.trials])
        order.locator_params(axis="x", integer=True)
        order.set(xlabel="trial", ylabel=metric, title="Trials")
        if baseline is not None:
            for panel in order, fresh:
                panel.axhline(baseline.mean(), color="0.2", linestyle="--", linewidth=1, label="baseline")
        order.legend(frameon=False)
        _finals(fresh, results)
        for place, (setting, entry) in enumerate(record.space.items(), 1):
            panel = bottom.add_subplot(rows, COLUMNS, place, sharey=order)
            _setting(panel, record.trials, setting, entry)


def _trials(panel: Any, trials: list[Trial], places: list[Any]) -> None:
    for state, mark in MARKS.items():
        points = [(x, trial.score) for x, trial in zip(places, trials, strict=True) if trial.state == state]
        if points := [point for point in points if point[0] is not None]:
            panel.scatter(*zip(*points, strict=True), label=state, s=22, **mark)
    if failed := [x for x, trial in zip(places, trials, strict=True) if trial.state == "failed" and x is not None]:
        panel.plot(failed, [0.03] * len(failed), "vC3", transform=panel.get_xaxis_transform(), label="failed")
    for trial in trials:
        if trial.number == BASE and trial.state == "complete":
            panel.axhline(trial.score, color="C1", linewidth=1, label="default")
    tidy(panel)


def _finals(panel: Any, results: list[Final]) -> None:
    for place, final in enumerate(results):
        colour = "C1" if final.trial.number == BASE else "C0"
        panel.scatter(np.full(len(final.scores), place), final.scores, color=colour, s=22, alpha=0.6)
        panel.hlines(final.scores.mean(), place - 0.25, place + 0.25, color=colour)
    panel.set_xticks(range(len(results)), [final.name for final in results])
    panel.set(title="On fresh seeds")
    tidy(panel)


def _setting(panel: Any, trials: list[Trial], setting: str, entry: Any) -> None:
    values = [trial.values.get(setting) for trial in trials]
    if isinstance(entry, list):
        values = [None if value is None else entry.index(value) for value in values]
        panel.set_xticks(range(len(entry)), [f"{choice!s:.16}" for choice in entry])
    elif entry["log"]:
        panel.set_xscale("log")
        panel.xaxis.set_major_formatter("{x:g}")
        panel.tick_params(axis="x", which="minor", labelbottom=False)
    _trials(panel, trials, values)
    panel.set(xlabel=setting)
