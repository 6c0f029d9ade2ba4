"""Checks that copies behave like their original, and that a search in them cannot know the future."""

import contextlib
import dataclasses
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium.utils import EzPickle

from bellmax.envs.copies import GENERATORS
from bellmax.envs.failures import FAILURES
from bellmax.envs.python import suspects
from bellmax.envs.python.variables import Reading, assign, attributes_of
from bellmax.errors import BellmaxError
from bellmax.search.compiled import looks_like_a_key
from bellmax.search.guides import random_action
from bellmax.search.images import EnvImage, borrowed, unwrapped
from bellmax.search.python import REPLAY, PythonSimulator, UnrepeatableError
from bellmax.search.sandbox import Sandbox
from bellmax.search.simulators import BudgetSpentError, Position, Simulator

COPIES = 16
"""An episode is checked by playing it again, and copying it this many times along the way."""
TRIAL_STEPS = 30
TRIAL_SEEDS = 8
TRIAL_GAMES, TRIAL_MOVES = 3, 300

Result = tuple[int, bytes, bool]


class Recording(NamedTuple):
    """Some steps of an episode, and what came of each."""

    start: Position
    """The position at which the episode began, without its environment."""
    root: Position | None
    """That position as it was saved, or None if the environment could not be saved."""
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


def require_reachable_randomness(env: Any, advice: str) -> None:
    """Refuses a generator that cannot be reseeded, whose copy would show what the live environment is going to draw."""
    for each in attributes_of(env):
        kind = type(each.value)
        is_named_so = kind.__name__.lower() in ("generator", "random", "randomstate", "rng", "prng")
        is_jax_key = isinstance(each.value, jax.Array) and looks_like_a_key(each.value)
        if is_jax_key or (is_named_so and not isinstance(each.value, (*GENERATORS, types.GeneratorType))):
            raise BellmaxError(
                f"The environment draws from {each.name}, which Bellmax cannot reseed, so a copy would know the "
                f"future. {advice}"
            )


@contextlib.contextmanager
def leaving_undisturbed(live: Any) -> Iterator[Callable[[], None]]:
    """Refuses an environment whose copies write to variables that they share with it, and puts those back.

    It yields a function that looks at them in between. A counter only grows, while state is also set back by a reset.
    """
    readings = [before := Reading.of(live, None)]
    yield lambda: readings.append(Reading.of(live, None))
    if names := suspects.overwritten([*readings, Reading.of(live, None)]):
        for name in before.shared.keys() & names:
            assign(before.shared[name], before.shared[name].data)
        raise BellmaxError(
            f"All copies of the environment share {', '.join(names[:4])}, so a search would disturb the live one. "
            "Keep that state in attributes that are set in __init__ or reset."
        )


def shared_generators(env: Any) -> list[Any]:
    """Returns the generators that all copies share, which are the global ones and those of classes and modules."""
    found = (each.value for each in Reading.of(env, None).shared.values())
    return list({id(each): each for each in found if isinstance(each, GENERATORS)}.values())


def random_steps(simulator: Simulator, position: Position, count: int = TRIAL_STEPS, seed: int = 0) -> list[Result]:
    rng, results = np.random.default_rng(seed), list[Result]()
    while len(results) < count and not position.is_over:
        simulator.step(position, random_action(simulator.rows, position, rng))
        results.append(result_of(position))
    return results


def check_copies(simulator: PythonSimulator, env: Any, shared: list[Any], is_independent: bool) -> None:
    """Plays a few random steps in a stand-in for the live environment, and settles how to copy it.

    The stand-in `is_independent` if a factory has made it, so that it shares no handle with the live one.
    """
    with borrowed(shared, 0):
        position = simulator.start(env, 0)
    recording, given = Recording.begun_at(position, simulator.save), simulator.copy
    with borrowed(shared, 1):
        recording.results.extend(random_steps(simulator, position))
    try:
        settle_copying(simulator, recording, env, shared)
    except UnrepeatableError:
        if recording.root is None or given == REPLAY:
            raise
        simulator.has_drawn = True
        simulator.warn_once(
            "The environment gives other results for the same seed and actions, so Search cannot check that its "
            "copies hold the whole state. Draw all random numbers from self.np_random."
        )
    if simulator.copy == REPLAY and simulator.seats:
        raise BellmaxError("Search needs copies of a game that hold its whole state. Give copy= a function for that.")
    if simulator.copy == REPLAY != given and not (is_independent or isinstance(unwrapped(env), EzPickle)):
        raise BellmaxError(
            "Copies of the environment do not behave like their original. They may share a simulator with the live "
            "one, which this check has then disturbed. Give copy= a function that returns an independent copy."
        )


def check_redraw(simulator: Simulator, env: Any) -> None:
    """Warns of a function for `redraw` that changes nothing, such as one that only returns a new environment."""
    redraw, root = simulator.redraw, simulator.save(simulator.start(env, 0))
    if redraw and isinstance(root.env, EnvImage):
        copies = [root.env.copy()[0] for _ in range(TRIAL_SEEDS)]
        for seed, each in enumerate(copies):
            simulator.restore(root, seed)  # This names any error in the function.
            redraw(unwrapped(each), np.random.default_rng(seed))
        with contextlib.suppress(*FAILURES):  # What needs a function for `copy` cannot be compared.
            if len({EnvImage(each).data for each in copies}) > 1:
                return
        if not callable(getattr(simulator, "copy", None)):
            simulator.warn_once(
                "The function for redraw= left the first state of an episode the same for different generators. It "
                "must change the environment that it is given, in place, with numbers from the given generator."
            )


def require_nothing_hidden(simulator: Simulator, env: Any, shared: list[Any]) -> None:
    """Two episodes that look the same must go on alike once they get the same random numbers."""
    roots: dict[bytes, list[Position]] = {}
    for seed in range(TRIAL_SEEDS):
        with borrowed(shared, seed):
            root = simulator.save(simulator.start(env, seed))
        roots.setdefault(root.row, []).append(root)
    alike = max(roots.values(), key=len)

    def future(root: Position) -> list[Result]:
        with borrowed(shared, 1):
            return random_steps(simulator, simulator.restore(root, 0))

    if (
        len(alike) > 1
        and (first := future(alike[0])) == future(alike[0])
        and any(future(e) != first for e in alike[1:])
    ):
        raise BellmaxError(
            "Search has fully_observed=True, but episodes that begin with the same observation go on differently "
            "even with the same random numbers. So reset draws something that the observation does not show, and a "
            "copy would know it. Give Search a function for redraw= that draws that part anew."
        )


def is_zero_sum(sandbox: Sandbox, env: Any) -> bool:
    """Returns whether one seat's gain was the other's loss in a game of the guide's and in some random ones."""
    simulator = sandbox.simulator
    if len(simulator.seats) != 2:
        return False
    ends = sandbox.play([sandbox.follow(simulator.start(env, 0), TRIAL_MOVES)])
    for seed in range(TRIAL_GAMES):
        ends.append(simulator.start(env, seed))
        random_steps(simulator, ends[-1], TRIAL_MOVES, seed)
    return all(np.isclose(one, -other) for one, other in (simulator.returns(end.totals) for end in ends))
