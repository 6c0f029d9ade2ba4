"""A choice among things: pack items that are new in every episode, and then pack more than training ever showed."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

import bellmax as bx


class Knapsack(gym.Env):
    """Weights and values are uniform from 0 to 1, and the sack holds a quarter as much as there are items."""

    def __init__(self, count=50):
        self.count = count
        self.observation_space = Dict(items=Box(0, 1, (count, 2)), fits=MultiBinary(count), room=Box(0, np.inf, ()))
        self.action_space = Discrete(count)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.weights, self.values = self.np_random.random((2, self.count))
        self.fits, self.room = np.ones(self.count, bool), self.count / 4
        return self.observe(), {}

    def observe(self):
        return {"items": np.column_stack([self.weights, self.values]), "fits": self.fits, "room": self.room}

    def step(self, item):
        self.room -= self.weights[item]
        self.fits = self.fits & (self.weights <= self.room) & (np.arange(self.count) != item)
        return self.observe(), self.values[item], not self.fits.any(), False, {}

    def best_ratio(self):
        return np.argmax(np.where(self.fits, self.values / self.weights, -1))


def declared(count=50):
    sets, choices = {"items": bx.Set(present="fits")}, {"action": bx.Choice(among="items")}
    return bx.Env(Knapsack, args={"count": count}, sets=sets, choices=choices)


if __name__ == "__main__":
    policy = bx.train(bx.PPO(), declared(12), steps=20_000).policy
    value = bx.evaluate(policy, declared(50), episodes=50).returns.mean()
    print(f"Trained on 12 items, it packs a value of {value:.1f} from 50. The greedy rule packs about 20.")
    assert value > 19
