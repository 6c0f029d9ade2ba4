"""Checks that copies behave like their original."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.utils import EzPickle

from bellmax.envs.failures import FAILURES
from bellmax.errors import BellmaxError
from bellmax.search.guides import random_action
from bellmax.search.images import borrowed, unwrapped
from bellmax.search.python import REPLAY, PythonSimulator, UnrepeatableError
from bellmax.search.sharing import SharedVariables
from bellmax.search.simulators import BudgetSpentError, Position, Simulator

COPIES = 16
"""An episode is checked by playing it again, and copying it this many times along the way."""
TRIAL_STEPS = 30

Result = tuple[int, bytes, bool]


class Recording(NamedTuple):
    """Some steps of an episode, and what came of each."""

    start: Position
    """The position at which the episode began, without its environment."""
    root: Position | None
    """The first position with a copy of its environment, or None if the environment could not be copied."""
    actions: list[bytes]
    results: list[Result]

    @classmethod
    def begun_at(cls, position: Position, save: Callable[[Position], Position]) -> "Recording":
        start = dataclasses.replace(position, env=None, actions=[])
        try:
            return cls(start, save(position), position.actions, [])
        except BellmaxError:
            raise
        except FAILURES:  # Pickling can raise anything, such as a TypeError for a handle of a C library.
            return cls(start, None, position.actions, [])


def result_of(position: Position) -> Result:
    return hash(position.row), position.totals.tobytes(), position.is_over


def repeats(simulator: Simulator, recording: Recording, seed: int | None, copies: int = 0) -> bool:
    """Returns whether a copy gives the recorded results. With a seed, it has other random numbers."""
    if recording.root is None:
        return False
    try:
        position = simulator.restore(recording.root, seed)
        for number, (action, result) in enumerate(zip(recording.actions, recording.results, strict=True)):
            if copies and simulator.at_once > 1 and number % -(-len(recording.actions) // copies) == 0:
                position = simulator.restore(simulator.save(position), None)
            simulator.step(position, action)
            if result_of(position) != result:
                return False
    except BudgetSpentError:
        raise
    except FAILURES:
        if callable(getattr(simulator, "copy", None)):
            raise
        return False  # A copy that lost its state may well raise.
    return True


def settle_copying(simulator: PythonSimulator, recording: Recording, env: Any, shared: list[Any]) -> Recording:
    """Falls back on replaying in `env` if copies differ from their original, and returns the recording to go on with.

    The recording's steps must have been taken with the `shared` generators seeded by 1.
    """
    if simulator.copy != REPLAY:
        with borrowed(shared, 1):
            if repeats(simulator, recording, None, COPIES):
                return recording
    given = simulator.copy
    simulator.replay_in(env)
    recording = recording._replace(root=recording.start)
    with borrowed(shared, 1):
        is_repeatable = repeats(simulator, recording, None)
    if not is_repeatable:
        simulator.copy = given
        raise UnrepeatableError(
            "The environment gives other results for the same seed and actions, and cannot be copied. Draw all random "
            "numbers from self.np_random, or give copy= a function that returns a copy of it."
        )
    if callable(given):
        raise BellmaxError(
            "A copy from the function for copy= gave other results than its original for the same actions, so it "
            "lacks a part of the state. Copy that too, or leave copy= out."
        )
    return recording


def random_steps(simulator: Simulator, position: Position, count: int = TRIAL_STEPS, seed: int = 0) -> list[Result]:
    rng, results = np.random.default_rng(seed), list[Result]()
    while len(results) < count and not position.is_over:
        simulator.step(position, random_action(simulator.rows, position, rng))
        results.append(result_of(position))
    return results


def check_copies(
    simulator: PythonSimulator, env: Any, shared: list[Any], variables: SharedVariables, is_independent: bool
) -> None:
    """Plays a few random steps in a stand-in for the live environment, and settles how to copy it.

    The stand-in `is_independent` if a factory has made it, so that it shares no handle with the live one.
    """
    with borrowed(shared, 0):
        position = simulator.start(env, 0)
    recording, given = Recording.begun_at(position, simulator.save), simulator.copy
    with borrowed(shared, 1):
        recording.results.extend(random_steps(simulator, position))
    variables.look()
    try:
        settle_copying(simulator, recording, env, shared)
    except UnrepeatableError:
        if recording.root is None or given == REPLAY or variables.changed():
            raise
        simulator.has_drawn = True
        simulator.warn_once(
            "The environment gives other results for the same seed and actions, so Search cannot check that its "
            "copies hold the whole state. Draw all random numbers from self.np_random."
        )
    simulator.start(env, 0)
    variables.look()
    if simulator.copy == REPLAY and simulator.seats:
        raise BellmaxError("Search needs copies of a game that hold its whole state. Give copy= a function for that.")
    if simulator.copy == REPLAY != given and not (is_independent or isinstance(unwrapped(env), EzPickle)):
        raise UnrepeatableError(
            "Copies of the environment do not behave like their original. They may share a simulator with the live "
            "one, which this check has then disturbed. Give copy= a function that returns an independent copy."
        )
