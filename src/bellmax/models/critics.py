"""Networks that estimate the values of states and actions."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bellmax.compute.keys import branch, split
from bellmax.data.experience import Tree
from bellmax.data.naming import stored_as
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.maths import returns
from bellmax.maths.chains import Chain, Scores
from bellmax.maths.continuous import applied
from bellmax.maths.distributions import Categorical, Choices, by_choice, masked_scores, pick
from bellmax.maths.returns import masked_mean
from bellmax.models.heads import Legal, Model
from bellmax.networks import transfer
from bellmax.networks.config import Network
from bellmax.networks.entities import Features
from bellmax.networks.layers import Head
from bellmax.networks.rules import ModelSpec, has_image, with_rules
from bellmax.networks.scorer import Scorers, scored, scorers_for
from bellmax.networks.trunk import Inputs, Trunk
from bellmax.settings import Count, checked
from bellmax.settings.schema import Copies

Batch = Any
"""The agents' `Batch`, which is defined in a layer that this one cannot import."""


@stored_as("trunk", "head")
class StateCritic(eqx.Module):
    """Estimates the value of a state. `name` distinguishes its recurrent state from that of other critics."""

    trunk: Trunk
    head: Head

    def __init__(self, network: Network, spec: EnvSpec, key: PRNGKeyArray, *, name: str = "critic") -> None:
        keys = split(key)
        self.trunk = Trunk(name, network, spec, keys[0])
        self.head = Head(network, self.trunk.size, 1, keys[1])

    def __call__(self, inputs: Inputs) -> Float[Array, "L B"]:
        return self.head(self.trunk(inputs))[..., 0]


@stored_as("head")
class SharedCritic(eqx.Module):
    """Estimates the value of a state from the actor's features."""

    head: Head


def critic_beside(actor: Model, share_encoder: bool | None, key: PRNGKeyArray) -> StateCritic | SharedCritic:
    """Builds an actor's critic. By default it shares an encoder of images or sets, which is most of the work."""
    if share_encoder is None:
        share_encoder = has_image(actor.spec, actor.network) or bool(actor.spec.sets)
    if share_encoder:
        return SharedCritic(Head(actor.network, actor.trunk.size, 1, split(key)[1]))
    return StateCritic(actor.network, actor.spec, key)


def state_values(critic: StateCritic | SharedCritic, inputs: Inputs, of_actor: Features) -> Float[Array, "L B"]:
    return critic.head(of_actor.pooled)[..., 0] if isinstance(critic, SharedCritic) else critic(inputs)


def sharing(actor: Tree, critic: "ActionCritic", share_encoder: bool) -> Tree:
    """Returns the actor with the critic's encoder, which then learns from values alone (Yarats et al. 2021)."""
    return transfer.with_encoder(actor, critic.trunk.encoder) if share_encoder else actor


@stored_as("trunk", "heads", "scorers")
class ActionCritic(eqx.Module):
    """Several estimates of Q on one trunk. The action enters after the memory, so one unroll scores many.

    Continuous actions are inputs. Discrete ones are outputs: Q = V + an advantage for each, so expectations are exact.
    """

    spec: ModelSpec = eqx.field(static=True)
    trunk: Trunk
    heads: list[Head]
    scorers: list[Scorers]
    atoms: int = eqx.field(static=True)
    """The number of outputs that each head has for V. A single output is V itself. Several are the logits of a
    histogram over the possible returns, and V is its mean."""

    def __init__(
        self,
        network: Network,
        spec: EnvSpec,
        key: PRNGKeyArray,
        *,
        count: int = 2,
        name: str = "critic",
        atoms: int = 1,
    ) -> None:
        self.atoms = atoms
        keys = split(key, count + 1)
        layout = spec.layout
        self.spec = with_rules(spec, network)
        self.trunk = Trunk(name, network, self.spec, keys[0])
        inputs = self.trunk.size + layout.amounts
        self.heads = [Head(network, inputs, atoms + self.spec.outputs.size, own, 0.1) for own in keys[1:]]
        self.scorers = [scorers_for(network, layout.options, inputs, 1, 0.1, branch(own, 2)) for own in keys[1:]]

    def __call__(
        self,
        features: Features | Float[Array, "... size"],
        amounts: Float[Array, "... C"],
        choices: Int[Array, "... D"] | Choices | None = None,
    ) -> Float[Array, "count ..."]:
        """Returns each head's value of the action, or its expected value under a distribution of discrete actions."""
        value_outputs, advantages = self._value_outputs_and_advantages(features, amounts, choices)
        return self._value(value_outputs) + advantages

    def _value(self, outputs: Float[Array, "... atoms"]) -> Float[Array, "..."]:
        """Turns a head's outputs for V into V."""
        return outputs[..., 0] if self.atoms == 1 else returns.histogram_mean(outputs)

    def _value_outputs_and_advantages(
        self, features: Features | Array, amounts: Array, choices: Any
    ) -> tuple[Float[Array, "count ... atoms"], Float[Array, "count ..."]]:
        """Returns each head's outputs for V, and the summed advantages of the discrete choices."""

        def advantage(scores: Scores) -> Any:
            def table(index: Any) -> Float[Array, "... D K"]:
                return by_choice(scores.given(index)[..., 0, :], scores.options.sizes)

            if choices is None or not self.spec.layout.sizes:
                return jnp.zeros(scores.own.shape[:-2])
            if isinstance(choices, Categorical | Chain):
                return choices.mean(lambda picks, index: picks.expect(table(index)))
            return pick(table(choices), choices).sum(-1)

        outputs, scores = zip(*self._outputs(features, amounts), strict=True)
        return jnp.stack(outputs), jnp.stack(list(map(advantage, scores)))

    def soft_maximum(self, features: Features, amounts: Float[Array, "... C"], legal: Legal) -> Array:
        """Returns each head's log-sum-exp of Q over all legal discrete actions, whose choices must be independent."""

        def overall(scores: Scores) -> Array:
            return jax.nn.logsumexp(masked_scores(scores.own[..., 0, :], legal, scores.options.sizes), -1).sum(-1)

        return jnp.stack([self._value(own) + overall(scores) for own, scores in self._outputs(features, amounts)])

    def _outputs(self, features: Features | Array, amounts: Array) -> Iterator[tuple[Array, Scores]]:
        """Yields each head's outputs for V, and its advantages."""
        if not isinstance(features, Features):
            if any(part.among for part in self.spec.options.parts):
                raise BellmaxError("To value a choice among a set, pass a critic its trunk.features(inputs).")
            features = Features(features, {})
        if self.spec.rules.critic_amounts == "applied":
            amounts = applied(amounts, self.spec.layout)
        features = features._replace(pooled=jnp.concatenate([features.pooled, amounts], -1))
        for head, scorers in zip(self.heads, self.scorers, strict=True):
            outputs = head(features.pooled)
            own = self.spec.outputs.scores(outputs[..., None, self.atoms :])
            yield outputs[..., : self.atoms], scored(scorers, self.spec.options, features, own)

    def loss(self, batch: Batch, later: Float[Array, "L N"]) -> tuple[Array, "CriticOutputs"]:
        """Returns the heads' mean squared error against reward + discount * `later`.

        With several atoms, the histogram instead learns the target minus the advantages, by a cross-entropy
        (Farebrother et al. 2024). The squared error then trains only the advantages.
        """
        features = self.trunk.features(batch.inputs)
        action = batch.action
        value_outputs, advantages = self._value_outputs_and_advantages(features, action.continuous, action.discrete)
        values, target = self._value(value_outputs) + advantages, batch.reward + batch.discount * later
        errors = values - target
        loss = squared_error = batch.mean((errors**2).mean(0))
        if self.atoms > 1:
            fixed_values, fixed_advantages = jax.lax.stop_gradient((values - advantages, advantages))
            losses = returns.histogram_loss(value_outputs, target - fixed_advantages)
            loss = batch.mean((losses + (fixed_values + advantages - target) ** 2).mean(0))
        return loss, CriticOutputs(squared_error, jnp.abs(errors).mean(0), values, features)


Critic = StateCritic | SharedCritic | ActionCritic


def with_own_trunk(critic: SharedCritic, actor: Model) -> StateCritic:
    """Returns a critic that gives the same values without the actor."""
    shapes = jax.eval_shape(lambda: StateCritic(actor.network, actor.spec, jax.random.key(0)))
    whole: StateCritic = jax.tree.unflatten(jax.tree.structure(shapes), jax.tree.leaves((actor.trunk, critic.head)))
    return whole


def description_of(critic: Critic) -> dict[str, Any]:
    """Returns what a policy file says about its critic."""
    if isinstance(critic, ActionCritic):
        return {"kind": "action", "count": len(critic.heads), "atoms": critic.atoms}
    return {"kind": "shared" if isinstance(critic, SharedCritic) else "state"}


def described_critic(description: Mapping[str, Any], actor: Model, key: PRNGKeyArray) -> Critic:
    """Builds a critic with fresh weights from the result of `description_of`."""
    if description["kind"] == "action":
        count = checked(description["count"], Copies, "The number of its critics")
        atoms = checked(description["atoms"], Count, "The number of its critics' atoms")
        return ActionCritic(actor.network, actor.spec, key, count=count, atoms=atoms)
    return critic_beside(actor, {"shared": True, "state": False}[description["kind"]], key)


class CriticOutputs(NamedTuple):
    loss: Float[Array, ""]
    errors: Float[Array, "L N"]
    values: Float[Array, "count L N"]
    features: Features
    """The features of the batch's states, kept so that scoring the actor's actions needs no second unroll."""

    def metrics(self, batch: Batch) -> dict[str, Float[Array, ""]]:
        return {"value_loss": self.loss, "value": masked_mean(self.values.mean(0), batch.valid)}
