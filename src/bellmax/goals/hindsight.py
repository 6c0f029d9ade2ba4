"""Hindsight experience replay: episodes relabelled with goals that they reached (Andrychowicz et al. 2017).

Relabelled episodes are ordinary rows of one more stream, so agents and replay know nothing of goals.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from bellmax.acting.collectors import Collector
from bellmax.compute.keys import seed_key
from bellmax.data import spaces
from bellmax.data.experience import Rollout, TimeStep, concatenated, map_arrays
from bellmax.data.fields import info_in
from bellmax.data.specs import EnvSpec
from bellmax.data.streams import Stream, Stretch
from bellmax.drivers.base import TurnDriver
from bellmax.envs.base import Envs
from bellmax.envs.python.batch import PythonBatch
from bellmax.errors import BellmaxError
from bellmax.goals.functions import ACHIEVED, DESIRED, GoalFunctions, GoalResults, GoalSteps, goal_space
from bellmax.learning.engine import LearnerEngine
from bellmax.storage.checkpoints import Snapshot
from bellmax.storage.names import fill, named_arrays

NEAR_SHARE = 0.25
"""A termination counts as a success only if its shortfall is at most this share of the largest. It may be a pit."""
PIECE_ROWS = 256
MAX_EPISODE_ROWS = 1_000
"""A longer episode is relabelled in parts."""
ROUNDED_SHARE = 0.2
"""The share of an episode's rewards that may change when goals are rounded to 32 bits."""


class GoalEnds:
    """Infers from the real episodes whether reaching the goal ends one. Every further episode can revise the answer.

    A step's shortfall is its reward with the achieved goal as the desired one, minus its reward for its own goal.
    It is 0 at the goal, whatever the scale of the rewards and whatever other terms they have.
    """

    def __init__(self) -> None:
        self.shortfalls = np.array([np.inf, -np.inf, -np.inf])
        """The least and most shortfall of non-final steps, and the most of the terminations that lay below both."""

    def add(self, shortfall: Float[np.ndarray, " N"], ended: Bool[np.ndarray, " N"], continued: np.ndarray) -> None:
        """Takes real steps. `ended` marks the terminations that the environment's own function does not explain."""
        least, most, success = self.shortfalls
        least, most = shortfall[continued].min(initial=least), shortfall[continued].max(initial=most)
        ends = np.append(shortfall[ended], success)
        is_near = (ends < least) & (ends <= NEAR_SHARE * max(most, 0))
        self.shortfalls = np.array([least, most, ends[is_near].max(initial=-np.inf)])

    def limit(self, has_function: bool) -> float | None:
        """Returns the largest shortfall that ends an episode, or None if reaching the goal ends none.

        Before any real success, a sparse reward is taken to end its episode. If that is wrong, values are too low
        until the first success. The opposite mistake would let them grow without bound.
        """
        least, most, success = self.shortfalls
        if least <= 0:
            return None
        if success > -np.inf:
            return max(float(success), 0.0) if success <= 0 or not has_function else None
        is_sparse = np.isfinite(least) and np.isclose(least, most, rtol=1e-3)
        return 0.0 if is_sparse and not has_function else None


class Hindsight:
    """Relabels each step with `goals` other goals. `carry` is one row of the recurrent state.

    If the policy `remembers`, each relabelled segment begins at the start of its episode, since a cue may lie there.
    """

    kind = "hindsight"

    def __init__(self, envs: Envs, spec: EnvSpec, goals: int, carry: Any, remembers: bool, seed: int) -> None:
        self._space = goal_space(spec)
        if not isinstance(envs, PythonBatch):
            raise BellmaxError(
                "Hindsight calls the functions of a single Python environment. Pass a class or an id, in place of a "
                "compiled or vector environment."
            )
        self._envs = envs
        self._spec = spec
        self._goals = goals
        self._carry = carry
        self._remembers = remembers
        self._rng = np.random.default_rng(seed_key(seed, "hindsight"))
        self._stream = Stream(self._idle(1), PIECE_ROWS)
        self._goal_ends = GoalEnds()
        self._has_warned = False
        self._under_way = [self._idle(0)] * envs.columns
        self._compute_rewards(self._idle(0).steps)  # A missing goal function is reported before the first step.

    def _idle(self, rows: int) -> Stretch:
        return Stretch.idle(self._spec, rows, self._carry)

    def relabelled(self, rollout: Rollout) -> Iterator[Rollout]:
        """Takes the next rollout, and yields the relabelled rollouts that are ready."""
        action = spaces.to_storage(self._envs.spec.action, rollout.action, rollout.valid.shape)
        rollout = dataclasses.replace(rollout, action=action)
        for column in range(self._envs.columns):
            for episode in self._ended(column, Stretch.of(rollout, column)):
                yield from self._stream.add(self._relabel(episode))

    def _ended(self, column: int, new: Stretch) -> list[Stretch]:
        old = self._under_way[column]
        rows = concatenated([old, new.at(slice(1, None))]) if old.rows else new
        starts = sorted({0, *np.flatnonzero(rows.steps.first).tolist()})
        if rows.steps.last[-1] or rows.rows - starts[-1] > MAX_EPISODE_ROWS:
            starts.append(rows.rows)
        self._under_way[column] = rows.at(slice(starts[-1], None))
        return [rows.at(slice(start, end)) for start, end in itertools.pairwise(starts) if end - start > 1]

    def _spans(self, length: int) -> Iterator[tuple[int, int]]:
        """Yields the first row of each segment, and the row of its goal.

        Each cut is uniform over what is left. So each step's goal is uniform over the steps after it.
        """
        start, left = 0, self._goals * length
        while left > 0:
            end = int(self._rng.integers(start, length)) + 1
            yield start, end
            left -= end - start
            start = 0 if self._remembers else end % length

    def _relabel(self, episode: Stretch) -> Stretch:
        starts, ends = np.array(list(self._spans(episode.rows - 1))).T
        segment = np.repeat(np.arange(len(starts)), ends - starts + 1)
        first = np.diff(segment, prepend=-1) > 0
        rows: Int[np.ndarray, " N"] = starts[segment] + np.arange(len(segment)) - np.flatnonzero(first)[segment]
        copied = episode.at(rows)
        goal = episode.steps[ends[segment]].observation[ACHIEVED]
        goal = map_arrays(lambda leaf, like: leaf.astype(like.dtype), goal, copied.steps.observation[DESIRED])
        steps = dataclasses.replace(copied.steps, observation={**copied.steps.observation, DESIRED: goal}, first=first)
        best = self._compute_rewards(episode.steps, goal=ACHIEVED).reward
        failures = self._failures(episode.steps, best)
        results = self._compute_rewards(steps)
        terminated = failures[rows] | self._reached(results, best[rows])
        steps.reward = results.reward * ~first
        steps.terminated = terminated & ~first
        steps.truncated = (rows == ends[segment]) & ~steps.terminated
        ends_before = np.cumsum(steps.terminated) - steps.terminated
        return copied._replace(steps=steps).at(ends_before == ends_before[first][segment])

    def _failures(self, steps: TimeStep, best: np.ndarray) -> np.ndarray:
        """Returns the terminations of a real episode that the goal does not explain. They hold for any goal.

        `best` is each step's reward with its achieved goal as the desired one.
        """
        results = self._compute_rewards(steps)
        self._compare_rewards(steps.reward[1:], results.reward[1:], best[1:])
        ended = steps.terminated & (True if results.terminated is None else ~results.terminated)
        self._goal_ends.add((best - results.reward)[1:], ended[1:], continued=~steps.last[1:])
        failures: np.ndarray = steps.terminated & ~self._reached(results, best)
        return failures

    def _reached(self, results: GoalResults, best: np.ndarray) -> np.ndarray:
        """Returns the steps at which the goal ends the episode, by `compute_terminated` or as `GoalEnds` infers."""
        limit = self._goal_ends.limit(has_function=results.terminated is not None)
        reached = np.zeros(len(best), bool) if limit is None else best - results.reward <= limit
        return reached if results.terminated is None else reached | results.terminated

    def _compare_rewards(self, given: np.ndarray, computed: np.ndarray, best: np.ndarray) -> None:
        """Warns if the rewards disagree. Rounding a goal can only turn one of the function's rewards into another."""
        tolerance = 1e-3 * np.abs(given).max()
        differs = np.abs(computed - given) > tolerance
        is_foreign = (np.abs(given[differs, None] - np.append(computed, best)) > tolerance).all(1)
        if not self._has_warned and (is_foreign.any() or differs.sum() > max(ROUNDED_SHARE * len(differs), 1)):
            row = np.flatnonzero(differs)[is_foreign.argmax()]
            self._has_warned = True
            self._envs.warn_once(
                f"A step paid {given[row]:g}, where compute_reward gives {computed[row]:g} for its goals. "
                "Hindsight then mixes two kinds of reward. Make them agree, also through any wrapper."
            )

    def _compute_rewards(self, steps: TimeStep, goal: str = DESIRED) -> GoalResults:
        def raw(key: str) -> Any:
            columns = spaces.pairs(self._space, steps.observation[key])
            return self._space.unflatten([column.astype(leaf.dtype) for leaf, column in columns])

        goal_steps = GoalSteps(len(steps.first), raw(ACHIEVED), raw(goal), info_in(steps.fields))
        results: GoalResults = self._envs.ask(GoalFunctions, goal_steps)
        return results

    def snapshot(self) -> Snapshot:
        return {
            "stretches": list(map(named_arrays, [self._stream.held, *self._under_way])),
            "stream": self._stream.name,
            "position": self._stream.position,
            "random_state": self._rng.bit_generator.state,
            "shortfalls": self._goal_ends.shortfalls,
        }

    def restore(self, snapshot: Snapshot) -> None:
        held, *self._under_way = (fill(self._idle(len(each["steps.first"])), each) for each in snapshot["stretches"])
        self._stream.go_to(snapshot["stream"], snapshot["position"], held)
        self._rng.bit_generator.state = snapshot["random_state"]
        self._goal_ends.shortfalls = np.array(snapshot["shortfalls"])


class HindsightDriver(TurnDriver):
    """Adds the relabelled episodes to replay before it learns from a rollout."""

    def __init__(self, collector: Collector, learner: LearnerEngine, seed: int) -> None:
        super().__init__(collector, learner)
        setup, network = learner.setup, learner.setup.agent.network
        assert setup.replay is not None
        remembers = network.memory is not None or network.frames > 1
        self.parts["hindsight"] = self._hindsight = Hindsight(
            collector.envs, setup.spec.env, setup.replay.hindsight_goals, learner.update.carry, remembers, seed
        )

    def _learn(self, rollout: Rollout) -> dict[str, float]:
        for relabelled in self._hindsight.relabelled(rollout):
            self.learner.store_synthetic(relabelled)
        return super()._learn(rollout)
