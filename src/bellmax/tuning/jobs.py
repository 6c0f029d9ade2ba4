"""Running trials side by side. Their reports all arrive in the caller's thread."""

import selectors
import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import cloudpickle

from bellmax.envs.python.process import Process
from bellmax.errors import BellmaxError
from bellmax.runs.experiment import Experiment
from bellmax.tuning.trial import Outcome, Report, run_trial


class Job(NamedTuple):
    plan: Experiment
    report: Report
    finish: Callable[[Outcome], None]


class Crew:
    """Up to `size` processes. With 0, jobs run in this one."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._idle: list[Process] = []
        self._busy = selectors.DefaultSelector()

    def run(self, jobs: Iterable[Job]) -> None:
        """Takes each job only when a process is free for it, so that it can depend on all results so far."""
        for job in jobs:
            if not self._size:
                job.finish(run_trial(job.plan, job.report))
                continue
            self._start(job)
            self._wait(until=self._size - 1)
        self._wait(until=0)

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
            for key, _ in self._busy.select():
                self._hear(*key.data)

    def _hear(self, process: Process, job: Job) -> None:
        try:
            message = process.channel.receive()
        except OSError as error:
            self._busy.unregister(process.channel.connection)
            job.finish(Outcome(BellmaxError(f"{process.fate(error, None)}."), []))
            return
        if isinstance(message, Outcome):
            self._busy.unregister(process.channel.connection)
            self._idle.append(process)
            job.finish(message)
        else:
            process.send(job.report(*message))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in (*self._idle, *(key.data[0] for key in self._busy.get_map().values())):
            process.end(patience=0)
        self._busy.close()
