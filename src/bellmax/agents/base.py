"""An agent is frozen hyperparameters and pure functions. It sees no environment, buffer or loop."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import equinox as eqx
import jax
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from bellmax.agents.batches import Batch, BatchShape, Trajectories
from bellmax.agents.optimizers import Trainable, Weights, norm, optimizer_for
from bellmax.compute import trees
from bellmax.data.experience import Sample
from bellmax.data.fields import StepField
from bellmax.data.specs import EnvSpec
from bellmax.maths.distributions import ActionDistribution
from bellmax.maths.schedules import Clock, Schedule
from bellmax.models.heads import Model, StochasticModel
from bellmax.networks import transfer
from bellmax.networks.config import Network
from bellmax.networks.custom import in_training, with_state_of
from bellmax.networks.trunk import Trunk
from bellmax.policies.function import Exploration
from bellmax.settings import Count, Natural, NonNegative, Positive, Range, Settings, Share, checked
from bellmax.settings.schema import Period, Rows, Traced, at_most
from bellmax.settings.tables import to_table

Metrics = dict[str, Float[Array, ""]]

ONLINE_SETTINGS = ("warmup_steps", "updates_per_step", "rollout_steps", "novelty_bonus")
"""The settings of an off-policy agent that have no meaning for a dataset."""
OPTIMIZER_SETTINGS = ("learning_rate", "optimizer", "encoder_rates", "max_grad_norm")
RETURN_SETTINGS = ("gamma", "fit_gamma", "normalize_rewards")
"""The settings that have no meaning for an agent that ignores future rewards."""
OFF_POLICY_ROUND = 32
"""The transitions between rounds of updates: enough to pay for the call, too few for the policy to go stale."""
MAX_UPDATES_PER_STEP = 10_000
NO_BUDGET = 2**31 - 1
"""More steps than any round has. It fits in 32 bits, as compiled code needs."""

Lookahead = Annotated[int, at_most(4_096)]
Unrolled = Annotated[int, at_most(65_536, least=0)]
"""A number of steps through which a recurrent network is unrolled."""
Rate = Annotated[
    float,
    Range(f"a number above 0, up to {MAX_UPDATES_PER_STEP:,}", lambda value: 0 < value <= MAX_UPDATES_PER_STEP),
    Traced(as_fraction=True),
]
TargetRate = Annotated[Share, Traced(when=lambda rate: rate != 1)]


class Collection(NamedTuple):
    """The experience of one round: a `length` in each environment, or a number of whole `episodes`."""

    length: int | None = None
    episodes: int | None = None
    budget: int = NO_BUDGET
    """The number of real transitions after which collection stops early."""


class Agent(Settings, abc.ABC):
    network: Network = Network()
    learning_rate: NonNegative | Schedule = 3e-4
    optimizer: Literal["adam", "adamw", "rmsprop", "sgd"] | optax.GradientTransformation | Callable[..., Any] = "adam"
    """The optimizer. In Python it may also be an Optax optimizer, or a function from the learning rate to one."""
    encoder_rates: dict[str, NonNegative] = dataclasses.field(default_factory=dict, hash=False)
    """A factor on each encoder's learning rate, by observation key as in Network.encoders. 0 freezes that encoder."""
    max_grad_norm: Positive | None = None
    """Clips the gradient to this norm."""
    gamma: Share = 0.99
    """The discount factor for each step."""
    fit_gamma: Annotated[bool, Traced()] | None = None
    """Lowers gamma where short time limits end all episodes and rewards are dense. None is on unless gamma is given."""
    normalize_observations: bool = True
    """Normalizes observations by their running mean and standard deviation, which become part of the policy."""
    normalize_rewards: bool | None = False
    """Divides rewards by the running scale of the discounted return. None is on unless a setting is in reward units."""
    reward_clip: Positive | None = None
    """Clips rewards to this magnitude for learning."""
    reward_scale: Positive = 1.0
    """Multiplies rewards by this for learning. Reported returns stay in the environment's units."""
    novelty_bonus: NonNegative | None = None
    """The weight of a bonus for reaching new states. None is 1 where rewards are rare, and otherwise 0."""

    default_network: ClassVar[Network] = Network(hidden=(64, 64), activation="relu")
    default_num_envs: ClassVar[int] = 1
    weight_averaging: ClassVar[float] = 0.0
    step_fields: ClassVar[tuple[StepField, ...]] = ()
    """Declares the fields that its model's `explore` gives with each action, for `update` to read."""
    offline: ClassVar[bool] = False
    """Whether the agent learns only from experience that another policy collected."""
    needs_own_rollouts: ClassVar[bool] = False
    """Whether the agent needs its policy's raw sample and log-probability, rather than just the action."""
    listed_under: ClassVar[str] = ""
    """The words that come before its name in a list of the agents that fit."""

    @abc.abstractmethod
    def init(self, spec: EnvSpec, key: PRNGKeyArray) -> Any:
        """Returns the agent's initial state, which may be any pytree of arrays."""

    @abc.abstractmethod
    def model(self, state: Any) -> Model:
        """Returns the part of the state that acts."""

    @abc.abstractmethod
    def collection(self, num_envs: int) -> Collection: ...

    def critic_trunks(self, state: Any) -> tuple[Trunk, ...]:
        """Returns the critics' trunks whose recurrent state is stored with each step: by default, all that learn."""
        trunks = trees.nodes(Trunk, [trainable.model for trainable in trees.nodes(Trainable, state)])
        return tuple(trunk for trunk in trunks if trunk.cell and trunk.name != "policy")

    def exploration(self, clock: Clock) -> Exploration:
        return Exploration()

    def objection(self, spec: EnvSpec) -> str | None:
        """Returns the reason why this agent cannot be used with the environment, or None if it can."""
        return None

    def derived_defaults(self) -> dict[str, Any]:
        return {
            "network": self.network.completed_by(self.default_network),
            "fit_gamma": "gamma" not in self.given_names and self.gamma == Agent.gamma,
            "normalize_rewards": self.normalizes_rewards,
        }

    def __eq__(self, other: object) -> bool:
        """A setting that was left out may follow the task, so it differs from one given at its usual default."""
        return isinstance(other, Agent) and super().__eq__(other) and other.given_names == self.given_names

    __hash__ = Settings.__hash__

    @property
    def normalizes_rewards(self) -> bool:
        return not self.counts_on_reward_units() if self.normalize_rewards is None else self.normalize_rewards

    @property
    def needs_raw_features(self) -> bool:
        """Whether its model has no later layer that could undo a scaling or a projection of the inputs."""
        return False

    @property
    def default_capacity(self) -> int | None:
        """The replay capacity that the agent wants, or None for the usual default."""
        return None

    @property
    def pretrained_paths(self) -> set[str]:
        """The paths of the user's encoders that have a rate of their own. Their weights expect unnormalized inputs."""
        return self.encoder_rates.keys() & self.network.encoders.keys()

    def counts_on_reward_units(self) -> bool:
        """Whether some setting would lose its meaning if rewards were normalized."""
        return self.reward_scale != 1

    def settings_behind(self, model: Model) -> dict[str, Any]:
        """Returns the values of this agent's settings, other than the network, that would build such a model."""
        return {}

    def trainable(self, model: Weights) -> Trainable[Weights]:
        optimizer = optimizer_for(self.optimizer, 0.0, self.max_grad_norm)
        return Trainable(model, optimizer.init(eqx.filter(model, eqx.is_inexact_array)))

    def descend(
        self, trainable: Trainable[Weights], loss: Callable[[Weights], tuple[Array, Any]], clock: Clock
    ) -> tuple[Trainable[Weights], Any]:
        """Takes one optimizer step. `loss` returns a scalar and a second value, which is returned with the result."""
        return self.descend_and_measure(trainable, loss, clock)[:2]

    def descend_and_measure(
        self, trainable: Trainable[Weights], loss: Callable[[Weights], tuple[Array, Any]], clock: Clock
    ) -> tuple[Trainable[Weights], Any, Float[Array, ""]]:
        """Like `descend`, but also returns the gradient's norm before clipping."""

        def partly_frozen(model: Weights) -> tuple[Array, Any]:
            return loss(transfer.frozen(model, self.encoder_rates))

        def training(model: Weights) -> tuple[Array, Any]:
            result, after_loss = in_training(model, clock.key, partly_frozen)
            return result[0], (result[1], after_loss)

        gradient, (passed_on, after_loss) = eqx.filter_grad(training, has_aux=True)(trainable.model)
        optimizer = optimizer_for(self.optimizer, clock.read(self.learning_rate), self.max_grad_norm)
        weights = eqx.filter(trainable.model, eqx.is_inexact_array)
        updates, optimizer_state = optimizer.update(gradient, trainable.optimizer_state, weights)
        if clock.pace is not None:
            updates = jax.tree.map(lambda change: clock.pace * change, updates)
        updates = transfer.scaled(updates, self.encoder_rates)
        model = with_state_of(after_loss, eqx.apply_updates(trainable.model, updates))
        return Trainable(model, optimizer_state), passed_on, norm(gradient)


def is_fixed_at(setting: Any, value: float) -> bool:
    """Whether a setting has this value and is not traced, so that the work for other values can be left out."""
    return isinstance(setting, int | float) and setting == value


def entropy_of(distribution: ActionDistribution, taken: Sample, weight: Any) -> Float[Array, "..."]:
    """Returns the entropy. A bonus averages over all earlier picks; a metric uses those taken, at far less cost."""
    if is_fixed_at(weight, 0):
        distribution = distribution._replace(discrete=distribution.discrete.given(taken.discrete))
    return distribution.entropy()


def moved(slow: Weights, trained: Weights, rate: Any) -> Weights:
    """Returns a slow copy of a model after it has moved `rate` of the way toward the trained one."""

    def move(old: Array, new: Array) -> Array:
        return old + rate * (new - old) if not is_fixed_at(rate, 1) and eqx.is_inexact_array(old) else new

    result: Weights = with_state_of(trained, jax.tree.map(move, slow, trained))
    return result


def description(agent: Agent) -> dict[str, Any]:
    """Returns the agent's kind and settings as files store them."""
    return {"agent": type(agent).__name__, **to_table(agent)}


def stochastic_actor(agent: Any, spec: EnvSpec, key: PRNGKeyArray, **options: Any) -> StochasticModel:
    """Builds the actor of an agent that has the settings `squash` and `state_dependent_std`."""
    options |= {"squashed": agent.squash, "state_dependent_std": agent.state_dependent_std}
    return StochasticModel(agent.network, spec, key, **options)


def stochastic_settings(model: Model) -> dict[str, Any]:
    """Returns the settings with which `stochastic_actor` would build this model."""
    if not isinstance(model, StochasticModel):
        return {}
    return {"squash": model.squashed, "state_dependent_std": model.state_dependent_std}


class BatchedAgent(Agent):
    """An agent whose updates take batches of sequences."""

    batch_size: Count | None = None
    """The number of transitions in one update. None takes the agent's default, which may be larger with memory."""
    sequence_length: Count = 16
    """The length of the sequences that a recurrent network learns from. It has no effect without a memory."""

    default_batch_sizes: ClassVar[tuple[int, int]] = (64, 256)
    """The default batch sizes without memory and with it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        shape = self.batch_shape  # Without a memory these settings do not shape the batch, and so have no limit.
        for name, steps in (("sequence_length", shape.length), ("burn_in", shape.burn_in)):
            checked(steps, Unrolled, f"With a memory, {type(self).__name__}'s {name}")

    @property
    def batch_shape(self) -> BatchShape:
        remembers = self.network.memory is not None
        size = self.batch_size or self.default_batch_sizes[remembers]
        length = self.sequence_length if remembers else 1
        return BatchShape(max(size // length, 1), length, 0)

    def derived_defaults(self) -> dict[str, Any]:
        return super().derived_defaults() | {"batch_size": self.default_batch_sizes[self.network.memory is not None]}


class RolloutAgent(Agent):
    """Learns from each rollout once, straight after collecting it."""

    normalize_rewards: bool | None = True

    default_network = Network(hidden=(64, 64), activation="tanh")
    default_num_envs = 8
    needs_own_rollouts = True

    @abc.abstractmethod
    def update(
        self, state: Any, trajectories: Trajectories, clock: Clock, key: PRNGKeyArray
    ) -> tuple[Any, Metrics]: ...


class OffPolicyAgent(BatchedAgent):
    """Learns from replay. A subclass gets memory, masks, priorities and every kind of environment."""

    batch_size: Rows | None = None
    n_step: Lookahead = 1
    """The number of steps of real reward before a target bootstraps."""
    burn_in: Natural = 4
    """The number of steps that a recurrent network reads before each sequence, only to update its stored state."""
    warmup_steps: Annotated[int, at_most(2**63 - 1, least=0)] = 1000
    """The number of steps with uniformly random legal actions before learning starts."""
    updates_per_step: Rate = 1.0
    """The number of updates for each real transition after the warm-up. It may be a fraction."""
    rollout_steps: Rows | None = None
    """The number of steps in each environment between rounds of updates. None makes a round about 32 transitions."""
    target_rate: TargetRate = 0.005
    """The fraction of the way that target networks move toward the trained ones. 1 copies them."""
    target_period: Period = 1
    """The number of updates between moves of the target networks."""

    @abc.abstractmethod
    def update(
        self, state: Any, batch: Batch, clock: Clock, key: PRNGKeyArray
    ) -> tuple[Any, Metrics, Float[Array, "L N"]]:
        """Returns the new state, metrics, and each transition's error, from which priorities follow."""

    def collection(self, num_envs: int) -> Collection:
        return Collection(length=self.rollout_steps or max(OFF_POLICY_ROUND // num_envs, 1))

    @property
    def batch_shape(self) -> BatchShape:
        return super().batch_shape._replace(burn_in=self.burn_in if self.network.memory else 0)

    def follow(self, target: Weights, trained: Weights, clock: Clock) -> Weights:
        """Returns the target network after this update."""
        followed = moved(target, trained, self.target_rate)
        if self.target_period == 1:
            return followed
        return trees.where((clock.updates + 1) % self.target_period == 0, followed, target)


class OffPolicyActorCritic(OffPolicyAgent):
    """The defaults that SAC, TD3 and IQL share. The state of such an agent has a trainable `actor`."""

    learning_rate: NonNegative | Schedule = Schedule(start=2e-3, end=2e-4)
    normalize_rewards: bool | None = None
    target_rate: TargetRate = 0.02

    default_network = Network(hidden=(128, 128), activation="relu", layer_norm=True)
    default_batch_sizes = (256, 512)

    def model(self, state: Any) -> Model:
        return state.actor.model
