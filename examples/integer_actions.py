"""Integer actions of any shape: one number from 0 to 126, and a pair from 0 to 4."""

import gymnasium as gym
import numpy as np

import bellmax as bx


class Lock(gym.Env):
    """Each of three doors has its own code. Every right digit pays."""

    observation_space = gym.spaces.Discrete(3)

    def __init__(self, codes, high):
        self.codes = np.array(codes)
        self.action_space = gym.spaces.Box(0, high, self.codes.shape[1:], np.int32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.door = self.np_random.integers(3)
        return self.door, {}

    def step(self, action):
        return self.door, np.mean(action == self.codes[self.door]), True, False, {}


for codes, high in [([[5], [77], [126]], 126), ([[0, 4], [3, 3], [2, 1]], 4)]:
    policy = bx.train(bx.PPO(), bx.Env(Lock, args={"codes": codes, "high": high}), steps=20_000).policy
    found = [policy.act(door)[0].tolist() for door in range(3)]
    print("the codes are", found)
    assert found == codes
