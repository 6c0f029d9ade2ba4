"""Stable-Baselines3, sb3-contrib and SBX, which share one interface."""

from typing import Any

import gymnasium
import numpy as np
import torch
from common import (
    DQN_EPSILON_STEPS,
    DQN_TARGET_PERIOD,
    FRAMES,
    PIXEL_CAPACITY,
    SOLVED,
    TRAINING,
    Stopwatch,
    Training,
    serve,
    since_start,
)
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize


class Marks(BaseCallback):
    def __init__(self, watch: Stopwatch, warmup: int) -> None:
        super().__init__()
        self.watch, self.warmup = watch, warmup

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps > self.warmup:
            self.watch.mark(self.model.num_timesteps)

    def _on_step(self) -> bool:
        return True


class UntilSolved(BaseCallback):
    def __init__(self, env: str, every: int) -> None:
        super().__init__()
        self.envs, self.goal, self.every = make_vec_env(env, 4, seed=1_000_003), SOLVED[env], every

    def _on_step(self) -> bool:
        return bool(self.num_timesteps % self.every or evaluate_policy(self.model, self.envs, 10)[0] < self.goal)


def library(name: str) -> Any:
    return __import__({"sb3": "stable_baselines3", "contrib": "sb3_contrib"}.get(name, name))


def atari(name: str) -> gymnasium.Env:
    """Prepared as Bellmax prepares it."""
    env = gymnasium.make(f"ale_py:{name}", frameskip=1)
    return gymnasium.wrappers.AtariPreprocessing(env, grayscale_newaxis=True)


def environments(work: Training, seed: int) -> Any:
    if work.pixels:
        return VecFrameStack(make_vec_env(lambda: atari(work.env), work.num_envs, seed=seed), FRAMES)
    envs = make_vec_env(work.env, work.num_envs, seed=seed)
    return VecNormalize(envs) if work.agent == "ppo" else envs


def build(name: str, work: Training, seed: int) -> Any:
    envs, hidden = environments(work, seed), list(work.hidden)
    policy = "CnnPolicy" if work.pixels else "MlpPolicy"
    shared = {"batch_size": work.batch_size, "learning_rate": work.learning_rate, "seed": seed}
    if work.agent == "ppo":
        shared |= {"n_steps": work.rollout_steps, "n_epochs": work.epochs}
        network = {"net_arch": {"pi": hidden, "vf": hidden}}
        if work.lstm:
            network |= {"lstm_hidden_size": 64}
            return library(name).RecurrentPPO("MlpLstmPolicy", envs, policy_kwargs=network, **shared)
        return library(name).PPO(policy, envs, policy_kwargs=network, **shared)
    shared |= {"train_freq": work.rollout_steps, "gradient_steps": round(work.rollout_steps * work.updates_per_step)}
    shared |= {"learning_starts": work.warmup_steps, "policy_kwargs": {"net_arch": hidden}}
    if work.pixels:
        shared["buffer_size"] = PIXEL_CAPACITY
    if work.agent == "dqn":
        shared["target_update_interval"] = round(DQN_TARGET_PERIOD / work.updates_per_step)
        shared["exploration_fraction"] = DQN_EPSILON_STEPS / work.steps
    return getattr(library(name), work.agent.upper())(policy, envs, **shared)


def solve(name: str, env: str, seed: int) -> dict[str, float]:
    """With RL Zoo's tuned settings for the task."""
    if env == "CartPole-v1":
        tuned = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
        model = library(name).PPO("MlpPolicy", make_vec_env(env, 8, seed=seed), learning_rate=1e-3, seed=seed, **tuned)
    else:
        model = library(name).SAC("MlpPolicy", env, learning_rate=1e-3, seed=seed)
    model.learn(100_000, callback=UntilSolved(env, 2048 if env == "CartPole-v1" else 512))
    return {"seconds": since_start(), "steps": model.num_timesteps}


def measure(workload: str, variant: str, seed: str) -> dict[str, float]:
    name, _, threads = variant.partition(":")
    torch.set_num_threads(int(threads or 1))
    if workload.startswith("solve-"):
        return solve(name, "CartPole-v1" if "cartpole" in workload else "Pendulum-v1", int(seed))
    work, watch = TRAINING[workload], Stopwatch()
    model = build(name, work, int(seed)).learn(work.steps, callback=Marks(watch, work.warmup_steps))
    returns = [episode["r"] for episode in model.ep_info_buffer][-10:]
    return watch.result() | ({"return": float(np.mean(returns))} if returns else {})


serve(measure)
