"""A tour of cities, one choice at a time. The observation is the cities that are left, as seen from the last."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

import bellmax as bx


class Salesman(gym.Env):
    """Cities are uniform in the unit square. The return is minus the length of the closed tour."""

    def __init__(self, count=20):
        self.count = count
        self.observation_space = Dict(cities=Box(-2, 2, (count, 4)), left=MultiBinary(count), home=Box(-1, 1, (2,)))
        self.action_space = Discrete(count)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cities = self.np_random.random((self.count, 2))
        self.distances = np.linalg.norm(self.cities[:, None] - self.cities, axis=-1)
        self.tour, self.left = [0], np.arange(self.count) > 0
        return self.observe(), {}

    def observe(self):
        here = self.tour[-1]
        offsets = self.cities - self.cities[here]
        cities = np.column_stack([offsets, self.distances[here], self.distances[0]])
        return {"cities": cities, "left": self.left, "home": offsets[0]}

    def step(self, city):
        length = self.distances[self.tour[-1], city]
        self.tour.append(city)
        self.left = self.left & (np.arange(self.count) != city)
        is_last = not self.left.any()
        return self.observe(), -length - is_last * self.distances[city, 0], is_last, False, {}

    def nearest(self):
        return np.argmin(np.where(self.left, self.distances[self.tour[-1]], np.inf))


def declared(count=20):
    sets, choices = {"cities": bx.Set(present="left")}, {"action": bx.Choice(among="cities")}
    return bx.Env(Salesman, args={"count": count}, sets=sets, choices=choices)


if __name__ == "__main__":
    policy = bx.train(bx.PPO(), declared(10), steps=20_000).policy
    length = -bx.evaluate(policy, declared(10), episodes=200).returns.mean()
    print(f"Its tours of 10 cities are {length:.2f} long, and random ones 5.2.")
    assert length < 3.4
