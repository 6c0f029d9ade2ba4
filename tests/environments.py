"""Small environments whose right answers are known. Workers import this, so JAX is loaded only on use."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

import bellmax as bx


class Counter(gym.Env):
    """Shows its step number and pays 1, until a time limit or a termination."""

    observation_space = Box(0, 1000, (1,))
    action_space = Discrete(2)

    def __init__(self, length=4, terminates=False):
        self.length, self.terminates = length, terminates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.float32([0]), {}

    def step(self, action):
        self.count += 1
        last = self.count == self.length
        return (
            np.float32([self.count]),
            1.0,
            last and self.terminates,
            last and not self.terminates,
            {"count": self.count},
        )


class CompiledCounter(bx.CompiledEnv):
    observation_space, action_space = Counter.observation_space, Counter.action_space

    def __init__(self, length=4):
        self.length = length

    def reset(self, key):
        return 0, [0.0]

    def step(self, state, action, key):
        return state + 1, [state + 1], 1.0, False, state + 1 == self.length


class Scripted(Counter):
    """A counter whose second step returns whatever `change` makes of it."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def step(self, action):
        result = super().step(action)
        return self.change(*result) if self.count == 2 else result


class ShortOrLong(gym.Env):
    """The first action decides: 0 ends the episode with 1, and 1 pays 2 after 40 steps. With `chance`, a coin does."""

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(2)

    def __init__(self, chance=False):
        self.chance = chance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.float32([0]), {}

    def step(self, action):
        self.count += 1
        if self.count == 1 and (self.np_random.integers(2) if self.chance else action) == 0:
            return np.float32([1]), 1.0, True, False, {}
        return np.float32([1]), 2.0 * (self.count == 40), self.count == 40, False, {}


class Cue(gym.Env):
    """Pays 1 for repeating, on the third step, the sign shown on the first. Without memory the best is 0.5."""

    observation_space = Box(-1, 1, (2,))

    def __init__(self, continuous=False):
        self.action_space = Box(-1, 1, ()) if continuous else Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.sign = 0, self.np_random.choice([-1, 1])
        return np.float32([self.sign, 0]), {}

    def step(self, action):
        self.count += 1
        right = self.count == 3 and (action > 0) == (self.sign > 0)
        return np.float32([0, self.count / 3]), float(right), self.count == 3, False, {}


class Masked(gym.Env):
    """Allows only the odd actions of four, and says so in the given way."""

    action_space = Discrete(4)
    observation_space = Box(-5, 5, (2,))
    mask = np.int8([0, 1, 0, 1])

    def __init__(self, convention="observation", key="action_mask"):
        self.convention, self.key = convention, key
        if convention == "observation":
            self.observation_space = Dict({"x": self.observation_space, key: MultiBinary(4)})
        if convention == "method":
            self.action_masks = lambda: self.mask

    def show(self):
        x = self.np_random.uniform(-5, 5, 2).astype(np.float32)
        observation = {"x": x, self.key: self.mask} if self.convention == "observation" else x
        return observation, {self.key: self.mask} if self.convention == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.show()

    def step(self, action):
        assert self.mask[action], f"{action} is masked out"
        self.count += 1
        observation, info = self.show()
        return observation, float(action == 3), self.count == 5, False, info


class Fixed(Counter):
    """Shows one mask in info, always."""

    def __init__(self, action_space, mask):
        super().__init__()
        self.action_space, self.mask = action_space, mask

    def reset(self, **options):
        return super().reset(**options)[0], {"action_mask": self.mask}

    def step(self, action):
        return *super().step(action)[:4], {"action_mask": self.mask}


class Game(Counter):
    """The action 0 ends it, and it calls that a time limit."""

    def step(self, action):
        return super().step(action)[0], 1.0, False, action == 0, {}


class SilentVector(gym.vector.VectorEnv):
    """Resets in the same step without saying so. Of an episode's three steps the first pays `reward`."""

    num_envs = 2
    single_observation_space, single_action_space = Counter.observation_space, Counter.action_space

    def __init__(self, reward=100.0, final_info=None):
        self.reward, self.final_info = reward, final_info or {}

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros((2, 1)), {}

    def step(self, action):
        self.count = (self.count + 1) % 3
        reward, ended = self.reward if self.count == 1 else 1.0, self.count == 0
        info = self.final_info if ended else {}
        return np.full((2, 1), self.count), np.full(2, reward), np.full(2, ended), np.zeros(2, bool), info


class Mishap(gym.Wrapper):
    """Dies or hangs at its step number `at`, unless the file `marker` shows that this already happened."""

    def __init__(self, env, at, marker=None, hangs=False):
        super().__init__(env)
        self.left, self.marker, self.hangs = at, marker and Path(marker), hangs

    def step(self, action):
        self.left -= 1
        if self.left == 0 and not (self.marker and self.marker.exists()):
            if self.marker:
                self.marker.touch()
            time.sleep(1000) if self.hangs else os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


def in_the_dark(env):
    """Hides CartPole's velocities."""
    return gym.wrappers.TransformObservation(env, lambda observation: observation[::2], Box(-5, 5, (2,)))
