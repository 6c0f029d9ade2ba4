"""The table of every combination. Run this file to print the manual's support table."""

import functools
import itertools
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

import bellmax as bx
from bellmax.agents import OffPolicyAgent
from bellmax.agents.bandits import LinearBandit
from bellmax.agents.catalog import AGENTS
from bellmax.data.specs import EnvSpec
from bellmax.envs import RandomEnv
from bellmax.settings.schema import hints

ACTIONS = {
    "one choice": Discrete(3, start=-1),
    "several choices": MultiDiscrete([2, 3]),
    "continuous": Box(0, 2, (2,)),
    "mixed": Dict(tool=Discrete(3), force=Box(-1, 1, ())),
}
CHOICES = {"one choice": 3, "several choices": 5, "continuous": 0, "mixed": 3}
MEMORIES = {"none": {}, "LSTM": {"memory": "lstm"}, "GRU and frames": {"memory": "gru", "frames": 2}}
OBSERVED = {"position": Box(-1, 1, (2,)), "level": Discrete(3)}
KINDS = ("in process", "workers", "vector", "compiled")


class Cell(NamedTuple):
    agent: str
    action: str
    memory: str
    masked: bool
    replay: str | None
    kind: str

    def __str__(self):
        return "-".join(str(part).replace(" ", "_") for part in self)

    def make_agent(self):
        kind = AGENTS[self.agent]
        options = {"episodes": 2, "batch_size": 8, "sequence_length": 4, "rollout_steps": 8, "warmup_steps": 20}
        options |= {"updates_per_step": 0.25}
        hidden = () if issubclass(kind, LinearBandit) else (8,)
        options = {name: value for name, value in options.items() if name in hints(kind)}
        return kind(network=bx.Network(hidden=hidden, memory_size=4, **MEMORIES[self.memory]), **options)

    def make_replay(self):
        return self.replay and bx.Replay(capacity=64, prioritized=self.replay == "prioritized")

    def make_envs(self):
        if self.kind == "compiled":
            return bx.make_envs(CompiledNoise(self.action, self.masked), num_envs=2)
        make = functools.partial(RandomEnv, Dict(OBSERVED), ACTIONS[self.action], masked=self.masked)
        env = gym.vector.SyncVectorEnv([make] * 2) if self.kind == "vector" else make
        return bx.make_envs(env, num_envs=2, workers=2 * (self.kind == "workers"))


class CompiledNoise(bx.CompiledEnv):
    """Pays NaN, which stops a run, for the first value of the first choice when that is masked out."""

    def __init__(self, action, masked):
        self.action_space, self.choices = ACTIONS[action], CHOICES[action] * masked
        self.observation_space = Dict(OBSERVED | ({"action_mask": MultiBinary(self.choices)} if masked else {}))
        self.layout = spec_of(action).layout

    def show(self, state, key):
        import jax

        mask = {"action_mask": (np.arange(self.choices) > 0) | (state % 2 == 0)} if self.choices else {}
        return {"position": jax.random.uniform(key, (2,)), "level": state % 3, **mask}

    def reset(self, key):
        return 0, self.show(0, key)

    def step(self, state, action, key):
        import jax.numpy as jnp

        illegal = self.choices and (self.layout.encode(action, (), jnp).discrete[0] == 0) & (state % 2 == 1)
        return state + 1, self.show(state + 1, key), jnp.where(illegal, jnp.nan, 1.0), state == 6, False


def spec_of(action):
    return EnvSpec.of(Dict(OBSERVED), ACTIONS[action])


def fits(agent, action):
    return AGENTS[agent]().objection(spec_of(action)) is None


def replays(agent):
    return ("uniform", "prioritized") if issubclass(AGENTS[agent], OffPolicyAgent) else (None,)


CELLS = [
    Cell(agent, action, memory, masked, replay, kind)
    for agent, action, memory, masked, kind in itertools.product(AGENTS, ACTIONS, MEMORIES, (False, True), KINDS)
    for replay in replays(agent)
    if fits(agent, action) and (CHOICES[action] or not masked)
    if memory == "none" or not issubclass(AGENTS[agent], LinearBandit)
    if kind == "compiled" or not AGENTS[agent].offline
]


def pairwise_cover():
    """A few cells among which every possible pair of values occurs."""
    pairs = {cell: set(itertools.combinations(enumerate(cell), 2)) for cell in CELLS}
    missing, cover = set().union(*pairs.values()), []
    while missing:
        cover.append(max(CELLS, key=lambda cell: len(pairs[cell] & missing)))
        missing -= pairs[cover[-1]]
    return cover


def table():
    rows = [["Agent", "Actions", "Masks", "Memory", "Replay", "Learns from"], ["---"] * 6]
    for name, agent in AGENTS.items():
        columns = zip(*(cell for cell in CELLS if cell.agent == name), strict=True)
        _, actions, memories, masked, replay, kinds = (dict.fromkeys(column) for column in columns)
        listed = [", ".join(filter(None, values)) or "-" for values in (actions, memories, replay, kinds)]
        listed[-1] = "a dataset" if agent.offline else listed[-1]
        rows.append([f"`{agent.__name__}`", listed[0], "yes" if True in masked else "-", *listed[1:]])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
