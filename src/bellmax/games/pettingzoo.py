"""Adapts both of PettingZoo's interfaces to a single one, in which each move gives some seats a turn."""

import abc
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bellmax.data import readers
from bellmax.data.masks import Warn
from bellmax.envs.adapters.base import ForeignEnv
from bellmax.envs.copies import private_copy
from bellmax.errors import BellmaxError

CHECKED_MOVES = 1000
"""For this many moves, the rewards that `last` reports are checked against the rewards of each step."""
STEP_RESULTS = "observations, rewards, terminations, truncations, infos"


class Turn(NamedTuple):
    """What a seat sees on its turn. It must answer with an action, unless its episode ends here."""

    seat: int
    first: bool
    observation: Any
    """The observation, which may be None once the seat has terminated."""
    reward: Any
    """The sum of the rewards since the seat's last turn."""
    terminated: bool
    truncated: bool
    info: Any


class Game(ForeignEnv, abc.ABC):
    runner = "bellmax.games.runner:GameRunner"

    def __init__(self, original: Any, reset_options: dict[str, Any]) -> None:
        if not hasattr(original, "possible_agents"):
            raise BellmaxError(f"{type(original).__name__} must list all players that can appear in possible_agents.")
        self.original = original
        self.unwrapped = getattr(original, "unwrapped", original)
        self.name = getattr(original, "metadata", {}).get("name", type(self.unwrapped).__name__)
        self.agents = list(original.possible_agents)
        self.np_random = np.random.default_rng()
        self.warn_once: Warn = lambda _: None
        self.due: list[int] = []
        """The seats whose actions the next step takes."""
        self.is_over = True
        self._seats = {agent: seat for seat, agent in enumerate(self.agents)}
        self.reset_options = reset_options
        self._playing: set[int] = set()
        """The seats whose episodes are under way."""

    def reset(self, seed: int | None) -> list[Turn]:
        """Starts a game. Every game gets its seed from `np_random`, so that a resumed run can replay it."""
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        options = {"options": private_copy(self.reset_options)} if self.reset_options else {}
        self._playing.clear()
        self.due = []
        return self._opening(self.original.reset(seed=int(self.np_random.integers(2**31)), **options))

    @abc.abstractmethod
    def step(self, actions: list[Any]) -> list[Turn]:
        """Takes an action for each seat that is due."""

    @abc.abstractmethod
    def _opening(self, result: Any) -> list[Turn]: ...

    def spaces(self) -> list[tuple[Any, Any]]:
        """Returns the observation space and the action space of each seat."""
        return [(self.original.observation_space(agent), self.original.action_space(agent)) for agent in self.agents]

    def waiting_infos(self) -> list[tuple[int, Any]]:
        """Returns the seat and info of players who may have had no turn yet."""
        return []

    def close(self) -> None:
        getattr(self.original, "close", lambda: None)()

    def _seat_of(self, agent: Any) -> int:
        if agent not in self._seats:
            raise BellmaxError(f"{agent!r} plays, but is not in possible_agents.")
        return self._seats[agent]

    def _turn(self, seat: int, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> Turn:
        terminated = readers.read_flag(terminated, "terminated", self.warn_once) if terminated is not False else False
        truncated = readers.read_flag(truncated, "truncated", self.warn_once) if truncated is not False else False
        first = seat not in self._playing
        if terminated or truncated:
            self._playing.discard(seat)
        else:
            self._playing.add(seat)
            self.due.append(seat)
        return Turn(seat, first, observation, reward, terminated, truncated, info)


class TurnBased(Game):
    """Adapts an `AECEnv`. A finished player is selected once more, and must then step with None."""

    _moves = 0

    def _opening(self, result: Any) -> list[Turn]:
        self._paid: dict[Any, float] = {}
        return self._turns()

    def step(self, actions: list[Any]) -> list[Turn]:
        if actions:
            self._move(actions[0])
        return self._turns()

    def waiting_infos(self) -> list[tuple[int, Any]]:
        return [(self._seat_of(agent), info) for agent, info in self.original.infos.items()]

    def _move(self, action: Any) -> None:
        self.original.step(action)
        self._moves += 1
        if self._moves <= CHECKED_MOVES:
            for agent, reward in self.original.rewards.items():
                self._paid[agent] = self._paid.get(agent, 0.0) + float(readers.read_reward(reward))

    def _turns(self) -> list[Turn]:
        """Returns the turns until a seat must act. A seat that leaves and rejoins at once waits for the next call."""
        game = self.original
        turns: dict[int, Turn] = {}
        self.due = []
        while not self.due and game.agents:
            agent = game.agent_selection
            if (seat := self._seat_of(agent)) in turns:
                if game.terminations[agent] or game.truncations[agent]:
                    raise BellmaxError(
                        f"{agent!r} has finished, but stays in agents. Begin step with self._was_dead_step(action) "
                        "for such a player."
                    )
                break
            turns[seat] = self._turn(seat, *game.last())
            self._check(agent, turns[seat])
            if not self.due:
                self._move(None)
        self.is_over = not self.due and not game.agents
        if self.is_over and self._playing:
            raise BellmaxError(_left_unflagged(self.agents[min(self._playing)]))
        return list(turns.values())

    def _check(self, agent: Any, turn: Turn) -> None:
        paid = self._paid.pop(agent, 0.0)
        if self._moves >= CHECKED_MOVES or turn.first:
            return
        if not math.isclose(paid, readers.read_reward(turn.reward), rel_tol=1e-3, abs_tol=1e-4):
            self.warn_once(
                f"In {self.name}, last() reports another reward than rewards has paid since that player's turn, and "
                "learning goes by last(). In step, set the mover's _cumulative_rewards to 0, reassign all rewards, "
                "and call _accumulate_rewards()."
            )


class Simultaneous(Game):
    """Adapts a `ParallelEnv`."""

    def _opening(self, result: Any) -> list[Turn]:
        observations, infos = readers.unpack(result, "reset", "observations, infos")
        return self._turns(observations, {}, {}, {}, infos)

    def step(self, actions: list[Any]) -> list[Turn]:
        given = {self.agents[seat]: action for seat, action in zip(self.due, actions, strict=True)}
        return self._turns(*readers.unpack(self.original.step(given), "step", STEP_RESULTS))

    def _turns(self, *results: Any) -> list[Turn]:
        for name, result in zip(STEP_RESULTS.split(", "), results, strict=True):
            if not isinstance(result, Mapping):
                raise BellmaxError(f"{name} must be a dict by player, but is {result!r:.80}.")
        observations, rewards, terminations, truncations, infos = results
        present = self.original.agents
        turns = []
        self.due = []
        for agent in dict.fromkeys([*(self.agents[seat] for seat in sorted(self._playing)), *present, *rewards]):
            seat = self._seat_of(agent)
            ends = terminations.get(agent, False), truncations.get(agent, False)
            reward = rewards.get(agent, 0.0)
            if seat in self._playing and agent not in present and not any(ends):
                raise BellmaxError(_left_unflagged(agent))
            if seat not in self._playing and (agent not in present or any(ends)):  # It is out, but may still be paid.
                if not reward:
                    continue
                ends = True, False
            turns.append(self._turn(seat, observations.get(agent), reward, *ends, infos.get(agent, {})))
        self.is_over = not self.due
        return turns


def _left_unflagged(agent: Any) -> str:
    return f"{agent!r} has left agents without a last turn that is terminated or truncated."
