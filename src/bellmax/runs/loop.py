"""A run's main loop: rounds, and between them triggers, log rows and checkpoints, in that order."""

import time
from collections.abc import Callable, Mapping, Sequence

from bellmax.drivers.base import Driver
from bellmax.errors import BellmaxError
from bellmax.runs.display import Display
from bellmax.runs.metrics import Log, Row
from bellmax.runs.run import Run
from bellmax.runs.signals import Signals
from bellmax.runs.triggers import Action
from bellmax.storage.checkpoints import Restorable

CHECKPOINT_SECONDS = 60.0
CHECKPOINT_SHARE = 0.05
"""Where saving is slow, timed checkpoints grow rarer so as to take at most this share of the run."""


class Loop:
    def __init__(
        self,
        run: Run,
        driver: Driver,
        actions: Sequence[tuple[int, Action]],
        total: int,
        log_every: int | None,
        checkpoint_every: int | None,
    ) -> None:
        self.run, self.driver, self.actions, self.total = run, driver, actions, total
        self.log_every, self.checkpoint_every = log_every or min(max(total // 100, 1), 10_000), checkpoint_every
        self.parts: dict[str, Restorable] = {**driver.parts, "meter": run._meter}
        self.save_at = time.monotonic() + CHECKPOINT_SECONDS

    def go(self, display: Display, signals: Signals, started: float) -> None:
        run, meter, steps, start_up = self.run, self.run._meter, self.run.steps, None
        self.log = run._folder and Log(run._folder.path, steps)
        intervals = [self.log_every, self.checkpoint_every or self.total, *(every for every, _ in self.actions)]
        meter.start(steps)
        ending = steps >= self.total
        while not ending:
            before = steps
            for outcome in self.driver.advance(min(self.total, *((steps // n + 1) * n for n in intervals))):
                meter.add(outcome)
            steps = run.steps
            if start_up is None:
                start_up = time.perf_counter() - started
                self.driver.seconds.clear()
            ending = self._between_rounds(before, steps, signals)
            display.update(steps, meter.latest)
        if start_up is None:
            if run._folder:  # A crash may have come between the last checkpoint and its policy.
                run._folder.save_policy(run.policy)
            display.say(f"The run already has {steps:,} steps. Ask for more to extend it.")
        elif signals.received:
            way_on = f" Saved; continue with resume=True or `bellmax resume {run.run_dir}`." if run._folder else ""
            display.say(f"Stopped at step {steps:,}.{way_on}")
        else:
            seconds = {"start-up": start_up, **self.driver.seconds}
            run._seconds = seconds | {"other": time.perf_counter() - started - sum(seconds.values())}
            display.summarize(steps, meter.recent_returns, run._seconds)

    def _between_rounds(self, before: int, steps: int, signals: Signals) -> bool:
        """Does what is due, and returns whether the run ends here."""

        def due(every: int) -> bool:
            return steps // every > before // every

        extra: Row = {}
        try:
            for every, action in self.actions:
                if due(every):
                    extra |= _numbers(action(self.run))
        except Exception:  # The state is whole, so a fault in a trigger need not cost any training.
            self._record(steps, extra, due, interrupted=True)
            raise
        return self._record(steps, extra, due, interrupted=signals.received is not None)

    def _record(self, steps: int, extra: Row, due: Callable[[int], bool], interrupted: bool) -> bool:
        finished = steps >= self.total or self.run._stopping
        if extra or finished or due(self.log_every):
            row = self.run._meter.take_row(steps, extra)
            if self.log:
                self.log.write(row)
        ending = finished or interrupted
        if ending or (due(self.checkpoint_every) if self.checkpoint_every else time.monotonic() > self.save_at):
            self._save(steps)
        return ending

    def _save(self, steps: int) -> None:
        start = time.monotonic()
        if self.log and self.run._folder:
            self.log.sync()
            self.run._folder.save(steps, self.parts, self.run.policy)
        self.save_at = time.monotonic() + max(CHECKPOINT_SECONDS, (time.monotonic() - start) / CHECKPOINT_SHARE)


def _numbers(result: object) -> Row:
    try:
        return {str(name): float(value) for name, value in result.items()} if isinstance(result, Mapping) else {}
    except (TypeError, ValueError):
        raise BellmaxError(f"A dict that a trigger returns must hold single numbers, but is {result!r:.120}.") from None
