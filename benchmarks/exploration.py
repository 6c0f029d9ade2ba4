"""Writes the rows of docs/results.md on rare rewards and on few steps, each beside the agent without that feature."""

import argparse
import dataclasses
import tempfile
import time
from typing import Any

import jax
import numpy as np
from learning import PAGE, Row, each_seed, figure, mean_returns
from tables import write_row

import bellmax as bx

SAC, DQN = (bx.preset(f"{name}-slow-simulator")["agent"] for name in ("sac", "dqn"))
RARE_REWARDS = {
    "ppo-mountain-car": Row(bx.PPO(), "MountainCarContinuous-v0", 100_000, seeds=5),
    "sac-mountain-car": Row(bx.SAC(), "MountainCarContinuous-v0", 25_000),
    "td3-mountain-car": Row(bx.TD3(), "MountainCarContinuous-v0", 25_000),
    "ppo-door-key-short": Row(bx.PPO(), "MiniGrid-DoorKey-8x8-v0", 123_000),
    "ppo-door-key": Row(bx.PPO(), "MiniGrid-DoorKey-8x8-v0", 600_000),
    "ppo-multi-room": Row(bx.PPO(), "MiniGrid-MultiRoom-N4-S5-v0", 1_000_000),
    "ppo-key-corridor": Row(bx.PPO(), "MiniGrid-KeyCorridorS3R2-v0", 400_000),
    "ppo-swing-up": Row(bx.PPO(), "dm_control/cartpole-swingup_sparse-v0", 400_000),
}
DENSE_REWARDS = {
    "ppo-cartpole": Row(bx.PPO(), "CartPole-v1", 100_000),
    "ppo-hopper": Row(bx.PPO(), "Hopper-v5", 100_000),
    "dqn-cartpole": Row(bx.DQN(), "CartPole-v1", 100_000),
    "sac-pendulum": Row(bx.SAC(), "Pendulum-v1", 10_000),
}
FEW_STEPS = {
    "sac-slow-halfcheetah": Row(SAC, "HalfCheetah-v5", 50_000, "XQC 6,754; the best 8,114"),
    "sac-slow-hopper": Row(SAC, "Hopper-v5", 50_000, "XQC 2,735; the best 3,231"),
    "sac-slow-walker2d": Row(SAC, "Walker2d-v5", 50_000, "XQC 2,374; the best 2,584"),
    "sac-slow-reacher": Row(SAC, "Reacher-v5", 5_000),
    "dqn-slow-acrobot": Row(DQN, "Acrobot-v1", 8_000),
    "dqn-slow-lunarlander": Row(DQN, "LunarLander-v3", 20_000),
    "dqn-slow-taxi": Row(DQN, "Taxi-v4", 30_000),
    "dqn-slow-breakout": Row(DQN, "MinAtar/Breakout-v1", 30_000),
}


def cells_of(name: str, row: Row, plain: Any) -> list[str]:
    scores, minutes = mean_returns(name, row)
    others, _ = mean_returns(f"{name}-plain", row._replace(agent=plain))
    beside = f"{figure(np.mean(others))} ({each_seed(others)})"
    return [f"{row.steps:,}", f"**{figure(np.mean(scores))}**", each_seed(scores), minutes, beside]


def seconds_of(row: Row, agent: Any) -> float:
    """Times a whole run, with its compiling."""
    jax.clear_caches()
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        bx.train(agent, row.env, steps=row.steps, run_dir=folder, progress=False)
        return time.perf_counter() - start


def time_cells(row: Row, plain: Any) -> list[str]:
    """The two agents take turns, and each one's fastest run counts, since a shared machine's speed drifts."""
    default, without = np.min([[seconds_of(row, agent) for agent in (row.agent, plain)] for _ in range(5)], axis=0)
    return [f"{row.steps:,}", f"{default:.1f}", f"{without:.1f}", f"{default / without - 1:+.1%}"]


def main() -> None:
    rows = RARE_REWARDS | DENSE_REWARDS | FEW_STEPS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(rows)}; default: all")
    for name in parser.parse_args().rows or rows:
        row = rows[name]
        without_bonus = dataclasses.replace(row.agent, novelty_bonus=0)
        if name in RARE_REWARDS:
            write_row(PAGE, "rare-rewards", name, cells_of(name, row, without_bonus))
        elif name in DENSE_REWARDS:
            write_row(PAGE, "dense-rewards", name, time_cells(row, without_bonus))
        else:
            write_row(PAGE, "few-steps", name, [*cells_of(name, row, type(row.agent)()), row.published])


if __name__ == "__main__":
    main()
