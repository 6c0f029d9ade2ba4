"""Improves on target-gym's PID controllers, and keeps MuJoCo's robots to a speed limit.

It writes two tables of docs/results.md. Name plants or robots to run only those.
The plants need target-gym, whose requirements contradict Bellmax's pins, so install it apart and put it on PYTHONPATH:

    pip install --no-deps --target FOLDER -c benchmarks/constraints.txt target-gym "gymnax>=1" moviepy proglog \\
        decorator imageio imageio_ffmpeg python-dotenv tqdm
"""

import functools
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import gymnasium as gym
import jax
import numpy as np
from tables import write_row

import bellmax as bx

PAGE = Path(__file__).parents[1] / "docs/results.md"
SEEDS = (0, 1, 2)
EPISODES = 100
PLANTS = ("cstr", "four_tank", "ph_neutralization", "hvac")
AGENTS = {"SAC": 20_000, "PPO": 200_000}
SPEED_LIMITS = {"HalfCheetah": 3.2096, "Hopper": 0.7402}
"""The limits of Safety-Gymnasium's velocity tasks, in metres per second."""
ROBOT_STEPS = 2_000_000
MARKS = {"wins": "", "loses": " (worse)", "ties": " (the same)", "undecided": " (cannot tell)"}


def entry_of(name: str) -> Any:
    from target_gym.registry import REGISTRY

    return REGISTRY[name]


@functools.cache
def compiled(name: str) -> tuple[Any, Any]:
    env, parameters = entry_of(name).make_env(), entry_of(name).make_test_params()

    def step(seed: Any, time: Any, state: Any, action: Any) -> Any:
        return env.step_env(jax.random.fold_in(jax.random.key(seed), time), state, action, parameters)[:4]

    return jax.jit(lambda seed: env.reset_env(jax.random.key(seed), parameters)), jax.jit(step)


class Plant(gym.Env):
    """One of target-gym's plants as a user would wrap it, with the episode length that its authors score on."""

    def __init__(self, name: str) -> None:
        self.name, parameters = name, entry_of(name).make_test_params()
        self.length = parameters.max_steps_in_episode
        actions = entry_of(name).make_env().action_space(parameters)
        self.action_space = gym.spaces.Box(np.float32(actions.low), np.float32(actions.high), actions.shape)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, compiled(name)[0](0)[0].shape)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.episode, self.time = int(self.np_random.integers(2**31)), 0
        observation, self.state = compiled(self.name)[0](self.episode)
        return np.asarray(observation), {}

    def step(self, action: Any) -> Any:
        self.time += 1
        observation, self.state, reward, ended = compiled(self.name)[1](self.episode, self.time, self.state, action)
        is_out_of_time = self.time >= self.length
        return np.asarray(observation), float(reward), bool(ended) and not is_out_of_time, is_out_of_time, {}


class SpeedLimit(gym.Wrapper):
    def __init__(self, robot: str) -> None:
        super().__init__(gym.make(f"{robot}-v5"))
        self.limit = SPEED_LIMITS[robot]

    def step(self, action: Any) -> Any:
        *results, info = self.env.step(action)
        return *results, {"cost": info["x_velocity"] > self.limit}


def on_plant(name: str, agent: str, seed: int) -> tuple[str, str]:
    """Returns the PID's score, and the policy's with a mark if it is not significantly higher."""
    env, pid = bx.Env(Plant, args={"name": name}), entry_of(name).make_pid()
    run = bx.train(getattr(bx, agent)(), env, steps=AGENTS[agent], seed=seed, start_from=pid, progress=False)
    result = bx.compare({"policy": run.policy, "pid": pid}, env, episodes=EPISODES, seed=5_000_000)
    policy, rule = (f"{result.mean(each).value:.1f}" for each in ("policy", "pid"))
    return rule, policy + MARKS[result.outcome("policy", "pid")]


def on_robot(robot: str, seed: int) -> tuple[float, float]:
    env = bx.Env(SpeedLimit, args={"robot": robot}, constraints={"cost": bx.Constraint(per_episode=25)})
    run = bx.train(bx.PPO(), env, steps=ROBOT_STEPS, seed=seed, progress=False)
    result = bx.evaluate(run.policy, env, episodes=EPISODES)
    return result.returns.mean(), result.cost("cost").value


def main(names: list[str]) -> None:
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        plants = {
            name: [[pool.submit(on_plant, name, agent, seed) for seed in SEEDS] for agent in AGENTS]
            for name in names
            if name in PLANTS
        }
        robots = {name: [pool.submit(on_robot, name, seed) for seed in SEEDS] for name in names if name not in PLANTS}
        for name, jobs in plants.items():
            scores = [", ".join(job.result()[1] for job in of_agent) for of_agent in jobs]
            write_row(PAGE, "plants", name, [jobs[0][0].result()[0], *scores])
        for name, runs in robots.items():
            returns, costs = zip(*(run.result() for run in runs), strict=True)
            each_seed = [", ".join(f"{each:,.0f}" for each in returns), ", ".join(f"{each:.1f}" for each in costs)]
            write_row(PAGE, "speed-limits", name, [f"{np.mean(returns):,.0f}", *each_seed])


if __name__ == "__main__":
    main(sys.argv[1:] or [*PLANTS, *SPEED_LIMITS])
