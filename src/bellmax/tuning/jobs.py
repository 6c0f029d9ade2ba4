"""Runs trials in parallel processes. All their reports arrive in the caller's thread."""

import collections
import selectors
import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple

import cloudpickle

from bellmax.envs.python.process import Process
from bellmax.errors import BellmaxError
from bellmax.runs.experiment import Experiment
from bellmax.tuning.trial import Reporter, TrialOutcome, run_trial

ATTEMPTS = 3
POLL_SECONDS = 0.2
"""On Windows, Ctrl-C takes effect only when a wait ends."""
KILLED = (-9, -15, 128 + 15)
"""The exit codes after SIGKILL and SIGTERM. The system's out-of-memory killer sends the first."""


class Job(NamedTuple):
    plan: Experiment
    report: Reporter
    finish: Callable[[TrialOutcome], None]
    discard: Callable[[TrialOutcome], None]
    """Forgets what an attempt has reported, before the job is run again."""
    attempt: int = 1


class JobRunner:
    """Runs jobs in up to `size` processes, or in this one if `size` is 0.

    A job whose process dies or runs out of memory is run again, and in its last attempt it has the machine to itself.
    """

    def __init__(self, size: int) -> None:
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
            self._settle(job, run_trial(job.plan, job.report))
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
            pickled = cloudpickle.dumps(job.plan)
        except Exception as error:
            raise BellmaxError(
                f"The environment, a trigger or the agent cannot be sent to another process: {error}. "
                "Create what cannot be pickled inside a factory, or use processes=0."
            ) from None
        process = self._idle.pop() if self._idle else Process("bellmax.tuning.worker", "Its process")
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
            self._settle(job, TrialOutcome(death, [], cut_short=process.process.returncode in KILLED), died=True)
            return
        if isinstance(message, TrialOutcome):
            self._busy.unregister(process.channel.connection)
            self._idle.append(process)
            self._settle(job, message)
        else:
            process.send(job.report(*message))

    def _settle(self, job: Job, outcome: TrialOutcome, died: bool = False) -> None:
        if (died or outcome.cut_short) and job.attempt < ATTEMPTS:
            job.discard(outcome)
            self._again.append(job._replace(attempt=job.attempt + 1))
        else:
            job.finish(outcome)

    def close(self) -> None:
        for process in (*self._idle, *(key.data[0] for key in self._busy.get_map().values())):
            process.end(patience=0)
        self._busy.close()
