"""Starting a learner from a saved policy's weights."""

from typing import Any

import jax

from bellmax.agents.base import Trainable
from bellmax.errors import BellmaxError
from bellmax.learning.updates import LearnerState, Learning
from bellmax.policies.function import PolicyFunction
from bellmax.policies.models import Model
from bellmax.settings.schema import differences
from bellmax.storage.names import fill, named_arrays


def adopted(learning: Learning, state: LearnerState, source: PolicyFunction) -> LearnerState:
    own = learning.behaviour(state, exploring=False)
    source.model.spec.require_same(own.model.spec, "the policy to start from", "The environment")
    if found := differences(source.description(), own.description()):
        raise BellmaxError(f"The policy to start from does not fit this agent: {'; '.join(found)}.")
    loaded = fill(own, named_arrays(PolicyFunction(source.preprocessor, source.model)))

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

    return state._replace(
        agent=adopt(state.agent), statistics=state.statistics._replace(preprocessor=loaded.preprocessor)
    )
