"""The training loop. Between rounds it fires triggers, logs a row and saves a checkpoint, in that order."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bellmax.drivers.base import Driver
from bellmax.errors import BellmaxError
from bellmax.evaluation.evidence import Evidence
from bellmax.evaluation.findings import findings, remarks
from bellmax.evaluation.records import record_estimate, record_findings, stored_estimate
from bellmax.evaluation.start import Start
from bellmax.games import outcomes
from bellmax.runs.display import Display
from bellmax.runs.log import MetricsLog
from bellmax.runs.metrics import Meter
from bellmax.runs.signals import Signals
from bellmax.runs.writer import RunWriter, how_to_resume
from bellmax.settings import checked
from bellmax.settings.tables import listed
from bellmax.storage.checkpoints import Restorable
from bellmax.storage.folder import Row
from bellmax.storage.names import named_arrays
from bellmax.tables.closing import ClosingEstimate, NoEstimateError
from bellmax.tables.cross_fitting import CrossFitted

CHECKPOINT_SECONDS = 60.0
CHECKPOINT_SHARE = 0.05
"""Where saving is slow, timed checkpoints become rarer, so that they take at most this share of the run's time."""
TimedAction = tuple[int, Callable[[Any], Any]]
"""An interval in steps, and a function that is called with the `Run` whenever the steps pass a multiple of it."""


class Loop:
    """Owns a run's metrics, its log and the timing of its checkpoints. `settings` is its stored configuration."""

    def __init__(
        self,
        settings: Mapping[str, Any],
        driver: Driver,
        actions: Sequence[TimedAction],
        start: Start,
        writer: RunWriter | None,
        closing: ClosingEstimate | None = None,
    ) -> None:
        self._closing = closing
        self.estimate: CrossFitted | None = None
        self.learner = driver.learner
        self.envs = driver.envs
        self.folder = writer.folder if writer else None
        self._driver = driver
        self._actions = actions
        self._writer = writer
        self._settings = settings
        self.total: int = settings["steps"]
        self._checkpoint_every = checked(settings["checkpoint_every"], int | None, "checkpoint_every")
        log_every = checked(settings["log_every"], int | None, "log_every")
        self._log_every = log_every or min(max(self.total // 100, 1), 10_000)
        self._meter = Meter(self.learner.setup.agent.gamma)
        self.rows: list[Row] = []
        self._extra: Row | None = None
        """While triggers fire, the metrics that they have returned so far."""
        self._log: MetricsLog | None = None
        self._stopping = False
        self._reason: str | None = None
        self._save_at = time.monotonic() + CHECKPOINT_SECONDS
        self._start = start
        self.parts: dict[str, Restorable] = {**driver.parts, "meter": self._meter, "start": self._start}
        self.seconds: dict[str, float] = {}
        """The time spent on each activity, once the run has ended."""

    @property
    def metrics(self) -> Row:
        present = {} if self._extra is None else self._meter.row(self.learner.steps, self._extra)
        return self._meter.latest | present

    def evidence(self) -> Evidence:
        policy = self.learner.policy.function
        return Evidence(
            self.rows,
            self._settings,
            policy.model.spec.inputs,
            named_arrays(policy),
            self.folder,
            estimate=self.estimate,
        )

    def stop(self, reason: str | None) -> None:
        self._stopping = True
        self._reason = self._reason or reason

    def go(self, run: object, display: Display, signals: Signals, started: float) -> None:
        """Trains until the run ends or a signal arrives. `run` is the `Run` that the actions are called with."""
        if self.folder:
            self.rows = [row for row in self.folder.rows() if row["steps"] <= self.learner.steps]
        if self.learner.steps >= self.total:
            if self._writer:
                self._writer.repair_last_policy(self.learner.policy.function)
            has_all = self._closing is not None and self._closing.has_read_every_row
            advice = "That is every row of its log." if has_all else "Ask for more to extend it."
            display.say(f"The run already has {self.learner.steps:,} steps. {advice}")
            self._estimate(display, signals)
            return
        start_up = self._rounds(run, display, signals, started)
        if signals.received:
            advice = f" Saved; continue with {how_to_resume(self.folder.path)}." if self.folder else ""
            display.say(f"Stopped at step {self.learner.steps:,}.{advice}")
            return
        seconds = {"start-up": start_up, **self._driver.take_seconds()}
        self.seconds = seconds | {"other": time.perf_counter() - started - sum(seconds.values())}
        if self._reason:
            display.say(f"Stopped early: {self._reason}")
        display.summarize(self.learner.steps, self._score_in_words(), self.seconds)
        self._estimate(display, signals)
        evidence = self.evidence()
        if evidence.contest:
            display.say(outcomes.about_mixed_strategies(self.learner.policy.function))
        for finding in findings(evidence):
            display.say(f"Finding: {finding}")
        for remark in remarks(evidence):
            display.say(remark)

    def _estimate(self, display: Display, signals: Signals) -> None:
        """Estimates the worth of a policy from a log. This follows the last checkpoint, so it risks nothing."""
        if self._closing is None or not self._closing.folds:
            return
        steps = self.learner.steps
        self.estimate = stored_estimate(self.folder, steps) if self.folder else None
        if self.estimate is None:
            display.say(f"To estimate its worth, it learns {self._closing.folds} more times, each without some rows.")
            try:
                self.estimate = self._closing(lambda: signals.received is not None)
            except NoEstimateError as reason:
                display.say(f"The run has no estimate. {reason}")
                return
            if self.folder:
                record_findings(self.folder, steps, findings(self.evidence()))
                record_estimate(self.folder, steps, self.estimate)
        for sentence in self.estimate.in_words():
            display.say(sentence)

    def _score_in_words(self) -> str:
        for evaluation in listed(self._settings["evaluate"]):
            last = next((row for row in reversed(self.rows) if f"{evaluation['name']}_return" in row), {})
            if table := outcomes.in_metrics(last, f"{evaluation['name']}_"):
                return f" In its last evaluation of {evaluation['episodes']} games, {outcomes.in_words(table)}."
        returns = self._meter.recent_returns
        recent = "last training episode" if len(returns) == 1 else f"last {len(returns)} training episodes"
        return f" Mean return of the {recent}: {sum(returns) / len(returns):,.5g}." if returns else ""

    def _rounds(self, run: object, display: Display, signals: Signals, started: float) -> float:
        """Runs all the rounds, and returns the seconds from `started` to the end of the first."""
        intervals = [self._log_every, self._checkpoint_every or self.total, *(every for every, _ in self._actions)]
        if self.folder:
            self._log = MetricsLog(self.folder, self.rows, self.learner.steps)
        if self.learner.steps == 0:
            self._start.record(self.learner.policy)
        self._meter.start(self.learner.steps)
        start_up = None
        while True:
            before = self.learner.steps
            next_due = min(self.total, *((before // every + 1) * every for every in intervals))
            for outcome in self._driver.advance(next_due):
                self._meter.add(outcome)
            if start_up is None:
                start_up = time.perf_counter() - started
                self._driver.take_seconds()
            ending = self._between_rounds(run, before, self.learner.steps, signals)
            display.update(self.learner.steps, self._meter.latest)
            if ending:
                return start_up

    def _between_rounds(self, run: object, before: int, steps: int, signals: Signals) -> bool:
        """Does what is due, and returns whether the run ends here."""

        def due(every: int) -> bool:
            return steps // every > before // every

        extra: Row = {}
        self._extra = extra
        try:
            for every, action in self._actions:
                if due(every):
                    extra |= _numbers(action(run))
        except Exception:  # The state is consistent, so an error in a trigger need not cost any training.
            self._record(steps, extra, due, interrupted=True)
            raise
        return self._record(steps, extra, due, interrupted=signals.received is not None)

    def _record(self, steps: int, extra: Row, due: Callable[[int], bool], interrupted: bool) -> bool:
        self._extra = None
        finished = steps >= self.total or self._stopping
        if finished:
            extra = self._start.compared_with(self.learner.policy) | extra
        if extra or finished or due(self._log_every):
            row = self._meter.take_row(steps, extra)
            self.rows.append(row)
            if self._log:
                self._log.write(row)
        if finished and self.folder:  # Before the last checkpoint, after which a crash would leave nothing to resume.
            record_findings(self.folder, steps, findings(self.evidence()))
        ending = finished or interrupted
        if ending or (due(self._checkpoint_every) if self._checkpoint_every else time.monotonic() > self._save_at):
            self._save(steps)
        return ending

    def _save(self, steps: int) -> None:
        start = time.monotonic()
        if self._log and self._writer:
            self._log.sync()
            self._writer.save(steps, self.parts, self.learner.policy.function)
        self._save_at = time.monotonic() + max(CHECKPOINT_SECONDS, (time.monotonic() - start) / CHECKPOINT_SHARE)


def _numbers(result: object) -> Row:
    try:
        return {str(name): float(value) for name, value in result.items()} if isinstance(result, Mapping) else {}
    except (TypeError, ValueError):
        raise BellmaxError(f"A dict that a trigger returns must hold single numbers, but is {result!r:.120}.") from None
