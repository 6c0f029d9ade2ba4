"""Stable-Baselines3 from its own defaults on a task in odd units. It prints the score."""

import sys

import odd_units
import stable_baselines3
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize


def score(agent: str, task: str, steps: int, seed: int, normalized: bool) -> float:
    envs = VecNormalize(DummyVecEnv([odd_units.TASKS[task]]), norm_obs=normalized, norm_reward=normalized)
    model = getattr(stable_baselines3, agent)("MlpPolicy", envs if normalized else envs.venv, seed=seed).learn(steps)
    return odd_units.score(lambda seen: model.predict(envs.normalize_obs(seen), deterministic=True)[0], task)


if __name__ == "__main__":
    torch.set_num_threads(1)
    agent, task, steps, seed, wrapper = sys.argv[1:]
    print(score(agent, task, int(steps), int(seed), normalized=wrapper == "VecNormalize"))
