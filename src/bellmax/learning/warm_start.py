"""Starting a learner from a saved policy's weights."""

import dataclasses
from collections.abc import Container
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from bellmax.agents.base import Agent
from bellmax.agents.optimizers import Trainable
from bellmax.compute.precision import in_32_bits
from bellmax.errors import BellmaxError
from bellmax.learning.setup import Setup
from bellmax.learning.updates import model_shapes, update_for
from bellmax.learning.updates.base import LearnerState, Update
from bellmax.learning.wrappers import WarmStart
from bellmax.models.critics import Critic
from bellmax.models.heads import Model
from bellmax.models.values import QModel
from bellmax.networks import transfer
from bellmax.networks.rules import ModelSpec, encoder_paths
from bellmax.policies.function import PolicyFunction
from bellmax.settings.resolution import with_defaults, with_stored
from bellmax.settings.tables import differences, to_table
from bellmax.storage.names import fill, named_arrays


def agent_from(source: PolicyFunction, agent: Agent) -> Agent:
    """Returns the agent with the policy's network and normalization, wherever the user gave nothing else."""
    spec = source.model.spec
    stored = agent.settings_behind(source.model)
    if _could_be_normalized(source, agent.pretrained_paths):
        stored["normalize_observations"] = source.preprocessor.scales_any
    if isinstance(source.model, QModel):  # Its outputs are in the units that it learned in.
        stored["normalize_rewards"] = source.reward_unit is not None
    agent = with_stored(agent, stored)
    if agent.objection(spec):
        return agent
    # A user's agent may derive its model's network from its own, so one that fits is left alone.
    if to_table(model_shapes(agent, spec).network) == to_table(source.model.network):
        return agent
    agent = with_defaults(agent, network=agent.network.completed_by(source.model.network))
    return with_stored(agent, {"network": to_table(source.model.network)})


def setup_from(source: PolicyFunction, setup: Setup) -> Setup:
    """Returns the setup with the policy's rules, on which its weights depend."""
    own = setup.spec.continuing(source.model.spec)
    source.model.spec.require_playable(own, "the policy to start from", "The environment")
    normalizers = source.preprocessor.normalizers
    if _could_be_normalized(source, setup.agent.pretrained_paths):
        settings = (source.preprocessor.scales_any, setup.agent.normalize_observations)
        _require_same(*({"normalize_observations": each} for each in settings))
    default = setup.spec.rules  # These two are rules of learning, and leave the policy as it is.
    rules = dataclasses.replace(
        source.model.spec.rules, critic_amounts=default.critic_amounts, module_mode=default.module_mode
    )
    spec = ModelSpec.ruled_by(rules, own.ordered_like(source.model.spec))
    normalization = dataclasses.replace(setup.normalization, observation=normalizers)
    setup = dataclasses.replace(setup, spec=spec, normalization=normalization)
    setup = setup.in_phase(None) if setup.agent.novelty_bonus is None else setup  # It has skills to lose.
    agent_state = update_for(setup).shapes(lambda state: state.agent)
    return dataclasses.replace(setup, warm_start=WarmStart.needed_by(agent_state))


def _could_be_normalized(source: PolicyFunction, pretrained: Container[str]) -> bool:
    """Whether `normalize_observations` had any effect on the policy. If not, the policy does not tell its value."""
    spec = source.model.spec
    arrays = zip(encoder_paths(spec), spec.observation.leaves, strict=True)
    has_floats = any(leaf.storage.kind == "f" for path, leaf in arrays if path not in pretrained)
    return has_floats or source.preprocessor.scales_any


@in_32_bits
def state_from(source: PolicyFunction, update: Update, state: LearnerState) -> LearnerState:
    own = update.greedy(state)
    _require_same(*({key: each.description()[key] for key in ("network", "model")} for each in (source, own)))
    bare = PolicyFunction(own.preprocessor, own.model)
    known = source.preprocessor
    if source.model.spec.is_logged != update.spec.is_logged:
        known = dataclasses.replace(known, row_counts=own.preprocessor.row_counts)
    loaded = fill(bare, named_arrays(PolicyFunction(known, source.model)))

    def adopt(node: Any) -> Any:
        """Replaces the acting model and its copies, such as a target network. Critics get its encoder."""
        if isinstance(node, Critic):
            return transfer.with_encoder(node, loaded.model.trunk.encoder)
        if isinstance(node, Trainable):
            return update.agent.trainable(adopt(node.model))
        if isinstance(node, Model):
            return loaded.model if eqx.tree_equal(node, own.model) else node
        parts, structure = jax.tree.flatten(node, is_leaf=lambda part: part is not node)
        if jax.tree_util.treedef_is_leaf(structure):
            return node
        return jax.tree.unflatten(structure, map(adopt, parts))

    statistics = dataclasses.replace(state.statistics, preprocessor=loaded.preprocessor)
    if source.reward_unit is not None and isinstance(source.model, QModel):
        statistics = statistics.with_reward_unit(update.agent, jnp.asarray(source.reward_unit))
    agent_state = adopt(state.agent)
    return state._replace(agent=agent_state, statistics=statistics, wrappers=update.fresh_wrappers(agent_state))


def _require_same(of_policy: dict[str, Any], of_agent: dict[str, Any]) -> None:
    if found := differences(of_policy, of_agent):
        raise BellmaxError(f"The policy to start from does not fit this agent: {'; '.join(found):.600}.")
