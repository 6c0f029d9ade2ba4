"""The check that a ready vector environment repeats from its seed."""

import copy
from collections.abc import Callable
from typing import Any

from gymnasium.vector import AsyncVectorEnv

from bellmax.data.experience import TimeStep, map_arrays
from bellmax.envs.python import suspects
from bellmax.envs.python.repeatability import BRIEF_STEPS, LONG_RUN
from bellmax.envs.python.suspects import Reading
from bellmax.envs.python.variables import checksum
from bellmax.errors import EnvError


class VectorCheck:
    """Records the first steps after a seeded reset, up to the first end of an episode, and compares a replay."""

    def __init__(self, vector: Any, seed: int) -> None:
        self._vector = vector
        self.seed = seed
        self._readings = [Reading.of(vector, None)]
        self._events: list[tuple[Any, int]] = []
        self._is_recording = True

    def add(self, action: Any, step: TimeStep) -> None:
        """The action is None for a reset."""
        if self._is_recording:
            self._events.append((copy.deepcopy(action), _digest(step)))
            self._is_recording = len(self._events) <= BRIEF_STEPS and not step.last.any()
            if len(self._events) == 1:
                self._readings.append(Reading.of(self._vector, None))

    def finding(self, play: Callable[[Any], TimeStep], steps: int) -> str | None:
        """`play` takes an action, or None for a reset, of which the first must be seeded."""
        found = Reading.of(self._vector, None)
        generators = suspects.unseeded([*self._readings, found]) if len(self._events) > 1 else []
        if len(self._events) < 2 or (not generators and suspects.is_transparent(found)):
            return None
        is_visible = not isinstance(self._vector.unwrapped, AsyncVectorEnv)
        has_cause = bool(generators) or (is_visible and suspects.has_hidden_sources(found))
        differs = self._differs(play, self._events[:1])
        carries_state = suspects.counters(self._readings[1], Reading.of(self._vector, None))
        if not differs and (has_cause or steps >= LONG_RUN):
            differs = self._differs(play, self._events[1:])
        return suspects.message(generators=generators) if differs and (has_cause or not carries_state) else None

    def _differs(self, play: Callable[[Any], TimeStep], events: list[tuple[Any, int]]) -> bool:
        try:
            return any(_digest(play(action)) != digest for action, digest in events)
        except EnvError:
            return True


def _digest(step: TimeStep) -> int:
    return checksum(map_arrays(lambda array: array.tobytes(), (step.observation, step.reward, step.last)))
