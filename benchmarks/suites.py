"""Trains briefly on one task of each suite, and writes the table of docs/suites.md."""

import argparse
import resource
from pathlib import Path

from tables import write_row

import bellmax as bx

PAGE = Path(__file__).resolve().parents[1] / "docs/suites.md"
TASKS = {
    "ALE/Breakout-v5": bx.preset("dqn-ALE", env="ALE/Breakout-v5", steps=3_000, warmup_steps=2_000),
    "Hopper-v5": {"agent": bx.PPO(), "steps": 50_000},
    "dm_control/cartpole-balance-v0": {"agent": bx.SAC(network=bx.Network(hidden=(64, 64))), "steps": 15_000},
    "MinAtar/Breakout-v1": {"agent": bx.PPO(), "steps": 50_000},
    "popgym-RepeatPreviousEasy-v0": {"agent": bx.PPO(network=bx.Network(memory="gru"), gamma=0.5), "steps": 100_000},
    "MiniGrid-Empty-5x5-v0": {"agent": bx.PPO(), "steps": 30_000},
    "gymnax/Acrobot-v1": {"agent": bx.PPO(), "steps": 200_000},
    "MinitaurBulletEnv-v0": {"agent": bx.PPO(), "steps": 10_000, "num_envs": 2},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    for name in parser.parse_args().tasks:
        arguments = {"env": name, **TASKS[name]}
        run = bx.train(**arguments, seed=10, progress=False)
        random = bx.Learner(bx.SAC(), run.policy.spec, replay=bx.Replay(capacity=9)).collect_policy  # in its warm-up
        scores = [
            f"{bx.evaluate(each, name, max_episode_steps=2000).returns.mean():.3g}" for each in (random, run.policy)
        ]
        write_row(PAGE, "runs", name, [type(arguments["agent"]).__name__, f"{arguments['steps']:,}", *scores])
        print(f"Peak memory so far: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")
