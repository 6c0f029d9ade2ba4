"""The agents by name, and which of them fit an environment."""

from bellmax.agents.bandits import LinearThompson, LinUCB
from bellmax.agents.base import Agent
from bellmax.agents.bc import BC
from bellmax.agents.c51 import C51
from bellmax.agents.cql import CQL
from bellmax.agents.dqn import DQN
from bellmax.agents.iql import IQL
from bellmax.agents.neural_bandit import NeuralBandit
from bellmax.agents.ppo import PPO
from bellmax.agents.reinforce import REINFORCE
from bellmax.agents.sac import SAC
from bellmax.agents.td3 import DDPG, TD3
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError, suggest
from bellmax.settings.tags import require_data

AGENTS: dict[str, type[Agent]] = {
    agent.__name__.lower(): agent
    for agent in (PPO, REINFORCE, DQN, C51, SAC, TD3, DDPG, BC, CQL, IQL, LinUCB, LinearThompson, NeuralBandit)
}


def named(name: object) -> type[Agent]:
    require_data(name, "The agent")
    if str(name).lower() not in AGENTS:
        raise BellmaxError(f"There is no agent {name!r}. {suggest(str(name).lower(), AGENTS)}")
    return AGENTS[str(name).lower()]


def is_built_in(agent: Agent) -> bool:
    return type(agent) in AGENTS.values()


def fitting(spec: EnvSpec) -> str:
    """Lists the agents that fit the environment, for a message."""
    groups: dict[str, list[str]] = {"": [], "with a dataset ": [], "as a bandit ": []}
    for agent in AGENTS.values():
        if agent().objection(spec) is None:
            groups["with a dataset " if agent.offline else agent.listed_under].append(agent.__name__)
    return "; ".join(use + ", ".join(names) for use, names in groups.items() if names)


def require_fit(agent: Agent, spec: EnvSpec) -> None:
    if objection := agent.objection(spec):
        raise BellmaxError(
            f"{type(agent).__name__} does not fit this environment. {objection}. Agents that fit: {fitting(spec)}."
        )
