"""The time and memory that `bellmax train linucb` takes for a CSV file. It writes the table of docs/logs.md."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from tables import write_row

PAGE = Path(__file__).resolve().parents[1] / "docs/logs.md"
SIZES = (100_000, 1_000_000)


def write_table(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(rows, 8)).round(4)).add_prefix("x")
    for name, count in {"country": 40, "channel": 4, "action": 5}.items():
        table[name] = rng.choice([f"{name} {number}" for number in range(count)], rows)
    table.assign(reward=rng.random(rows).round(4)).to_csv(path, index=False)


def cells(rows: int, folder: Path) -> list[str]:
    write_table(folder / "log.csv", rows)
    words = ["-m", "bellmax", "train", "linucb", "--dataset", "log.csv", "--action", "action", "--reward", "reward"]
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, *words], cwd=folder).pid, 0)
    assert status == 0
    return [f"{time.perf_counter() - start:.0f}", f"{usage.ru_maxrss / 1024:,.0f} MB"]


if __name__ == "__main__":
    for rows in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            write_row(PAGE, "size", f"{rows:,}", cells(rows, Path(scratch)))
