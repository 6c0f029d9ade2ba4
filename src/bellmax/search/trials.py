"""A few episodes by the guide alone, which tell a search what it cannot see within its horizon."""

from typing import Any, NamedTuple

import numpy as np

from bellmax.search.checks import random_steps
from bellmax.search.sandbox import Line, Sandbox
from bellmax.search.simulators import RETURN, Position

GAMES, MOVES = 3, 300
EPISODES, TRIAL_STEPS = 32, 1_000


class RolloutHorizon(NamedTuple):
    steps: int
    """The length at which a rollout is cut off."""
    rest: np.ndarray
    """The guide's mean return from each step of an episode on. It stands for the rest of a rollout that is cut off."""

    def rest_after(self, root: Position) -> float:
        return float(self.rest[min(len(root.actions) + self.steps, len(self.rest) - 1)])


def mean_rest(sandbox: Sandbox, env: Any) -> np.ndarray:
    """Returns `RolloutHorizon.rest`. Without it, any action that ends the episode with a reward would win."""
    simulator, rests = sandbox.simulator, list[np.ndarray]()
    if simulator.seats:
        return np.zeros(1)

    def episode(position: Position) -> Line[np.ndarray]:
        earned = list[float]()
        while not position.is_over and len(earned) < TRIAL_STEPS:
            yield position
            earned.append(position.totals[RETURN])
            sandbox.step(position, position.advice.action)
        rest = position.totals[RETURN] - np.array(earned)
        return rest if position.is_over else rest[: TRIAL_STEPS // 2]

    while len(rests) < EPISODES and sum(map(len, rests)) < TRIAL_STEPS:
        rests += sandbox.play([episode(simulator.start(env, len(rests)))])
    longest = max(map(len, rests))
    return np.array([np.mean([rest[step] for rest in rests if step < len(rest)]) for step in range(longest)])


def is_zero_sum(sandbox: Sandbox, env: Any) -> bool:
    """Returns whether one seat's gain was the other's loss in a game of the guide's and in some random ones."""
    simulator = sandbox.simulator
    if len(simulator.seats) != 2:
        return False
    ends = sandbox.play([sandbox.follow(simulator.start(env, 0), MOVES)])
    for seed in range(GAMES):
        ends.append(simulator.start(env, seed))
        random_steps(simulator, ends[-1], MOVES, seed)
    return all(np.isclose(one, -other) for one, other in (simulator.returns(end.totals) for end in ends))
