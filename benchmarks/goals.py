"""Steps until stock SAC with hindsight succeeds in 90% of episodes, beside Stable-Baselines3's HER."""

import argparse
import functools
import subprocess
from collections.abc import Callable

from contenders.goal_tasks import TASKS, succeeds
from learning import FIRST_SEED, PAGE, ROOT, RUNS
from run import python_of
from tables import write_row

import bellmax as bx

SEEDS = range(FIRST_SEED, FIRST_SEED + 3)
STEPS = {"FetchReach-v4": 20_000, "PointMaze_UMaze-v3": 45_000}
"""Over which schedules stretch."""
MOST = 18_000
"""After so many, a run is given up."""


def our_steps(task: str, seed: int) -> int:
    every = TASKS[task][1]

    def judge(run: bx.Run) -> dict[str, float]:
        policy = run.policy
        has_learned = succeeds(lambda observation: policy.act(observation)[0], task)
        if has_learned or run.steps >= MOST:
            run.stop()
        return {"has_learned": has_learned}

    options = {"replay": bx.Replay(hindsight=True), "triggers": [bx.Every(every, judge)], "progress": False}
    run = bx.train(bx.SAC(), task, steps=STEPS[task], seed=seed, **options)
    return run.steps // every * every if run.metrics["has_learned"] else 0


def baselines_steps(task: str, seed: int) -> int:
    script = [python_of("peers"), ROOT / "benchmarks/contenders/goal_tasks.py", task, str(MOST), str(seed)]
    return int(subprocess.check_output(script, text=True))


def cell(task: str, steps_of: Callable[[str, int], int], seed: int) -> str:
    kept = RUNS / "goals" / f"{task}-{steps_of.__name__}-{seed}.txt"
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(str(steps_of(task, seed)))
    steps = int(kept.read_text())
    return f"{steps:,}" if steps else f"over {MOST:,}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of {', '.join(TASKS)}; default: all")
    for task in parser.parse_args().tasks or TASKS:
        cells = ["; ".join(map(functools.partial(cell, task, each), SEEDS)) for each in (our_steps, baselines_steps)]
        write_row(PAGE, "goals", task, cells)
