"""One environment with a linked set, a dependent choice, goals and discounts of its own."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from parlour import InRotation

import bellmax as bx

PLACE = Box(-20, 20, (1,))
WAYS = ~np.eye(3, dtype=bool)


class Courier(gym.Env):
    """Take a waiting parcel, and then a way that has another number. A far way takes longer."""

    observation_space = Dict(
        parcels=Box(0, 1, (3, 2)),
        waiting=MultiBinary(3),
        links=Box(0, 2, (2, 2), np.int32),
        achieved_goal=PLACE,
        desired_goal=PLACE,
    )
    action_space = Dict(parcel=Discrete(3), way=Discrete(3))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal, self.hour = 0, self.np_random.integers(-3, 4), 0
        return self.observe(), {"action_mask": {"way": WAYS}}

    def observe(self):
        self.waiting = np.arange(3) != self.np_random.integers(4)
        goals = {"achieved_goal": np.float32([self.place]), "desired_goal": np.float32([self.goal])}
        links = self.np_random.integers(3, size=(2, 2))
        return {"parcels": self.np_random.random((3, 2)), "waiting": self.waiting, "links": links, **goals}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -float(achieved_goal[0] != desired_goal[0])

    def step(self, action):
        assert self.waiting[action["parcel"]] and WAYS[action["parcel"], action["way"]]
        self.place += int(action["way"]) - 1
        self.hour += 1
        info = {"action_mask": {"way": WAYS}, "delay": 0.9 ** action["way"]}
        return self.observe(), self.compute_reward([self.place], [self.goal], info), False, self.hour == 6, info


def rivals():
    return InRotation([Courier] * 2)


def courier(is_game=False, discount_key="delay"):
    return bx.Env(
        "courier:rivals" if is_game else "courier:Courier",
        sets={"parcels": bx.Set(present="waiting", links="links")},
        choices={"parcel": bx.Choice(among="parcels"), "way": bx.Choice(after="parcel")},
        discount_key=discount_key,
        opponent="pool" if is_game else None,
    )
