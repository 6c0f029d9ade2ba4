"""Conservative Q-learning (Kumar et al. 2020), on top of SAC."""

import math
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from bellmax.agents.base import ONLINE_SETTINGS
from bellmax.agents.batches import Batch
from bellmax.agents.sac import SAC
from bellmax.compute.keys import branch, split
from bellmax.data.specs import EnvSpec
from bellmax.models.critics import ActionCritic, CriticOutputs
from bellmax.models.heads import StochasticModel
from bellmax.settings import NonNegative
from bellmax.settings.schema import at_most


class CQL(SAC, without=ONLINE_SETTINGS):
    """Conservative Q-learning from logged data: any action space.

    Adds penalty * (log sum over a of exp Q(s, a) - Q(s, logged a)) to SAC's critic loss, so that actions
    which the data never tried are not overrated. Its targets hold no entropy.
    """

    penalty: NonNegative | None = None
    """The weight of the conservative term, in units of reward. A larger one stays closer to the data. None is a weight
    that suits normalized rewards."""
    action_samples: Annotated[int, at_most(65_536)] = 4
    """The number of continuous actions drawn uniformly, and again from the policy, to estimate the conservative term.
    Discrete actions are summed exactly."""

    offline = True
    entropy_in_targets = False

    def objection(self, spec: EnvSpec) -> str | None:
        return "Its penalty sums over choices that are independent of each other" if spec.options.parents else None

    def counts_on_reward_units(self) -> bool:
        return super().counts_on_reward_units() or self.penalty is not None

    def derived_defaults(self) -> dict[str, Any]:
        return super().derived_defaults() | {"penalty": 0.05 if self.normalizes_rewards else 1.0}

    def critic_loss(
        self, critic: ActionCritic, actor: StochasticModel, batch: Batch, later: Array, key: PRNGKeyArray
    ) -> tuple[Array, CriticOutputs]:
        assert self.penalty is not None
        loss, outputs = critic.loss(batch, later)
        actions, log_density = self._proposals(actor, batch, key)
        features = jax.tree.map(lambda part: jnp.broadcast_to(part, (len(actions), *part.shape)), outputs.features)
        overall = jax.nn.logsumexp(critic.soft_maximum(features, actions, batch.legal) - log_density, axis=1)
        return loss + self.penalty * batch.mean((overall - outputs.values).mean(0)), outputs

    def _proposals(
        self, actor: StochasticModel, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Float[Array, "S L N C"], Float[Array, "S L N"]]:
        """Returns continuous actions for importance sampling, and the log of their density times their number."""
        layout = actor.spec.layout
        count = self.action_samples
        keys = split(key)
        if not layout.amounts:
            return batch.action.continuous[None], jnp.zeros((1, *batch.valid.shape))
        normal = actor(batch.inputs, batch.legal).continuous
        latent = jax.vmap(normal.sample)(branch(keys[0], np.arange(count)))
        own = normal.scaled().log_prob(latent)
        uniform = jax.random.uniform(keys[1], latent.shape, minval=-1, maxval=1)
        log_density = jnp.concatenate([own, jnp.full(own.shape, -layout.amounts * math.log(2))])
        return jnp.concatenate([normal.squash(latent), uniform]), log_density + math.log(2 * count)
