"""The ordinary collector, as it runs in a Ray process."""

import contextlib
import copy
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bellmax.acting.collectors import collector_for
from bellmax.agents.base import Collection
from bellmax.data.experience import Rollout
from bellmax.distributed.hosting import SentPolicy
from bellmax.envs.base import Envs
from bellmax.errors import kept_warnings


class Delivery(NamedTuple):
    rollout: Rollout
    episodes: dict[str, np.ndarray]
    steps_per_second: float
    warnings: list[str]


class RemoteCollector:
    """Runs a collector for a remote actor. Its methods return their warnings, which belong in the user's process."""

    def __init__(self, make_envs: Callable[[], Envs], attributes: dict[str, Any], seed: int) -> None:
        with kept_warnings() as self._opening_warnings:
            envs = make_envs()
            for name, value in attributes.items():
                envs.set_attr(name, value)
            self._collector = collector_for(envs, seed)

    def collect(self, weights: SentPolicy, epsilon: float | None, collection: Collection) -> Delivery:
        start = time.perf_counter()
        with kept_warnings() as messages:
            rollout = self._collector.run(weights.policy(epsilon), collection)
            episodes = self._collector.episodes_of(rollout)
        messages, self._opening_warnings = self._opening_warnings + messages, []
        return Delivery(rollout, episodes, rollout.valid.sum() / (time.perf_counter() - start), messages)

    def set_attr(self, name: str, value: Any) -> list[str]:
        with kept_warnings() as messages:
            self._collector.envs.set_attr(name, value)
        return messages

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return self._collector.envs.call(name, *args, **kwargs)

    def snapshot(self) -> dict[str, Any]:
        return self._collector.snapshot()

    def restore(self, snapshot: dict[str, Any]) -> list[str]:
        with kept_warnings() as messages:
            self._collector.restore(copy.deepcopy(snapshot))  # Arrays arrive read-only.
        return messages

    def close(self) -> list[str]:
        with kept_warnings() as messages, contextlib.closing(self._collector.envs) as envs:
            envs.conclude()
        return messages
