"""Tasks whose reward random play almost never finds."""

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import bellmax as bx


def turns_of(length):
    return np.random.default_rng(length).integers(2, size=length)


class Stairs(gym.Env):
    """One action climbs a stair, at a small cost, and the other falls to the bottom. Only the top pays.

    Which action climbs differs from stair to stair, and an episode has no step to spare.
    """

    action_space = Discrete(2)

    def __init__(self, length=12, pay=1.0, cost=0.001, has_noise=False):
        self.turns, self.pay, self.cost, self.has_noise = turns_of(length), pay, cost, has_noise
        self.observation_space = Dict(stair=Discrete(length + 1), noise=Box(0, 1, (4,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stair = self.time = 0
        return self.observe(), {}

    def observe(self):
        """The noise is on only at the bottom, where it would hold an explorer that it attracts."""
        return {"stair": self.stair, "noise": np.float32(self.np_random.random(4) * self.has_noise * (not self.stair))}

    def step(self, action):
        climbs = action == self.turns[self.stair]
        self.stair, self.time = (self.stair + 1) * int(climbs), self.time + 1
        reward = self.pay * (self.stair == len(self.turns)) - self.cost * climbs
        return self.observe(), float(reward), self.time == len(self.turns), False, {"height": self.stair}


class CompiledStairs(bx.CompiledEnv):
    observation_space, action_space = Discrete(13), Discrete(2)

    def reset(self, key):
        return (0, 0), 0

    def step(self, state, action, key):
        stair, time = state
        stair = (stair + 1) * (action == jnp.asarray(turns_of(12))[stair])
        return (stair, time + 1), stair, 1.0 * (stair == 12), time + 1 == 12, False


class Band(gym.Env):
    """A pump has a small cost, and a fine is due outside a band that random play never leaves. Nothing ever pays."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,)), Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.time = 0.0, 0
        return np.float32([0]), {}

    def step(self, action):
        self.level, self.time = self.level + float(action[0]), self.time + 1
        cost = 0.01 * float(action[0]) ** 2 + (abs(self.level) > 15)
        return np.float32([self.level]), -cost, False, self.time == 50, {}


class Field(gym.Env):
    """Each push costs a little. Only the far end pays, and independent noise does not get there in time."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,)), Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = 0.0, 0
        return np.float32([0]), {}

    def step(self, action):
        self.place, self.time = max(self.place + float(action[0]), -3), self.time + 1
        arrives = self.place > 25
        return np.float32([self.place]), arrives - 0.001 * float(action[0]) ** 2, arrives, self.time == 50, {}
