"""Groups of environments in worker processes, which are restarted when they die or hang."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import cloudpickle

from bellmax.data.specs import EnvSpec
from bellmax.envs.failures import NotForWorkers
from bellmax.envs.python.channel import Channel, map_memory, new_memory
from bellmax.envs.python.group import Group
from bellmax.envs.python.step_buffer import StepBuffer
from bellmax.envs.source import DEFAULT_TIMEOUT, Env
from bellmax.errors import BellmaxError, EnvError, warn

FIRST_RESET_SECONDS = 20.0
"""On top of the timeout, since a simulator may load its world only then."""


@functools.cache
def _launcher(process: int) -> ThreadPoolExecutor:
    """Linux ends a worker with the thread that started it, so they all start from one that lasts."""
    return ThreadPoolExecutor(1, f"bellmax-launcher-{process}")


class Worker:
    def __init__(self, indices: range, memory: int | str) -> None:
        self.indices = indices
        ours, theirs = socket.socketpair()
        # The workers are the parallelism; a thread pool in each would only fight the others.
        variables = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **os.environ}
        package_home = str(Path(__file__).parents[3])
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), package_home]))
        python = sys.executable
        if sys.platform == "win32" and sys.prefix != sys.base_prefix:
            # A venv's python.exe only launches the real one, which must get the socket. So does multiprocessing.
            variables["__PYVENV_LAUNCHER__"] = python
            python = getattr(sys, "_base_executable", python)
        command = [python, "-P", "-m", "bellmax.envs.python.worker", str(os.getpid()), str(theirs.fileno())]
        inherited = () if sys.platform == "win32" else (theirs.fileno(), int(memory))
        with theirs:
            options: Any = {"stdin": subprocess.PIPE, "pass_fds": inherited, "env": variables, "process_group": 0}
            self.process = _launcher(os.getpid()).submit(lambda: subprocess.Popen(command, **options)).result()
            assert self.process.stdin
            with self.process.stdin:
                if sys.platform == "win32":
                    self.process.stdin.write(theirs.share(self.process.pid))
        self.channel = Channel(ours)

    def send(self, request: Any) -> None:
        try:  # noqa: SIM105 (this runs on every step)
            self.channel.send(request)
        except OSError:
            pass  # The wait for its reply finds that it is dead.

    def end(self, patience: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        if sys.platform != "win32":
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)  # with whatever its simulators started
        self.process.kill()
        self.process.wait()
        self.channel.close()

    def fate(self, error: OSError, timeout: float | None) -> str:
        """Ends a worker that failed to reply, and says what became of it."""
        hung = isinstance(error, TimeoutError)
        self.end(0 if hung else 1)
        what = f"gave no answer in {timeout:g} s" if hung else f"died with exit code {self.process.returncode}"
        return f"The worker of environments {list(self.indices)} {what}"


class Pool:
    """Behaves as one `Group` of all the environments. With `helping`, this process steps a share of them too."""

    def __init__(self, source: Env, num_envs: int, workers: int, helping: bool) -> None:
        self.source, self.num_envs = source, num_envs
        self.seed = self.restarts = 0
        self.players: int | None = None
        try:
            self.build = cloudpickle.dumps(source.builder())
        except BellmaxError:
            raise
        except Exception as error:
            raise NotForWorkers(
                f"The environment's factory cannot be sent to a worker: {error}. "
                "Create what cannot be pickled inside the factory, or use workers=0."
            ) from None
        self.memory = new_memory()
        self.workers: list[Worker] = []
        self._end_workers = weakref.finalize(self, _close, self.workers, self.memory)
        self.own = Group(source.builder(), range(0), source.mask_key, source.info)
        try:
            edges = [num_envs * index // (workers + helping) for index in range(workers + helping + 1)]
            self.workers += [Worker(range(*pair), self.memory) for pair in pairwise(edges[helping:])]
            self.own = Group(source.builder(), range(edges[helping]), source.mask_key, source.info)
            self._open(self.workers)
        except BaseException:
            self.close()
            raise

    def close(self, owned: bool = True) -> None:
        if self._end_workers.alive:
            self._end_workers()
            self.own.close(owned)

    def _open(self, workers: Sequence[Worker]) -> None:
        for worker in workers:
            worker.send(("make", sys.path, self.build, len(worker.indices)))
        for worker in workers:
            self._expect(worker, self.source.timeout and max(self.source.timeout, DEFAULT_TIMEOUT))
            worker.send(("open", worker.indices, self.source.mask_key, self.source.info))
        for worker in workers:
            self._expect(worker, self.source.timeout and self.source.timeout + FIRST_RESET_SECONDS)

    def _expect(self, worker: Worker, timeout: float | None) -> None:
        """Waits for a step of setting up, whose failure another restart would not cure."""
        try:
            reply = worker.channel.receive(timeout)
        except OSError as error:
            advice = "Raise Env(timeout=) if it needs longer" if isinstance(error, TimeoutError) else "Try workers=0"
            raise EnvError(f"{worker.fate(error, timeout)} while starting. {advice}.") from None
        if isinstance(reply, BellmaxError):
            raise reply

    def _ask(self, request: Any, own_part: Callable[[], Any], patient: bool = False) -> list[Any]:
        if not self._end_workers.alive:
            raise BellmaxError("These environments are closed.")
        timeout = None if patient else self.source.timeout
        for worker in self.workers:
            worker.send(request)
        try:
            replies = [own_part(), *[self._reply(index, request, timeout) for index in range(len(self.workers))]]
        except BaseException:
            self.close()  # Replies are still on their way, and would be taken for those of the next request.
            raise
        for reply in replies:
            if isinstance(reply, BellmaxError):
                raise reply
        return [item for reply in replies for item in reply or ()]

    def _call(self, method: str, *arguments: Any, patient: bool = False) -> list[Any]:
        return self._ask((method, *arguments), lambda: getattr(self.own, method)(*arguments), patient)

    def _reply(self, index: int, request: Any, timeout: float | None) -> Any:
        while True:
            try:
                return self.workers[index].channel.receive(timeout)
            except OSError as error:
                self._replace(index, self.workers[index].fate(error, timeout))
                self.workers[index].send(request)

    def _replace(self, index: int, fate: str) -> None:
        if self.restarts == self.source.restarts:
            raise EnvError(f"{fate}, after {self.restarts} restarts. Mend the environment, or raise Env(restarts=).")
        self.restarts += 1
        warn(f"{fate}. Restart {self.restarts} of {self.source.restarts}: their episodes begin anew.")
        worker = self.workers[index] = Worker(self.workers[index].indices, self.memory)
        self._open([worker])
        for request in (self.attachment, ("restart", self.seed, self.players, self.restarts)):
            worker.send(request)
            self._expect(worker, DEFAULT_TIMEOUT)

    def specs(self) -> list[EnvSpec]:
        return self._call("specs")

    def mask_sources(self) -> list[str | None]:
        return self._call("mask_sources")

    def info_keys(self) -> list[str]:
        return self._call("info_keys") if self._end_workers.alive else []

    def take_doubts(self) -> list[str]:
        return self._call("take_doubts")

    def share_buffer(self, spec: EnvSpec) -> StepBuffer:
        buffer = StepBuffer(spec, self.num_envs, map_memory(self.memory, StepBuffer.size(spec, self.num_envs)))
        self.attachment = ("attach", self.memory, spec, self.num_envs)
        self._ask(self.attachment, lambda: self.own.attach(buffer))
        return buffer

    def step(self) -> list[str]:
        return self._ask(None, self.own.step)

    def restart(self, seed: int | None, players: int | None) -> None:
        self.seed = self.seed if seed is None else seed
        self.players = None if players is None else 0  # A replaced worker sits the round out.
        self._call("restart", seed, players)

    def snapshot(self) -> list[Any]:
        return self._call("snapshot")

    def restore(self, snapshots: Sequence[Any]) -> list[str | None]:
        return self._call("restore", snapshots, patient=True)


def _close(workers: Sequence[Worker], memory: int | str) -> None:
    for worker in workers:
        worker.send(("close",))
    for index, worker in enumerate(workers):
        worker.end(patience=2 if index == 0 else 0.5)
    if isinstance(memory, int):
        os.close(memory)
