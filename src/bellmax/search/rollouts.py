"""Chooses one action by letting the guide play on after each candidate, with the same random numbers for all."""

import contextlib
import math
from collections.abc import Callable, Sequence

import numpy as np

from bellmax.maths.intervals import interval
from bellmax.search.alternatives import alternatives
from bellmax.search.sandbox import Line, Sandbox
from bellmax.search.simulators import RETURN, BudgetSpentError, Position
from bellmax.search.trials import RolloutHorizon

ROLLOUTS_PER_CANDIDATE = 6
"""Where steps are random, the budget must allow this many rollouts for each action that is tried."""
MOST_AT_ONCE = 256
LEAST_ROLLOUTS = 4
"""The fewest rollouts that can replace the guide's action. Two or three often give the same difference in return by
luck, and its confidence interval would then have no width."""

Rollouts = Callable[[Sandbox, Position, Sequence[bytes], Sequence[int], int], np.ndarray]
"""A function that plays a rollout from each pair of a first action and a seed, up to a horizon. It returns a row for
each: the mover's return, 1 if it was cut off on the mover's turn, and the critic's value there."""


def default_horizon(steps: int, has_values: bool) -> int:
    """Without a critic, little is known of what lies beyond the horizon, so the rollouts are longer."""
    return max(math.isqrt(steps), 0 if has_values else steps // 16)


def played_rollouts(
    sandbox: Sandbox, root: Position, actions: Sequence[bytes], seeds: Sequence[int], horizon: int
) -> np.ndarray:
    until, seats = len(root.actions) + horizon, len(sandbox.simulator.seats)

    def line(action: bytes, seed: int) -> Line[tuple[float, bool, float]]:
        position = sandbox.restore(root, seed)
        sandbox.step(position, action)
        yield from sandbox.follow(position, until)
        while not position.is_over and position.seat != root.seat and len(position.actions) < until + seats:
            sandbox.step(position, position.advice.action)  # A critic's value is that of the seat to move.
            yield from sandbox.follow(position, until)
        is_valued = not position.is_over and position.seat == root.seat
        return float(position.totals[RETURN + root.seat]), is_valued, is_valued * position.advice.value

    return np.array(sandbox.play(map(line, actions, seeds), with_values=True))


def best_action(
    sandbox: Sandbox, root: Position, horizon: RolloutHorizon, rng: np.random.Generator, rollouts: Rollouts
) -> bytes:
    """Spends the simulator's budget by sequential halving (Karnin et al. 2013). The guide's own action always stays."""
    simulator, own = sandbox.simulator, root.advice.action
    longest = horizon.steps + len(simulator.seats) + simulator.cost_of_restoring(root)
    least = LEAST_ROLLOUTS if simulator.has_drawn else 1

    def affordable() -> int:
        return int(simulator.limit - simulator.steps) // longest

    count = max(affordable() // ROLLOUTS_PER_CANDIDATE, 2) if simulator.has_drawn else max(affordable(), 2)
    actions = [own, *(each.action for each in alternatives(simulator.rows, root, own, count - 1, rng))]
    if len(actions) == 1:
        return own
    if affordable() < len(actions) * least:
        replays = " It replays the episode for each rollout." * (simulator.at_once == 1)
        simulator.warn_once(
            f"Search has too few steps to compare two actions, so the policy decides alone.{replays} Raise steps=, "
            "or lower horizon=."
        )
        return own
    leads = np.zeros((0, len(actions), 2))
    with contextlib.suppress(BudgetSpentError):
        for rounds_left in range(max((len(actions) - 2).bit_length(), 1) if simulator.has_drawn else 1, 0, -1):
            until = simulator.steps + (simulator.limit - simulator.steps) / rounds_left
            while repeats := int(until - simulator.steps) // (longest * len(actions)) or int(not len(leads)):
                repeats = min(repeats, -(-MOST_AT_ONCE // len(actions))) if simulator.has_drawn else 1
                seeds = rng.integers(2**63, size=repeats).repeat(len(actions)).tolist()
                found = rollouts(sandbox, root, actions * repeats, seeds, horizon.steps)
                returns = _estimates(sandbox, found, horizon.rest_after(root)).reshape(repeats, -1, 2)
                leads = np.concatenate([leads, returns - returns[:, :1]])
                if not simulator.has_drawn:
                    break
            kept = [0, *(1 + np.argsort(-leads[:, 1:].mean(0).min(-1), kind="stable"))[: len(actions) // 2]]
            actions, leads = [actions[each] for each in kept], leads[:, kept]
    if len(leads) < least:
        return own
    # An episode has many decisions, so even a small rate of wrong changes would add up to a loss.
    best = int(leads.mean(0).min(-1).argmax())
    return actions[best] if (interval(leads[:, best])[0] if len(leads) > 1 else leads[0, best]).min() > 0 else own


def _estimates(sandbox: Sandbox, rollouts: np.ndarray, rest: float) -> np.ndarray:
    """Returns each whole return as the critic sees it and as it is on average. An action must lead in both.

    By the critic alone, a search would chase the critic's errors. In a game there is nothing else to go by.
    """
    earned, is_cut, value = rollouts.T
    by_critic, on_average = earned + value, earned + is_cut * rest
    has_values, is_game = sandbox.guide.has_values, bool(sandbox.simulator.seats)
    return np.stack([by_critic if has_values else on_average, by_critic if is_game else on_average], -1)
