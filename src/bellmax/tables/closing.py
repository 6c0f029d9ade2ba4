"""The estimate with which a run on a `Log` ends."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Literal

from bellmax.drivers.offline import offline_driver
from bellmax.errors import BellmaxError, kept_warnings
from bellmax.learning.engine import LearnerEngine
from bellmax.policies.engine import PolicyEngine
from bellmax.policies.function import PolicyFunction
from bellmax.tables.cross_fitting import CrossFitted, cross_fitted
from bellmax.tables.data import LogData, reads_each_row_once
from bellmax.tables.estimation import FEWEST_ROWS

CHEAP_ROWS = 200_000


class NoEstimateError(Exception):
    """Says why a run has no estimate."""


@dataclasses.dataclass(frozen=True)
class ClosingEstimate:
    """Repeats a run's learning on parts of its log. `origin` loads the policy that the run started from, if any."""

    data: LogData
    learner: LearnerEngine
    seed: int
    devices: int | Literal["all"]
    origin: Callable[[], PolicyFunction | None]

    @property
    def folds(self) -> int:
        is_cheap = reads_each_row_once(self.learner.setup.agent) and self.data.rows.count <= CHEAP_ROWS
        given = self.data.rows.decisions.source.folds
        return (5 if is_cheap else 3) if given is None else given

    @property
    def has_read_every_row(self) -> bool:
        return reads_each_row_once(self.learner.setup.agent) and self.learner.steps >= self.data.rows.count

    def __call__(self, is_stopped: Callable[[], bool]) -> CrossFitted:
        if self.data.rows.count < FEWEST_ROWS:
            raise NoEstimateError(f"An estimate needs at least {FEWEST_ROWS} rows.")
        try:
            origin = self.origin()
        except BellmaxError as error:
            raise NoEstimateError(f"It needs the policy that the run started from. {error}") from None
        if origin is not None and self.data.rows.are_counted_in(origin.preprocessor.row_counts):
            raise NoEstimateError("The policy that the run started from had learned from these rows already.")
        with kept_warnings():  # The run itself has given them.
            return cross_fitted(
                self.data, self.learner.policy, self.folds, partial(self._learned_from, origin, is_stopped)
            )

    def _learned_from(
        self, origin: PolicyFunction | None, is_stopped: Callable[[], bool], part: LogData
    ) -> PolicyEngine:
        setup, steps = self.learner.setup, self.learner.steps
        if reads_each_row_once(setup.agent):
            steps = max(steps * len(part.order) // len(self.data.order), 1)
        learner = LearnerEngine(setup, self.seed, steps, self.devices)
        if origin is not None:
            learner.start_from(origin)
        driver = offline_driver(part, learner, None)
        while learner.steps < steps:
            if is_stopped():
                raise NoEstimateError("It was interrupted. The policy is saved, and resuming makes the estimate.")
            list(driver.advance(steps))
        return learner.policy
