"""The ordinary collector, as it runs in a Ray process."""

import copy
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bellmax.acting.collectors import collector_for
from bellmax.acting.episodes import arrivals_of
from bellmax.agents.base import Collection
from bellmax.data.experience import Rollout
from bellmax.distributed.weights import Weights
from bellmax.envs.base import Envs
from bellmax.errors import BellmaxWarning


class Delivery(NamedTuple):
    rollout: Rollout
    episodes: dict[str, np.ndarray]
    steps_per_second: float


class RemoteCollector:
    def __init__(self, make_envs: Callable[[], Envs], seed: int, collection: Collection) -> None:
        self._collector = collector_for(make_envs(), seed)
        self._collection = collection

    def collect(self, weights: Weights, epsilon: float | None) -> Delivery:
        start = time.perf_counter()
        rollout = self._collector.run(weights.policy(epsilon), self._collection)
        episodes = self._collector.episodes_in(arrivals_of(rollout.steps))
        return Delivery(rollout, episodes, rollout.valid.sum() / (time.perf_counter() - start))

    def snapshot(self) -> dict[str, Any]:
        return self._collector.snapshot()

    def restore(self, snapshot: dict[str, Any]) -> list[str]:
        """Returns the warnings, which belong in the user's own process."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", BellmaxWarning)
            self._collector.restore(copy.deepcopy(snapshot))  # Arrays arrive read-only.
        return [str(warning.message) for warning in caught if warning.category is BellmaxWarning]

    def close(self) -> None:
        self._collector.envs.close()
