"""Stable-Baselines3's PPO from its defaults on simple_spread, through SuperSuit. Prints a seat's mean return."""

import functools
import sys

import mpe2  # noqa: F401 (it registers its games)
import numpy as np
import pettingzoo
import supersuit
import torch
from stable_baselines3 import PPO

GAMES, EPISODES = 8, 200


def main(steps: int, seed: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    make = functools.partial(pettingzoo.make, "parallel", "mpe/simple_spread-v4")
    seats = supersuit.pettingzoo_env_to_vec_env_v1(make())
    model = PPO("MlpPolicy", supersuit.concat_vec_envs_v1(seats, GAMES, base_class="stable_baselines3")).learn(steps)
    game, total = make(), 0.0
    for episode in range(EPISODES):
        seen, _ = game.reset(seed=episode)
        while game.agents:
            actions, _ = model.predict(np.array(list(seen.values())), deterministic=True)
            seen, rewards, *_ = game.step(dict(zip(seen, actions, strict=True)))
            total += np.mean(list(rewards.values()))
    print(total / EPISODES)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
