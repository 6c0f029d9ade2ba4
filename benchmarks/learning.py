"""Trains each row of docs/results.md over its seeds, and writes the row. An interrupted row goes on where it was.

Defaults, presets and the settings below were chosen on seeds from 100 up.
"""

import argparse
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from contenders import odd_units
from run import python_of
from tables import write_row

import bellmax as bx
from bellmax.maths.intervals import interval
from bellmax.storage.folder import RunFolder

ROOT = Path(__file__).resolve().parents[1]
PAGE, RUNS = ROOT / "docs/results.md", ROOT / "runs/results"
FIRST_SEED = 10


def cartpole_without_velocities() -> gymnasium.Env:
    places = gymnasium.spaces.Box(-5, 5, (2,))
    return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda state: state[::2], places)


class Row(NamedTuple):
    agent: Any
    env: Any
    steps: int
    published: str = "-"
    seeds: int = 3
    first_seed: int = FIRST_SEED


STOCK = {
    "dqn-cartpole": Row(bx.DQN(), "CartPole-v1", 100_000, "RL Zoo 500", seeds=5),
    "c51-cartpole": Row(bx.C51(), "CartPole-v1", 100_000, seeds=5),
    "dqn-acrobot": Row(bx.DQN(), "Acrobot-v1", 100_000, "RL Zoo -77"),
    "dqn-lunarlander": Row(bx.DQN(), "LunarLander-v3", 300_000, "RL Zoo 154, at 100k"),
    "dqn-taxi": Row(bx.DQN(), "Taxi-v4", 200_000),
    "dqn-breakout": Row(bx.DQN(), "MinAtar/Breakout-v1", 1_000_000, "MinAtar about 10, at 5M", seeds=1),
    "dqn-no-velocities": Row(bx.DQN(network=bx.Network(memory="gru")), cartpole_without_velocities, 50_000),
    "ppo-cartpole": Row(bx.PPO(), "CartPole-v1", 100_000, "RL Zoo 500", seeds=5),
    "ppo-acrobot": Row(bx.PPO(), "Acrobot-v1", 200_000),
    "ppo-pendulum": Row(bx.PPO(), "Pendulum-v1", 200_000),
    "ppo-lunarlander": Row(bx.PPO(), "LunarLander-v3", 1_000_000, "RL Zoo 242"),
    "ppo-balance": Row(bx.PPO(), "dm_control/cartpole-balance-v0", 300_000),
    "ppo-halfcheetah": Row(bx.PPO(), "HalfCheetah-v5", 1_000_000, "TF-Agents 4,239; CleanRL 1,443; RL Zoo 5,819"),
    "ppo-hopper": Row(bx.PPO(), "Hopper-v5", 1_000_000, "TF-Agents 2,530; CleanRL 2,383"),
    "ppo-walker2d": Row(bx.PPO(), "Walker2d-v5", 1_000_000, "TF-Agents 2,971; CleanRL 2,288; RL Zoo 3,479"),
    "ppo-no-velocities": Row(bx.PPO(network=bx.Network(memory="lstm")), cartpole_without_velocities, 200_000),
    "ppo-repeat": Row(bx.PPO(network=bx.Network(memory="gru")), "popgym-RepeatPreviousEasy-v0", 500_000),
    "reinforce-cartpole": Row(bx.REINFORCE(), "CartPole-v1", 500_000),
    "sac-pendulum": Row(bx.SAC(), "Pendulum-v1", 10_000, "RL Zoo -157"),
    "td3-pendulum": Row(bx.TD3(), "Pendulum-v1", 10_000, "RL Zoo -152"),
    "ddpg-pendulum": Row(bx.DDPG(), "Pendulum-v1", 10_000),
    "sac-halfcheetah": Row(bx.SAC(), "HalfCheetah-v5", 100_000, "SAC 6,156; XQC 8,597", seeds=2),
    "sac-hopper": Row(bx.SAC(), "Hopper-v5", 100_000, "SAC 1,103; XQC 2,828", seeds=2),
    "sac-walker2d": Row(bx.SAC(), "Walker2d-v5", 100_000, "SAC 690; XQC 3,612", seeds=2),
}
ODD_UNITS = {
    "dqn-odd-cartpole": Row(bx.DQN(), "cartpole", 100_000),
    "sac-odd-pendulum": Row(bx.SAC(), "pendulum", 10_000, seeds=2),
    "ppo-heating": Row(bx.PPO(), "heating", 100_000),
    "dqn-servers": Row(bx.DQN(), "servers", 50_000),
    "ppo-tickets": Row(bx.PPO(), "tickets", 100_000),
}


def seeds_of(row: Row) -> range:
    return range(row.first_seed, row.first_seed + row.seeds)


def trained(name: str, row: Row, score: Callable[[bx.Policy, int], Any]) -> tuple[list[Any], str]:
    """Each seed's score, and the median minutes."""
    scores, minutes = [], []
    for seed in seeds_of(row):
        folder = RunFolder(RUNS / name).of_seed(seed)
        run = bx.train(row.agent, row.env, steps=row.steps, seed=seed, run_dir=folder.path, resume=True, progress=False)
        for finding in run.findings:
            print(f"{name}, seed {seed}: {finding}")
        steps, rates = np.array([(each["steps"], each["steps_per_second"]) for each in folder.rows()]).T
        minutes.append((np.diff(steps, prepend=0) / rates).sum() / 60)
        scores.append(score(run.policy, seed))
    return scores, f"{np.median(minutes):.1f}"


def figure(score: float) -> str:
    return f"{score:.0f}" if abs(score) >= 100 else f"{score:.3g}"


def each_seed(scores: Sequence[float]) -> str:
    return ", ".join(map(figure, scores))


def mean_returns(name: str, row: Row) -> tuple[list[float], str]:
    """Each seed's mean return over 20 episodes, and the median minutes."""

    def score(policy: bx.Policy, seed: int) -> float:
        return float(bx.evaluate(policy, row.env, episodes=20, num_envs=20, seed=1000 + seed).returns.mean())

    return trained(name, row, score)


def stock_row(name: str, row: Row) -> list[str]:
    scores, minutes = mean_returns(name, row)
    bounds = " to ".join(map(figure, interval(np.array(scores)))) if row.seeds > 1 else "-"
    return [f"**{figure(np.mean(scores))}**", bounds, each_seed(scores), minutes, row.published]


def baselines_score(name: str, row: Row, seed: int, wrapper: str) -> float:
    kept = RUNS / name / f"sb3-{wrapper}-{seed}.txt"
    if not kept.exists():
        script = [python_of("peers"), ROOT / "benchmarks/contenders/stock_baselines.py"]
        arguments = map(str, (type(row.agent).__name__, row.env, row.steps, seed, wrapper))
        kept.write_text(subprocess.check_output([*script, *arguments], text=True))
    return float(kept.read_text())


def odd_row(name: str, row: Row) -> list[str]:
    def score(policy: bx.Policy, seed: int) -> float:
        return odd_units.score(lambda observation: policy.act(observation)[0], row.env)

    task = odd_units.TASKS[row.env]
    ours, minutes = trained(name, row._replace(env=task), score)
    theirs = [
        [baselines_score(name, row, seed, each) for seed in seeds_of(row)[:2]] for each in ("plain", "VecNormalize")
    ]
    cells = [f"**{figure(np.mean(scores))}** ({each_seed(scores)})" for scores in (ours, *theirs)]
    return [
        cells[0],
        minutes,
        *cells[1:],
        figure(odd_units.score(task.rule, row.env)) if hasattr(task, "rule") else "-",
    ]


def main() -> None:
    rows = STOCK | ODD_UNITS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(rows)}; default: all")
    for name in parser.parse_args().rows or rows:
        table, cells_of = ("stock", stock_row) if name in STOCK else ("odd-units", odd_row)
        write_row(PAGE, table, name, [f"{rows[name].steps:,}", *cells_of(name, rows[name])])


if __name__ == "__main__":
    main()
