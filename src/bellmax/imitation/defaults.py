"""The settings that suit a run which starts from a rule."""

import dataclasses
import math
import os
from typing import TypeVar

from bellmax.agents.base import Agent
from bellmax.errors import BellmaxError
from bellmax.imitation.cloning import IMITATING_MODELS
from bellmax.imitation.pull import Pull
from bellmax.learning.setup import Setup
from bellmax.learning.updates import model_shapes, update_for
from bellmax.learning.wrappers import WarmStart
from bellmax.settings.resolution import with_defaults
from bellmax.settings.schema import hints

SomeAgent = TypeVar("SomeAgent", bound=Agent)
K = lambda n, v: float(os.environ.get(n, v))

NOISE = K("NOISE", 0.1)
"""The standard deviation of the noise on the rule's continuous actions, in units of half their range."""
RANDOM_CHOICES = 0.05
"""The probability that a random choice takes the place of the rule's."""
NO_WARM_UP: dict[str, float] = {"warmup_steps": 0}
NARROW_EXPLORATION = {
    "initial_log_std": math.log(K("STD", 0.25)),
    "entropy_per_amount": K("ENT", -3.0),
    "entropy_share": 0.15,
    "epsilon": RANDOM_CHOICES,
}


def imitation_steps(steps: int) -> int:
    """Returns the default number of steps in which the rule acts."""
    return max(min(max(steps // 10, min(2 * steps // 5, int(K("IM", 3_000)))), 20_000), 1)


def near_the_rule(agent: SomeAgent, is_bounded: bool) -> SomeAgent:
    """Returns the agent with defaults that keep its exploration near the rule, unless a bound does that already."""
    defaults = NO_WARM_UP if is_bounded else NO_WARM_UP | NARROW_EXPLORATION
    open_names = hints(type(agent)).keys() - agent.given_names
    return with_defaults(agent, **{name: value for name, value in defaults.items() if name in open_names})


def after_imitation(setup: Setup) -> Setup:
    """Returns the setup that eases the imitation into learning, without any uniformly random actions."""
    if not isinstance(model_shapes(setup.agent, setup.spec), IMITATING_MODELS):
        raise BellmaxError(
            f"{type(setup.agent).__name__} cannot start from a rule, since its model has no network that chooses the "
            "action. Give the rule as the baseline, or use PPO, SAC or DQN."
        )
    start = WarmStart.needed_by(update_for(setup).shapes(lambda state: state.agent)) or WarmStart(hold=0, ramp=1)
    return dataclasses.replace(
        setup,
        warm_start=dataclasses.replace(
            start, epsilon=0, ramp=K("RAMP", 4), pace=K("PACE", 1), averaging=K("WAVG", 0.15)
        ),
    )


def with_pull(setup: Setup) -> Setup:
    if setup.replay is None or not K("PW", 0.01):
        return setup
    return setup.wrapped_in(Pull(weight=K("PW", 0.01), fading=K("PF", 0.5)))
