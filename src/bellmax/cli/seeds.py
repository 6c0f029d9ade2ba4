"""One configuration over several seeds: its folders, and how sure a mean over them is."""

from pathlib import Path

import numpy as np

from bellmax.runs.folder import CONFIGURATION

RESAMPLES = 10_000


def folder_of(parent: Path, seed: int) -> Path:
    return parent / f"seed-{seed}"


def runs_in(path: Path) -> list[Path]:
    """The runs of each seed under a folder, or else the path itself."""
    runs = [run for run in path.glob("seed-*") if (run / CONFIGURATION).exists()]
    return sorted(runs, key=lambda run: (len(run.name), run.name)) or [path]


def interval(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The 95% percentile bootstrap interval of the mean over the first axis."""
    shares = np.random.default_rng(0).multinomial(len(scores), np.full(len(scores), 1 / len(scores)), RESAMPLES)
    low, high = np.percentile(shares @ scores / len(scores), [2.5, 97.5], axis=0)
    return low, high
