"""Trains each row of the results table in docs/agents.md over its seeds, and writes the row.

The seeds start at 10. Defaults and the settings below were chosen on other seeds.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from tables import write_row

import bellmax as bx

PAGE = Path(__file__).resolve().parents[1] / "docs/agents.md"
FIRST_SEED = 10


def cartpole_without_velocities() -> gymnasium.Env:
    places = gymnasium.spaces.Box(-5, 5, (2,))
    return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda state: state[::2], places)


class Row(NamedTuple):
    agent: Any
    env: Any
    steps: int
    seeds: int
    required: float
    num_envs: int | None = None


NARROW = bx.Network(hidden=(64, 64))
RECURRENT_PPO = bx.PPO(network=bx.Network(memory="lstm"), epochs=10)
RECURRENT_DQN = bx.DQN(
    network=bx.Network(hidden=(64, 64), memory="lstm", memory_size=32),
    batch_size=128,
    sequence_length=8,
    updates_per_step=0.1,
    normalize_observations=True,
)
ROWS = {
    "ppo-cartpole": Row(bx.PPO(), "CartPole-v1", 100_000, 5, 475),
    "dqn-cartpole": Row(bx.DQN(), "CartPole-v1", 100_000, 5, 450),
    "c51-cartpole": Row(bx.C51(), "CartPole-v1", 200_000, 5, 450, num_envs=4),
    "reinforce-cartpole": Row(bx.REINFORCE(), "CartPole-v1", 500_000, 5, 450),
    "ppo-no-velocities": Row(RECURRENT_PPO, cartpole_without_velocities, 200_000, 3, 450),
    "dqn-no-velocities": Row(RECURRENT_DQN, cartpole_without_velocities, 200_000, 3, 300, num_envs=4),
    "sac-pendulum": Row(bx.SAC(network=NARROW), "Pendulum-v1", 20_000, 3, -200),
    "td3-pendulum": Row(bx.TD3(network=NARROW), "Pendulum-v1", 20_000, 3, -200),
    "ddpg-pendulum": Row(bx.DDPG(network=NARROW), "Pendulum-v1", 20_000, 3, -200),
}


def score(row: Row, seed: int) -> float:
    run = bx.train(row.agent, row.env, steps=row.steps, num_envs=row.num_envs, seed=seed, progress=False)
    return float(bx.evaluate(run.policy, row.env, episodes=20, num_envs=20, seed=1000 + seed).returns.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; default: all")
    for name in parser.parse_args().rows or ROWS:
        row = ROWS[name]
        scores = [score(row, FIRST_SEED + index) for index in range(row.seeds)]
        cells = [
            f"{row.steps:,}",
            f"**{np.mean(scores):.0f}**",
            f"{row.required}",
            ", ".join(f"{s:.0f}" for s in scores),
        ]
        write_row(PAGE, "results", name, cells)


if __name__ == "__main__":
    main()
