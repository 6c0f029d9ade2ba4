"""Times one round of stock PPO on CartPole beside Stable-Baselines3's, and writes a table of docs/performance.md."""

import os
import statistics
import subprocess
import tempfile
import time

from run import PAGE, python_of
from tables import write_row

RUNS = 5
THEIRS = """import torch; torch.set_num_threads({threads})
from stable_baselines3 import PPO
PPO("MlpPolicy", "CartPole-v1").learn(1)"""
OURS = """import bellmax as bx; {before}
bx.train(bx.PPO(), "CartPole-v1", steps=1)"""
NEXT = """
import time, jax
heard = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: heard.append(event))
start = time.perf_counter()
bx.train(bx.PPO(learning_rate=1e-3, gamma=0.98), "CartPole-v1", steps=2, seed=1)
print(time.perf_counter() - start, sum("compile" in event for event in heard))"""


def run(environment: str | None, program: str) -> tuple[float, str]:
    """The seconds of the whole process, and what it printed."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    command = [python_of(environment), "-c", program]
    start = time.perf_counter()
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    return time.perf_counter() - start, done.stdout


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        cached = OURS.format(before=f"bx.use_compilation_cache({folder!r})")
        run(None, cached)
        turns = []
        for _ in range(RUNS):
            theirs = [run("peers", THEIRS.format(threads=threads))[0] for threads in (1, 2)]
            ours = [run(None, program)[0] for program in (OURS.format(before=""), cached)]
            turns.append([*theirs, *ours, *map(float, run(None, cached + NEXT)[1].split())])
    one_thread, two_threads, cold, warm, again, compilations = map(statistics.median, zip(*turns, strict=True))
    peer = min(one_thread, two_threads)
    rows = {
        "Stable-Baselines3, a fresh process": peer,
        "A fresh process": cold,
        "A fresh process, with the cache on disk": warm,
        "The next `train`, with another seed, rate, `gamma` and `steps`": again,
    }
    for name, seconds in rows.items():
        write_row(PAGE, "first-update", name, [f"{seconds:.2f}", f"{seconds / peer:.2f}"])
    write_row(PAGE, "memory", "Programs traced or compiled by a further `train`", [f"{compilations:.0f}", "none"])


if __name__ == "__main__":
    main()
