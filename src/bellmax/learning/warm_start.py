"""Starting a learner from a saved policy's weights."""

import dataclasses
from typing import Any

import jax

from bellmax.agents.base import Agent
from bellmax.agents.optimizers import Trainable
from bellmax.compute.precision import in_32_bits
from bellmax.errors import BellmaxError
from bellmax.learning.setup import Setup
from bellmax.learning.updates import LearnerState, Update, update_for
from bellmax.networks.rules import ModelSpec
from bellmax.policies.function import PolicyFunction
from bellmax.policies.models import Model
from bellmax.settings.given import continuing, with_defaults
from bellmax.settings.tables import differences, to_table
from bellmax.storage.names import fill, named_arrays


def agent_from(source: PolicyFunction, agent: Agent) -> Agent:
    """The agent with the policy's network and normalizing, wherever the user gave nothing else."""
    spec = source.model.spec
    stored = agent.settings_behind(source.model)
    if any(leaf.storage.kind == "f" for leaf in spec.observation.leaves):
        stored["normalize_observations"] = any(source.preprocessor.normalizers)
    agent = continuing(agent, stored)
    if agent.objection(spec):
        return agent
    update = update_for(Setup.chosen_for(agent, spec))
    # A user's agent may derive its model's network from its own, so one that fits is left alone.
    if to_table(update.shapes(update.greedy).model.network) == to_table(source.model.network):
        return agent
    agent = with_defaults(agent, network=agent.network.completed_by(source.model.network))
    return continuing(agent, {"network": to_table(source.model.network)})


def setup_from(source: PolicyFunction, setup: Setup) -> Setup:
    """The setup with the policy's rules, which give its weights their meaning."""
    source.model.spec.require_same(setup.spec, "the policy to start from", "The environment", any_order=True)
    normalizers = source.preprocessor.normalizers
    flags = ({"normalize_observations": any(each)} for each in (normalizers, setup.normalization.observation))
    _require_same(*flags)
    # Critics start fresh, and so by today's rule.
    rules = dataclasses.replace(source.model.spec.rules, critic_amounts=setup.spec.rules.critic_amounts)
    spec = ModelSpec.ruled_by(rules, setup.spec.ordered_like(source.model.spec))
    normalization = dataclasses.replace(setup.normalization, observation=normalizers)
    return dataclasses.replace(setup, spec=spec, normalization=normalization)


@in_32_bits
def state_from(source: PolicyFunction, update: Update, state: LearnerState) -> LearnerState:
    own = update.greedy(state)
    _require_same(*({key: each.description()[key] for key in ("network", "model")} for each in (source, own)))
    loaded = fill(own, named_arrays(source.greedy()))

    def adopt(node: Any) -> Any:
        """Replaces the model wherever it stands, as a target network too."""
        if isinstance(node, Trainable):
            return update.agent.trainable(adopt(node.model))
        if isinstance(node, Model):
            return loaded.model
        parts, structure = jax.tree.flatten(node, is_leaf=lambda part: part is not node)
        if jax.tree_util.treedef_is_leaf(structure):
            return node
        return jax.tree.unflatten(structure, map(adopt, parts))

    statistics = dataclasses.replace(state.statistics, preprocessor=loaded.preprocessor)
    return state._replace(agent=adopt(state.agent), statistics=statistics)


def _require_same(of_policy: dict[str, Any], of_agent: dict[str, Any]) -> None:
    if found := differences(of_policy, of_agent):
        raise BellmaxError(f"The policy to start from does not fit this agent: {'; '.join(found):.600}.")
