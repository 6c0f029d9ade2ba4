"""Writes the tables of docs/logs.md. Name any of size, intervals, weighting and cross-fitting to run only those."""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from log_tasks import COLUMNS, INTERVALS, WEIGHTING, Seasons, Task, clicks, learned, normal, regret, regret_in_service
from tables import write_row

import bellmax as bx
from bellmax.maths.intervals import interval
from bellmax.tables.estimation import RowScores

PAGE = Path(__file__).resolve().parents[1] / "docs/logs.md"
SIZES = {
    "100,000 rows, 8 columns of numbers and 44 labels": (100_000, 8, (40, 4)),
    "1,000,000 such rows": (1_000_000, 8, (40, 4)),
    "100,000 rows, ten columns of 200 labels": (100_000, 0, (200,) * 10),
    "100,000 rows, ten columns of 2,000 labels": (100_000, 0, (2_000,) * 10),
    "2,000 rows, 500 columns of numbers": (2_000, 500, ()),
    "2,000 rows, 2,000 columns of numbers": (2_000, 2_000, ()),
}
Rows = Iterator[tuple[str, list[str]]]


def write_table(path: Path, rows: int, numbers: int, labels: tuple[int, ...]) -> None:
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(rows, numbers)).round(4)).add_prefix("x")
    for name, count in {**dict(enumerate(labels)), "action": 5}.items():
        table[name] = rng.choice([f"label {number}" for number in range(count)], rows)
    table.assign(reward=rng.random(rows).round(4), propensity=0.2).to_csv(path, index=False)


def size() -> Rows:
    words = ["-m", "bellmax", "train", "linucb", "--dataset", "log.csv", *(f"--{key}={key}" for key in COLUMNS)]
    for name, shape in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            write_table(Path(folder, "log.csv"), *shape)
            cells = []
            for more in ([], ["--folds=0"]):
                cold = os.environ | {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=folder)}
                start = time.perf_counter()
                process = subprocess.Popen([sys.executable, *words, *more], cwd=folder, env=cold)
                _, status, usage = os.wait4(process.pid, 0)
                assert status == 0
                cells += [f"{time.perf_counter() - start:.0f}", f"{usage.ru_maxrss / 1024:,.0f} MB"]
        yield name, cells[:3]


def intervals(logs: int = 1_000) -> Rows:
    own = RowScores.summary
    for name, task in INTERVALS.items():
        policy = learned(Task(5_000, task.actions, normal).table(10**6)).policy
        truth, ends = task.worth(policy), []
        for seed in range(logs):
            with mock.patch.object(RowScores, "summary", autospec=True, side_effect=own) as spy:
                found = bx.estimate(policy, bx.Log(task.table(seed), **COLUMNS))
            ends.append([(found.low, found.high), interval(spy.call_args.args[0].values)])
        low, high = np.transpose(ends)
        held, width = ((low <= truth) & (truth <= high)).mean(1), (high - low).mean(1) / truth
        yield name, [text for each in (0, 1) for text in (f"{held[each]:.1%}", f"{width[each]:.2f}")]


def cross_fitting(logs: int = 200) -> Rows:
    tasks = {
        "Normal, 3 actions, 2,000 rows": Task(2_000, 3, normal),
        "Pure noise, 2 actions, 1,000 rows": Task(1_000, 2, normal, 1e-9),
        "Clicks at 2%, 5 actions, 5,000 rows": Task(5_000, 5, clicks, 0.02),
    }
    for name, task in tasks.items():
        runs = (learned(task.table(seed), folds=None) for seed in range(logs))
        yield (
            name,
            [f"{np.mean([run.estimate.low <= task.worth(run.policy) <= run.estimate.high for run in runs]):.1%}"],
        )


def _mean_regret(task: Task | Seasons, tables: list[pd.DataFrame]) -> str:
    """All the learners share one spec, which spares a compilation for each."""
    logs = [bx.Log(table, **{key: key for key in COLUMNS if key in table}) for table in tables]
    regrets = []
    for log in logs:
        learner = bx.Learner(bx.LinUCB(), logs[0].spec)
        learner.learn(log)
        regrets.append(regret(task, learner.policy))
    return f"{np.mean(regrets):.1%}"


def weighting(logs: int = 40) -> Rows:
    for name, task in WEIGHTING.items():
        tables = list(map(task.table, range(logs)))
        plain = _mean_regret(task, [table.drop(columns="propensity") for table in tables])
        with mock.patch("bellmax.tables.weights._chance_that_needless", return_value=0.0):
            always = _mean_regret(task, tables)
        yield name, [plain, always, _mean_regret(task, tables)]
    for agent in (bx.LinearThompson(), bx.NeuralBandit()):
        regrets = [
            [regret_in_service(agent, Task(100, 5, normal), seed, name) for name in (None, "propensity")]
            for seed in range(logs // 4)
        ]
        plain, usual = np.mean(regrets, 0)
        yield (
            f"Needless: `{type(agent).__name__}` in service, 40 days of 100 rows",
            [f"{plain:.1%}", "", f"{usual:.1%}"],
        )


TABLES = {"size": size, "intervals": intervals, "weighting": weighting, "cross-fitting": cross_fitting}

if __name__ == "__main__":
    warnings.simplefilter("ignore", bx.BellmaxWarning)
    bx.use_compilation_cache()
    for table in sys.argv[1:] or TABLES:
        for row, cells in TABLES[table]():
            write_row(PAGE, table, row, cells)
