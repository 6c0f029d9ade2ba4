"""Networks that judge states and actions."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bellmax.agents.batches import Batch
from bellmax.agents.optimizers import Weights
from bellmax.compute.keys import split
from bellmax.data.naming import stored_as
from bellmax.data.specs import EnvSpec
from bellmax.maths.amounts import applied
from bellmax.maths.distributions import Categorical, by_choice, masked_scores, pick
from bellmax.maths.returns import masked_mean
from bellmax.networks import transfer
from bellmax.networks.config import Network
from bellmax.networks.layers import Head
from bellmax.networks.rules import ModelSpec, with_rules
from bellmax.networks.trunk import Features, Inputs, Trunk
from bellmax.policies.models import Legal, Model


@stored_as("trunk", "head")
class StateCritic(eqx.Module):
    """The value of a state. `name` tells its memory from that of other critics."""

    trunk: Trunk | None
    """None where it is only a head `on` the actor's."""
    head: Head

    def __init__(
        self, network: Network, spec: EnvSpec, key: PRNGKeyArray, *, name: str = "critic", on: Trunk | None = None
    ) -> None:
        keys = split(key)
        trunk = on or Trunk(name, network, spec, keys[0])
        self.trunk = None if on else trunk
        self.head = Head(network, trunk.size, 1, keys[1])

    def __call__(self, inputs: Inputs, shared: Features | None = None) -> Float[Array, "L B"]:
        features = shared if self.trunk is None else self.trunk.features(inputs)
        assert features is not None
        return self.head(features.pooled)[..., 0]


def critic_beside(actor: Model, share_encoder: bool | None, key: PRNGKeyArray) -> StateCritic:
    """None shares where there is an image, whose encoder is most of the work."""
    has_image = any(encoding.encoder == "image" for encoding in actor.spec.rules.encodings)
    shares = has_image if share_encoder is None else share_encoder
    return StateCritic(actor.network, actor.spec, key, on=actor.trunk if shares else None)


def sharing(actor: Weights, critic: "ActionCritic", share_encoder: bool) -> Weights:
    """The actor with the critic's encoder, which then learns from values alone (Yarats et al. 2021)."""
    return transfer.with_encoder(actor, critic.trunk.encoder) if share_encoder else actor


@stored_as("trunk", "heads")
class ActionCritic(eqx.Module):
    """Several estimates of Q on one trunk. The action enters after the memory, so one unroll scores many.

    Amounts are inputs. Choices are outputs: Q = V + one advantage for each, whose expectation is exact.
    """

    spec: ModelSpec = eqx.field(static=True)
    trunk: Trunk
    heads: list[Head]

    def __init__(
        self, network: Network, spec: EnvSpec, key: PRNGKeyArray, *, count: int = 2, name: str = "critic"
    ) -> None:
        keys = split(key, count + 1)
        layout = spec.layout
        self.spec = with_rules(spec, network)
        self.trunk = Trunk(name, network, self.spec, keys[0])
        self.heads = [Head(network, self.trunk.size + layout.amounts, 1 + layout.choices, own, 0.1) for own in keys[1:]]

    def __call__(
        self,
        features: Features | Float[Array, "... size"],
        amounts: Float[Array, "... C"],
        choices: Int[Array, "... D"] | Categorical | None = None,
    ) -> Float[Array, "count ..."]:
        """Each head's value of the action; given a distribution of choices, its expected value."""
        outputs = self._outputs(features, amounts)
        if choices is None or not self.spec.layout.sizes:
            return outputs[..., 0]
        table = by_choice(outputs[..., 1:], self.spec.layout.sizes)
        advantage = choices.expect(table) if isinstance(choices, Categorical) else pick(table, choices).sum(-1)
        return outputs[..., 0] + advantage

    def soft_maximum(self, features: Features, amounts: Float[Array, "... C"], legal: Legal) -> Array:
        """Each head's logarithm of the sum of exp Q over all legal choices."""
        outputs = self._outputs(features, amounts)
        return outputs[..., 0] + jax.nn.logsumexp(
            masked_scores(outputs[..., 1:], legal, self.spec.layout.sizes), -1
        ).sum(-1)

    def _outputs(self, features: Features | Array, amounts: Array) -> Float[Array, "count ... 1+choices"]:
        pooled = features.pooled if isinstance(features, Features) else features
        if self.spec.rules.critic_amounts == "applied":
            amounts = applied(amounts, self.spec.layout)
        inputs = jnp.concatenate([pooled, amounts], -1)
        return jnp.stack([head(inputs) for head in self.heads])

    def loss(self, batch: Batch, later: Float[Array, "L N"]) -> tuple[Array, "CriticOutputs"]:
        """Each head's squared error against reward + discount * `later`."""
        features = self.trunk.features(batch.inputs)
        values = self(features, batch.action.continuous, batch.action.discrete)
        errors = values - (batch.reward + batch.discount * later)
        loss = batch.mean((errors**2).mean(0))
        return loss, CriticOutputs(loss, jnp.abs(errors).mean(0), values, features)


class CriticOutputs(NamedTuple):
    loss: Float[Array, ""]
    errors: Float[Array, "L N"]
    values: Float[Array, "count L N"]
    features: Features
    """Of the batch's states, so that scoring the actor's actions needs no second unroll."""

    def metrics(self, batch: Batch) -> dict[str, Float[Array, ""]]:
        return {"value_loss": self.loss, "value": masked_mean(self.values.mean(0), batch.valid)}
