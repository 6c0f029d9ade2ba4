"""`bellmax plot` draws learning curves."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bellmax.acting.episodes import COST, VIOLATION
from bellmax.cli.flags import Parser
from bellmax.constraints.controller import PRICE
from bellmax.data.declarations import Constraint
from bellmax.errors import BellmaxError, import_extra, suggest
from bellmax.evaluation.curves import POINTS, baseline_level, curves, limit_level
from bellmax.evaluation.evidence import constraints_in
from bellmax.evaluation.figures import add_legend, drawing, tidy
from bellmax.evaluation.records import stored_verdict
from bellmax.maths.intervals import interval
from bellmax.settings import Count, checked
from bellmax.storage.folder import RunFolder

FORMATS = (".png", ".svg", ".pdf")


class Line(NamedTuple):
    """A run or a folder of seeds, which is one curve in each panel."""

    path: Path
    runs: list[RunFolder]
    metrics: list[str]
    label: str
    colour: str


def main(arguments: Sequence[str]) -> None:
    about = """Draws learning curves. A folder of seeds gives their mean, in its 95% interval.
A baseline is a dashed line, and a limit a dotted one."""
    parser = Parser("plot", about, usage="%(prog)s RUN... [flags]")
    parser.add_argument("runs", nargs="+", metavar="RUN", type=Path, help="a run folder, or a folder of seeds")
    words = "a panel each (default: return, or eval_margin where a game logs that, and any limits)"
    parser.add_argument("--metrics", nargs="+", metavar="NAME", help=words)
    parser.add_argument("--labels", nargs="+", metavar="TEXT", help="one for each RUN (default: its path)")
    parser.add_number("--points", f"fewer make a smoother curve (default: up to {POINTS})")
    parser.add_argument("--title", default="", metavar="TEXT")
    parser.add_argument("--out", type=Path, default=Path("curves.png"), metavar="FILE", help="(default: curves.png)")
    flags = parser.read(arguments)
    paths = flags["runs"]
    out = flags["out"]
    if len(labels := flags.get("labels", list(map(str, paths)))) != len(paths):
        parser.error(f"--labels needs {len(paths)} texts, one for each RUN")
    if out.suffix not in FORMATS:
        parser.error(f"--out must end in {' or '.join(FORMATS)}")
    points = checked(flags.get("points"), Count | None, "--points")
    lines = []
    for index, (path, label) in enumerate(zip(paths, labels, strict=True)):
        runs = RunFolder(path).runs()
        seeds = f" ({len(runs)} seeds)" if len(runs) > 1 else ""
        lines.append(Line(path, runs, logged_metrics(runs), label + seeds, f"C{index}"))
    are_games = all("eval_margin" in line.metrics for line in lines)
    limited = [kind + key for key in _constraints(lines[0]) for kind in (COST, VIOLATION, PRICE)]
    usual = ["eval_margin" if are_games else "return", *(name for name in limited if name in lines[0].metrics)]
    metrics = flags.get("metrics", usual)
    columns = 2 if len(metrics) == 4 else min(len(metrics), 3)
    rows = math.ceil(len(metrics) / columns)
    with drawing(out, (1.5 + 5 * columns, 4 * rows), extra="plot") as figure:
        figure.suptitle(flags["title"])
        _fill(figure, (rows, columns), lines, metrics, points)
    print(f"Wrote {out}")


def _constraints(line: Line) -> dict[str, Constraint]:
    folder = line.runs[0]
    return constraints_in(folder.settings()) if folder.configuration.exists() else {}


def _fill(figure: Any, grid: tuple[int, int], lines: list[Line], metrics: list[str], points: int | None) -> None:
    drawn = {}
    for place, metric in enumerate(metrics, 1):
        if not any(metric in line.metrics for line in lines):
            advice = "Train with --evaluate.every." if metric == "eval_return" else suggest(metric, lines[0].metrics)
            raise BellmaxError(f"No run logs {metric!r}. {advice}")
        panel = figure.add_subplot(*grid, place)
        for index, line in enumerate(lines):
            if metric in line.metrics:
                drawn[index] = (
                    line.label,
                    _draw(panel, *curves([run.rows() for run in line.runs], metric, points), line.colour),
                )
                if (level := baseline_level(stored_verdict(line.runs[0], None), metric)) is not None:
                    label = "baseline" if len(lines) == 1 else f"baseline of {line.label}"
                    drawn[len(lines) + index] = (
                        label,
                        panel.axhline(level, color=line.colour, linestyle="--", linewidth=1),
                    )
                if (limit := limit_level(_constraints(line), metric)) is not None:
                    drawn[2 * len(lines)] = "limit", panel.axhline(limit, color="0.2", linestyle=":")
            else:
                print(f"{line.path} logs no {metric!r}, and is left out of that panel.")
        panel.set(xlabel="steps", ylabel=metric)
        panel.xaxis.set_major_formatter(import_extra("matplotlib.ticker", "plot").EngFormatter(sep=""))
        tidy(panel)
    labels, handles = zip(*(drawn[index] for index in sorted(drawn)), strict=True)
    add_legend(figure.axes[0], handles, labels)


def logged_metrics(runs: Sequence[RunFolder]) -> list[str]:
    """Returns the names of the metrics that all of these runs have logged."""
    names = []
    for run in runs:
        if not (rows := run.rows()):
            raise BellmaxError(
                f"{run.path} has no rows in {run.metrics.name}, so it is no run folder or has only just begun."
            )
        names.append({name for row in rows for name in row})
    return sorted(set.intersection(*names))


def _draw(panel: Any, steps: np.ndarray, values: np.ndarray, colour: str) -> Any:
    (curve,) = panel.plot(steps, values.mean(0), color=colour, marker="o" if len(steps) == 1 else None)
    if len(values) > 1:
        # The axis spans only the seeds' values, since the wide interval of two seeds would flatten every curve.
        panel.update_datalim([(steps[0], values.min()), (steps[0], values.max())])
        reached = panel.dataLim.frozen()
        panel.fill_between(steps, *interval(values), color=colour, alpha=0.2, linewidth=0)
        panel.dataLim.set(reached)
    return curve
