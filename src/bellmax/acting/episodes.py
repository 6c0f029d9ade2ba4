"""Tracks the returns and lengths of episodes across rollouts."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from bellmax.data.declarations import BEST_REWARD, Constraint
from bellmax.data.experience import TimeStep
from bellmax.data.fields import info_in

COST, VIOLATION, STEP_COST = "cost/", "violation/", "step_cost/"
"""The prefixes of a constrained key's samples: its value for each step or episode, whichever the limit is on; whether
each episode exceeded the limit; and its value for each step."""


def arrivals_of(steps: TimeStep) -> TimeStep:
    """Returns the last `T` of a rollout's `T+1` steps, without the observations, which the tracker does not need."""
    fields = {name: values[1:] for name, values in steps.fields.items()}
    return TimeStep(None, steps.reward[1:], steps.first[1:], steps.terminated[1:], steps.truncated[1:], fields=fields)


def over_episodes(key: str, total: np.ndarray, count: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the sum and the mean of a key of info in each episode. The mean is NaN if no step had the key."""
    return {f"info_sum/{key}": total, f"info_mean/{key}": total / np.where(count > 0, count, np.nan)}


class EpisodeTracker:
    def __init__(
        self, num_envs: int, keys: tuple[str, ...] = (), constraints: Iterable[tuple[str, Constraint]] = ()
    ) -> None:
        self._keys = keys
        self._constraints = dict(constraints)
        self.totals = np.zeros((num_envs, 2 + 2 * len(keys)))
        """The return and length of each episode under way, and then the sum and the count of each key of info."""

    def add(self, arrivals: TimeStep) -> dict[str, np.ndarray]:
        """Takes the next `[T, B]` time steps, and returns values for each step and each episode that ended.

        An episode that was interrupted by a restart never ends, and so is never counted.
        """
        first, kept = arrivals.first, info_in(arrivals.fields)
        columns = np.arange(len(self.totals))
        terms = [np.where(first, 0, arrivals.reward), ~first]
        for key in self._keys:
            is_given = ~first & np.isfinite(kept[key])
            terms += [np.where(is_given, kept[key], 0), is_given]
        gains = np.stack(terms, -1, dtype=np.float64)
        sums = np.concatenate([np.zeros_like(gains[:1]), gains.cumsum(0)])
        starts = np.maximum.accumulate(first * np.arange(1, len(sums))[:, None])
        running = sums[1:] - sums[starts, columns] + np.where(starts[..., None] == 0, self.totals, 0)
        self.totals = running[-1]
        ended = arrivals.last & ~first
        info: dict[str, Any] = {f"info/{key}": values[ended] for key, values in kept.items()}
        for number, key in enumerate(self._keys, 1):
            info |= over_episodes(key, running[ended, 2 * number], running[ended, 2 * number + 1])
            if constraint := self._constraints.get(key):
                by_step, total = gains[~first, 2 * number], running[ended, 2 * number]
                is_per_step = constraint.per_step is not None
                excess = constraint.excess(total / running[ended, 1] if is_per_step else total)
                info |= {COST + key: by_step if is_per_step else total, STEP_COST + key: by_step}
                info[VIOLATION + key] = (excess > 0).astype(np.float64)
        if BEST_REWARD in kept:
            info["regret"] = (kept[BEST_REWARD] - arrivals.reward)[~first]
        steps = {"reward": gains[~first, 0], "age": running[~first, 1]}
        cut = running[ended & ~arrivals.terminated, :2]
        return {"return": running[ended, 0], "length": running[ended, 1], "cut": cut, **steps, **info}
