"""Rewards from a network, with the uncertainty of a linear regression on its last layer (Riquelme et al. 2018)."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from bellmax.data.naming import stored_as
from bellmax.data.specs import EnvSpec
from bellmax.maths.confidence import Estimates
from bellmax.models.heads import Draw, Legal, only_choices
from bellmax.models.values import QModel
from bellmax.networks.config import Network
from bellmax.networks.custom import output_shape, vector_spec
from bellmax.networks.entities import Features


@stored_as("whitener")
class NeuralLinearModel(QModel):
    """For one choice. It explores as `LinearModel` does, and there too the rows of a set share one regression."""

    kind = "neural linear"
    option_names = ("sampled",)
    sampled: bool = eqx.field(static=True)
    whitener: Float[Array, "arms F F"]
    """A square root W of the covariance W'W. No gradient trains it."""

    def __init__(self, network: Network, spec: EnvSpec, key: PRNGKeyArray, *, sampled: bool = False) -> None:
        super().__init__(network, spec, key, dueling=True)
        self.sampled = sampled
        size = network.set_width if self.scorers else output_shape(self.head.torso, vector_spec(self.trunk.size))[0]
        self.whitener = jnp.tile(jnp.eye(size + 1), (1 if self.scorers else spec.layout.choices, 1, 1))

    def last_layer(self, features: Features) -> Float[Array, "... rows F"]:
        """With a constant. There is a row for each thing of a set, or else one that serves all arms."""
        if self.scorers:
            (part,) = self.spec.options.parts
            layer = self.scorers[part.path].hidden(features, part)
        else:
            layer = self.head.torso(features.pooled.reshape(-1, self.trunk.size))
            layer = layer.reshape(*features.pooled.shape[:-1], 1, layer.shape[-1])
        # Of about unit length, so that the prior means the same at any width.
        return jnp.concatenate([layer / layer.shape[-1] ** 0.5, jnp.ones_like(layer[..., :1])], -1)

    def explore(self, features: Features, legal: Legal, scale: Any, noise: Any, key: PRNGKeyArray) -> Draw:
        return Draw(only_choices(self._estimates(features, legal, scale).best_draw(key)[..., None]))

    def probabilities(self, features: Features, legal: Legal, scale: Any) -> Float[Array, "... 1 arms"]:
        return self._estimates(features, legal, scale).probabilities()[..., None, :]

    def _estimates(self, features: Features, legal: Legal, scale: Any) -> Estimates:
        means = self.option_values(features, legal)[..., 0, :]
        white = jnp.einsum("kij,...rj->...rki", self.whitener, self.last_layer(features))
        estimates = Estimates(means, scale * jnp.linalg.norm(white, axis=-1).reshape(means.shape))
        return estimates if self.sampled else estimates.optimistic()
