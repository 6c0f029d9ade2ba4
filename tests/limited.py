"""Tasks with limits, whose best policies are known."""

import gymnasium as gym
import jax
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import ParallelEnv

import bellmax as bx

LENGTH = 10
PRICES = np.linspace(0, 2, 401, dtype=np.float32)[:, None]


class Pump(gym.Env):
    """A step pays the speed times a price that is uniform from 0 to 2, and wear is the speed squared.

    With a mean wear of at most w, the best speed is c * price with c = sqrt(3 * w / 4). A step then pays 4 * c / 3,
    and one more unit of wear is worth 1 / (2 * c).
    """

    observation_space = Box(0, 2, (1,))
    action_space = Box(0, 2, (1,))

    def __init__(self, unit=1.0, offset=0.0):
        self.unit, self.offset = unit, offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def observe(self):
        self.price = self.np_random.uniform(0, 2)
        return np.float32([self.price])

    def step(self, action):
        speed = self.speed(action)
        reward, self.time = self.price * speed, self.time + 1
        return self.observe(), reward, False, self.time == LENGTH, {"wear": self.offset + self.unit * speed**2}

    def speed(self, action):
        return float(action[0])


class Switch(Pump):
    """The speed is 0 or 1. With a mean wear of at most w, it is best to run at the highest share w of the prices."""

    action_space = Discrete(2)

    def speed(self, action):
        return float(action)


class Geared(Pump):
    """A switch and a speed together."""

    action_space = Dict(on=Discrete(2), speed=Box(0, 2, (1,)))

    def speed(self, action):
        return float(action["on"] * action["speed"][0])


class CompiledPump(bx.CompiledEnv):
    observation_space, action_space = Pump.observation_space, Pump.action_space

    def reset(self, key):
        price = jax.random.uniform(key, (1,), maxval=2)
        return (0, price), price

    def step(self, state, action, key):
        (time, price), after = state, jax.random.uniform(key, (1,), maxval=2)
        return (time + 1, after), after, price @ action, False, time + 1 == LENGTH, {"wear": action @ action}


class TwoSwitches(ParallelEnv):
    """Each seat has a switch of its own."""

    metadata = {"name": "two switches"}
    possible_agents = ["left", "right"]
    part = Switch

    def observation_space(self, agent):
        return self.part.observation_space

    def action_space(self, agent):
        return self.part.action_space

    def reset(self, seed=None, options=None):
        self.agents, self.parts = list(self.possible_agents), {agent: self.part() for agent in self.possible_agents}
        seeds = np.random.default_rng(seed).integers(2**31, size=2).tolist()
        return self.by_seat([part.reset(seed=each) for part, each in zip(self.parts.values(), seeds, strict=True)])

    def step(self, actions):
        results = self.by_seat([part.step(actions[agent]) for agent, part in self.parts.items()])
        self.agents = [] if results[3]["left"] else self.agents
        return results

    def by_seat(self, results):
        return tuple(dict(zip(self.possible_agents, each, strict=True)) for each in zip(*results, strict=True))


def limited(env=Pump, limit=0.25, **options):
    return bx.Env(env, constraints={"wear": bx.Constraint(per_step=limit)}, **options)


def wear_and_pay(policy):
    """The true mean wear and reward of a step."""
    speeds = policy.act_batch(PRICES)[0].reshape(PRICES.shape)
    return float((speeds**2).mean()), float((speeds * PRICES).mean())


def steady(observation):
    return [0.4]


def when_dear(observation):
    return int(observation[0] > 1.6)


def geared(observation):
    return {"on": int(observation[0] > 1), "speed": observation / 2}
