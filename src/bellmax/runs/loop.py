"""The training loop. Between rounds it fires triggers, logs a row and saves a checkpoint, in that order."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from bellmax.acting.journal import ACTIONS
from bellmax.drivers.base import Driver, Round
from bellmax.errors import BellmaxError
from bellmax.evaluation.evidence import Evidence
from bellmax.evaluation.findings import findings, remarks, what_was_checked
from bellmax.evaluation.records import record_findings
from bellmax.games import outcomes
from bellmax.policies.engine import PolicyEngine
from bellmax.runs.display import Display
from bellmax.runs.ending import Ending
from bellmax.runs.log import MetricsLog
from bellmax.runs.metrics import Meter
from bellmax.runs.signals import Signals
from bellmax.runs.writer import RunWriter, how_to_resume
from bellmax.settings import checked
from bellmax.storage.checkpoints import Restorable
from bellmax.storage.folder import Row
from bellmax.storage.names import named_arrays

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
        ending: Ending,
        writer: RunWriter | None,
    ) -> None:
        self.ending = ending
        self.learner = driver.learner
        self.envs = driver.envs
        self.folder = writer.folder if writer else None
        self._driver = driver
        self._supervisor = supervisor = ending.supervisor
        self._actions = [*(supervisor.actions if supervisor else ()), *actions]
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
        self._start = ending.start
        self.parts: dict[str, Restorable] = {**driver.parts, "meter": self._meter, "start": self._start}
        self.parts |= {"best episode": ending.episodes}
        self.parts |= supervisor.parts if supervisor else {}
        self.seconds: dict[str, float] = {}
        """The time spent on each activity, once the run has ended."""

    @property
    def metrics(self) -> Row:
        present = {} if self._extra is None else self._meter.row(self.learner.steps, self._extra)
        return self._meter.latest | present

    @property
    def policy(self) -> PolicyEngine:
        return self.ending.delivered or self.learner.policy

    def evidence(self) -> Evidence:
        policy = self.learner.policy.function
        return Evidence(
            self.rows,
            self._settings,
            policy.model.spec.inputs,
            named_arrays(policy),
            self.folder,
            self.ending.verdict,
            self.ending.estimate,
            self.ending.delivery,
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
            has_all = self.ending.closing is not None and self.ending.closing.has_read_every_row
            advice = "That is every row of its log." if has_all else "Ask for more to extend it."
            display.say(f"The run already has {self.learner.steps:,} steps. {advice}")
            self._conclude(display, signals)
            return
        self.ending.record_preview()
        start_up = self._rounds(run, display, signals, started)
        if signals.received:
            advice = f" Saved; continue with {how_to_resume(self.folder.path)}." if self.folder else ""
            display.say(f"Stopped at step {self.learner.steps:,}.{advice}")
            return
        seconds = {"start-up": start_up, **self._driver.take_seconds()}
        self.seconds = seconds | {"other": time.perf_counter() - started - sum(seconds.values())}
        if self._reason:
            display.say(f"Stopped early: {self._reason}")
        display.summarize(self.learner.steps, self.seconds)
        self._conclude(display, signals)

    def _conclude(self, display: Display, signals: Signals) -> None:
        if not self.rows:  # The log of a finished run has been removed.
            return
        self.ending.reach(self.learner.policy, self.evidence(), display, lambda: signals.received is not None)
        if signals.received:
            return
        evidence = self.evidence()
        found = findings(evidence)
        if self.folder and (self.ending.judge or self.ending.estimate or self.ending.delivery):
            record_findings(self.folder, self.learner.steps, found)
        if evidence.contest:
            display.say(outcomes.about_mixed_strategies(self.learner.policy.function))
        for finding in found:
            display.say(f"Finding: {finding}")
        for remark in remarks(evidence):
            display.say(remark)
        if not found:
            display.say(what_was_checked(evidence))

    def _rounds(self, run: object, display: Display, signals: Signals, started: float) -> float:
        """Runs all the rounds, and returns the seconds from `started` to the end of the first."""
        intervals = [self._log_every, self._checkpoint_every or self.total, *(every for every, _ in self._actions)]
        if self.folder:
            self._log = MetricsLog(self.folder, self.rows, self.learner.steps)
        before, start_up = self.learner.steps, None
        self._meter.start(before)
        if before == 0:
            self._take_in(self._driver.prepare())
            self._start.record(self.learner.policy)
            if self._supervisor:
                self._supervisor.begin()
        while True:
            next_due = min(self.total, *((before // every + 1) * every for every in intervals))
            self._take_in(self._driver.advance(next_due))
            if start_up is None:
                start_up = time.perf_counter() - started
                self._driver.take_seconds()
            ending = self._between_rounds(run, before, self.learner.steps, signals)
            display.update(self.learner.steps, self._meter.latest | self.ending.shown())
            if ending:
                return start_up
            before = self.learner.steps

    def _take_in(self, rounds: Iterable[Round]) -> None:
        for outcome in rounds:
            self.ending.episodes.add(outcome.samples.pop(ACTIONS, None), outcome.samples)
            self._meter.add(outcome)
            if self._supervisor:
                self._supervisor.add(outcome.samples)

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
            extra |= self._supervisor.check(is_forced=True) if self._supervisor else {}
        if extra or finished or due(self._log_every):
            extra |= self._supervisor.metrics() if self._supervisor else {}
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
