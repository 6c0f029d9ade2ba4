"""A study in one picture: its trials in order, its finalists, and the scores against each setting."""

from pathlib import Path
from typing import Any

import numpy as np

from bellmax.runs.figures import drawing, tidy
from bellmax.tuning.finals import Final
from bellmax.tuning.record import BASE, StudyRecord, Trial

COLUMNS = 3
MARKS = {"complete": {"color": "C0", "marker": "o"}, "pruned": {"color": "0.6", "marker": "x"}}


def draw(record: StudyRecord, results: list[Final], metric: str, path: Path) -> None:
    rows = -(-len(record.space) // COLUMNS)
    with drawing(path, (11, 3.6 + 2.5 * rows), extra="tune") as figure:
        top, bottom = figure.subfigures(2, height_ratios=(3.6, 2.5 * rows))
        order, fresh = top.subplots(1, 2, width_ratios=(2, 1))
        _trials(order, record.trials, [trial.number for trial in record.trials])
        order.locator_params(axis="x", integer=True)
        order.set(xlabel="trial", ylabel=metric, title="Trials")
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
            panel.axhline(trial.score, color="C1", linewidth=1, label="stock")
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
