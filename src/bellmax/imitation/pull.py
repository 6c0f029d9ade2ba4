"""Holds an agent that learns from replay near the imitation of the rule, until its own values can be trusted."""

from typing import Any

from jaxtyping import Array

from bellmax.agents.batches import Batch
from bellmax.compute.keys import as_key, branch, seed_key
from bellmax.imitation.cloning import imitation_loss
from bellmax.learning.wrappers import Learned, Stage, Step, UpdateWrapper, with_further_step
from bellmax.models.heads import Model
from bellmax.settings import Positive, Share


class Pull(UpdateWrapper):
    """Follows each update with a step toward the actions of the first policy, as Hester et al. (2018) do.

    That policy is the wrapper's state.
    """

    weight: Positive
    """The weight of the imitation loss at the start, in units of normalized reward."""
    fading: Share
    """The share of the run over which that weight falls to 0."""

    name = "pull"

    def init(self, model: Model, agent_state: Any) -> Model:
        return model

    def update(self, inner: Step, stage: Stage, before: Learned, experience: Batch) -> Learned:
        after, teacher, batch = inner(before, experience), before.wrappers[self.name], experience
        weight = self.weight * (1 - stage.clock.updates / (self.fading * stage.planned))

        def loss(model: Model) -> tuple[Array, None]:
            label = teacher.squash(teacher.greedy(teacher.trunk.features(batch.inputs), batch.legal))
            key = branch(as_key(seed_key(0, self.name)), stage.clock.updates)
            errors = imitation_loss(model, model.trunk.features(batch.inputs), batch.legal, label, key)
            return weight * batch.mean(errors), None

        return after._replace(agent=with_further_step(stage, after.agent, loss, weight > 0))
