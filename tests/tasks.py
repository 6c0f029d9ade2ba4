"""Tasks in units that no network would choose, and tasks on which a run goes wrong in one known way."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class OtherUnits(gym.Wrapper):
    """Observations are `scale * x + shift`, rewards `reward * r`, and amounts `action * a`."""

    def __init__(self, env, scale=1.0, shift=0.0, reward=1.0, action=1.0):
        super().__init__(env)
        self.scale, self.shift, self.reward, self.action = np.array(scale), np.array(shift), reward, action
        self.observation_space = Box(-np.inf, np.inf, env.observation_space.shape, np.float64)
        if isinstance(env.action_space, Box):
            self.action_space = Box(action * env.action_space.low, action * env.action_space.high)
        else:
            self.action = 1

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return self.scale * observation + self.shift, info

    def step(self, action):
        observation, reward, *rest = self.env.step(action if self.action == 1 else action / self.action)
        return self.scale * observation + self.shift, self.reward * reward, *rest


class Quiz(gym.Env):
    """One step. It shows `show(answer)` for an answer from 0 to 3, and pays `pay(action, answer)`."""

    def __init__(self, observation_space=None, show=lambda answer: [answer], action_space=None, pay=np.equal):
        self.observation_space = observation_space or Box(0, 3, (1,))
        self.action_space = action_space or Discrete(4)
        self.show, self.pay = show, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = int(self.np_random.integers(4))
        self.shown = np.asarray(self.show(self.answer), self.observation_space.dtype)
        return self.shown, {}

    def step(self, action):
        return self.shown, float(self.pay(action, self.answer)), True, False, {}


class LatePay(gym.Env):
    """Only the last step pays: 1 for the action that the sign names at step `deciding`, and else `otherwise`."""

    observation_space = Box(0, 1, (2,))  # the sign, and whether this step decides
    action_space = Discrete(2)

    def __init__(self, length, deciding, otherwise=0.0):
        self.length, self.deciding, self.otherwise = length, deciding, otherwise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.sign = 0, int(self.np_random.integers(2))
        return self.observe(), {}

    def observe(self):
        return np.float32([self.sign, self.time + 1 == self.deciding])

    def step(self, action):
        self.time += 1
        if self.time == self.deciding:
            self.earned = 1.0 if action == self.sign else self.otherwise
        last = self.time == self.length
        return self.observe(), self.earned if last else 0.0, last, False, {}


class Shift(gym.Env):
    """Pays `pay(time, random)` at each step, until a time limit or a termination."""

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(2)

    def __init__(self, length, pay=lambda time, random: random.random(), terminates=False):
        self.length, self.pay, self.terminates = length, pay, terminates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        last = self.time == self.length
        reward = float(self.pay(self.time, self.np_random))
        return np.float32([0]), reward, last and self.terminates, last and not self.terminates, {}
