"""The settings that suit a run which starts from a rule."""

import dataclasses
from typing import TypeVar

from bellmax.agents.base import Agent
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.imitation.pull import Pull
from bellmax.learning.setup import Setup
from bellmax.learning.updates import model_shapes, update_for
from bellmax.learning.wrappers import WarmStart
from bellmax.models.heads import DeterministicModel, StochasticModel
from bellmax.models.linear import NeuralLinearModel
from bellmax.models.values import QModel
from bellmax.settings.resolution import with_defaults
from bellmax.settings.schema import hints

SomeAgent = TypeVar("SomeAgent", bound=Agent)

NOISE = 0.1
"""The standard deviation of the noise on the rule's continuous actions, in units of half their range."""
RANDOM_CHOICES = 0.05
"""The probability that a random choice takes the place of the rule's."""
GAE_LAMBDA_AFTER_IMITATION = 0.99
"""PPO uses this for continuous actions, unless the task has a default of its own, as self-play does."""
NARROW_EXPLORATION = {
    "initial_log_std": -1.4,
    # A controller often rests at a bound, where a squashed action has little entropy. More would push it off the bound.
    "entropy_per_amount": -3.0,
    "entropy_share": 0.15,
    "epsilon": RANDOM_CHOICES,
}
ACTOR_PACE = 0.3
"""An actor that follows a critic's gradient takes steps of this share of their usual size. Exploring so narrowly shows
the critic little of other actions, and the actor must not outrun that."""
PULL_ON_ACTORS, PULL_ON_VALUES = Pull(weight=0.02, fading=1.0), Pull(weight=0.05, fading=0.5)


def imitation_steps(steps: int) -> int:
    """Returns the default number of steps in which the rule acts."""
    return min(max(steps // 10, min(steps // 3, 5_000), 1), 20_000)


def near_the_rule(agent: SomeAgent, spec: EnvSpec | None, is_bounded: bool) -> SomeAgent:
    """Returns the agent with defaults that keep its exploration near the rule, unless a bound does that already."""
    defaults: dict[str, float] = {"warmup_steps": 0, "novelty_bonus": 0}
    if not is_bounded:
        # A small change of action shows in the reward only after a while, and longer targets pass that on better.
        defaults |= NARROW_EXPLORATION | {"n_step": max(getattr(agent, "n_step", 1), 2)}
        if spec and spec.layout.amounts and "gae_lambda" not in spec.task.defaults_for(agent, spec):
            defaults["gae_lambda"] = GAE_LAMBDA_AFTER_IMITATION
    open_names = hints(type(agent)).keys() - agent.given_names
    return with_defaults(agent, **{name: value for name, value in defaults.items() if name in open_names})


def from_rule(setup: Setup, is_bounded: bool) -> Setup:
    """Returns the setup that eases the first policy into learning, without any uniformly random actions."""
    model = model_shapes(setup.agent, setup.spec)
    if not isinstance(model, StochasticModel | DeterministicModel | QModel) or isinstance(model, NeuralLinearModel):
        raise BellmaxError(
            f"{type(setup.agent).__name__} cannot start from a rule, since its model cannot be fitted to given "
            "actions. Give the rule as the baseline, or use PPO, SAC or DQN."
        )
    if setup.agent.novelty_bonus:
        raise BellmaxError("A run that starts from a rule stays near it, and so takes no novelty_bonus. Leave it out.")
    start = WarmStart.needed_by(update_for(setup).shapes(lambda state: state.agent)) or WarmStart(hold=0, ramp=1)
    start = dataclasses.replace(start, epsilon=0)
    if setup.replay is not None and not is_bounded:
        has_actor = not isinstance(model, QModel)
        setup = setup.wrapped_in(PULL_ON_ACTORS if has_actor else PULL_ON_VALUES)
        start = dataclasses.replace(start, pace=ACTOR_PACE if has_actor else 1)
    return dataclasses.replace(setup.in_phase(None), warm_start=start)
