"""The one interface through which a search steps, saves and restores an environment of any kind."""

import abc
import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bellmax.data import readers
from bellmax.data.declarations import total_excess
from bellmax.envs.failures import FAILURES, failure
from bellmax.errors import BellmaxError
from bellmax.search.rows import Rows

STEPS, RETURN = 0, 1
"""Where `Position.totals` has the number of steps and the first seat's return. Other seats and the costs follow."""


class Advice(NamedTuple):
    """What a policy or rule says about a position."""

    action: bytes
    scores: np.ndarray | None = None
    """`[D, K]`: the log-probability of each option of each discrete action, or a number that plays that part."""
    value: float = 0.0


@dataclass(slots=True)
class Position:
    """A state of an episode. A live position is stepped in place, and a saved one is only ever restored."""

    env: Any
    totals: np.ndarray
    actions: list[bytes] = field(default_factory=list)
    """The actions since the start of the episode."""
    observation: Any = None
    info: Any = None
    row: bytes = b""
    seat: int = 0
    is_over: bool = False
    memory: dict[int, Any] = field(default_factory=dict)
    """The state of the policy or rule, for each seat that it has advised."""
    advice: Advice = Advice(b"")  # noqa: RUF009 (it is immutable)
    randomness: Any = None
    """The source of the copy's random numbers."""
    seed: int | None = None
    """The seed of the episode's reset, where that is known."""


class Arrival(NamedTuple):
    """The result of a step. The observation and info are those of the seat that moves next."""

    observation: Any
    info: Any
    rewards: list[float]
    is_over: bool
    seat: int = 0


class BudgetSpentError(Exception):
    """Ends a search. It is raised in place of the step that would exceed the budget."""


class Simulator(abc.ABC):
    """Steps copies of an environment. It counts the steps, and the time that stepping and copying take."""

    at_once = 64
    """How many positions may be live together."""
    has_drawn = False
    """Whether a step has drawn a random number."""

    def __init__(self, rows: Rows, seats: tuple[str, ...], redraw: Callable[..., Any] | None) -> None:
        """`redraw` is the user's function that draws the hidden part of a copy anew."""
        self.redraw = redraw
        self.warn_once = rows.warn_once
        self.rows = rows
        self.spec = rows.spec
        self.seats = seats
        self.steps = 0
        self.seconds = 0.0
        self.limit: float = math.inf
        self.is_stopped: Callable[[], bool] = lambda: False
        self._costs = [key for key, _ in self.spec.constraints]
        self.missing_costs = set(self._costs)
        """The keys with a limit that no step's info has had."""

    @abc.abstractmethod
    def start(self, env: Any, seed: int) -> Position:
        """Starts an episode. `env` must not be the user's live environment."""

    @abc.abstractmethod
    def _advance(self, position: Position, action: Any) -> Arrival: ...

    @abc.abstractmethod
    def _saved(self, position: Position) -> Any: ...

    @abc.abstractmethod
    def _restore(self, position: Position, seed: int | None) -> None:
        """Replaces the position's saved environment by a live one."""

    def cost_of_restoring(self, position: Position) -> int:
        return 0

    def position(self, env: Any, observation: Any, info: Any, seat: int = 0) -> Position:
        position = Position(env, np.zeros(RETURN + max(len(self.seats), 1) + len(self._costs)), seat=seat)
        position.observation, position.info = observation, info
        position.row = self.rows.step(env, observation, info, False)
        return position

    def save(self, position: Position) -> Position:
        saved = copy.copy(position)
        saved.actions, saved.randomness = position.actions.copy(), None
        start = time.perf_counter()
        saved.env = None if position.is_over else self._saved(position)
        self.seconds += time.perf_counter() - start
        return saved

    def restore(self, saved: Position, seed: int | None) -> Position:
        """Returns a live copy, whose random numbers come from `seed`. With None, they are those of the original."""
        position = copy.copy(saved)
        position.actions = saved.actions.copy()
        start, before = time.perf_counter(), self.seconds  # A replay counts its own steps too.
        self._restore(position, seed)
        self.seconds = before + time.perf_counter() - start
        return position

    def step(self, position: Position, action: bytes) -> None:
        if self.steps >= self.limit or self.is_stopped():
            raise BudgetSpentError
        self.steps += 1
        member = self.rows.action(action)
        try:
            start = time.perf_counter()
            observation, info, rewards, is_over, position.seat = self._advance(position, member)
            self.seconds += time.perf_counter() - start
            is_unseen = is_over and observation is None
            position.row = b"" if is_unseen else self.rows.step(position.env, observation, info, is_over)
            position.totals = position.totals + np.array([1.0, *rewards, *self._costs_in(info)])
        except FAILURES as error:
            raise failure(f"In a copy of the environment, at step {len(position.actions) + 1}", error)  # noqa: B904
        position.observation, position.info, position.is_over = observation, info, is_over
        position.actions.append(action)

    def _costs_in(self, info: Any) -> list[float]:
        if self.missing_costs:
            self.missing_costs.difference_update(info)
        costs = [float(readers.one_number(info.get(key, 0.0), f'info["{key}"]')) for key in self._costs]
        if not all(map(math.isfinite, costs)):
            raise BellmaxError(f"A number in info that has a limit must be finite, but {self._costs} are {costs}.")
        return costs

    def costs(self, totals: np.ndarray) -> dict[str, float]:
        return dict(zip(self._costs, totals[len(totals) - len(self._costs) :].tolist(), strict=True))

    def returns(self, totals: np.ndarray) -> np.ndarray:
        return totals[RETURN : len(totals) - len(self._costs)]

    def rank(self, totals: np.ndarray) -> tuple[float, float]:
        """Returns a value that is larger for better episodes. Meeting the limits comes before the return."""
        excess = total_excess(self.spec.constraints, self.costs(totals).values(), totals[STEPS])
        return -excess, float(totals[RETURN])


def as_reward(value: Any) -> float:
    """Checks a reward as training does, but keeps all its digits."""
    if isinstance(value, float) and math.isfinite(value):
        return value
    readers.read_reward(value)
    return float(np.asarray(value).item())
