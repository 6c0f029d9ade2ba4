"""`bellmax plot`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bellmax import files
from bellmax.cli import seeds
from bellmax.cli.flags import Parser
from bellmax.errors import BellmaxError, import_extra, suggest
from bellmax.runtime.folder import METRICS
from bellmax.runtime.metrics import read_rows

POINTS = 100
FORMATS = (".png", ".svg", ".pdf")


def main(arguments: Sequence[str]) -> None:
    about = "Draws learning curves. A folder of seeds gives their mean, in its 95% bootstrap interval."
    parser = Parser("plot", about, usage="%(prog)s RUN... [flags]")
    parser.add_argument("runs", nargs="+", metavar="RUN", type=Path, help="a run folder, or a folder of seeds")
    parser.add_argument(
        "--metrics", nargs="+", default=["return"], metavar="NAME", help="a panel each (default: return)"
    )
    parser.add_argument("--labels", nargs="+", metavar="TEXT", help="one for each RUN (default: its path)")
    parser.add_argument("--title", default="", metavar="TEXT")
    parser.add_argument("--out", type=Path, default=Path("curves.png"), metavar="FILE", help="(default: curves.png)")
    flags = parser.read(arguments)
    paths, metrics, out = flags["runs"], flags["metrics"], flags["out"]
    if len(labels := flags.get("labels", list(map(str, paths)))) != len(paths):
        parser.error(f"--labels needs {len(paths)} texts, one for each RUN")
    if out.suffix not in FORMATS:
        parser.error(f"--out must end in {' or '.join(FORMATS)}")
    figure = import_extra("matplotlib.figure", "plot").Figure((1.5 + 5 * len(metrics), 4), layout="constrained")
    figure.suptitle(flags["title"])
    for panel, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
        for path, label in zip(paths, labels, strict=True):
            _draw(panel, *curves(seeds.runs_in(path), metric), label)
        panel.set(xlabel="steps", ylabel=metric)
        panel.xaxis.set_major_formatter(import_extra("matplotlib.ticker", "plot").EngFormatter(sep=""))
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    figure.axes[0].legend(frameon=False)
    with files.replacing(out) as partial:
        figure.savefig(partial, dpi=130)
    print(f"Wrote {out}")


def curves(runs: Sequence[Path], metric: str) -> tuple[np.ndarray, np.ndarray]:
    """Common steps, as far as every run has come, and `[runs, steps]` means of the rows around them."""
    logs = [_log(run, metric) for run in runs]
    end = min(steps[-1] for steps, _ in logs)
    grid = np.linspace(min(max(steps[0] for steps, _ in logs), end), end, min(POINTS, *(len(log[0]) for log in logs)))

    def around(steps: np.ndarray, values: np.ndarray) -> np.ndarray:
        bins = np.digitize(steps, (grid[1:] + grid[:-1]) / 2) + len(grid) * (steps > end)
        counts = np.bincount(bins)
        means = [np.bincount(bins, column)[counts > 0] / counts[counts > 0] for column in (steps, values)]
        return np.asarray(np.interp(grid, means[0], means[1]))

    return grid, np.array([around(*log) for log in logs])


def _log(run: Path, metric: str) -> tuple[np.ndarray, np.ndarray]:
    if not (rows := read_rows(run)):
        raise BellmaxError(f"{run} has no rows in {METRICS}, so it is no run folder or has only just begun.")
    if not (points := [(row["steps"], row[metric]) for row in rows if metric in row]):
        raise BellmaxError(f"{run} logs no {metric!r}. {suggest(metric, {name: 0 for row in rows for name in row})}")
    steps, values = np.array(points, float).T
    return steps, values


def _draw(panel: Any, steps: np.ndarray, values: np.ndarray, label: str) -> None:
    label += f" ({len(values)} seeds)" * (len(values) > 1)
    (line,) = panel.plot(steps, values.mean(0), label=label, marker="o" if len(steps) == 1 else None)
    panel.fill_between(steps, *seeds.interval(values), color=line.get_color(), alpha=0.2, linewidth=0)
