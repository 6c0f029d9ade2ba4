"""The total regret of the stock bandits, beside TF-Agents' own."""

import argparse
import json
import subprocess
from typing import Any

import gymnasium
import numpy as np
from contenders.bandit_tasks import NOISE, TASKS, Task
from learning import FIRST_SEED, PAGE, ROOT, RUNS
from run import python_of
from tables import write_row

import bellmax as bx

SEEDS = range(FIRST_SEED, FIRST_SEED + 5)
AGENTS = (bx.LinUCB, bx.LinearThompson, bx.NeuralBandit)


class Bandit(gymnasium.Env):
    def __init__(self, task: Task) -> None:
        self.draw = task.draw
        contexts, means = task.draw(self.np_random, 1)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, contexts[0].shape)
        self.action_space = gymnasium.spaces.Discrete(means.size)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        (self.context,), (self.means,) = self.draw(self.np_random, 1)
        return self.context, {}

    def step(self, action: int) -> Any:
        rewards = self.means + NOISE * self.np_random.normal()
        return self.context, rewards[action], True, False, {"best_reward": rewards.max()}


def regret(agent: Any, task: Task, seed: int) -> float:
    env = bx.Env(lambda: Bandit(task), info=["best_reward"])
    run = bx.train(agent, env, steps=task.steps, num_envs=task.batch, seed=seed, progress=False)
    return run.metrics["total_regret"]


def their_regrets(name: str) -> dict[str, list[float]]:
    kept = RUNS / "bandits" / f"{name}.json"
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        script = [python_of("tf-agents"), ROOT / "benchmarks/contenders/bandit_tasks.py", name, *map(str, SEEDS)]
        kept.write_text(subprocess.check_output(script, text=True).splitlines()[-1])
    return json.loads(kept.read_text())


def figure(regrets: list[float]) -> str:
    return f"{np.mean(regrets):,.0f} ± {np.std(regrets, ddof=1) / len(regrets) ** 0.5:,.0f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of {', '.join(TASKS)}; default: all")
    for name in parser.parse_args().tasks or TASKS:
        task, theirs = TASKS[name], their_regrets(name)
        cells = [f"{task.steps:,} in batches of {task.batch}"]
        for agent in AGENTS:
            ours = [regret(agent(rollout_steps=2), task, seed) for seed in SEEDS]
            cells.append(f"**{figure(ours)}**; {figure(theirs[agent.__name__])}")
        write_row(PAGE, "bandits", name, cells)
