"""Searches one episode from its start, and verifies the result in a new environment."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bellmax.acting.collectors import MAX_EPISODE_STEPS
from bellmax.acting.rules import Player
from bellmax.envs import failures
from bellmax.envs.source import Env
from bellmax.errors import BellmaxError, WarnOnce
from bellmax.search import checks
from bellmax.search.beam import Beam, Plan
from bellmax.search.checks import Recording
from bellmax.search.fairness import require_reachable_randomness
from bellmax.search.images import borrowed, states_of
from bellmax.search.python import Copy, PythonSimulator, UnrepeatableError
from bellmax.search.sharing import shared_generators
from bellmax.search.simulators import RETURN, STEPS, BudgetSpentError, Position
from bellmax.search.solution import Solution
from bellmax.search.sources import Simulation

USE_SEARCH = "Use Search, which decides anew at each step."
RANDOM_STEPS = f"The environment's steps are random, so no fixed list of actions can be relied on. {USE_SEARCH}"
OTHER_SEEDS = 3
"""If steps draw random numbers, the best actions must give the same result with this many other seeds."""
REPORT_SECONDS = 0.1

ProgressCallback = Callable[[int, float], bool]
"""A function that takes the steps so far and the best return, and returns whether the search should go on."""


class Instance(NamedTuple):
    """The episode to solve, and the budget for it."""

    seed: int
    options: Any
    steps: float
    seconds: float


class Solver:
    """Solves one instance. `known` has the actions of a good episode, which the search tries first."""

    def __init__(self, player: Player, source: Env, copy: Copy, instance: Instance, known: Sequence[Any]) -> None:
        self._started = self._report_at = time.perf_counter()
        simulation = Simulation.probed(source)
        if simulation.seats:
            raise BellmaxError(f"In a game the others answer each move, so no list of actions is a plan. {USE_SEARCH}")
        if simulation.compiled and instance.options is not None:
            raise BellmaxError("A compiled environment's reset takes no options. Give it arguments with Env(args=).")
        self._sandbox = simulation.sandbox(player, copy, None, WarnOnce())
        self._simulator = self._sandbox.simulator
        self._simulator.limit = instance.steps
        if isinstance(self._simulator, PythonSimulator):
            self._simulator.options = instance.options
        self._build, self._instance, self._known = source.builder(), instance, known
        self._is_interrupted = False

    def solve(self, report: ProgressCallback) -> Solution:
        simulator = self._simulator
        with self._new_env() as env, self._new_env() as fresh:
            shared = shared_generators(env)
            recording, own = self._own_episode(env, shared)
            with borrowed(shared, 2):
                if simulator.start(fresh, self._instance.seed).row != recording.start.row:
                    raise BellmaxError(
                        "The environment's reset gives different episodes for the same seed, so no solution could be "
                        "replayed. Call super().reset(seed=seed), and draw from self.np_random."
                    )
            root = self._checked(recording, env, shared)
            with borrowed(shared, 3):
                best = own if root is None else self._searched(root, own, shared, report)
        steps, spent, seconds = simulator.steps, simulator.seconds, time.perf_counter() - self._started
        simulator.limit = math.inf
        with self._new_env() as fresh, borrowed(shared, 4):
            end = self._played(simulator.start(fresh, self._instance.seed), best.actions)
        if not _ends_as_planned(end, best):
            raise BellmaxError(
                "The best actions gave another result in a new environment than in the search. Either its steps are "
                f'random, or its copies lack a part of its state. For the second, give copy="replay". {USE_SEARCH}'
            )
        for key in sorted(simulator.missing_costs):
            simulator.warn_once(f'There is a limit on info["{key}"], and no step gave that key. Check its spelling.')
        return Solution(
            [simulator.rows.action(each) for each in best.actions],
            float(end.totals[RETURN]),
            float(own.totals[RETURN]),
            simulator.costs(end.totals),
            simulator.rank(end.totals)[0] == 0,
            steps,
            seconds,
            spent / seconds,
            self._is_interrupted,
        )

    @contextlib.contextmanager
    def _new_env(self) -> Iterator[Any]:
        env = self._build()
        try:
            yield env
        finally:
            failures.close(env)

    def _own_episode(self, env: Any, shared: list[Any]) -> tuple[Recording, Plan]:
        """Plays the policy alone, in an environment that was never copied."""
        sandbox, simulator = self._sandbox, self._simulator
        with borrowed(shared, 0):
            position = simulator.start(env, self._instance.seed)
            sandbox.guide.advise([position], False)
        position.memory, memory = sandbox.guide.saved(position.memory), position.memory
        recording, position.memory = Recording.begun_at(position, simulator.save), memory
        with borrowed(shared, 1), contextlib.suppress(BudgetSpentError):
            untouched = states_of(shared)
            while len(position.actions) < MAX_EPISODE_STEPS:
                simulator.step(position, position.advice.action)
                recording.results.append(checks.result_of(position))
                if position.is_over:
                    simulator.has_drawn |= states_of(shared) != untouched
                    return recording, Plan(position.actions, position.totals, 0)
                sandbox.guide.advise([position], False)
        raise BellmaxError(
            f"The policy's own episode had not ended after {len(position.actions):,} steps. Allow more steps, or give "
            'the environment a time limit, as with Env(wrappers=["TimeLimit(500)"]).'
        )

    def _checked(self, recording: Recording, env: Any, shared: list[Any]) -> Position | None:
        """Settles how to copy, and refuses random steps. Returns the saved start, or None if the budget is spent."""
        simulator = self._simulator
        try:
            if isinstance(simulator, PythonSimulator):
                require_reachable_randomness(env, "If only its reset uses that, keep it in a local variable.")
                if simulator.at_once > 1 and self._repeats(recording, shared):  # Usually one replay shows both.
                    return recording.root
                recording = checks.settle_copying(simulator, recording, env, shared)
            if simulator.has_drawn and not self._repeats(recording, shared):
                raise BellmaxError(RANDOM_STEPS)
        except UnrepeatableError:
            raise BellmaxError(RANDOM_STEPS) from None
        except BudgetSpentError:
            if simulator.has_drawn:
                raise BellmaxError(
                    "The environment's steps draw random numbers, and the budget is too small to find out whether "
                    f"they matter. Allow at least {5 * len(recording.actions):,} steps. If they do matter, use Search."
                ) from None
            return None
        return recording.root

    def _repeats(self, recording: Recording, shared: list[Any]) -> bool:
        with borrowed(shared, 2):
            return checks.repeats(self._simulator, recording, 2, checks.COPIES)

    def _searched(self, root: Position, own: Plan, shared: list[Any], report: ProgressCallback) -> Plan:
        simulator, untouched = self._simulator, states_of(shared)
        self._beam = beam = Beam(self._sandbox, root, own, np.random.default_rng(self._instance.seed))
        with contextlib.suppress(BudgetSpentError, BellmaxError):  # The known actions may be those of another instance.
            end = self._played(simulator.restore(root, 0), [simulator.rows.row_of(each) for each in self._known])
            if end.is_over:
                beam.consider(Plan(end.actions, end.totals, -1))
        self._began = time.perf_counter(), simulator.steps
        simulator.is_stopped = lambda: self._is_stopped(report)
        beam.run(self._steps_left)
        simulator.is_stopped = lambda: False
        simulator.has_drawn |= states_of(shared) != untouched
        with contextlib.suppress(BudgetSpentError):
            for seed in range(OTHER_SEEDS * simulator.has_drawn):
                if not _ends_as_planned(self._played(simulator.restore(root, seed), beam.best.actions), beam.best):
                    raise BellmaxError(RANDOM_STEPS)
        return beam.best

    @property
    def _reserve(self) -> int:
        return OTHER_SEEDS * len(self._beam.best.actions) if self._simulator.has_drawn else 0

    def _steps_left(self) -> float:
        """Returns the steps that the budget still allows, at the speed of the search so far."""
        simulator, now = self._simulator, time.perf_counter()
        rate = (simulator.steps - self._began[1] + 1) / (now - self._began[0] + 1e-3)
        by_time = rate * (self._started + self._instance.seconds - now)
        return min(simulator.limit - simulator.steps, by_time) - self._reserve

    def _is_stopped(self, report: ProgressCallback) -> bool:
        now, simulator = time.perf_counter(), self._simulator
        if now >= self._report_at:
            self._report_at = now + REPORT_SECONDS
            self._is_interrupted = not report(simulator.steps, float(self._beam.best.totals[RETURN]))
        is_late = now > self._started + self._instance.seconds
        return self._is_interrupted or is_late or simulator.steps + self._reserve >= simulator.limit

    def _played(self, position: Position, actions: Sequence[bytes]) -> Position:
        """Takes the actions, until the episode ends or one of them is not legal."""
        for action in actions:
            if position.is_over or not self._simulator.rows.allows(position.row, action):
                break
            self._simulator.step(position, action)
        return position


def _ends_as_planned(end: Position, plan: Plan) -> bool:
    return end.is_over and end.totals[STEPS] == plan.totals[STEPS] and np.allclose(end.totals, plan.totals, 1e-9, 0)
