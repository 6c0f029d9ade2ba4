"""Trains stock agents on games by self-play, and writes their rows beside exact judges and fixed players."""

import argparse
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from judges import blocker, lost_lines, searcher
from learning import PAGE, ROOT, RUNS, Row, each_seed, seeds_of, trained
from run import python_of
from tables import write_row

import bellmax as bx

sys.path.append(str(ROOT / "examples"))
from kuhn_poker import KuhnPoker, exploitability

FIRST_SEED = 20
RATES, RATE_STEPS = "connect-four-rates", 100_000
NOUGHTS = "pettingzoo/classic/tictactoe-v3"
FOUR = "pettingzoo/classic/connect_four-v3"
SPREAD = "pettingzoo/mpe/simple_spread-v4"

Measure = Callable[[bx.Policy], float]


def wins(opponent: Callable[[], Any], episodes: int) -> Measure:
    return lambda policy: 100 * np.mean(bx.evaluate(policy, FOUR, opponent=opponent(), episodes=episodes).returns > 0)


def team_return(policy: bx.Policy) -> float:
    return bx.evaluate(policy, SPREAD, episodes=200).returns.mean()


LINES = {"Lines of play that beat it": lambda policy: lost_lines(lambda seen: policy.act(seen)[0])}
TASKS: dict[str, tuple[Row, dict[str, Measure]]] = {
    "ppo-tic-tac-toe": (Row(bx.PPO(), NOUGHTS, 1_000_000), LINES),
    "dqn-tic-tac-toe": (Row(bx.DQN(), NOUGHTS, 300_000), LINES),
    "ppo-kuhn-poker": (
        Row(bx.PPO(), KuhnPoker, 500_000),
        {"Exploitability": lambda policy: exploitability(lambda seen: policy.probabilities(seen)[1])},
    ),
    "ppo-connect-four": (
        Row(bx.PPO(), "pgx/connect_four", 3_000_000, seeds=2),
        {
            "% won against random play": wins(lambda: "random", 1000),
            "% won against a blocker": wins(blocker, 1000),
            "% won against a search of depth 4": wins(lambda: searcher(4), 100),
        },
    ),
    "ppo-simple-spread": (Row(bx.PPO(), SPREAD, 1_000_000, seeds=2), {"Return of a seat": team_return}),
}


def baselines_score(row: Row, seed: int) -> float:
    kept = RUNS / "ppo-simple-spread" / f"sb3-{seed}.txt"
    if not kept.exists():
        script = [python_of("peers"), ROOT / "benchmarks/contenders/team_baselines.py"]
        kept.write_text(subprocess.check_output([*script, str(row.steps), str(seed)], text=True))
    return float(kept.read_text())


def cells(name: str) -> list[str]:
    row, measures = TASKS[name]
    row = row._replace(first_seed=FIRST_SEED)
    scores, minutes = trained(name, row, lambda policy, _: [measure(policy) for measure in measures.values()])
    found = [f"{words}: **{each_seed(column)}**" for words, column in zip(measures, np.transpose(scores), strict=True)]
    if row.env == SPREAD:
        found.append(f"Stable-Baselines3: {each_seed([baselines_score(row, seed) for seed in seeds_of(row)])}")
    return [f"{row.steps:,}", minutes, ". ".join(found)]


def rate_cells() -> list[str]:
    """Keep the machine idle for this one."""

    def rate(game: str) -> str:
        run = bx.train(bx.PPO(), game, steps=RATE_STEPS, workers="auto", log_every=RATE_STEPS // 10, progress=False)
        return f"{np.median([row['steps_per_second'] for row in run.history[2:]]):,.0f}"

    rates = f"pgx **{rate('pgx/connect_four')}**, PettingZoo **{rate(FOUR)}**"
    return [f"{RATE_STEPS:,}", "-", f"Steps a second on two cores, learning included: {rates}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(TASKS)}, {RATES}; default: all")
    for name in parser.parse_args().rows or [*TASKS, RATES]:
        write_row(PAGE, "games", name, rate_cells() if name == RATES else cells(name))
