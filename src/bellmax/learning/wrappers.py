"""Wrappers that vary the update of any agent, a user's too, as Optax's transformations vary a gradient."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from bellmax.agents.base import Agent, OffPolicyAgent, moved
from bellmax.agents.optimizers import Trainable
from bellmax.compute import trees
from bellmax.data.experience import Rollout
from bellmax.data.fields import StepField
from bellmax.learning.statistics import Statistics
from bellmax.maths.schedules import Clock, split_count
from bellmax.models.critics import ActionCritic, Critic
from bellmax.models.heads import Model
from bellmax.models.values import QModel
from bellmax.policies.function import Exploration, PolicyFunction
from bellmax.settings import NonNegative, Positive, Settings, Share

LONGEST_AVERAGE = 5
"""Weights are averaged over at most this many times the updates that a fresh critic needs."""


class Stage(NamedTuple):
    """How far learning has come. For an on-policy agent, a whole round counts as one update."""

    agent: Agent
    clock: Clock
    planned: Any
    """About how many updates the whole run has."""
    critic_needs: int
    """The number of updates that a fresh critic needs to become useful."""


class Learned(NamedTuple):
    """What an update takes and returns."""

    agent: Any
    wrappers: dict[str, Any]
    """The state of each wrapper, by its name."""
    metrics: Any = None
    errors: Any = None


Step = Callable[[Learned, Any], Learned]
"""One update on a `Batch` or on `Trajectories`."""


class UpdateWrapper(Settings):
    """The base of all wrappers. Its hooks are pure functions, and by default each changes nothing."""

    name: ClassVar[str]
    step_fields: ClassVar[tuple[StepField, ...]] = ()
    """Declares what `produce` returns."""

    def init(self, model: Model, agent_state: Any) -> Any:
        """Returns the wrapper's own state, given the acting model and the agent's state at the start."""
        return None

    def produce(self, own: Any, rollout: Rollout) -> dict[str, Array]:
        """Returns `[T, B]` fields of a rollout or of replay's windows, which the update will find among the others."""
        return {}

    def update(self, inner: Step, stage: Stage, before: Learned, experience: Any) -> Learned:
        return inner(before, experience)

    def statistics(self, stage: Stage, before: Statistics, measured: Statistics) -> Statistics:
        """Returns the statistics to go on with once a rollout has been measured."""
        return measured

    def exploration(self, stage: Stage, exploration: Exploration) -> Exploration:
        """Changes how an off-policy agent explores. An on-policy agent must act on its own policy."""
        return exploration

    def greedy(self, own: Any, model: Model) -> Model:
        """Returns the model that the greedy policy uses."""
        return model


class Phase(UpdateWrapper, abc.ABC):
    """A wrapper that serves for a part of the run, and then names its successor.

    A learner compiles a phase only when it gets there, so a run that never needs one does not pay for it.
    """

    name = "phase"

    @abc.abstractmethod
    def observed(self, own: Any, stage: Stage, rollout: Rollout, weight: Any) -> Any:
        """Returns the wrapper's state after new experience, of which each step counts `weight` times."""

    @abc.abstractmethod
    def is_over(self, own: Any) -> Bool[Array, ""]: ...

    @abc.abstractmethod
    def successor(self, own: Any, agent: Agent, clock: Clock) -> tuple[str, dict[str, Any]]:
        """Returns the next phase's name in `features.PHASES`, and changes to its fresh state. It runs on the host."""

    def acting(self, own: Any, agent_state: Any) -> Any:
        """Returns the agent's state whose model collects experience."""
        return agent_state

    def collecting(self, own: Any, function: PolicyFunction) -> PolicyFunction:
        """Changes the policy that collects experience."""
        return function


class RandomWarmUp(UpdateWrapper):
    """Takes uniformly random actions for the agent's `warmup_steps`."""

    name = "warm_up"

    def exploration(self, stage: Stage, exploration: Exploration) -> Exploration:
        assert isinstance(stage.agent, OffPolicyAgent) and exploration.epsilon is not None
        is_over = stage.clock.reached(split_count(stage.agent.warmup_steps))
        return exploration._replace(epsilon=jnp.where(is_over, exploration.epsilon, 1.0))


class WeightAveraging(UpdateWrapper):
    """Gives the greedy policy a moving average of the acting model's weights."""

    share_of_run: Share | None = None
    """The length of the average. None is the agent's `weight_averaging`, which is a share of the updates so far."""

    name = "average"

    def init(self, model: Model, agent_state: Any) -> Model:
        return model

    def update(self, inner: Step, stage: Stage, before: Learned, experience: Any) -> Learned:
        after = inner(before, experience)
        if self.share_of_run is None:
            length = stage.agent.weight_averaging * stage.clock.updates.astype(jnp.float32)
        else:
            length = self.share_of_run * stage.planned
        rate = 1 / jnp.clip(length, 1, LONGEST_AVERAGE * stage.critic_needs)
        average = moved(before.wrappers[self.name], stage.agent.model(after.agent), rate)
        return after._replace(wrappers=after.wrappers | {self.name: average})

    def greedy(self, own: Model, model: Model) -> Model:
        return own


class WarmStart(UpdateWrapper):
    """Eases a policy from `start_from` into learning. Its critics start from nothing, and would lead it astray.

    Durations are multiples of `Stage.critic_needs`.
    """

    hold: NonNegative = 1.0
    """The duration of the first phase, in which the critics learn and the policy's weights stay fixed."""
    ramp: Positive = 4.0
    """The duration of the second phase, in which the size of the policy's updates grows from 0 to `pace`."""
    longest: Share | None = 0.2
    """The largest share of a run that each of those two phases takes."""
    earliest: NonNegative = 0.0
    """The shortest duration of both phases together, however short the run is."""
    epsilon: Share = 0.0
    """The probability of a uniformly random action during both phases."""
    pace: Share = 1.0
    """The size of the policy's updates after both phases, as a share of their size in a run from scratch."""
    averaging: Share = 0.15
    """The greedy policy averages its weights over this share of the run, beginning with those that it started from."""

    name = "warm_start"

    @classmethod
    def needed_by(cls, state: Any) -> "WarmStart | None":
        """Returns the warm start that suits an agent's state. One that learns no values needs none."""
        if trees.nodes(ActionCritic, state):
            # The policy follows this critic's gradient, which can be learned only from actions other than the policy's.
            return cls(earliest=1.5, epsilon=0.25)
        if trees.nodes(Critic, state):
            return cls()
        return cls(hold=0) if trees.nodes(QModel, state) else None  # There is no critic to wait for.

    def share(self, done: Any, planned: Any, unit: int) -> Float[Array, ""]:
        """Returns the share of each change that is applied, after `done` of the run's `planned` updates."""
        most = jnp.inf if self.longest is None else self.longest * planned
        hold = jnp.minimum(self.hold * unit, most - 1)  # A run of very few rounds learns from its first.
        ramp = jnp.maximum(jnp.minimum(self.ramp * unit, most), self.earliest * unit - hold)
        return self.pace * jnp.clip((done - hold) / ramp, 0, 1) ** 2

    def _share_at(self, stage: Stage) -> Float[Array, ""]:
        return self.share(stage.clock.updates, stage.planned, stage.critic_needs)

    def update(self, inner: Step, stage: Stage, before: Learned, experience: Any) -> Learned:
        after = inner(before, experience)
        return after._replace(agent=eased(before.agent, after.agent, self._share_at(stage)))

    def statistics(self, stage: Stage, before: Statistics, measured: Statistics) -> Statistics:
        """A change of the inputs' scale changes the policy too, so it is eased in the same way."""
        old, new = before.preprocessor.where_empty(measured.preprocessor), measured.preprocessor
        moments = eased(old.moments, new.moments, self._share_at(stage))
        return dataclasses.replace(measured, preprocessor=dataclasses.replace(new, moments=moments))

    def exploration(self, stage: Stage, exploration: Exploration) -> Exploration:
        assert exploration.epsilon is not None
        is_easing = self._share_at(stage) < self.pace
        return exploration._replace(epsilon=jnp.maximum(exploration.epsilon, self.epsilon * is_easing))


def with_further_step(stage: Stage, state: Any, loss: Callable[[Any], tuple[Array, None]], is_due: Any) -> Any:
    """Returns an agent's state after its acting model has descended a wrapper's loss, if `is_due`.

    The step goes through the model's own optimizer, so it adds to the agent's update as another term of its loss would.
    """
    acting = stage.agent.model(state)

    def stepped(node: Trainable[Any]) -> Trainable[Any]:
        if node.model is not acting:
            return node
        return jax.lax.cond(is_due, lambda: stage.agent.descend(node, loss, stage.clock)[0], lambda: node)

    return trees.map_nodes(Trainable, stepped, state)


def eased(old: Any, new: Any, share: Float[Array, ""]) -> Any:
    """Takes the new critics and optimizers whole, and moves all other weights only this share of the way."""

    def ease(before: Any, after: Any) -> Any:
        if isinstance(after, Trainable):
            return Trainable(eased(before.model, after.model, share), after.optimizer_state)
        return before + share * (after - before) if eqx.is_inexact_array(after) else after

    return jax.tree.map(ease, old, new, is_leaf=lambda node: isinstance(node, Trainable | Critic))
