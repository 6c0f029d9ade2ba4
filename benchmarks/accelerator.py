"""Trains with default settings on JAX's default device, and writes the table on accelerators in docs/scaling.md."""

import argparse
import filecmp
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
from tables import write_row

import bellmax as bx

PAGE = Path(__file__).resolve().parents[1] / "docs/scaling.md"
EPISODES = 100
WORKLOADS: dict[str, tuple[Any, str, int]] = {
    "ppo-cartpole": (bx.PPO(), "CartPole-v1", 100_000),
    "ppo-compiled": (bx.PPO(), "bellmax.envs:CartPole", 1_000_000),
    "dqn-cartpole": (bx.DQN(), "CartPole-v1", 50_000),
    "sac-pendulum": (bx.SAC(), "Pendulum-v1", 10_000),
    "ppo-breakout": (bx.PPO(), "MinAtar/Breakout-v1", 200_000),
}


def measure(agent: Any, env: str, steps: int) -> list[str]:
    """Trains twice with one seed, to see whether the weights repeat."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        first = bx.train(agent, env, steps=steps, run_dir=Path(folder, "first"))
        seconds = time.perf_counter() - start
        bx.train(agent, env, steps=steps, run_dir=Path(folder, "second"))
        is_same = filecmp.cmp(Path(folder, "first/last.policy"), Path(folder, "second/last.policy"), shallow=False)
    cells = [f"{bx.evaluate(each, env, episodes=EPISODES).returns.mean():,.1f}" for each in (first.policy, "random")]
    return [f"{steps:,}", f"{seconds:.0f}", *cells, "yes" if is_same else "no"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for name in parser.parse_args().workloads:
        write_row(PAGE, "accelerator", name, measure(*WORKLOADS[name]))
