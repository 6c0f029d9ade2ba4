"""Starting a learner from a saved policy's weights."""

from typing import Any

import jax

from bellmax import backend
from bellmax.agents.base import Trainable
from bellmax.errors import BellmaxError
from bellmax.policies.behaviour import Behaviour
from bellmax.policies.models import Model
from bellmax.runtime.learning import LearnerState, Learning
from bellmax.settings import differences


def adopted(learning: Learning, state: LearnerState, source: Behaviour) -> LearnerState:
    own = learning.behaviour(state, exploring=False)
    source.model.spec.require_same(own.model.spec, "the policy to start from", "The environment")
    if found := differences(source.description(), own.description()):
        raise BellmaxError(f"The policy to start from does not fit this agent: {'; '.join(found)}.")
    loaded = backend.fill(own, backend.named_arrays(Behaviour(source.senses, source.model)))

    def adopt(node: Any) -> Any:
        """Replaces the model wherever it stands, as a target network too."""
        if isinstance(node, Trainable):
            return learning.agent.trainable(adopt(node.model))
        if isinstance(node, Model):
            return loaded.model
        parts, structure = jax.tree.flatten(node, is_leaf=lambda part: part is not node)
        if jax.tree_util.treedef_is_leaf(structure):
            return node
        return jax.tree.unflatten(structure, map(adopt, parts))

    return state._replace(agent=adopt(state.agent), intake=state.intake._replace(senses=loaded.senses))
