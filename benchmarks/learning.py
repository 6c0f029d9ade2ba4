"""Trains each row of docs/results.md over its seeds, and writes the row. An interrupted row goes on where it was.

Defaults, presets and the settings below were chosen on seeds from 100 up, and for rows that start at 20 also
on 10 to 14.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from tables import write_row

import bellmax as bx
from bellmax.maths.intervals import interval
from bellmax.runs.folder import RunFolder

ROOT = Path(__file__).resolve().parents[1]
PAGE, RUNS = ROOT / "docs/results.md", ROOT / "runs/results"


def cartpole_without_velocities() -> gymnasium.Env:
    places = gymnasium.spaces.Box(-5, 5, (2,))
    return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda state: state[::2], places)


class Row(NamedTuple):
    arguments: dict[str, Any]
    seeds: int
    published: str = "-"
    first_seed: int = 10


def on(env: Any, agent: Any, steps: int, **more: Any) -> dict[str, Any]:
    return {"agent": agent, "env": env, "steps": steps, **more}


RECURRENT_PPO = bx.PPO(network=bx.Network(memory="lstm"), epochs=10)
RECURRENT_DQN = bx.DQN(
    network=bx.Network(hidden=(64, 64), memory="lstm", memory_size=32),
    batch_size=128,
    sequence_length=8,
    updates_per_step=0.1,
    normalize_observations=True,
)
MUJOCO = {
    "HalfCheetah": "TF-Agents 4,239; CleanRL 1,443; RL Zoo 5,819",
    "Hopper": "TF-Agents 2,530; CleanRL 2,383",
    "Walker2d": "TF-Agents 2,971; CleanRL 2,288; RL Zoo 3,479",
}
ROWS = {
    "ppo-cartpole": Row(on("CartPole-v1", bx.PPO(), 100_000), 5, "RL Zoo 500"),
    "dqn-cartpole": Row(bx.preset("dqn-CartPole-v1"), 5, "RL Zoo 500", first_seed=20),
    "dqn-cartpole-defaults": Row(on("CartPole-v1", bx.DQN(), 100_000), 5),
    "c51-cartpole": Row(on("CartPole-v1", bx.C51(), 200_000, num_envs=4), 5),
    "reinforce-cartpole": Row(on("CartPole-v1", bx.REINFORCE(), 500_000), 5),
    "ppo-no-velocities": Row(on(cartpole_without_velocities, RECURRENT_PPO, 200_000), 3, "RL Zoo 500"),
    "dqn-no-velocities": Row(on(cartpole_without_velocities, RECURRENT_DQN, 200_000, num_envs=4), 3),
    "sac-pendulum": Row(bx.preset("sac-Pendulum-v1"), 3, "RL Zoo -157"),
    "td3-pendulum": Row(bx.preset("td3-Pendulum-v1"), 3, "RL Zoo -152"),
    "ddpg-pendulum": Row(bx.preset("ddpg-Pendulum-v1"), 3),
    "ppo-lunarlander": Row(bx.preset("ppo-LunarLander-v3"), 3, "RL Zoo 242"),
    "ppo-halfcheetah": Row(bx.preset("ppo-HalfCheetah-v5"), 5, MUJOCO["HalfCheetah"]),
    "ppo-hopper": Row(bx.preset("ppo-Hopper-v5"), 5, MUJOCO["Hopper"], first_seed=20),
    "ppo-walker2d": Row(bx.preset("ppo-Walker2d-v5"), 5, MUJOCO["Walker2d"]),
    **{f"ppo-2017-{task.lower()}": Row(bx.preset("ppo-2017", env=f"{task}-v5"), 5, MUJOCO[task]) for task in MUJOCO},
    "sac-halfcheetah": Row(bx.preset("sac-HalfCheetah-v5"), 1, "TF-Agents 12,096; CleanRL 9,635"),
    "dqn-breakout": Row(bx.preset("dqn-MinAtar", env="MinAtar/Breakout-v1"), 1, "MinAtar about 10, at 5M steps"),
    "sac-minitaur": Row(bx.preset("sac-MinitaurBulletEnv-v0"), 1),
}


def score_and_minutes(row: Row, seed: int, folder: Path) -> tuple[float, float]:
    run = bx.train(**row.arguments, seed=seed, run_dir=folder, resume=True, progress=False)
    score = bx.evaluate(run.policy, row.arguments["env"], episodes=20, num_envs=20, seed=1000 + seed).returns.mean()
    steps, rates = np.array([(each["steps"], each["steps_per_second"]) for each in RunFolder(folder).rows()]).T
    return float(score), float((np.diff(steps, prepend=0) / rates).sum() / 60)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; default: all")
    for name in parser.parse_args().rows or ROWS:
        row = ROWS[name]
        chosen = range(row.first_seed, row.first_seed + row.seeds)
        scores, minutes = np.array(
            [score_and_minutes(row, seed, RunFolder(RUNS / name).of_seed(seed).path) for seed in chosen]
        ).T
        form = ".1f" if np.abs(scores).max() < 100 else ".0f"
        bounds = " to ".join(format(bound, form) for bound in interval(scores)) if row.seeds > 1 else "-"
        cells = [f"**{scores.mean():{form}}**", bounds]
        cells += [", ".join(format(score, form) for score in scores), f"{np.median(minutes):.1f}", row.published]
        write_row(PAGE, "results", name, [f"{row.arguments['steps']:,}", *cells])


if __name__ == "__main__":
    main()
