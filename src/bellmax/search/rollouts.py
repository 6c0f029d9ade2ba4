"""Chooses one action by letting the guide play on after each candidate, with the same random numbers for all."""

import contextlib
import math
from collections.abc import Callable, Sequence

import numpy as np

from bellmax.maths.intervals import interval
from bellmax.search.alternatives import alternatives
from bellmax.search.sandbox import Line, Sandbox
from bellmax.search.simulators import RETURN, BudgetSpentError, Position
from bellmax.search.trials import Horizon

ROLLOUTS_PER_CANDIDATE = 6
"""Where steps are random, the budget must allow this many rollouts for each action that is tried."""
MOST_AT_ONCE = 256
LEAST_ROLLOUTS = 4
"""With fewer, equal leads are common by luck, and would look certain."""

Rollouts = Callable[[Sandbox, Position, Sequence[bytes], Sequence[int], Horizon], np.ndarray]
"""A function that returns the mover's return after each pair of a first action and a seed, up to a horizon."""


def default_horizon(steps: int, has_values: bool) -> int:
    """Without a critic, little is known of what lies beyond the horizon, so the rollouts are longer."""
    return max(math.isqrt(steps), 0 if has_values else steps // 16)


def played_rollouts(
    sandbox: Sandbox, root: Position, actions: Sequence[bytes], seeds: Sequence[int], horizon: Horizon
) -> np.ndarray:
    until, seats = len(root.actions) + horizon.steps, len(sandbox.simulator.seats)

    def line(action: bytes, seed: int) -> Line[float]:
        position = sandbox.restore(root, seed)
        sandbox.step(position, action)
        yield from sandbox.follow(position, until)
        while not position.is_over and position.seat != root.seat and len(position.actions) < until + seats:
            sandbox.step(position, position.advice.action)  # A critic's value is that of the seat to move.
            yield from sandbox.follow(position, until)
        is_valued = not position.is_over and position.seat == root.seat
        return float(position.totals[RETURN + root.seat]) + is_valued * (
            position.advice.value + horizon.rest_from(until)
        )

    return np.array(sandbox.play(map(line, actions, seeds), with_values=True))


def best_action(
    sandbox: Sandbox, root: Position, horizon: Horizon, rng: np.random.Generator, rollouts: Rollouts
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
    returns = np.zeros((0, len(actions)))
    with contextlib.suppress(BudgetSpentError):
        for rounds_left in range(max((len(actions) - 2).bit_length(), 1) if simulator.has_drawn else 1, 0, -1):
            until = simulator.steps + (simulator.limit - simulator.steps) / rounds_left
            while repeats := int(until - simulator.steps) // (longest * len(actions)) or int(not len(returns)):
                repeats = min(repeats, -(-MOST_AT_ONCE // len(actions))) if simulator.has_drawn else 1
                seeds = rng.integers(2**63, size=repeats).repeat(len(actions)).tolist()
                found = rollouts(sandbox, root, actions * repeats, seeds, horizon)
                returns = np.concatenate([returns, found.reshape(repeats, -1)])
                if not simulator.has_drawn:
                    break
            kept = [0, *(1 + np.argsort(-returns[:, 1:].mean(0), kind="stable"))[: len(actions) // 2]]
            actions, returns = [actions[each] for each in kept], returns[:, kept]
    if len(returns) < least:
        return own
    best = int(returns.mean(0).argmax())
    leads = returns[:, best] - returns[:, 0]
    # An episode has many decisions, so even a small rate of wrong changes would add up to a loss.
    return actions[best] if (interval(leads)[0] if len(leads) > 1 else leads[0]) > 0 else own
