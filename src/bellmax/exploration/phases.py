"""The two phases of exploration: watching the first rewards, and exploring until the rewards say more."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from bellmax.agents.base import Agent
from bellmax.agents.batches import Batch, Trajectories
from bellmax.compute import trees
from bellmax.data.experience import Rollout
from bellmax.data.fields import IS_PRICED, StepField
from bellmax.data.naming import stored_as
from bellmax.data.specs import EnvSpec
from bellmax.exploration.payoffs import COMMON, EPISODE_STEPS, FirstRewards, Payoff
from bellmax.exploration.visits import Visits
from bellmax.learning.wrappers import Learned, Phase, Stage, Step, with_further_step
from bellmax.maths.returns import masked_mean
from bellmax.maths.schedules import Clock, float_count
from bellmax.models.heads import DeterministicModel, Model
from bellmax.policies.function import PolicyFunction

BONUS = "update/bonus"
LATEST_DECISION = 0.25
"""After this share of the run, the decision to explore no longer waits for episodes to end."""
FADING = (0.4, 0.6)
"""The bonus fades between these shares of the run at the latest, and leaves the rest to the task's own reward."""
ASSUMED_STEPS = 500_000
"""The length that is assumed for a run that does not state its own."""
REMEMBERED_EPISODES = 30
COST_FACTOR = 0.03
"""Normalizing makes even the smallest costs large, so the explorer shrinks them by this until a larger reward comes."""
ENTROPY_WEIGHT = 0.02
"""An on-policy explorer of discrete actions also earns this times their surprise, or it would stop trying them."""
LONGEST_HOLD = 32
"""The most steps for which the noise on continuous actions stays the same."""
NOISE_SCALE = 0.5
"""The least noise on a deterministic explorer's actions, in units of half their range."""
SATURATED, SATURATION_WEIGHT = 3.0, 0.001
"""A tanh passes on under 1% of a gradient beyond this input, and the squared excess over it has this weight."""
DONE = "watching", {"is_decided": np.True_}
"""The phase of a run that does not explore, or no longer does."""


@stored_as("rewards", "is_due", "is_decided")
class WatchState(NamedTuple):
    rewards: FirstRewards
    is_due: Any
    is_decided: Any


class RewardWatch(Phase):
    """Decides once whether to explore. It then stays in the program, since taking it out would cost a compilation."""

    def init(self, model: Model, agent_state: Any) -> WatchState:
        return WatchState(FirstRewards.empty(model.spec.action), np.False_, np.False_)

    def observed(self, own: WatchState, stage: Stage, rollout: Rollout, weight: Any) -> WatchState:
        rewards = own.rewards.updated(rollout)
        is_late = _share_of_run(stage.clock.advanced(rollout.valid.sum()), jnp) >= LATEST_DECISION
        can_decide = rewards.has_enough_steps | (stage.agent.novelty_bonus is not None)
        return own._replace(rewards=rewards, is_due=rewards.is_complete | (is_late & can_decide))

    def is_over(self, own: WatchState) -> Bool[Array, ""]:
        return jnp.logical_and(own.is_due, ~own.is_decided)

    def successor(self, own: WatchState, agent: Agent, clock: Clock) -> tuple[str, dict[str, Any]]:
        payoff = own.rewards.awaited_payoff() if own.rewards.has_enough_steps else None
        if agent.novelty_bonus or (payoff and _time_left(clock, np) == 1):
            return "exploring", {"payoff": payoff or Payoff()}
        return DONE


@stored_as("agent", "visits", "payoff", "rates", "weight")
class ExplorerState(NamedTuple):
    agent: Any
    visits: Visits
    payoff: Payoff
    rates: Any
    """The recent numbers of payoffs and of penalties for each episode. Either is something to learn from."""
    weight: Any
    """It falls from 1 to 0, where the phase ends."""

    @property
    def spec(self) -> EnvSpec:
        spec: EnvSpec = trees.nodes(Model, self.agent)[0].spec.inputs
        return spec


class Explorer(Phase):
    """A copy of the agent learns from the reward plus a novelty bonus, and collects all experience.

    The agent itself learns from the same experience without the bonus, so its values stay those of the task (Schäfer et
    al. 2022). An on-policy agent can learn only about the policy that acted, so it begins each round with that one.
    """

    step_fields = (StepField(BONUS, producer="update"),)

    def init(self, model: Model, agent_state: Any) -> ExplorerState:
        visits = Visits.empty(model.spec.inputs.observation)
        return ExplorerState(agent_state, visits, Payoff(), np.zeros(2, np.float32), np.float32(1))

    def observed(self, own: ExplorerState, stage: Stage, rollout: Rollout, weight: Any) -> ExplorerState:
        episodes = (rollout.valid & rollout.steps.last[1:]).sum() + rollout.valid.sum() / EPISODE_STEPS
        events = jnp.stack([own.payoff.payoffs_in(rollout).sum(), own.payoff.penalties_in(rollout).sum()])
        latest = events / jnp.where(episodes > 0, episodes, 1)
        rates = own.rates - jnp.expm1(-weight * episodes / REMEMBERED_EPISODES) * (latest - own.rates)
        visits = own.visits.updated(own.spec.observation, rollout, weight)
        left = jnp.clip(2 * (1 - rates.max() / COMMON), 0, _time_left(stage.clock, jnp)) * ~visits.are_exhausted
        return own._replace(visits=visits, rates=rates, weight=left)

    def is_over(self, own: ExplorerState) -> Bool[Array, ""]:
        return jnp.less_equal(own.weight, 0)

    def successor(self, own: ExplorerState, agent: Agent, clock: Clock) -> tuple[str, dict[str, Any]]:
        return DONE

    def produce(self, own: ExplorerState, rollout: Rollout) -> dict[str, Array]:
        """The bonus has a mean of 0, so that it gives no reason to prolong an episode or to end it."""
        bonus = own.visits.novelty(own.spec.observation, rollout)
        if rollout.log_prob is not None and not own.spec.layout.amounts:
            bonus -= ENTROPY_WEIGHT * rollout.log_prob
        return {BONUS: bonus - masked_mean(bonus, rollout.valid)}

    def update(self, inner: Step, stage: Stage, before: Learned, experience: Batch | Trajectories) -> Learned:
        agent, own = stage.agent, before.wrappers[self.name]
        if isinstance(experience, Batch) and isinstance(agent.model(own.agent), DeterministicModel):
            inner = _unsaturating(inner, stage)
        if IS_PRICED in experience.fields:  # Going on once the price has fallen would make it swing.
            own = own._replace(weight=own.weight * ~experience.fields[IS_PRICED].any())
        weight = own.weight * (1 if agent.novelty_bonus is None else agent.novelty_bonus)
        factor = 1 - (own.payoff.has_costs & ~own.rates.any()) * own.weight * (1 - COST_FACTOR)
        explorer = inner(before._replace(agent=own.agent), _with_bonus(experience, factor, weight)).agent
        if isinstance(experience, Trajectories):
            stale, acted = agent.model(before.agent), agent.model(own.agent)
            before = before._replace(agent=trees.map_nodes(Model, lambda m: acted if m is stale else m, before.agent))
        after = inner(before, experience)
        wrappers = after.wrappers | {self.name: own._replace(agent=explorer)}
        return after._replace(wrappers=wrappers, metrics=after.metrics | {"novelty_bonus": weight})

    def acting(self, own: ExplorerState, agent_state: Any) -> Any:
        return own.agent

    def collecting(self, own: ExplorerState, function: PolicyFunction) -> PolicyFunction:
        """The explorer's values hold the bonus, so it states no unit for them, and refuses to give them."""
        exploration = function.exploration
        assert exploration is not None
        if own.spec.layout.amounts:
            exploration = exploration._replace(longest_hold=LONGEST_HOLD**own.weight)
        if isinstance(function.model, DeterministicModel) and exploration.scale is not None:
            exploration = exploration._replace(scale=jnp.maximum(exploration.scale, NOISE_SCALE * own.weight))
        return trees.replaced(function, exploration=exploration, reward_unit=np.zeros((), np.float32))


def _unsaturating(inner: Step, stage: Stage) -> Step:
    """Follows each update with a step that pulls back large inputs of a deterministic policy's tanh.

    Before the payoff, the critic's slope is nearly arbitrary. It can drive an action so far toward a bound that no
    gradient would ever bring it back.
    """

    def step(before: Learned, batch: Batch) -> Learned:
        def loss(model: Model) -> tuple[Array, None]:
            assert isinstance(model, DeterministicModel)
            outputs = model.head(model.trunk.features(batch.inputs).pooled)
            excess = model.spec.layout.bounded * jnp.maximum(jnp.abs(outputs) - SATURATED, 0)
            return SATURATION_WEIGHT * batch.mean((excess**2).sum(-1)), None

        after = inner(before, batch)
        is_saturated = loss(stage.agent.model(after.agent))[0] > 0
        return after._replace(agent=with_further_step(stage, after.agent, loss, is_saturated))

    return step


def _with_bonus(experience: Batch | Trajectories, factor: Array, weight: Array) -> Batch | Trajectories:
    if isinstance(experience, Batch):
        return dataclasses.replace(experience, reward=factor * experience.reward + weight * experience.sums[BONUS])
    reward = factor * experience.transitions.reward + weight * experience.fields[BONUS]
    return dataclasses.replace(experience, transitions=experience.transitions._replace(reward=reward))


def _share_of_run(clock: Clock, xp: Any) -> Any:
    return float_count(clock.words) / xp.where(xp.isfinite(clock.total), clock.total, ASSUMED_STEPS)


def _time_left(clock: Clock, xp: Any) -> Any:
    """Returns the most weight that the bonus may have at this point of the run."""
    return xp.clip((FADING[1] - _share_of_run(clock, xp)) / (FADING[1] - FADING[0]), 0, 1)
