"""Watches over a run that has limits or starts from a rule, and chooses the policy that it delivers."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bellmax.acting.episodes import COST, EpisodeTracker, arrivals_of
from bellmax.constraints.controller import PriceController
from bellmax.data.experience import Rollout
from bellmax.evaluation.delivery import DeliveryRecord
from bellmax.evaluation.scores import cost_scores
from bellmax.evaluation.selection import CHECKS, Selection
from bellmax.learning.engine import LearnerEngine
from bellmax.policies.engine import PolicyEngine
from bellmax.storage.checkpoints import Restorable
from bellmax.storage.folder import Row


class Supervisor:
    """Scores the greedy policy at intervals, for the choice in the end and for the prices of any limits."""

    def __init__(
        self, learner: LearnerEngine, selection: Selection, total: int, from_rule: bool, is_offline: bool
    ) -> None:
        self.selection = selection
        self.parts: dict[str, Restorable] = {"selection": selection}
        self.actions: list[tuple[int, Callable[[Any], Any]]] = [(max(total // CHECKS, 1), lambda run: self.check())]
        self._learner = learner
        self._total = total
        self._is_offline = is_offline
        self._from_rule = from_rule
        self._controller = None
        if learner.setup.spec.constraints:
            controller = self._controller = self.parts["prices"] = PriceController(learner, total, from_rule)
            self.actions.append((controller.every, lambda run: controller.adjust()))

    def begin(self) -> None:
        """Keeps the policy that stands for a rule, to fall back on. On a dataset, this shows how long episodes are."""
        if self._from_rule or self._is_offline:
            self.check(is_forced=True)

    def add(self, samples: Mapping[str, np.ndarray]) -> None:
        """Takes the samples of a round of training."""
        if len(samples.get("length", ())):
            self.selection.add_lengths(samples["length"])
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

        # Where episodes never end, evaluation sees only their beginning, and training alone shows the long run.
        prices = self._controller.prices if self._controller else {}
        is_endless = not (self.selection.longest or self._is_offline)
        suspect = [key for key, price in prices.items() if is_endless and price.is_exceeded_in_training]
        result = self.selection.check(self._learner.policy, self._learner.steps, watch, is_forced, suspect)
        if result is None:
            return {}
        row = {"greedy_return": float(result.returns.mean())}
        for key, price in prices.items():
            scores = cost_scores(result, key)
            row[f"greedy_{COST}{key}"] = float(scores.mean())
            if not is_endless:
                price.add_check(scores, self.selection.trial_episodes())
        return row

    def deliver(self, is_stopped: Callable[[], bool]) -> tuple[PolicyEngine, DeliveryRecord]:
        return self.selection.deliver(self._learner.policy, self._learner.steps, is_stopped)
