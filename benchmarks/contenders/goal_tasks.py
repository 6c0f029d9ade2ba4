"""When a policy has learned a goal task. As a script: Stable-Baselines3's SAC with HER, from its defaults."""

import enum
import sys
from collections.abc import Callable
from typing import Any

import gymnasium
import gymnasium_robotics
import mujoco

# Gymnasium-Robotics 1.4 compares these with NumPy's integers, which those of MuJoCo 4 never equal.
mujoco.mjtJoint = enum.IntEnum("mjtJoint", {name: int(kind) for name, kind in mujoco.mjtJoint.__members__.items()})
gymnasium.register_envs(gymnasium_robotics)

EPISODES, WANTED = 50, 0.9
TASKS = {"FetchReach-v4": ("is_success", 1_000), "PointMaze_UMaze-v3": ("success", 3_000)}
"""The key in info that tells success, and the steps between trials."""


def succeeds(act: Callable[[Any], Any], task: str) -> bool:
    """Whether enough episodes end at their goal."""
    env, failures = gymnasium.make(task), 0
    for episode in range(EPISODES):
        (observation, info), ended = env.reset(seed=10_000 + episode), False
        while not ended:
            observation, _, *ends, info = env.step(act(observation))
            ended = any(ends)
        failures += not info[TASKS[task][0]]
        if EPISODES - failures < WANTED * EPISODES:
            return False
    return True


def baselines_steps(task: str, most: int, seed: int) -> int:
    """0 if `most` are too few."""
    import torch
    from stable_baselines3 import SAC, HerReplayBuffer

    torch.set_num_threads(1)
    # HER cannot start before an episode has ended.
    model = SAC("MultiInputPolicy", task, replay_buffer_class=HerReplayBuffer, learning_starts=1_000, seed=seed)
    while model.num_timesteps < most:
        model.learn(TASKS[task][1], reset_num_timesteps=False)
        if succeeds(lambda observation: model.predict(observation, deterministic=True)[0], task):
            return model.num_timesteps
    return 0


if __name__ == "__main__":
    print(baselines_steps(sys.argv[1], *map(int, sys.argv[2:])))
