"""Tasks in the units that their owners would use. No default was tuned on Heating, Servers or Tickets.

Each of those has a `rule`, which is what a sensible person would try first.
"""

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import TransformObservation, TransformReward

Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]
REWARD_UNITS = {"cartpole": 2500.0, "pendulum": 0.002}
"""Scores are divided by these, to compare with the usual task's."""


class Task(gym.Env):
    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.time = 0
        self.begin()
        return self.observe(), {}

    def begin(self) -> None: ...

    def observe(self) -> np.ndarray:
        raise NotImplementedError


class Heating(Task):
    """Keep a house at 294 K for three days, in quarter hours. Watts in, and euros for power and discomfort."""

    observation_space = Box(0, np.inf, (3,), np.float64)  # inside and outside in kelvin, and euros for a joule
    action_space = Box(0, 8000, (1,))

    def begin(self) -> None:
        self.inside = self.np_random.uniform(288, 297)
        self.season = self.np_random.uniform(268, 284)

    def observe(self) -> np.ndarray:
        hour = self.time / 4 % 24
        outside = self.season - 4 * math.cos(2 * math.pi * (hour - 3) / 24)
        return np.array([self.inside, outside, (0.45 if 16 <= hour < 21 else 0.2) / 3.6e6])

    def step(self, action: np.ndarray) -> Step:
        _, outside, price = self.observe()
        joules = 900 * float(action[0])
        self.inside += (joules - 900 * 180 * (self.inside - outside)) / 6e6 + self.np_random.normal(0, 0.05)
        self.time += 1
        return self.observe(), -joules * price - 0.1 * abs(self.inside - 294), False, self.time == 288, {}

    @staticmethod
    def rule(observation: np.ndarray) -> np.ndarray:
        return np.float32([8000 * (observation[0] < 294)])


class Servers(Task):
    """Stop a server, wait, or start one, each minute. Dollars for servers and for requests that wait."""

    observation_space = Box(0, 2**31 - 1, (3,), np.int64)  # waiting requests, servers, and new requests
    action_space = Discrete(3)

    def begin(self) -> None:
        self.load = self.np_random.uniform(2000, 9000)
        self.waiting = 0
        self.servers = 6

    def observe(self) -> np.ndarray:
        return np.int64([self.waiting, self.servers, self.load])

    def step(self, action: int) -> Step:
        self.servers = int(np.clip(self.servers + action - 1, 1, 16))
        self.waiting = int(np.clip(self.waiting + self.np_random.poisson(self.load) - 1000 * self.servers, 0, 20_000))
        self.load = float(np.clip(self.load + self.np_random.normal(0, 300), 1000, 12_000))
        self.time += 1
        return self.observe(), -0.004 * self.servers - 4e-6 * self.waiting, False, self.time == 240, {}

    @staticmethod
    def rule(observation: np.ndarray) -> int:
        waiting, servers, load = observation
        return 1 + int(np.sign(math.ceil((load + waiting / 4) / 1000) - servers))


class Tickets(Task):
    """Price 150 seats on each of 30 days, from 60 to 240 dollars. Late buyers pay more. Revenue is in cents."""

    observation_space = Box(0, 100_000, (2,), np.int32)  # seats left, and hours to departure
    action_space = Discrete(10)

    def begin(self) -> None:
        self.seats = 150

    def observe(self) -> np.ndarray:
        return np.int32([self.seats, 24 * (30 - self.time)])

    def step(self, action: int) -> Step:
        price = 6000 + 2000 * int(action)
        sold = min(self.seats, self.np_random.poisson(22 * math.exp(-price / (5000 + 400 * self.time))))
        self.seats -= sold
        self.time += 1
        return self.observe(), float(sold * price), self.time == 30 or not self.seats, False, {}

    @staticmethod
    def rule(observation: np.ndarray) -> int:
        return 5  # the best single price


def converted(name: str, scale: list[float], shift: list[float], reward: float) -> gym.Env:
    space = Box(-np.inf, np.inf, (len(scale),), np.float64)
    env = TransformObservation(gym.make(name), lambda seen: np.array(scale) * seen + shift, space)
    return TransformReward(env, lambda paid: reward * float(paid))


TASKS: dict[str, Callable[[], gym.Env]] = {
    "cartpole": lambda: converted("CartPole-v1", [100, 3.6, 57.3, 0.001], [240, 0, 90, 0], REWARD_UNITS["cartpole"]),
    "pendulum": lambda: converted("Pendulum-v1", [500, 500, 0.016], [1200, 0, 0], REWARD_UNITS["pendulum"]),
    "heating": Heating,
    "servers": Servers,
    "tickets": Tickets,
}


def score(act: Callable[[np.ndarray], Any], task: str, episodes: int = 20) -> float:
    """The mean return on the same episodes for everyone."""
    env = TASKS[task]()
    total = 0.0
    for seed in range(1000, 1000 + episodes):
        observation, _ = env.reset(seed=seed)
        ended = False
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            total += float(reward)
            ended = terminated or truncated
    return total / episodes / REWARD_UNITS.get(task, 1)
