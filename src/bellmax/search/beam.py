"""A beam search whose lines are scored by letting the guide finish them (Choo et al. 2022)."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from bellmax.search.alternatives import alternatives
from bellmax.search.sandbox import Line, Sandbox
from bellmax.search.simulators import STEPS, BudgetSpentError, Position

TRIES_PER_LINE = 2.0
"""The beam holds one line for this many alternatives that the budget allows at each step."""
MOST_TRIES = 1024
SMALL_PASS = 8
WORTH_A_SMALL_PASS = 64
"""If the budget allows more alternatives than this at each step, a first pass uses only an eighth of it. A search that
is interrupted then already has a good result."""
MOST_ENDINGS = 2**21
LONGEST = 10
"""A line is abandoned once it is this many times as long as the best, and at least 1,000 steps."""


class Plan(NamedTuple):
    """A way to play the episode."""

    actions: list[bytes]
    """The actions with which the episode begins. After them, the guide chooses the actions."""
    totals: np.ndarray
    ending: int
    """Plans that run into each other have the same number here."""


class BeamEntry(NamedTuple):
    position: Position
    plan: Plan
    """The best plan that is known to pass through the position."""


class Beam:
    """Passes through the episode again and again. At each step it tries other actions in its best lines."""

    def __init__(self, sandbox: Sandbox, root: Position, best: Plan, rng: np.random.Generator) -> None:
        self.best = best
        self._sandbox, self._root, self._rng = sandbox, root, rng
        self._simulator = sandbox.simulator
        self._endings: dict[tuple[int, int], tuple[np.ndarray, int]] | None = None if sandbox.guide.has_memory else {}
        """What the guide earned from each observation on. It is None once that proves to depend on more."""
        self._numbers = itertools.count(1)
        self._spent = self._foreseen = 1.0

    def run(self, steps_left: Callable[[], float]) -> None:
        with contextlib.suppress(BudgetSpentError):
            share = (
                1 / SMALL_PASS
                if self._tries(steps_left(), len(self._root.actions), self.best) > WORTH_A_SMALL_PASS
                else 1.0
            )
            for number in itertools.count():
                is_complete = self._pass(steps_left, (1 - share) * steps_left(), noise=float(number > 0))
                if is_complete and self._endings is None:
                    return
                self._endings, share = None if is_complete else self._endings, 1.0

    def _tries(self, steps: float, depth: int, plan: Plan) -> float:
        """Returns the number of alternatives at each step with which the steps last to the end of the episode."""
        length = plan.totals[STEPS]
        left = max(length - depth, 1)
        replayed = (length + depth) / 2 if self._simulator.at_once == 1 else 0
        each = self._spent / self._foreseen * (left + 1) / 2 + replayed + (1 + replayed) / TRIES_PER_LINE
        return float(steps / left / each)

    def _pass(self, steps_left: Callable[[], float], reserve: float, noise: float) -> bool:
        """Returns whether the pass left nothing untried."""
        beam, credit, is_complete = [BeamEntry(self._root, self.best)], self._rng.random(), True
        for depth in itertools.count(len(self._root.actions)):
            if not beam:
                break
            credit += min(self._tries(max(steps_left() - reserve, 0), depth, beam[0].plan), MOST_TRIES)
            count, credit = int(credit), credit % 1
            tries = sorted(self._alternatives(beam, count + 1, noise), key=lambda each: each[0])
            lines = [*map(self._continued, beam), *(self._tried(*each[1:]) for each in tries[:count])]
            entries = self._ranked([entry for entry in self._sandbox.play(lines) if entry])
            beam = entries[: max(round(count / TRIES_PER_LINE), 1)]
            is_complete &= len(tries) <= count and len(beam) == len(entries)
        return is_complete

    def _alternatives(self, beam: list[BeamEntry], count: int, noise: float) -> Iterator[tuple[float, Position, bytes]]:
        for rank, entry in enumerate(beam):
            for surprise, action in alternatives(self._simulator.rows, entry.position, _next(entry), count, self._rng):
                yield surprise + math.log1p(rank) - noise * self._rng.gumbel(), entry.position, action

    def _ranked(self, entries: list[BeamEntry]) -> list[BeamEntry]:
        """Returns the best first. An entry whose plan ends like an earlier one's, with the same result, comes last."""
        entries.sort(key=lambda entry: self._simulator.rank(entry.plan.totals), reverse=True)
        states, plans, fresh, repeated = set(), set(), list[BeamEntry](), list[BeamEntry]()
        for entry in entries:
            plan = (entry.plan.ending, *entry.plan.totals.astype(np.float32).tolist())
            if self._endings is None or self._simulator.spec.constraints or entry.position.row not in states:
                (repeated if plan in plans else fresh).append(entry)
            states.add(entry.position.row)
            plans.add(plan)
        return fresh + repeated

    def _stepped(self, saved: Position, action: bytes) -> Position:
        position = self._sandbox.restore(saved, int(self._rng.integers(2**63)))
        self._sandbox.step(position, action)
        return position

    def _continued(self, entry: BeamEntry) -> Line[BeamEntry | None]:
        position = self._stepped(entry.position, _next(entry))
        if position.is_over:
            self.consider(Plan(position.actions, position.totals, entry.plan.ending))
            return None
        yield position
        is_endless = len(position.actions) > self._longest
        return None if is_endless else BeamEntry(self._sandbox.save(position), entry.plan)

    def _tried(self, saved: Position, action: bytes) -> Line[BeamEntry | None]:
        """Takes an action, and lets the guide finish the episode, or go on to an observation that it knows."""
        position = self._stepped(saved, action)
        first, visited, foretold = None, [], None
        while not position.is_over:
            key = len(position.actions), hash(position.row)
            if first and foretold is None and (known := (self._endings or {}).get(key)):
                foretold = Plan(position.actions, position.totals + known[0], known[1])
                if not self._is_better(foretold):  # A new best is played to its end, which tests the prediction.
                    break
            if len(position.actions) > self._longest:
                return None
            yield position
            first = first or self._sandbox.save(position)
            visited.append((key, position.totals))
            self._sandbox.step(position, position.advice.action)
        plan = Plan(position.actions, position.totals, foretold.ending if foretold else next(self._numbers))
        if position.is_over:
            self.consider(plan)
            if foretold and not np.allclose(foretold.totals, plan.totals):
                self._endings = None
        else:
            assert foretold is not None
            plan = foretold
        self._spent += len(position.actions) - len(saved.actions)
        self._foreseen += plan.totals[STEPS] - len(saved.actions)
        if self._endings is not None and len(self._endings) < MOST_ENDINGS:
            self._endings.update((key, (plan.totals - totals, plan.ending)) for key, totals in visited)
        return BeamEntry(first, plan) if first else None

    @property
    def _longest(self) -> float:
        return float(max(LONGEST * self.best.totals[STEPS], 1000))

    def _is_better(self, plan: Plan) -> bool:
        (within, earned), best = self._simulator.rank(plan.totals), self._simulator.rank(self.best.totals)
        return (within, earned - 1e-9 * abs(earned)) > best  # Sums in another order differ in their last digits.

    def consider(self, plan: Plan) -> None:
        if self._is_better(plan):
            self.best = plan


def _next(entry: BeamEntry) -> bytes:
    depth, planned = len(entry.position.actions), entry.plan.actions
    return planned[depth] if depth < len(planned) else entry.position.advice.action
