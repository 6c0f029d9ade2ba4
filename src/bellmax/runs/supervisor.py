"""Watches over a run that has limits or starts from a rule, and chooses the policy that it delivers."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bellmax.acting.episodes import COST, EpisodeTracker, arrivals_of
from bellmax.constraints.controller import PriceController
from bellmax.data.experience import Rollout
from bellmax.evaluation.delivery import Delivery
from bellmax.evaluation.scores import cost_scores
from bellmax.evaluation.selection import CHECKS, Selection
from bellmax.learning.engine import LearnerEngine
from bellmax.policies.engine import PolicyEngine
from bellmax.storage.checkpoints import Restorable, Snapshot
from bellmax.storage.folder import Row


class Supervisor:
    """Scores the greedy policy at intervals, for the choice in the end and for the prices of any limits."""

    kind = "supervisor"

    def __init__(
        self, learner: LearnerEngine, selection: Selection, total: int, from_rule: bool, is_offline: bool
    ) -> None:
        self.selection = selection
        self.parts: dict[str, Restorable] = {"supervisor": self, "selection": selection}
        self.actions: list[tuple[int, Callable[[Any], Any]]] = [(max(total // CHECKS, 1), lambda run: self.check())]
        self._learner = learner
        self._total = total
        self._is_offline = is_offline
        self._from_rule = from_rule
        self._length: float | None = None
        self._controller = None
        if learner.setup.spec.constraints:
            controller = self._controller = self.parts["prices"] = PriceController(learner, total, from_rule)
            self.actions.append((controller.every, lambda run: controller.adjust()))

    def begin(self) -> None:
        """Keeps the policy that stands for the rule, so that the run can always fall back on it."""
        if self._from_rule:
            self.check(is_forced=True)

    def add(self, samples: Mapping[str, np.ndarray]) -> None:
        """Takes the samples of a round of training."""
        if len(lengths := samples.get("length", ())):
            self._length = float(np.mean(lengths))
        if self._controller:
            self._controller.add(samples)

    def metrics(self) -> Row:
        return self._controller.metrics() if self._controller else {}

    def check(self, is_forced: bool = False) -> Row:
        """Scores the policy if the steps allow it. On a dataset, these episodes are all that shows the costs."""
        spec, trackers = self._learner.setup.spec, dict[int, EpisodeTracker]()

        def watch(piece: Rollout) -> None:
            if self._is_offline:
                columns = piece.valid.shape[1]
                tracker = trackers.setdefault(columns, EpisodeTracker(columns, spec.info, spec.constraints))
                self.add(tracker.add(arrivals_of(piece.steps)))

        result = self.selection.check(self._learner.policy, self._learner.steps, self._length, watch, is_forced)
        if result is None:
            return {}
        row = {"greedy_return": float(result.returns.mean())}
        for key, price in self._controller.prices.items() if self._controller else ():
            scores = cost_scores(result, key)
            row[f"greedy_{COST}{key}"] = float(scores.mean())
            price.add_check(scores, self.selection.trial_episodes())
        return row

    def deliver(self, is_stopped: Callable[[], bool]) -> tuple[PolicyEngine, Delivery]:
        return self.selection.deliver(self._learner.policy, self._learner.steps, self._length, is_stopped)

    def snapshot(self) -> Snapshot:
        return {"length": self._length}

    def restore(self, snapshot: Snapshot) -> None:
        self._length = snapshot["length"]
