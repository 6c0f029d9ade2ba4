"""What a run finds out about its policy once the last checkpoint is saved, so that nothing is at risk."""

from collections.abc import Callable

from bellmax.evaluation.budget import InterruptedPlayError
from bellmax.evaluation.delivery import DeliveryRecord
from bellmax.evaluation.evidence import Evidence
from bellmax.evaluation.judge import Judge
from bellmax.evaluation.records import (
    record_delivery,
    record_estimate,
    record_verdict,
    stored_delivery,
    stored_estimate,
    stored_verdict,
)
from bellmax.evaluation.start import Start
from bellmax.evaluation.verdict import BASELINE, Verdict
from bellmax.policies import storage
from bellmax.policies.engine import PolicyEngine
from bellmax.runs.best_episode import BestEpisode, EpisodeKeeper, record_best_episode
from bellmax.runs.display import Display
from bellmax.runs.supervisor import Supervisor
from bellmax.settings.tags import CODE
from bellmax.storage.folder import Row, RunFolder
from bellmax.storage.names import fill
from bellmax.tables.closing import ClosingEstimate, NoEstimateError
from bellmax.tables.cross_fitting import CrossFitted

LONG_SECONDS = 60
"""After a run that took this long, its evaluation is announced, since that may take a while too."""


class Ending:
    """Owns the policy that a run delivers, its verdict, and for a run on a `Log` its estimate.

    `judge` is None if the verdict is turned off. Without a `supervisor`, the run delivers its last policy.
    """

    def __init__(
        self,
        start: Start,
        judge: Judge | None,
        closing: ClosingEstimate | None,
        supervisor: Supervisor | None,
        episodes: EpisodeKeeper,
        folder: RunFolder | None,
    ) -> None:
        self.start = start
        self.judge = judge
        self.closing = closing
        self.supervisor = supervisor
        self.episodes = episodes
        self.best_episode: BestEpisode | None = None
        self._folder = folder
        self.delivered: PolicyEngine | None = None
        self.delivery: DeliveryRecord | None = None
        self.verdict = Verdict()
        self.estimate: CrossFitted | None = None

    def shown(self) -> Row:
        """Returns the baseline's score, for the progress display."""
        score = self.judge.preview.score_of(BASELINE) if self.judge else None
        return {} if score is None else {BASELINE: score}

    def record_preview(self) -> None:
        if self._folder and self.judge and self.shown():
            record_verdict(self._folder, 0, self.judge.preview)

    def reach(self, policy: PolicyEngine, run: Evidence, display: Display, is_stopped: Callable[[], bool]) -> None:
        """Shows the estimate and the verdict. It computes and stores those that the run's folder does not hold yet."""
        if self.closing and self.closing.folds:
            self._estimate(self.closing, int(run.steps), display, is_stopped)
        if self.supervisor:
            try:
                self._deliver(self.supervisor, policy, int(run.steps), display, is_stopped)
            except InterruptedPlayError:
                return
        if self.judge:
            self._judge(self.judge, self.delivered or policy, run, display, is_stopped)
        if not is_stopped():
            self._keep_best_episode(int(run.steps), display)

    def _keep_best_episode(self, steps: int, display: Display) -> None:
        """Unless the verdict's episodes were all the same, steps may be random, and the best was only the luckiest."""
        played = self.verdict.comparison and self.verdict.comparison.evaluations["policy"]
        self.best_episode = best = self.episodes.best if played and played.is_deterministic else None
        if self._folder:
            record_best_episode(self._folder, steps, best)
        if best and played and best.episode_return - played.returns[0] > 1e-5 * abs(best.episode_return):
            place = self._folder.best_episode if self._folder else "run.best_episode"
            display.say(
                f"All episodes began alike, and the best that training saw has a return of {best.episode_return:,.6g}, "
                f"against the policy's {played.returns[0]:,.6g}. It is kept as {place}, and solve starts from it."
            )

    @property
    def evaluation_steps(self) -> int:
        """The simulator steps that Bellmax has spent on evaluation before the verdict."""
        checks = self.supervisor.selection.spent if self.supervisor else 0
        return self.start.evaluation_steps + checks + (self.delivery.evaluation_steps if self.delivery else 0)

    def _deliver(
        self, supervisor: Supervisor, last: PolicyEngine, steps: int, display: Display, is_stopped: Callable[[], bool]
    ) -> None:
        folder = self._folder
        if folder and folder.delivered_policy.exists() and (stored := stored_delivery(folder, steps)):
            weights = storage.POLICY.read(folder.delivered_policy)["weights"]
            self.delivered, self.delivery = PolicyEngine.of(fill(last.function, weights)), stored
        else:
            self.delivered, self.delivery = supervisor.deliver(is_stopped)
            if folder:  # The policy comes first, since the record says that it is there.
                storage.save(self.delivered.function, folder.delivered_policy)
                record_delivery(folder, steps, self.delivery)
        for sentence in self.delivery.in_words(steps):
            display.say(sentence)

    def _judge(
        self, judge: Judge, policy: PolicyEngine, run: Evidence, display: Display, is_stopped: Callable[[], bool]
    ) -> None:
        folder, baseline = self._folder, judge.preview.baseline
        self.verdict = stored_verdict(folder, run.steps) if folder else Verdict()
        # No file shows whether a baseline that is given as code has changed.
        if self.verdict.comparison is None or baseline not in (None, self.verdict.baseline) or baseline == CODE:
            if run.rows[-1].get("time", 0) - run.rows[0].get("time", 0) > LONG_SECONDS:
                display.say("The policy is now scored on new episodes.")
            self.verdict = judge(policy, self.start, self.evaluation_steps, run, is_stopped)
            if folder and not is_stopped():
                record_verdict(folder, int(run.steps), self.verdict)
        for sentence in self.verdict.for_its_user(folder.path if folder else None, run.settings):
            display.say(sentence)
        if spent := self.verdict.evaluation_steps:
            display.say(f"Evaluation took {spent:,} steps of the environment beside those of training.")

    def _estimate(self, closing: ClosingEstimate, steps: int, display: Display, is_stopped: Callable[[], bool]) -> None:
        self.estimate = stored_estimate(self._folder, steps) if self._folder else None
        if self.estimate is None:
            display.say(f"To estimate its worth, it learns {closing.folds} more times, each without some rows.")
            try:
                self.estimate = closing(is_stopped)
            except NoEstimateError as reason:
                display.say(f"The run has no estimate. {reason}")
                return
            if self._folder:
                record_estimate(self._folder, steps, self.estimate)
        for sentence in self.estimate.in_words():
            display.say(sentence)
