"""A tank with a controller, the rules that tests give it, and a plain loop to check them against."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box


class Tank(gym.Env):
    """Keep the level at 5 against a random outflow. Episodes last from 10 to 14 steps."""

    observation_space = Box(-np.inf, np.inf, (2,), np.float64)  # the level, and noise that means nothing
    action_space = Box(0, 4, (1,), np.float64)

    def __init__(self, outflow=1.0):
        self.outflow = outflow

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.left = self.np_random.uniform(2, 8), int(self.np_random.integers(10, 15))
        return np.array([self.level, self.np_random.random()]), {"forecast": self.outflow}

    def step(self, action):
        self.level += action[0] - self.outflow * self.np_random.uniform(0.5, 1.5)
        self.left -= 1
        info = {"forecast": self.outflow, "pumped": action[0]}
        return np.array([self.level, self.np_random.random()]), -abs(self.level - 5), not self.left, False, info


class Days(Tank):
    """A back-test, whose reset moves on to the next day. Each step pays the day's number, whatever is done."""

    def __init__(self):
        super().__init__()
        self.day = 0

    def reset(self, **options):
        self.day += 1
        return super().reset(**options)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.day, *rest


class Integrator:
    def __init__(self, gain=0.5):
        self.gain = gain
        self.reset()

    def reset(self):
        self.total = 0.0

    def __call__(self, observation):
        self.total += 0.1 * (5 - observation[0])
        return np.clip([1 + self.gain * (5 - observation[0]) + self.total], 0, 4)


def proportional(observation):
    return np.clip([6 - observation[0]], 0, 4)


def by_simulator(observation, env, info):
    return np.clip([5 - env.level + info["forecast"]], 0, 4)


def idle(observation):
    return [0.0]


TOTAL = [0.0]


def _integrate(error):
    TOTAL[0] += 0.1 * error
    return TOTAL[0]


def with_global_state(observation):
    return np.clip([1 + _integrate(5 - observation[0])], 0, 4)


def by_hand(rule, env, seeds, extras=()):
    returns = []
    for seed in seeds:
        (observation, info), total, ended = env.reset(seed=int(seed)), 0.0, False
        getattr(rule, "reset", lambda: None)()
        while not ended:
            given = {name: value for name, value in {"env": env, "info": info}.items() if name in extras}
            observation, reward, *ends, info = env.step(np.asarray(rule(observation, **given)))
            total, ended = total + reward, any(ends)
        returns.append(total)
    return np.array(returns)


def acting(policy):
    """A policy as a rule, through its public interface."""

    class Acting:
        def reset(self):
            self.state = None

        def __call__(self, observation):
            action, self.state = policy.act(observation, self.state)
            return action

    return Acting()


def vector(kind=gym.vector.SyncVectorEnv, **options):
    return lambda: kind([Tank] * 3, **options)
