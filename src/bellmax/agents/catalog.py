"""The agents by name, and which of them fit an environment."""

from bellmax.agents.base import Agent
from bellmax.agents.c51 import C51
from bellmax.agents.dqn import DQN
from bellmax.agents.ppo import PPO
from bellmax.agents.reinforce import REINFORCE
from bellmax.agents.sac import SAC
from bellmax.agents.td3 import DDPG, TD3
from bellmax.errors import BellmaxError, suggest
from bellmax.specs import EnvSpec

AGENTS: dict[str, type[Agent]] = {agent.__name__.lower(): agent for agent in (PPO, REINFORCE, DQN, C51, SAC, TD3, DDPG)}


def named(name: object) -> type[Agent]:
    if str(name).lower() not in AGENTS:
        raise BellmaxError(f"There is no agent {name!r}. {suggest(str(name).lower(), AGENTS)}")
    return AGENTS[str(name).lower()]


def fitting(spec: EnvSpec) -> list[str]:
    return [agent.__name__ for agent in AGENTS.values() if agent().objection(spec) is None]


def require_fit(agent: Agent, spec: EnvSpec) -> None:
    if objection := agent.objection(spec):
        raise BellmaxError(
            f"{type(agent).__name__} does not fit this environment. {objection}. "
            f"Agents that fit: {', '.join(fitting(spec))}."
        )
