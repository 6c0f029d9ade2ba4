"""What the core needs to know about a seat of a game: its defaults, its input, and whether a policy needs it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from bellmax.agents.base import Agent
from bellmax.agents.dqn import QLearner
from bellmax.agents.ppo import PPO
from bellmax.compute.precision import in_32_bits
from bellmax.data.specs import EnvSpec
from bellmax.data.task import Task
from bellmax.errors import BellmaxError, suggest
from bellmax.games.seat_input import SEAT_PATH, UNKNOWN, SeatInput
from bellmax.maths.distributions import ILLEGAL
from bellmax.maths.schedules import Schedule
from bellmax.models.heads import Legal, StochasticModel
from bellmax.models.values import QModel
from bellmax.networks.entities import Features
from bellmax.networks.rules import Convolution, has_image
from bellmax.policies.engine import PolicyEngine
from bellmax.policies.function import PolicyFunction
from bellmax.settings.schema import hints

CLEAR_PREFERENCE = 0.2
"""A smaller difference between seats counts as noise. It is a share of the widest gap between the
probabilities or values of two actions on any kept turn, or a share of half a continuous action's range.
"""
SELF_PLAY: dict[type, dict[str, Any]] = {
    # With the usual defaults, PPO against itself cycles between strategies, and forgets the positions that it avoids.
    PPO: {
        "entropy_weight": Schedule(start=0.3, end=0.15),
        "magnet_weight": 0.5,
        "gae_lambda": 0.5,
        "share_encoder": False,
    },
    # A greedy player never reaches most positions, and so many random moves would spoil a longer target. The rarest
    # positions are visited only a few times, and need more updates to be learned.
    QLearner: {"epsilon": Schedule(start=1.0, end=0.4, steps=10_000), "n_step": 1, "updates_per_step": 0.5},
}
PPO_ON_A_BOARD = {"epochs": 4, "learning_rate": Schedule(start=1e-3)}
"""Further defaults for board games, whose network is larger, and whose positions are too many to memorize."""


@dataclass(frozen=True)
class GameTask(Task):
    is_self_play: bool
    """Whether the policy plays itself or its earlier versions. Otherwise the opponents are fixed."""
    seats: tuple[str, ...]
    """The names of the seats that learn. Not every policy file lists them."""
    is_symmetric: bool = False
    """Whether the game is known to need no input that tells its seats apart."""

    noun = "game"
    has_stale_steps = True  # Some turns always wait for the next rollout.
    # In a game one cell decides, through the pattern that it completes. That takes more filters, and wider ones.
    grid_convolutions = (Convolution(channels=64, side=4, stride=1),)
    input_class = SeatInput

    @property
    def input_labels(self) -> tuple[str, ...]:
        return self.seats if len(self.seats) > 1 and not self.is_symmetric else ()

    def defaults_for(self, agent: Agent, spec: EnvSpec) -> Mapping[str, Any]:
        if not self.is_self_play:
            return {}
        defaults = next((table for kind, table in SELF_PLAY.items() if isinstance(agent, kind)), {})
        if "novelty_bonus" in hints(type(agent)):  # A policy that plays itself wins as often as it loses.
            defaults = defaults | {"novelty_bonus": 0}
        return defaults | PPO_ON_A_BOARD if isinstance(agent, PPO) and has_image(spec, agent.network) else defaults

    def seated(self, function: PolicyFunction, name: str) -> PolicyFunction:
        names = self.seats if function.seat is None else (function.seat,)
        if names and name not in names:
            raise BellmaxError(f"This policy does not play the seat {name!r}. {suggest(name, names)}")
        return dataclasses.replace(function, seat=name)

    def objection_to_acting(self, policy: PolicyEngine) -> str | None:
        function = policy.function
        seats = function.preprocessor.task_input
        may_need_one = function.seat is None and isinstance(seats, SeatInput) and seats.strength > 0
        if not may_need_one or not policy.program(acts_by_seat)(policy.arrays):
            return None
        names = function.model.spec.rules.task_labels
        return (
            f"This policy acts differently in different seats, and the observation does not say which one it is "
            f"in. Choose one of {list(names)!s:.300} first, as in policy.seat({names[0]!r}), or with --seat."
        )

    def to_json(self) -> dict[str, Any]:
        game = "self-play" if self.is_self_play else "fixed opponents"
        return {"game": game, "seats": list(self.seats), "is_symmetric": self.is_symmetric}

    @classmethod
    def from_json(cls, spec: Mapping[str, Any]) -> "GameTask":
        return cls(spec["game"] == "self-play", tuple(spec.get("seats", ())), spec.get("is_symmetric", False))


@in_32_bits
def acts_by_seat(function: PolicyFunction) -> Bool[Array, ""]:
    """Whether a seat clearly prefers another action than the policy takes without one, on any of the kept turns."""
    function = function.greedy()
    seats = function.preprocessor.task_input
    assert isinstance(seats, SeatInput)
    is_used = seats.probes[SEAT_PATH][:, 0] != UNKNOWN
    legal = function.model.spec.unpack(seats.probe_masks, jnp)
    unseated = seats.probes | {SEAT_PATH: jnp.full_like(seats.probes[SEAT_PATH], UNKNOWN)}
    first, state = jnp.ones_like(is_used), function.blank_state(len(is_used))
    features = [function.perceive(observation, first, state)[0] for observation in (seats.probes, unseated)]
    own, bare = (function.choose(each, legal, None, None)[1] for each in features)
    gaps = [jnp.abs(own.continuous - bare.continuous)]
    if own.discrete.size:
        table = _preferences(function, features[0], legal, is_used)
        chosen = [jnp.take_along_axis(table, each.discrete[..., None], -1)[..., 0] for each in (own, bare)]
        gaps.append(chosen[0] - chosen[1])
    return (is_used[:, None] & (jnp.concatenate(gaps, -1) > CLEAR_PREFERENCE)).any()


def _preferences(
    function: PolicyFunction, features: Features, legal: Legal, is_used: Bool[Array, " N"]
) -> Float[Array, "N D K"]:
    """Returns how far each option lies below the best one, as a share of the widest such gap."""
    model = function.model
    if isinstance(model, QModel):
        scores = model.option_values(features, legal)
        is_legal = scores > ILLEGAL / 2
    elif isinstance(model, StochasticModel):
        scores = function.sampled().probabilities(features, legal)
        is_legal = scores > 0
    else:
        return function.probabilities(features, legal)
    below_best = scores - scores.max(-1, keepdims=True)
    widest = jnp.where(is_legal & is_used[:, None, None], -below_best, 0).max()
    return jnp.where(widest > 0, below_best / widest, 0)
