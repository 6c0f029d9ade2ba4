"""Proximal policy optimization (Schulman et al. 2017)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bellmax.agents.base import BatchedAgent, Collection, Metrics, OnPolicyAgent, stochastic_settings
from bellmax.agents.batches import Trajectories
from bellmax.agents.critics import StateCritic
from bellmax.agents.optimizers import Trainable
from bellmax.compute import trees
from bellmax.compute.devices import spread
from bellmax.compute.keys import split
from bellmax.data.naming import stored_as
from bellmax.data.specs import EnvSpec
from bellmax.maths import returns
from bellmax.maths.returns import masked_mean
from bellmax.maths.schedules import Clock, Schedule
from bellmax.networks.trunk import Trunk
from bellmax.policies.models import Model, StochasticModel
from bellmax.settings import NonNegative, Positive, Share
from bellmax.settings.limits import Repeats, Rows


@stored_as("actor", "critic")
class Networks(NamedTuple):
    actor: StochasticModel
    critic: StateCritic


@stored_as("networks", "kl_weight")
class State(NamedTuple):
    networks: Trainable[Networks]
    kl_weight: Float[Array, ""]


class Estimates(NamedTuple):
    value: Float[Array, "T B"]
    advantage: Float[Array, "T B"]


class PPO(OnPolicyAgent, BatchedAgent):
    """Proximal policy optimization: any action space.

    Maximizes min(ratio * A, clip(ratio, 1 - clip, 1 + clip) * A) - kl_weight * KL(old, new).
    """

    learning_rate: NonNegative | Schedule = Schedule(start=5e-4)
    max_grad_norm: Positive | None = 0.5
    rollout_steps: Rows = 256
    """Steps in each environment between rounds of learning."""
    epochs: Repeats = 10
    """Passes over each rollout."""
    gae_lambda: Share = 0.95
    """From 0, one-step advantages, to 1, whole returns."""
    clip: Positive | Schedule | None = 0.2
    """How far the ratio of new to old probability is worth moving."""
    value_clip: Positive | None = None
    """How far a value is worth moving in one round."""
    value_weight: NonNegative = 0.5
    """The weight of the squared value error in the loss."""
    entropy_weight: NonNegative | Schedule = 0.0
    """The weight of the entropy bonus."""
    initial_kl_weight: NonNegative = 0.0
    """The first weight of the KL penalty, which then adapts toward `kl_target`; 0 turns it off."""
    kl_target: Positive = 0.01
    """The KL divergence of one round that the penalty aims for."""
    max_kl: Positive | None = None
    """Ends a round once a batch's KL divergence passes this."""
    normalize_advantages: bool = True
    """To mean 0 and deviation 1 in each batch."""
    squash: bool = False
    """Brings bounded amounts into range with a tanh, rather than by clipping."""
    state_dependent_std: bool = False
    """Lets the network choose each amount's deviation."""
    initial_log_std: float = -0.7
    """Of amounts, in units of half their range."""

    default_batch_sizes = (128, 256)

    def collection(self, num_envs: int) -> Collection:
        return Collection(length=self.rollout_steps)

    def init(self, spec: EnvSpec, key: PRNGKeyArray) -> State:
        keys = split(key)
        actor = StochasticModel(
            self.network,
            spec,
            keys[0],
            squashed=self.squash,
            state_dependent_std=self.state_dependent_std,
            initial_log_std=self.initial_log_std,
        )
        critic = StateCritic(self.network, spec, keys[1])
        return State(self.trainable(Networks(actor, critic)), jnp.float32(self.initial_kl_weight))

    def settings_behind(self, model: Model) -> dict[str, Any]:
        return stochastic_settings(model)

    def model(self, state: State) -> StochasticModel:
        return state.networks.model.actor

    def critic_trunks(self, state: State) -> tuple[Trunk, ...]:
        return (state.networks.model.critic.trunk,)

    def update(
        self, state: State, trajectories: Trajectories, clock: Clock, key: PRNGKeyArray
    ) -> tuple[State, Metrics]:
        values = state.networks.model.critic(trajectories.inputs)
        estimates = Estimates(values[:-1], returns.advantages(trajectories.transitions, values, self.gae_lambda))
        sequences = trajectories.cut(self.batch_shape.length, estimates)
        order = self._shuffle(sequences[1].value.shape[1], key)

        def learn(networks: Trainable[Networks], index: Int[Array, " N"]) -> tuple[Trainable[Networks], Metrics]:
            batch, estimates = spread(trees.rows(sequences, (slice(None), index)), axis=1)
            valid = batch.transitions.valid & (index >= 0)
            networks, metrics, norm = self.descend_and_measure(
                networks, lambda new: self.loss(new, state, batch, estimates, valid, clock), clock
            )
            return networks, metrics | {"gradient_norm": norm}

        networks, history, done, kept = self._until_too_far(learn, state.networks, order)
        metrics = {name: masked_mean(values, done) for name, values in history.items()}
        metrics |= returns.value_metrics(*estimates, trajectories.transitions.valid)
        kl_weight = state.kl_weight
        if self.initial_kl_weight:
            last_epoch = done & (jnp.arange(len(done)) >= done.sum() - len(done) // self.epochs)
            kl = masked_mean(history["kl"], last_epoch)
            factor = jnp.where(kl > 1.5 * self.kl_target, 2, jnp.where(kl < self.kl_target / 1.5, 0.5, 1))
            kl_weight = metrics["kl_weight"] = jnp.clip(kl_weight * factor, 1e-4, 1e4)
        return State(networks, kl_weight), metrics | {"updates": kept.sum()}

    def loss(
        self, networks: Networks, old: State, batch: Trajectories, estimates: Estimates, valid: Array, clock: Clock
    ) -> tuple[Array, Metrics]:
        distribution = networks.actor(batch.inputs, batch.legal)
        advantage = estimates.advantage
        if self.normalize_advantages:
            advantage = advantage - masked_mean(advantage, valid)
            advantage = advantage / (jnp.sqrt(masked_mean(advantage**2, valid)) + 1e-8)
        log_ratio = jnp.where(valid, distribution.log_prob(batch.sample) - batch.log_prob, 0)
        ratio = clipped = jnp.exp(jnp.minimum(log_ratio, 20))
        if self.clip is not None:
            clipped = jnp.clip(ratio, 1 - clock.read(self.clip), 1 + clock.read(self.clip))

        value = networks.critic(batch.inputs)
        target = estimates.value + estimates.advantage
        value_error = (value - target) ** 2
        if self.value_clip:
            near = estimates.value + jnp.clip(value - estimates.value, -self.value_clip, self.value_clip)
            value_error = jnp.maximum(value_error, (near - target) ** 2)

        # The penalty needs the exact divergence. Otherwise an unbiased estimate saves a forward pass.
        if self.initial_kl_weight:
            kl = self.model(old)(batch.inputs, batch.legal).kl(distribution)
        else:
            kl = ratio - 1 - log_ratio
        terms = {
            "policy_loss": -jnp.minimum(ratio * advantage, clipped * advantage),
            "value_loss": value_error,
            "entropy": distribution.entropy(),
            "kl": kl,
            "clip_share": (ratio != clipped).astype(jnp.float32),
        }
        metrics = {name: masked_mean(term, valid) for name, term in terms.items()}
        loss = metrics["policy_loss"] + self.value_weight * metrics["value_loss"]
        if self.entropy_weight:
            loss -= clock.read(self.entropy_weight) * metrics["entropy"]
        if self.initial_kl_weight:
            loss += old.kl_weight * metrics["kl"]
        return loss, metrics

    def _shuffle(self, count: int, key: PRNGKeyArray) -> Int[Array, "updates N"]:
        """Each epoch holds each sequence once, in batches of even size that are filled up with -1."""
        batches = -(-count // self.batch_shape.sequences)
        size = -(-count // batches)
        # Sorting plain numbers is several times quicker than argsort, so each index rides in the low bits of its key.
        low_bits = np.uint32(2 ** count.bit_length() - 1)
        keys = jax.random.bits(key, (self.epochs, count), jnp.uint32) & ~low_bits | jnp.arange(count, dtype=jnp.uint32)
        order = (jnp.sort(keys, stable=False) & low_bits).astype(jnp.int32)
        order = jnp.pad(order, ((0, 0), (0, batches * size - count)), constant_values=-1)
        return order.reshape(self.epochs, size, batches).swapaxes(1, 2).reshape(-1, size)

    def _until_too_far(
        self, learn: Any, networks: Trainable[Networks], order: Array
    ) -> tuple[Any, Metrics, Array, Array]:
        """Learns from each batch in turn. Returns the networks, each batch's metrics, and which were tried and kept."""
        if self.max_kl is None:
            every = jnp.ones(len(order), bool)
            return *jax.lax.scan(learn, networks, order), every, every
        blank = trees.zeros_like(jax.eval_shape(learn, networks, order[0])[1])

        def step(carry: tuple[Any, Array], index: Array) -> tuple[Any, Any]:
            networks, going = carry
            learned, metrics = jax.lax.cond(going, learn, lambda networks, _: (networks, blank), networks, index)
            near = going & (metrics["kl"] <= self.max_kl)
            return (trees.where(near, learned, networks), near), (metrics, going, near)

        (networks, _), (history, done, kept) = jax.lax.scan(step, (networks, jnp.bool(True)), order)
        return networks, history, done, kept
