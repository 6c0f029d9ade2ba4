"""Runs jobs, such as the trials of a study, in parallel processes. All their reports arrive in the caller's thread."""

import collections
import selectors
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cloudpickle

from bellmax.compute.memory import is_out_of_memory
from bellmax.envs.python.process import Process
from bellmax.errors import BellmaxError, kept_warnings, with_traceback

ATTEMPTS = 3
POLL_SECONDS = 0.2
"""On Windows, Ctrl-C takes effect only when a wait ends."""
KILLED = (-9, -15, 128 + 15)
"""The exit codes after SIGKILL and SIGTERM. The system's out-of-memory killer sends the first."""

Reporter = Callable[[int, float], bool]
"""A function that takes a job's progress and its score, and returns whether the job should go on."""


class JobOutcome(NamedTuple):
    error: BellmaxError | None
    warnings: list[str]
    cut_short: bool = False
    """Whether it was killed or ran out of memory, which may be no fault of its settings."""
    result: Any = None


def outcome_of(work: Callable[[Reporter], Any], report: Reporter) -> JobOutcome:
    with kept_warnings() as messages:
        try:
            return JobOutcome(None, messages, result=work(report))
        except BellmaxError as error:
            return JobOutcome(type(error)(with_traceback(error)), messages, cut_short=is_out_of_memory(error))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return JobOutcome(BellmaxError(f"It ran out of memory: {error!r:.200}."), messages, cut_short=True)


class Job(NamedTuple):
    work: Callable[[Reporter], Any]
    report: Reporter
    finish: Callable[[JobOutcome], None]
    discard: Callable[[JobOutcome], None] = lambda outcome: None
    """Forgets what an attempt has reported, before the job is run again."""
    attempt: int = 1


class JobRunner:
    """Runs jobs in up to `size` processes, or in this one if `size` is 0.

    A job whose process dies or runs out of memory is run again, and in its last attempt it has the machine to itself.
    """

    def __init__(self, size: int, argument: str) -> None:
        """`argument` is the name under which the user gave the size."""
        self._argument = argument
        self._size = size
        self._idle: list[Process] = []
        self._busy = selectors.DefaultSelector()
        self._again = collections.deque[Job]()

    def run(self, jobs: Iterable[Job]) -> None:
        """Takes each job only when a process is free for it, so that it can depend on all results so far."""
        fresh = iter(jobs)
        while True:
            if job := self._again.popleft() if self._again else next(fresh, None):
                self._attempt(job)
            elif running := len(self._busy.get_map()):
                self._wait(until=running - 1)
            else:
                return

    def _attempt(self, job: Job) -> None:
        if not self._size:
            self._settle(job, outcome_of(job.work, job.report))
            return
        is_last = job.attempt == ATTEMPTS
        if is_last:
            self._wait(until=0)
            while self._idle:
                self._idle.pop().end(patience=0)
        self._start(job)
        self._wait(until=0 if is_last else self._size - 1)

    def _start(self, job: Job) -> None:
        try:
            pickled = cloudpickle.dumps(job.work)
        except Exception as error:
            raise BellmaxError(
                f"The environment or another argument cannot be sent to another process: {error}. "
                f"Create what cannot be pickled inside a factory, or use {self._argument}=0."
            ) from None
        process = self._idle.pop() if self._idle else Process("bellmax.runs.worker", "Its process")
        self._busy.register(process.channel.connection, selectors.EVENT_READ, (process, job))
        process.send((sys.path, pickled))

    def _wait(self, until: int) -> None:
        while len(self._busy.get_map()) > until:
            for key, _ in self._busy.select(POLL_SECONDS):
                self._receive(*key.data)

    def _receive(self, process: Process, job: Job) -> None:
        try:
            message = process.channel.receive()
        except OSError as error:
            self._busy.unregister(process.channel.connection)
            death = BellmaxError(f"{process.fate(error, None)}.")
            self._settle(job, JobOutcome(death, [], cut_short=process.process.returncode in KILLED), died=True)
            return
        if isinstance(message, JobOutcome):
            self._busy.unregister(process.channel.connection)
            self._idle.append(process)
            self._settle(job, message)
        else:
            process.send(job.report(*message))

    def _settle(self, job: Job, outcome: JobOutcome, died: bool = False) -> None:
        if (died or outcome.cut_short) and job.attempt < ATTEMPTS:
            job.discard(outcome)
            self._again.append(job._replace(attempt=job.attempt + 1))
        else:
            job.finish(outcome)

    def close(self) -> None:
        for process in (*self._idle, *(key.data[0] for key in self._busy.get_map().values())):
            process.end(patience=0)
        self._busy.close()
