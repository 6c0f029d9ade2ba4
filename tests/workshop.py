"""Environments with sets and dependent choices. Each rejects an illegal action."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, MultiBinary, MultiDiscrete, Sequence

import bellmax as bx


class Workshop(gym.Env):
    """Everything at once: pick a job, a machine that can do it, two different helpers, and a speed.

    It pays for the job of the largest first feature.
    """

    def __init__(self, jobs=4, machines=3, helpers=4, speed=False):
        self.counts = (jobs, machines, helpers)
        self.observation_space = Dict(
            jobs=Box(0, 1, (jobs, 2)),
            waiting=MultiBinary(jobs),
            machines=Graph(Box(0, 1, (1,)), Discrete(2)),
            helpers=Sequence(Dict(skill=Discrete(3, start=1), wage=Box(0, 9, ()))),
            hour=Box(0, 24, ()),
        )
        choices = {"job": Discrete(jobs), "machine": Discrete(machines), "helpers": MultiDiscrete([helpers] * 2)}
        self.action_space = Dict(choices | ({"speed": Box(0, 1, ())} if speed else {}))

    def observe(self):
        random, (jobs, machines, helpers) = self.np_random, self.counts
        waiting = (random.random(jobs) < 0.7) | (np.arange(jobs) == random.integers(jobs))
        machines, helpers = random.integers(1, machines + 1), random.integers(2, helpers + 1)
        links = random.integers(machines, size=(random.integers(4), 2))
        self.able = random.random((jobs, machines)) < 0.5
        self.able[waiting.argmax(), 0] = True
        self.seen = {
            "jobs": random.random((jobs, 2), np.float32),
            "waiting": waiting,
            "machines": GraphInstance(random.random((machines, 1)), random.integers(2, size=len(links)), links),
            "helpers": tuple({"skill": random.integers(1, 4), "wage": random.uniform(0, 9)} for _ in range(helpers)),
            "hour": self.hour,
        }
        return self.seen

    def action_masks(self):
        return {"machine": self.able}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour = 0
        return self.observe(), {}

    def step(self, action):
        job, (first, second) = action["job"], action["helpers"]
        assert self.seen["waiting"][job] and self.able[job, action["machine"]]
        assert first != second and max(first, second) < len(self.seen["helpers"])
        reward = float(self.seen["jobs"][job, 0])
        self.hour += 1
        return self.observe(), reward, self.hour == 3, False, {}


def workshop(**args):
    sets = {"jobs": bx.Set(present="waiting"), "machines": bx.Set(edge_limit=3), "helpers": bx.Set()}
    choices = {
        "job": bx.Choice(among="jobs"),
        "machine": bx.Choice(among="machines", after="job"),
        "helpers": bx.Choice(among="helpers", distinct=True),
    }
    return bx.Env(Workshop, args=args, sets=sets, choices=choices)


class Shows(gym.Env):
    """Shows one observation and mask, always."""

    def __init__(self, observation_space, action_space, observation, mask=None):
        self.observation_space, self.action_space = observation_space, action_space
        self.shown = observation, {} if mask is None else {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        return self.shown

    def step(self, action):
        return self.shown[0], 0.0, False, False, self.shown[1]
