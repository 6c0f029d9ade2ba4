"""The table of every combination. Run this file to print the manual's support table."""

import functools
import itertools
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from parlour import InRotation

import bellmax as bx
from bellmax.agents import OffPolicyAgent
from bellmax.agents.bandits import LinearBandit
from bellmax.agents.catalog import AGENTS
from bellmax.data.declarations import Declarations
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
THINGS = {"things": Box(-1, 1, (3, 2)), "links": Box(-1, 2, (2, 2), np.int32)}
CHOSEN = {
    "one choice": {"action": bx.Choice(among="things")},
    "several choices": {"next": bx.Choice(among="things", after="one")},
    "continuous": {},
    "mixed": {"tool": bx.Choice(among="things")},
}
KINDS = ("in process", "workers", "vector", "compiled", "games")


class Cell(NamedTuple):
    agent: str
    action: str
    memory: str
    masked: bool
    replay: str | None
    kind: str
    sets: bool = False

    def __str__(self):
        return "-".join(str(part).replace(" ", "_") for part in self)

    def make_agent(self):
        kind = AGENTS[self.agent]
        options = {"episodes": 2, "batch_size": 8, "sequence_length": 4, "rollout_steps": 8, "warmup_steps": 20}
        options |= {"updates_per_step": 0.25}
        hidden = () if issubclass(kind, LinearBandit) else (8,)
        options = {name: value for name, value in options.items() if name in hints(kind)}
        return kind(network=bx.Network(hidden=hidden, memory_size=4, set_width=4, **MEMORIES[self.memory]), **options)

    def make_replay(self):
        return self.replay and bx.Replay(capacity=64, prioritized=self.replay == "prioritized")

    def make_envs(self):
        declared = declarations(self.action, self.sets)
        if self.kind == "compiled":
            return bx.make_envs(bx.Env(CompiledNoise(self.action, self.masked, self.sets), **declared), num_envs=2)
        make = functools.partial(RandomEnv, *spaces_of(self.action, self.sets, self.masked), masked=self.masked)
        env = gym.vector.SyncVectorEnv([make] * 2) if self.kind == "vector" else make
        env = functools.partial(InRotation, [make] * 2) if self.kind == "games" else env
        return bx.make_envs(bx.Env(env, **declared), num_envs=2, workers=2 * (self.kind == "workers"))


def spaces_of(action, sets, masked=False):
    """The last thing comes and goes, unless a random mask might leave only that one."""
    if not sets:
        return Dict(OBSERVED), ACTIONS[action]
    things = THINGS | {"there": Box(np.int8([1, 1, masked]), 1, (3,), np.int8)}
    pair = Dict(one=Discrete(2), next=Discrete(3))  # Not in sorted order, for which a flat mask is doubted.
    return Dict(OBSERVED | things), pair if action == "several choices" else ACTIONS[action]


def declarations(action, sets):
    return {"sets": {"things": bx.Set(present="there", links="links")}, "choices": CHOSEN[action]} if sets else {}


class CompiledNoise(bx.CompiledEnv):
    """Pays NaN, which stops a run, for the first value of the first choice when that is masked out."""

    def __init__(self, action, masked, sets):
        observed, self.action_space = spaces_of(action, sets, masked)
        self.choices, self.sets = CHOICES[action] * masked, sets
        self.observation_space = Dict(observed.spaces | ({"action_mask": MultiBinary(self.choices)} if masked else {}))
        self.layout = spec_of(action, sets).layout

    def show(self, state, key):
        import jax

        shown = {"position": jax.random.uniform(key, (2,)), "level": state % 3}
        if self.choices:
            shown["action_mask"] = (np.arange(self.choices) > 0) | (state % 2 == 0)
        if self.sets:
            there = (np.arange(3) < 2 + bool(self.choices)) | (state % 2 == 0)
            shown |= {"things": jax.random.uniform(key, (3, 2)), "there": there, "links": np.array([[0, 2], [1, 0]])}
        return shown

    def reset(self, key):
        return 0, self.show(0, key)

    def step(self, state, action, key):
        import jax.numpy as jnp

        illegal = self.choices and (self.layout.encode(action, (), jnp).discrete[0] == 0) & (state % 2 == 1)
        return state + 1, self.show(state + 1, key), jnp.where(illegal, jnp.nan, 1.0), state == 6, False


def spec_of(action, sets=False):
    return EnvSpec.of(*spaces_of(action, sets), declared=Declarations(**declarations(action, sets)))


@functools.cache
def fits(agent, action, sets=False):
    return AGENTS[agent]().objection(spec_of(action, sets)) is None


def replays(agent):
    return ("uniform", "prioritized") if issubclass(AGENTS[agent], OffPolicyAgent) else (None,)


CELLS = [
    Cell(agent, action, memory, masked, replay, kind, sets)
    for agent, action, memory, masked, kind in itertools.product(AGENTS, ACTIONS, MEMORIES, (False, True), KINDS)
    for replay in replays(agent)
    for sets in (False, True)
    if fits(agent, action, sets) and (CHOICES[action] or not masked)
    if not (sets and "frames" in MEMORIES[memory])
    if memory == "none" or not issubclass(AGENTS[agent], LinearBandit)
    if kind == "compiled" or not AGENTS[agent].offline
]


def pairwise_cover(cells=CELLS):
    """A few cells among which every possible pair of values occurs."""
    pairs = {cell: set(itertools.combinations(enumerate(cell), 2)) for cell in cells}
    missing, cover = set().union(*pairs.values()), []
    while missing:
        cover.append(max(cells, key=lambda cell: len(pairs[cell] & missing)))
        missing -= pairs[cover[-1]]
    return cover


def table():
    rows = [["Agent", "Actions", "Masks", "Sets", "Memory", "Replay", "Learns from"], ["---"] * 7]
    for name, agent in AGENTS.items():
        columns = zip(*(cell for cell in CELLS if cell.agent == name), strict=True)
        _, actions, memories, masked, replay, kinds, sets = (dict.fromkeys(column) for column in columns)
        listed = [", ".join(filter(None, values)) or "-" for values in (actions, memories, replay, kinds)]
        listed[-1] = "a dataset" if agent.offline else listed[-1]
        flags = ["yes" if True in values else "-" for values in (masked, sets)]
        flags[1] = "its arms" if issubclass(agent, LinearBandit) else flags[1]
        rows.append([f"`{agent.__name__}`", listed[0], *flags, *listed[1:]])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
