"""Simulators for environments and games that are written in Python."""

import abc
import copy
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from bellmax.data import readers
from bellmax.envs.buffers import FLAG_TYPES
from bellmax.envs.copies import private_copy
from bellmax.envs.failures import FAILURES, failure, what_it_did
from bellmax.errors import BellmaxError, EnvError
from bellmax.search.images import EnvImage, generators_in, reseed, states_of, unwrapped
from bellmax.search.rows import Rows
from bellmax.search.simulators import Arrival, Position, Simulator, as_reward

REPLAY: Literal["replay"] = "replay"
Copy = Callable[[Any], Any] | Literal["replay"] | None
"""How to copy an environment: by the user's function, by replaying its episode, or with None by its attributes."""


class Drawing(NamedTuple):
    generators: list[Any]
    states: list[Any]


class PythonSimulator(Simulator):
    options: Any = None
    """The options of each reset."""

    def __init__(self, rows: Rows, seats: tuple[str, ...], redraw: Callable[..., Any] | None, copy: Copy) -> None:
        super().__init__(rows, seats, redraw)
        self.copy = copy
        self._replayed: Any = None

    @abc.abstractmethod
    def _reset(self, env: Any, seed: int | None, options: Any) -> Arrival: ...

    @abc.abstractmethod
    def _step(self, env: Any, action: Any) -> Arrival: ...

    @property
    def at_once(self) -> int:  # type: ignore[override]
        return 1 if self.copy == REPLAY else Simulator.at_once

    def cost_of_restoring(self, position: Position) -> int:
        return len(position.actions) if self.copy == REPLAY else 0

    def start(self, env: Any, seed: int | None) -> Position:
        try:
            arrival = self._reset(env, seed, private_copy(self.options))
            position = self.position(env, arrival.observation, arrival.info, arrival.seat)
        except FAILURES as error:
            raise failure("In a copy of the environment, at its reset", error)  # noqa: B904 (it sets the cause)
        position.seed = seed
        self._watch(position, generators_in(env))
        return position

    def replay_in(self, env: Any) -> None:
        self.copy, self._replayed = REPLAY, env

    def _saved(self, position: Position) -> Any:
        if self.copy == REPLAY:
            return None
        is_authors = self.copy is None and "__deepcopy__" in vars(type(unwrapped(position.env)))
        return EnvImage(position.env, copy.deepcopy if is_authors else self.copy)

    def _restore(self, position: Position, seed: int | None) -> None:
        position.env, generators = self._replay(position) if self.copy == REPLAY else position.env.copy()
        if seed is not None:
            reseed(generators, seed)
            try:
                if self.redraw:
                    self.redraw(unwrapped(position.env), np.random.default_rng([seed, 1]))
            except FAILURES as error:
                raise EnvError(f"The function for redraw= {what_it_did(error)}.") from error
        self._watch(position, generators)

    def _watch(self, position: Position, generators: list[Any]) -> None:
        position.randomness = None if self.has_drawn else Drawing(generators, states_of(generators))

    def _replay(self, saved: Position) -> tuple[Any, list[Any]]:
        position = self.start(self._replayed, saved.seed)
        for action in saved.actions:
            if not position.is_over:
                self.step(position, action)
        if position.row != saved.row:
            raise UnrepeatableError(
                "The environment cannot be copied, and replaying its episode from the seed led to another state. "
                "Reset it with a seed for each episode, or give copy= a function that returns a copy of it."
            )
        return position.env, generators_in(position.env)

    def _advance(self, position: Position, action: Any) -> Arrival:
        arrival = self._step(position.env, action)
        if position.randomness and not self.has_drawn:
            self.has_drawn = states_of(position.randomness.generators) != position.randomness.states
        return arrival


class UnrepeatableError(BellmaxError):
    """The same seed and actions gave other results."""


class GymSimulator(PythonSimulator):
    def _reset(self, env: Any, seed: int | None, options: Any) -> Arrival:
        result = env.reset(seed=seed, **({} if options is None else {"options": options}))
        observation, info = readers.unpack(result, "reset", readers.RESET)
        return Arrival(observation, info, [], False)

    def _step(self, env: Any, action: Any) -> Arrival:
        observation, reward, terminated, truncated, info = readers.unpack_step(env.step(action))
        if self.spec.reward_weights:
            reward, parts = readers.weigh_reward(self.spec, reward)
            info = {**(info or {}), **parts}
        if type(terminated) not in FLAG_TYPES or type(truncated) not in FLAG_TYPES:
            terminated = readers.read_flag(terminated, "terminated", self.warn_once)
            truncated = readers.read_flag(truncated, "truncated", self.warn_once)
        return Arrival(observation, info, [as_reward(reward)], bool(terminated or truncated))


class TurnSimulator(PythonSimulator):
    """Steps a turn-based game of PettingZoo."""

    def _reset(self, env: Any, seed: int | None, options: Any) -> Arrival:
        env.reset(seed=seed, **({} if options is None else {"options": options}))
        return self._next_turn(env, [])

    def _step(self, env: Any, action: Any) -> Arrival:
        env.step(action)
        paid = {str(agent): reward for agent, reward in env.rewards.items()}
        return self._next_turn(env, [as_reward(paid.get(seat, 0.0)) for seat in self.seats])

    def _next_turn(self, env: Any, rewards: list[float]) -> Arrival:
        while env.agents and (env.terminations[agent := env.agent_selection] or env.truncations[agent]):
            env.step(None)  # A player who has finished must step once more.
        if not env.agents:
            return Arrival(None, {}, rewards, True)
        return Arrival(env.observe(agent), env.infos[agent], rewards, False, self.seats.index(str(agent)))
