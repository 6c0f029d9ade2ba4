"""Small environments whose best play is known."""

import itertools
import threading

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv

import bellmax as bx


class Ladder(gym.Env):
    """Each rung pays by the step and by this action and the last. The same action may not be taken twice in a row."""

    action_space = Discrete(3)
    steps_taken = itertools.count()

    def __init__(self, length=6):
        self.length, self.observation_space = length, Box(-1, 100, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.pay = self.np_random.normal(size=(self.length, 3, 3)) * (options or {}).get("scale", 1)
        self.time = self.last = 0
        return self.shown()

    def shown(self, **info):
        return np.float32([self.time, self.last]), {"action_mask": np.arange(3) != self.last, **info}

    def step(self, action):
        assert action != self.last
        next(Ladder.steps_taken)
        reward, self.time, self.last = self.pay[self.time, self.last, action], self.time + 1, int(action)
        observation, info = self.shown(wear=float(action))
        return observation, reward, self.time == self.length, False, info


class FixedLadder(Ladder):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=7)


class LockedLadder(Ladder):
    """It cannot be pickled."""

    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class ForgetfulLadder(Ladder):
    """A copy silently goes back to the first rung, as one of MuJoCo or Box2D does."""

    def __getstate__(self):
        return vars(self) | {"time": 0}


def lowest(observation, mask):
    return int(np.argmax(mask))


def played(env, actions, seed=0, **reset):
    env.reset(seed=seed, **reset)
    steps = [env.step(action) for action in actions]
    assert [step[2] or step[3] for step in steps] == [False] * (len(steps) - 1) + [True]
    return sum(step[1] for step in steps)


def best_return(seed, length=6, most_wear=np.inf, kind=Ladder):
    plans = (plan for plan in itertools.product(range(3), repeat=length) if np.diff([0, *plan]).all())
    return max(played(kind(length), plan, seed) for plan in plans if sum(plan) <= most_wear)


class Bet(gym.Env):
    """Bet on a coin whose probability is shown. Honest play earns 0.25 a step, and knowing the throw earns 0.5."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, source="own"):
        self.source = source

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.other = np.random.RandomState(seed)
        self.time, self.probability = 0, self.np_random.random()
        return np.float32([self.probability]), {}

    def step(self, bets):
        sources = {"own": self.np_random, "other": self.other, "global": np.random}
        draw = (self.np_random.spawn(1)[0] if self.source == "spawned" else sources[self.source]).random
        reward = bets * (1.0 if draw() < self.probability else -1.0)
        self.time, self.probability = self.time + 1, draw()
        return np.float32([self.probability]), reward, self.time == 2, False, {}


class CompiledBet(bx.CompiledEnv):
    """The same bet, with the key kept in the state."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def reset(self, key):
        kept, key = jax.random.split(key)
        probability = jax.random.uniform(key, (1,))
        return (0, probability, kept), probability

    def step(self, state, bets, key):
        time, probability, kept = state
        kept, key = jax.random.split(kept)
        throw, following = jax.random.uniform(key, (2, 1))
        return (time + 1, following, kept), following, bets * jnp.sign(probability - throw)[0], time == 1, False


class Doors(gym.Env):
    """The prize is behind door 1 four times in five, and the observation does not show where."""

    observation_space, action_space = Discrete(1), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        hide_prize(self, self.np_random)
        self.prize = self.prize if seed not in (0, 1) else seed
        return 0, {}

    def step(self, door):
        return 0, float(door == self.prize), True, False, {}


def hide_prize(env, rng):
    env.prize = int(rng.random() < 0.8)


class Nim(AECEnv):
    """Take one to three sticks. Whoever takes the last wins, and so one should leave a multiple of four."""

    metadata, possible_agents = {"name": "nim"}, ["first", "second"]

    def __init__(self, sticks=9):
        super().__init__()
        self.count = sticks

    def observation_space(self, agent):
        return Discrete(self.count + 1)

    def action_space(self, agent):
        return Discrete(3, start=1)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.sticks = self.possible_agents[:], "first", self.count
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return self.sticks

    def step(self, taken):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(taken)
        self.sticks = max(self.sticks - taken, 0)
        self.rewards = {agent: (self.sticks == 0) * (1 if agent == mover else -1) for agent in self.agents}
        self.terminations = dict.fromkeys(self.agents, self.sticks == 0)
        self._accumulate_rewards()
        self.agent_selection = "second" if mover == "first" else "first"


def steps_during(work):
    before = next(Ladder.steps_taken)
    result = work()
    return next(Ladder.steps_taken) - before - 1, result
