"""The best episode that a run on one fixed instance has seen. It may be better than any that its policy plays."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bellmax.acting.journal import actions_in
from bellmax.data.declarations import total_excess
from bellmax.data.experience import map_arrays
from bellmax.data.specs import EnvSpec
from bellmax.evaluation.records import read_record, write_record
from bellmax.storage.folder import RunFolder

LEAST_EPISODES = 3
"""Fewer episodes do not show that all begin alike."""


@dataclass(frozen=True)
class BestEpisode:
    """The episode with the highest return that training saw, among those that met the limits."""

    actions: list[Any] = field(repr=False)
    """The action for each step, as the environment takes it."""
    episode_return: float


class EpisodeKeeper:
    kind = "best episode"

    def __init__(self, spec: EnvSpec, is_on: bool) -> None:
        self._spec = spec
        self._episodes = 0 if is_on else None
        """The number of episodes so far, or None once they have shown that the instance is not fixed."""
        self._return: float | None = None
        self._actions: np.ndarray | None = None

    def add(self, actions: np.ndarray | None, samples: Mapping[str, np.ndarray]) -> None:
        if self._episodes is None or not len(returns := samples.get("return", np.zeros(0))):
            return
        if actions is None:
            self._episodes = self._return = self._actions = None
            return
        self._episodes += len(returns)
        limits = self._spec.constraints
        for index in np.flatnonzero(returns > (-np.inf if self._return is None else self._return)):
            costs = [samples[f"info_sum/{key}"][index] for key, _ in limits]
            is_better = self._return is None or returns[index] > self._return
            if is_better and not total_excess(limits, costs, samples["length"][index]):
                self._return, self._actions = float(returns[index]), actions[index]

    @property
    def best(self) -> BestEpisode | None:
        if self._actions is None or self._return is None or (self._episodes or 0) < LEAST_EPISODES:
            return None
        return BestEpisode(actions_in(self._actions, self._spec.action), self._return)

    def snapshot(self) -> dict[str, Any]:
        return {"episodes": self._episodes, "return": self._return, "actions": self._actions}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._episodes, self._return, self._actions = snapshot["episodes"], snapshot["return"], snapshot["actions"]


def as_json(result: Any) -> dict[str, Any]:
    """Returns a `BestEpisode` or a `Solution` as plain numbers and lists."""
    fields = {each.name: getattr(result, each.name) for each in dataclasses.fields(result)}
    return fields | {"actions": [map_arrays(lambda part: np.asarray(part).tolist(), each) for each in result.actions]}


def record_best_episode(folder: RunFolder, steps: int, best: BestEpisode | None) -> None:
    if best:
        write_record(folder.best_episode, "best episode", {"steps": steps, **as_json(best)})
    elif folder.best_episode.exists():
        folder.best_episode.unlink()


def stored_actions(folder: RunFolder) -> list[Any]:
    return read_record(folder.best_episode, "best episode", None, lambda content: list(content["actions"])) or []
