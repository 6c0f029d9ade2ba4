"""Networks that choose actions: by a distribution, or directly."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bellmax.compute.keys import split
from bellmax.data.experience import Sample
from bellmax.data.naming import stored_as
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.maths.chains import distribution_of
from bellmax.maths.continuous import scaled_limits
from bellmax.maths.distributions import ActionDistribution, Categorical, Normal, marginals, squash
from bellmax.networks.config import Network
from bellmax.networks.entities import Features
from bellmax.networks.layers import Head
from bellmax.networks.rules import ModelSpec, with_rules
from bellmax.networks.scorer import Scorers, scored, scorers_for
from bellmax.networks.trunk import Inputs, Trunk

Legal = Bool[Array, "... choices"] | None


class Draw(NamedTuple):
    """The action that a model drew while exploring."""

    sample: Sample
    log_prob: Float[Array, " B"] | None = None
    noise: Float[Array, "B C"] | None = None
    fields: dict[str, Array] | None = None
    """`[B, ...]`: values for the fields that the agent declares in `step_fields`."""


def only_choices(choices: Int[Array, "... D"]) -> Sample:
    return Sample(choices, jnp.zeros((*choices.shape[:-1], 0)))


@stored_as("trunk")
class Model(eqx.Module):
    """A trunk, and a rule that turns its features into an action.

    A model is built as `Model(network, spec, key, **options)`, and a policy file holds its kind and options.
    """

    kind: ClassVar[str]
    option_names: ClassVar[tuple[str, ...]]
    network: Network = eqx.field(static=True)
    spec: ModelSpec = eqx.field(static=True)
    trunk: Trunk

    @abc.abstractmethod
    def greedy(self, features: Features, legal: Legal) -> Sample: ...

    @abc.abstractmethod
    def explore(self, features: Features, legal: Legal, scale: Any, noise: Any, key: PRNGKeyArray) -> Draw: ...

    def probabilities(self, features: Features, legal: Legal, scale: Any) -> Float[Array, "... D K"]:
        """Returns the probability with which `explore` takes each option."""
        raise BellmaxError(f"A {type(self).__name__} does not give the probabilities of its actions.")

    def option_values(self, features: Features, legal: Legal) -> Float[Array, "... D K"]:
        """Returns the value of each option, in the units that the model learned in."""
        raise BellmaxError(
            "This policy holds no values of actions. Those of DQN, C51, LinUCB, LinearThompson and NeuralBandit do."
        )

    @property
    def has_option_values(self) -> bool:
        return type(self).option_values is not Model.option_values

    def squash(self, sample: Sample) -> Sample:
        return sample

    @property
    def has_lasting_noise(self) -> bool:
        return False


@stored_as("head", "scorers")
class NeuralModel(Model):
    """A model whose rule is a torso and a last layer."""

    head: Head
    scorers: Scorers

    def _build(
        self, network: Network, spec: EnvSpec, outputs: int, gain: float, key: PRNGKeyArray, per_option: int = 1
    ) -> None:
        keys = split(key, 3)
        self.network = network
        self.spec = with_rules(spec, network)
        self.trunk = Trunk("policy", network, self.spec, keys[0])
        self.head = Head(network, self.trunk.size, outputs, keys[1], gain)
        self.scorers = scorers_for(network, spec.options, self.trunk.size, per_option, gain, keys[2])


@stored_as("log_std")
class StochasticModel(NeuralModel):
    """A masked categorical distribution for each discrete action, and a normal one for each continuous action."""

    kind = "stochastic"
    option_names = ("squashed", "state_dependent_std")
    squashed: bool = eqx.field(static=True)
    state_dependent_std: bool = eqx.field(static=True)
    log_std: Float[Array, " C"]

    def __init__(
        self,
        network: Network,
        spec: EnvSpec,
        key: PRNGKeyArray,
        *,
        squashed: bool = False,
        state_dependent_std: bool = False,
        initial_log_std: float = 0.0,
    ) -> None:
        spec = with_rules(spec, network)
        layout = spec.layout
        # A small last layer starts the policy near uniform, whatever the observations.
        self._build(network, spec, spec.outputs.size + layout.amounts * (1 + state_dependent_std), 0.01, key)
        self.squashed = squashed
        self.state_dependent_std = state_dependent_std
        self.log_std = jnp.full(layout.amounts, initial_log_std, jnp.float32)

    def __call__(self, inputs: Inputs, legal: Legal) -> ActionDistribution:
        return self.distribution(self.trunk.features(inputs), legal)

    def distribution(self, features: Features, legal: Legal) -> ActionDistribution:
        layout = self.spec.layout
        outputs = self.head(features.pooled)
        own = self.spec.outputs.size
        logits, mean, spread = jnp.split(outputs, [own, own + layout.amounts], -1)
        log_std = jnp.clip(self.log_std + spread, -10, 2) if self.state_dependent_std else self.log_std
        log_std = jnp.broadcast_to(log_std, mean.shape) if layout.amounts else mean  # ONNX cannot broadcast nothing.
        normal = Normal(mean, log_std, layout.bounded & self.squashed, layout.scaling[1])
        scores = scored(self.scorers, layout.options, features, self.spec.outputs.scores(logits[..., None, :]))
        return ActionDistribution(distribution_of(scores, legal), normal)

    def greedy(self, features: Features, legal: Legal) -> Sample:
        distribution, quantities = self.distribution(features, legal), self.spec.outputs.quantities
        mode = distribution.mode()
        if not quantities.any() or not isinstance(distribution.discrete, Categorical):
            return mode
        typical = distribution.discrete.typical(reach=np.array(self.spec.layout.sizes, np.int32) // 10)
        return mode._replace(discrete=jnp.where(quantities, typical, mode.discrete))

    def explore(self, features: Features, legal: Legal, scale: Any, noise: Any, key: PRNGKeyArray) -> Draw:
        distribution = self.distribution(features, legal)
        sample = distribution.sample(key)
        return Draw(sample, distribution.log_prob(sample))

    def probabilities(self, features: Features, legal: Legal, scale: Any) -> Float[Array, "... D K"]:
        return marginals(self.distribution(features, legal).discrete)

    def squash(self, sample: Sample) -> Sample:
        return Sample(sample.discrete, squash(sample.continuous, self.spec.layout.bounded & self.squashed))


class DeterministicModel(NeuralModel):
    """Gives continuous actions directly. It explores with noise that keeps `persistence` of itself each step: 0 is
    Gaussian noise, and more is an Ornstein-Uhlenbeck process."""

    kind = "deterministic"
    option_names = ("persistence",)
    persistence: float = eqx.field(static=True)

    def __init__(self, network: Network, spec: EnvSpec, key: PRNGKeyArray, *, persistence: float = 0.0) -> None:
        self._build(network, spec, spec.layout.amounts, 0.01, key)
        self.persistence = persistence

    def __call__(self, inputs: Inputs) -> Float[Array, "L B C"]:
        return self.greedy(self.trunk.features(inputs), None).continuous

    def clip(self, amounts: Float[Array, "... C"]) -> Float[Array, "... C"]:
        return jnp.clip(amounts, *scaled_limits(self.spec.layout))

    def greedy(self, features: Features, legal: Legal) -> Sample:
        amounts = squash(self.head(features.pooled), self.spec.layout.bounded)
        return Sample(jnp.zeros((*amounts.shape[:-1], 0), np.int32), amounts)

    def explore(self, features: Features, legal: Legal, scale: Any, noise: Any, key: PRNGKeyArray) -> Draw:
        sample = self.greedy(features, legal)
        offset = scale * jax.random.normal(key, sample.continuous.shape)
        if self.has_lasting_noise:
            offset = noise = self.persistence * noise + offset
        return Draw(Sample(sample.discrete, sample.continuous + offset), noise=noise)

    @property
    def has_lasting_noise(self) -> bool:
        return self.persistence > 0
