"""Learning as pure functions, in one class for on-policy agents and one for agents with replay."""

from bellmax.agents.base import Agent
from bellmax.data.specs import EnvSpec
from bellmax.learning.setup import Setup, final_agent
from bellmax.learning.updates.base import Carry, Update
from bellmax.learning.updates.off_policy import ReplayUpdate
from bellmax.learning.updates.on_policy import OnPolicyUpdate
from bellmax.models.heads import Model


def update_for(setup: Setup, carry: Carry | None = None) -> Update:
    """Returns the update for a setup. Passing a known `carry` saves tracing the networks for it."""
    return (OnPolicyUpdate if setup.replay is None else ReplayUpdate)(setup, carry)


def model_shapes(agent: Agent, spec: EnvSpec) -> Model:
    """Returns the model that the agent would build, with shapes in place of its weights."""
    update = update_for(Setup.chosen_for(final_agent(agent, spec), spec))
    model: Model = update.shapes(update.greedy).model
    return model
