"""Kills training with SIGKILL at random moments, resumes it, and compares the end with an undisturbed run's.

Checkpoints are frequent, so that some kills land in the middle of a save.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import safetensors.numpy

COMMON = (
    "--preset none --seed 3 --checkpoint-every 200 --log-every 150 --evaluate.every 2000 --evaluate.episodes 2 --resume"
)
SCENARIOS = {
    "ppo-hopper": "ppo Hopper-v5 --num-envs 4 --workers 2 --rollout-steps 32 --epochs 2 --steps 5000",
    "recurrent-dqn": "dqn CartPole-v1 --num-envs 7 --workers 0 --network.memory lstm --network.hidden 32 "
    "--batch-size 64 --warmup-steps 300 --replay.prioritized --replay.capacity 2000 --steps 5000",
    "ppo-set": 'ppo knapsack:Knapsack --env.args count=12 --env.sets items={present="fits"} '
    '--env.choices action={among="items"} --num-envs 4 --workers 0 --rollout-steps 32 --epochs 2 --steps 5000',
    "game-pool": "ppo kuhn_poker:KuhnPoker --env.opponent pool --num-envs 4 --workers 0 --rollout-steps 32 "
    "--epochs 2 --steps 5000",
    "dqn-hindsight": "dqn combination_lock:Lock --num-envs 3 --workers 0 --network.hidden 32 --warmup-steps 300 "
    "--replay.hindsight --replay.capacity 4000 --steps 5000",
}
EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
KILLS_PER_RUN = 5


def start(scenario: str, folder: Path) -> subprocess.Popen[bytes]:
    words = f"-m bellmax train {SCENARIOS[scenario]} {COMMON}".split()
    return subprocess.Popen(
        [sys.executable, *words, "--run-dir", folder], cwd=EXAMPLES, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def finish(process: subprocess.Popen[bytes]) -> None:
    _, errors = process.communicate()
    if process.returncode or b"warning:" in errors:
        sys.exit(errors.decode())


def logged_steps(folder: Path) -> int:
    lines = (folder / "metrics.jsonl").read_text().split("\n")[:-1] if (folder / "metrics.jsonl").exists() else []
    return int(json.loads(lines[-1])["steps"]) if lines else -1


def kill_after(process: subprocess.Popen[bytes], folder: Path, steps: int, rng: random.Random) -> bool:
    """Kills the run soon after it logs `steps`, or the moment that a save begins. Returns whether one was cut."""
    while logged_steps(folder) < steps and process.poll() is None:
        time.sleep(0.002)
    deadline, aims_at_save = time.monotonic() + rng.uniform(0, 0.05), rng.random() < 0.5
    while time.monotonic() < deadline and not (aims_at_save and any((folder / "checkpoints").glob(".*"))):
        time.sleep(0.0002)
    process.kill()
    _, errors = process.communicate()
    if process.returncode != -9:
        sys.exit(f"The run ended before it was killed.\n{errors.decode()}")
    return any(path.name != ".lock" for path in folder.rglob(".*"))


def ending(folder: Path) -> dict[str, object]:
    """All that a run leaves, but for clock times, the random numbers that name streams, and each start's event file."""
    files = [max(folder.glob("checkpoints/*.checkpoint")), folder / "last.policy", folder / "best.policy"]
    arrays = [{name: array.tobytes() for name, array in safetensors.numpy.load_file(path).items()} for path in files]
    arrays[0] = {name: array for name, array in arrays[0].items() if not name.endswith("/stream")}
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    names = sorted(path.name for path in folder.rglob("*") if path.name != ".lock" and "tfevents" not in path.name)
    rows = [row | {"time": 0, "steps_per_second": 0} for row in rows]
    return dict(zip(("checkpoint", "policy", "best policy", "log", "files"), (*arrays, rows, names), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", choices=SCENARIOS)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, kills, during_saves = random.Random(arguments.seed), 0, 0
    with tempfile.TemporaryDirectory() as root:
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(root, "cache")))
        finish(start(arguments.scenario, Path(root, "whole")))
        while kills < arguments.kills:
            folder = Path(root, f"after-{kills}")
            for steps in sorted(rng.sample(range(3600), min(KILLS_PER_RUN, arguments.kills - kills))):
                # Past the rows that the last kill left, so that this one hits the resumed run at work.
                steps = max(steps, logged_steps(folder) + 1)
                during_saves += kill_after(start(arguments.scenario, folder), folder, steps, rng)
                kills += 1
            finish(start(arguments.scenario, folder))
            whole = ending(Path(root, "whole"))
            if differing := [name for name, part in ending(folder).items() if part != whole[name]]:
                sys.exit(f"After kill {kills}, the run differs from the whole one in its {', '.join(differing)}.")
    print(json.dumps({"scenario": arguments.scenario, "kills": kills, "during_saves": during_saves}))


if __name__ == "__main__":
    main()
