"""What all contenders share. It imports no library, since each contender has an environment of its own."""

import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Training:
    agent: str
    env: str
    num_envs: int
    rollout_steps: int
    batch_size: int
    hidden: tuple[int, ...]
    learning_rate: float
    steps: int
    """Enough to show that it learns."""
    epochs: int = 1
    warmup_steps: int = 0
    lstm: bool = False
    updates_per_step: float = 1

    @property
    def pixels(self) -> bool:
        return self.env.startswith("ALE/")


TRAINING = {
    "ppo-cartpole": Training("ppo", "CartPole-v1", 8, 128, 256, (64, 64), 1e-3, 60_000, epochs=4),
    "ppo-cheetah": Training("ppo", "HalfCheetah-v5", 8, 256, 64, (64, 64), 3e-4, 30_000, epochs=10),
    "ppo-lstm": Training("ppo", "CartPole-v1", 8, 128, 256, (64,), 1e-3, 10_000, epochs=4, lstm=True),
    "dqn-cartpole": Training("dqn", "CartPole-v1", 1, 1, 64, (64, 64), 1e-3, 6_000, warmup_steps=500),
    "dqn-bursts": Training("dqn", "CartPole-v1", 1, 32, 64, (64, 64), 1e-3, 6_000, warmup_steps=500),
    "sac-cheetah": Training("sac", "HalfCheetah-v5", 1, 1, 256, (256, 256), 3e-4, 1_000, warmup_steps=200),
    "ppo-compiled": Training("ppo", "CartPole-v1", 64, 128, 2048, (64, 64), 1e-3, 1_000_000, epochs=4),
    "ppo-pixels": Training("ppo", "ALE/Pong-v5", 8, 128, 256, (), 2.5e-4, 5_120, epochs=4),
    "dqn-pixels": Training("dqn", "ALE/Pong-v5", 1, 4, 32, (), 1e-4, 1_500, warmup_steps=500, updates_per_step=0.25),
}
FRAMES, PIXEL_CAPACITY = 4, 20_000
DQN_TARGET_PERIOD, DQN_EPSILON_STEPS = 100, 3_000
REPLAY_CAPACITY, REPLAY_FLOATS, REPLAY_ADD, REPLAY_SAMPLE = 1_000_000, 42, 16, 256
SOLVED = {"CartPole-v1": 475, "Pendulum-v1": -200}


def since_start() -> float:
    """Seconds since the runner started this process."""
    return time.time() - float(os.environ["BENCH_STARTED"])


class Stopwatch:
    """Call `mark` after rounds of learning. The steady rate leaves out the first fifth of the run."""

    def __init__(self) -> None:
        self.marks: list[tuple[int, float]] = []

    def mark(self, steps: int) -> None:
        self.marks.append((steps, since_start()))

    def result(self) -> dict[str, float]:
        first, last = self.marks[max(len(self.marks) // 5, 1)], self.marks[-1]
        return {"rate": (last[0] - first[0]) / (last[1] - first[1]), "cold": self.marks[0][1]}


def rate(once: Callable[[], object], units: int = 1, seconds: float = 2.0) -> dict[str, float]:
    """The units a second that repeating `once` gives, after a first call that may compile."""
    once()
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        once()
        calls += 1
    return {"rate": calls * units / (time.perf_counter() - start)}


def serve(measure: Callable[[str, str, str], dict[str, float]]) -> None:
    """Runs the workload, variant and seed that the command line names, and prints the result for the runner."""
    print(json.dumps(measure(*sys.argv[1:])), flush=True)
