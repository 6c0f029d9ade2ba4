"""Acting as a pure function of one pytree. Collection, evaluation and export all run this."""

import dataclasses
import uuid
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bellmax.compute import trees
from bellmax.compute.keys import split
from bellmax.compute.precision import in_32_bits
from bellmax.data.experience import Sample
from bellmax.data.fields import filled_fields
from bellmax.data.joins import path_of, repeated
from bellmax.data.naming import stored_as
from bellmax.errors import BellmaxError
from bellmax.maths.chains import Scores, distribution_of
from bellmax.maths.distributions import Choices, marginals
from bellmax.models.critics import Critic
from bellmax.models.heads import Draw, Legal, Model, StochasticModel
from bellmax.networks.entities import Features
from bellmax.networks.preprocessor import Preprocessor
from bellmax.networks.trunk import Trunk
from bellmax.settings.tables import to_table


@stored_as("epsilon", "scale", "longest_hold")
class Exploration(NamedTuple):
    epsilon: Float[Array, ""] | None = None
    """The probability of a uniformly random legal action in place of the model's."""
    scale: Float[Array, ""] | None = None
    """The standard deviation of a deterministic model's noise, or the temperature of a softmax over action values."""
    longest_hold: Float[Array, ""] | None = None
    """Collectors reuse their random numbers for up to this many steps, which correlates any kind of noise in time."""


@stored_as("history", "carry", "noise")
class PolicyState(NamedTuple):
    """What acting remembers within an episode. Its content does not matter on a `first` row."""

    history: Any
    carry: dict[str, Any]
    noise: Float[Array | np.ndarray, "B C"] | None


@stored_as("action", "sample", "log_prob", "extras")
class Decision(NamedTuple):
    action: Any
    sample: Sample
    log_prob: Float[Array, " B"] | None
    extras: dict[str, Array] | None
    """The fields that the policy produces."""


@stored_as("model", "exploration", "critic_trunks", "reward_unit", "reward_scale", "critic", preprocessor="observation")
class PolicyFunction(eqx.Module):
    """Everything that acts: the preprocessor, the model, and how it explores."""

    preprocessor: Preprocessor
    model: Model
    exploration: Exploration | None = None
    """How the policy explores. None acts greedily."""
    critic_trunks: tuple[Trunk, ...] = ()
    """The critics' trunks. Their recurrent state is tracked during collection, so learning can start from any row."""
    reward_unit: Float[Array, ""] | None = None
    """If rewards were normalized, the environment's reward that learning saw as 1. It is 0 where that is not known."""
    reward_scale: Float[Array, ""] | None = None
    """What rewards were multiplied by for learning, where that is known."""
    critic: Critic | None = None
    """The critic that gives the value of a state. Acting does not use it."""
    is_sampled: bool = eqx.field(static=True, default=False)
    """Whether sampling is part of the policy itself, and so of its export, rather than a way to explore."""
    seat: str | None = eqx.field(static=True, default=None)
    """The seat chosen with `Policy.seat`. The task's input always has this label, whatever a step says."""
    code_version: uuid.UUID | None = eqx.field(static=True, default=None)
    """A policy with a user's code gets a new version from each learner and each load. Policies share compiled programs
    only if their versions are equal, since that code, or a global that it reads, may have changed."""
    rule: Any = eqx.field(static=True, default=None)
    """The user's rule, if the policy's action is a correction to that rule's. `Task.with_rule` sets it."""

    def greedy(self) -> "PolicyFunction":
        return dataclasses.replace(self, exploration=None, critic_trunks=(), is_sampled=False)

    def without_critic(self) -> "PolicyFunction":
        return dataclasses.replace(self, critic=None)

    def sampled(self) -> "PolicyFunction":
        self.stochastic_model("sample from")
        return dataclasses.replace(self.greedy(), exploration=Exploration(), is_sampled=True)

    def stochastic_model(self, purpose: str) -> StochasticModel:
        if not isinstance(self.model, StochasticModel):
            raise BellmaxError(
                f"This policy has no distribution to {purpose}. Those of PPO, REINFORCE, SAC, BC, CQL and IQL have one."
            )
        return self.model

    def description(self) -> dict[str, Any]:
        """Returns the configuration that, together with the spec, is needed to interpret the weights."""
        options = {name: getattr(self.model, name) for name in self.model.option_names}
        return {
            "network": to_table(self.model.network),
            "model": {"kind": self.model.kind, **options},
            "rules": to_table(self.model.spec.rules),
            "normalizers": to_table(self.preprocessor.normalizers),
        }

    @in_32_bits
    def blank_state(self, count: int) -> PolicyState:
        trunks = (self.model.trunk, *self.critic_trunks)
        shapes = {trunk.name: jax.eval_shape(trunk.initial_carry) if trunk.cell else () for trunk in trunks}
        carry = jax.tree.map(lambda leaf: np.zeros((count, *leaf.shape), leaf.dtype), shapes)
        noisy = self.exploration is not None and self.model.has_lasting_noise
        noise = np.zeros((count, self.model.spec.layout.amounts), np.float32) if noisy else None
        return PolicyState(self.preprocessor.blank_history(count), carry, noise)

    @in_32_bits
    def __call__(
        self, observation: Any, legal: Legal, first: Bool[Array, " B"], state: PolicyState, key: PRNGKeyArray | None
    ) -> tuple[Decision, PolicyState]:
        features, state = self.perceive(observation, first, state)
        draw, chosen, is_uniform = self.choose(features, legal, state.noise, key)
        action = self.model.spec.layout.decode(chosen, jnp)
        declared = self.model.spec.fields_of("policy")
        names = {field.name for field in declared}
        if self.exploration is not None and names != set(draw.fields or ()):
            raise BellmaxError(
                f"The model's explore gives the fields {sorted(draw.fields or ())}, and the agent's step_fields "
                f"declare {sorted(names)}. They must be the same."
            )
        given = filled_fields(declared, first.shape, draw.fields or {}, jnp)
        # What the model recorded describes its own action, and not a random one that took its place.
        extras = trees.where(jnp.asarray(is_uniform), filled_fields(declared, first.shape), given) or None
        return Decision(action, draw.sample, draw.log_prob, extras), state._replace(noise=draw.noise)

    @in_32_bits
    def perceive(self, observation: Any, first: Bool[Array, " B"], state: PolicyState) -> tuple[Features, PolicyState]:
        """Returns the features that the model decides on, and the state after this observation."""
        inputs, history = self.inputs(observation, first, state)
        features = {}
        carry = {}
        for trunk in (self.model.trunk, *self.critic_trunks):
            features[trunk.name], carry[trunk.name] = trunk.unroll(inputs, first[None], state.carry[trunk.name])
        noise = None if state.noise is None else jnp.where(first[:, None], 0, state.noise)
        return trees.rows(features["policy"], 0), PolicyState(history, carry, noise)

    def inputs(self, observation: Any, first: Bool[Array, " B"], state: PolicyState) -> tuple[Any, Any]:
        """Returns what a trunk takes, as a sequence of one step, and the history of frames after this observation."""
        spec = self.model.spec
        if self.seat is not None and self.seat in spec.rules.task_labels:
            field = spec.task.input_class.field
            fixed = repeated((spec.rules.task_labels.index(self.seat), *field.default[1:]), first)
            observation = spec.joins(observation, jnp, first) | {path_of(field): fixed}
        return self.preprocessor(trees.rows(observation, None), first[None], state.history)

    def choose(
        self, features: Features, legal: Legal, noise: Any, key: PRNGKeyArray | None
    ) -> tuple[Draw, Sample, Any]:
        """Returns what the model drew, the scaled action to take, and whether that is a uniformly random one."""
        if self.exploration is None or key is None:
            draw = Draw(self.model.greedy(features, legal))
            return draw, self.model.squash(draw.sample), False
        epsilon, scale, _ = self.exploration
        keys = split(key)
        draw = self.model.explore(features, legal, scale, noise, keys[0])
        chosen = self.model.squash(draw.sample)
        if epsilon is None:
            return draw, chosen, False
        chosen, is_uniform = self.sometimes_uniform(chosen, features, legal, epsilon, keys[1])
        return draw._replace(sample=chosen, log_prob=None), chosen, is_uniform

    def sometimes_uniform(
        self, sample: Sample, features: Features, legal: Legal, epsilon: Any, key: PRNGKeyArray
    ) -> tuple[Sample, Bool[Array, " B"]]:
        """Replaces each action by a uniformly random legal one with probability `epsilon`, and says where it did."""
        count = len(sample.discrete)
        keys = split(key, 3)
        uniform = Sample(
            self._uniform(features, legal).sample(keys[0]),
            jax.random.uniform(keys[1], sample.continuous.shape, minval=-1, maxval=1),
        )
        is_uniform = jax.random.uniform(keys[2], (count,)) < epsilon
        return trees.where(is_uniform, uniform, sample), is_uniform

    def probabilities(self, features: Features, legal: Legal) -> Float[Array, "B D K"]:
        """Returns the probability of each discrete action, exploration included."""
        if self.exploration is None:
            widest = max(self.model.spec.options.among(features.rows).sizes)
            return jax.nn.one_hot(self.model.greedy(features, legal).discrete, widest)
        epsilon, scale, _ = self.exploration
        own = self.model.probabilities(features, legal, scale)
        return own if epsilon is None else (1 - epsilon) * own + epsilon * marginals(self._uniform(features, legal))

    def _uniform(self, features: Features, legal: Legal) -> Choices:
        options = self.model.spec.options.among(features.rows)
        return distribution_of(Scores(options, jnp.zeros((len(features.pooled), 1, sum(options.sizes)))), legal)
