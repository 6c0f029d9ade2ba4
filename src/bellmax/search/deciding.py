"""Makes one decision of a `Search`, by the method that suits the environment."""

import contextlib
import copy
import math
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bellmax.acting.rules import Player
from bellmax.data.masks import Warn
from bellmax.envs import failures
from bellmax.errors import BellmaxError
from bellmax.games.pettingzoo import Game, Simultaneous
from bellmax.search import checks, fairness, rollouts, trials
from bellmax.search.beam import Beam, Plan
from bellmax.search.compiled import CompiledSimulator
from bellmax.search.compiled_search import can_compile, compiled_rollouts, compiled_tree_search
from bellmax.search.images import borrowed, states_of
from bellmax.search.python import Copy, PythonSimulator
from bellmax.search.sharing import SharedVariables, leaving_undisturbed, shared_generators
from bellmax.search.simulators import STEPS, BudgetSpentError, Position
from bellmax.search.sources import Simulation, copier_of
from bellmax.search.tree import TreeSearch

WHOLE_EPISODES = 8
"""Where steps are not random, whole episodes are searched once the budget allows this many of them."""
NO_LIMITS = "Search keeps limits only where an episode's own cost decides them, but {}. Use the policy alone."


class SearchSettings(NamedTuple):
    player: Player
    steps: int
    horizon: int | None
    copy: Copy
    redraw: Callable[..., Any] | None


@dataclass
class History:
    """What a search keeps from one decision of an episode to the next."""

    actions: list[bytes] = field(default_factory=list)
    memory: dict[int, Any] = field(default_factory=dict)
    checksum: int = 0
    """A checksum of the observations so far. It seeds the search, so that the same episode gets the same decisions."""
    plan: Plan | None = None
    expected: Position | None = None
    """The position that the plan's last action should have led to."""
    plans_from: int = 0
    """The first step at which the end of the episode may be in reach."""


class Decider:
    """Checks the environment once, in a stand-in that `build` makes or else in a copy, and then decides in copies."""

    def __init__(
        self, settings: SearchSettings, simulation: Simulation, live: Any, build: Callable[[], Any] | None, warn: Warn
    ) -> None:
        self._settings = settings
        self._sandbox = simulation.sandbox(settings.player, settings.copy, settings.redraw, warn)
        self.simulator = simulator = self._sandbox.simulator
        if simulator.spec.constraints and simulator.seats:
            raise BellmaxError(NO_LIMITS.format("in a game it depends on the others' moves"))
        if isinstance(live, Simultaneous):
            raise BellmaxError("Search needs a game whose players take turns, and in this one they move at once.")
        self._shared = shared_generators(live)
        with leaving_undisturbed(live, warn) as variables:
            env = self._checked_stand_in(_own_game(live), build, variables)
            self._is_zero_sum = trials.is_zero_sum(self._sandbox, env)
            steps = settings.horizon or rollouts.default_horizon(settings.steps, self._sandbox.guide.has_values)
            self._horizon = trials.RolloutHorizon(steps, trials.mean_rest(self._sandbox, env))
        simulator.has_drawn |= simulator.redraw is not None
        self._is_known_safe = live is None

    def _checked_stand_in(self, live: Any, build: Callable[[], Any] | None, variables: SharedVariables) -> Any:
        simulator, env = self.simulator, None
        if isinstance(simulator, PythonSimulator):
            made = (build or copier_of(live, simulator.copy))()
            if build:  # A copy is not closed, since it may hold a handle of the live one.
                weakref.finalize(self, failures.close, made)
            checks.check_copies(simulator, env := _own_game(made), self._shared, variables, build is not None)
            if not simulator.redraw:
                fairness.require_reachable_randomness(live)
                fairness.require_unused_seed(simulator, env, self._shared)
        if simulator.redraw:
            fairness.check_redraw(simulator, env)
        else:
            fairness.require_nothing_hidden(simulator, env, self._shared)
        return env

    def decide(self, history: History, live: Any, observation: Any, info: Any, seat: int) -> Any:
        """`live` is the environment, or the state of a compiled one."""
        simulator = self.simulator
        if isinstance(simulator, CompiledSimulator):
            position = simulator.position_of(live, observation, info, seat)
        else:
            position = simulator.position(_own_game(live), observation, info, seat)
            position.seed = vars(getattr(live, "unwrapped", live)).get("_np_random_seed")
        position.actions, position.memory = history.actions, history.memory
        history.checksum = zlib.crc32(position.row, history.checksum)
        rng, simulator.limit = np.random.default_rng(history.checksum), simulator.steps + self._settings.steps
        watching = contextlib.nullcontext() if self._is_known_safe else leaving_undisturbed(live, simulator.warn_once)
        with watching, borrowed(self._shared, history.checksum):
            untouched = None if simulator.has_drawn else states_of(self._shared)
            self._sandbox.guide.advise([position], with_values=True)
            action = self._best_action(history, self._sandbox.save(position), rng)
            simulator.has_drawn = simulator.has_drawn or states_of(self._shared) != untouched
        history.actions.append(action)
        history.memory, self._is_known_safe = position.memory, True
        return copy.deepcopy(simulator.rows.action(action))

    def _best_action(self, history: History, root: Position, rng: np.random.Generator) -> bytes:
        sandbox, simulator, is_compiled = self._sandbox, self.simulator, can_compile(self._sandbox)
        if simulator.seats and not simulator.has_drawn:
            if is_compiled and self._is_zero_sum and sandbox.guide.has_values:
                return compiled_tree_search(sandbox, root, self._settings.steps)
            return TreeSearch(sandbox, self._is_zero_sum, self._horizon.steps, rng).best_action(root)
        has_limits = bool(simulator.spec.constraints)
        may_plan = has_limits or not (is_compiled or self._settings.horizon)
        if may_plan and not simulator.has_drawn and (action := self._planned_action(history, root, rng)):
            return action
        if has_limits:
            short = "the end of the episode lies further ahead than its steps reach"
            raise BellmaxError(
                NO_LIMITS.format("this environment's steps are random" if simulator.has_drawn else short)
            )
        play = compiled_rollouts if is_compiled else rollouts.played_rollouts
        return rollouts.best_action(sandbox, root, self._horizon, rng, play)

    def _planned_action(self, history: History, root: Position, rng: np.random.Generator) -> bytes | None:
        """Improves a plan for the rest of the episode. Returns None if its end is out of reach, or steps are random."""
        sandbox, simulator, depth = self._sandbox, self.simulator, len(root.actions)
        if history.expected and history.expected.row == root.row:
            root.totals = history.expected.totals
        elif history.expected and simulator.spec.constraints:
            raise BellmaxError(NO_LIMITS.format("the last step did not lead where it did in a copy"))
        else:
            history.plan, root.totals[STEPS] = None, depth
        limit, history.expected = simulator.limit, None
        simulator.limit -= 1 + simulator.cost_of_restoring(root)
        try:
            if not (plan := history.plan or self._first_plan(history, root)):
                return None
            beam = Beam(sandbox, root, plan, rng)
            beam.run(lambda: simulator.limit - simulator.steps)
        finally:
            simulator.limit = limit
        if simulator.has_drawn or limit - simulator.steps <= simulator.cost_of_restoring(root):
            return None if simulator.spec.constraints else root.advice.action
        history.plan, history.expected = beam.best, simulator.restore(root, 0)
        simulator.step(history.expected, beam.best.actions[depth])
        if history.expected.is_over and simulator.rank(history.expected.totals)[0] < 0:
            simulator.warn_once("Search found no way to keep the limits in an episode, and came as near as it could.")
        return beam.best.actions[depth]

    def _first_plan(self, history: History, root: Position) -> Plan | None:
        sandbox, depth = self._sandbox, len(root.actions)
        reach = self._settings.steps // WHOLE_EPISODES - self.simulator.cost_of_restoring(root)
        if self.simulator.spec.constraints:
            reach = self._settings.steps
        if depth < history.plans_from or reach < 1:
            return None
        history.plans_from = depth + math.ceil(reach / 2)
        with contextlib.suppress(BudgetSpentError):
            position = sandbox.restore(root, 0)
            sandbox.step(position, root.advice.action)
            if sandbox.play([sandbox.follow(position, depth + reach)])[0].is_over:
                return Plan(position.actions, position.totals, 0)
        return None


def _own_game(env: Any) -> Any:
    return env.original if isinstance(env, Game) else env
