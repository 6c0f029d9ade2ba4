"""Groups of environments in worker processes, which are restarted when they die or hang."""

import os
import sys
import weakref
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import cloudpickle

from bellmax.data.specs import EnvSpec
from bellmax.envs import attributes
from bellmax.envs.buffers import StepBuffer, size_of, step_buffers
from bellmax.envs.failures import NotForWorkers
from bellmax.envs.python.group import Group
from bellmax.envs.python.process import Process, map_memory, new_memory
from bellmax.envs.source import DEFAULT_TIMEOUT, Env
from bellmax.errors import BellmaxError, EnvError, warn

FIRST_RESET_SECONDS = 20.0
"""Extra time for the first reset, on top of the timeout, since a simulator may load its world only then."""


class Worker(Process):
    def __init__(self, indices: range, memory: int | str) -> None:
        super().__init__("bellmax.envs.python.worker", f"The worker of environments {list(indices)}", memory)
        self.indices = indices


class WorkerPool:
    """Behaves like one `Group` of all the environments. With `helping`, this process steps a share of them too."""

    def __init__(self, source: Env, num_envs: int, workers: int, helping: bool) -> None:
        self.source, self.num_envs = source, num_envs
        self.seed = self.restarts = 0
        self.players: int | None = None
        self.attributes: dict[str, Any] = {}
        """The attributes set so far, which a replacement worker needs too."""
        build = source.builder()
        try:
            self.build = cloudpickle.dumps(build)
        except Exception as error:
            raise NotForWorkers(
                f"The environment's factory cannot be sent to a worker: {error}. "
                "Create what cannot be pickled inside the factory, or use workers=0."
            ) from None
        self.memory = new_memory()
        self.workers: list[Worker] = []
        self._end_workers = weakref.finalize(self, _close, self.workers, self.memory)
        self.own = Group(build, build, range(0), source.declarations)
        try:
            edges = [num_envs * index // (workers + helping) for index in range(workers + helping + 1)]
            self.workers += [Worker(range(*pair), self.memory) for pair in pairwise(edges[helping:])]
            self.own = Group(build, build, range(edges[helping]), source.declarations)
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
            worker.send(("open", worker.indices, self.source.declarations))
        for worker in workers:
            self._expect(worker, self.source.timeout and self.source.timeout + FIRST_RESET_SECONDS)

    def _expect(self, worker: Worker, timeout: float | None) -> None:
        """Waits for the reply to a setup request. A failure is fatal, since another restart would fail the same way."""
        try:
            reply = worker.channel.receive(timeout)
        except OSError as error:
            advice = "Raise Env(timeout=) if it needs longer" if isinstance(error, TimeoutError) else "Try workers=0"
            raise EnvError(f"{worker.fate(error, timeout)} while starting. {advice}.") from None
        if isinstance(reply, BellmaxError):
            raise reply

    def _request(self, request: Any, own_part: Callable[[], Any], has_timeout: bool = True) -> list[Any]:
        if not self._end_workers.alive:
            raise BellmaxError("These environments are closed.")
        timeout = self.source.timeout if has_timeout else None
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

    def apply(self, method: Callable[..., Any], *arguments: Any, has_timeout: bool = True) -> Any:
        """Calls a method of `Group` on every group, and concatenates the lists that they return."""

        def own_part() -> Any:
            try:
                return method(self.own, *arguments)
            except BellmaxError as error:  # Returned like a worker's error, so the pool stays open for a last save.
                return error

        return self._request((method.__name__, *arguments), own_part, has_timeout)

    def _reply(self, index: int, request: Any, timeout: float | None) -> Any:
        while True:
            try:
                return self.workers[index].channel.receive(timeout)
            except OSError as error:
                self._replace(index, self.workers[index].fate(error, timeout))
                self.workers[index].send(request)

    def _replace(self, index: int, fate: str) -> None:
        if self.restarts == self.source.restarts:
            raise EnvError(f"{fate}, after {self.restarts} restarts. Fix the environment, or raise Env(restarts=).")
        self.restarts += 1
        warn(
            f"{fate}. Restart {self.restarts} of {self.source.restarts}: their episodes start again. The environments "
            "are recreated, and lose any state that they kept from one episode to the next."
        )
        worker = self.workers[index] = Worker(self.workers[index].indices, self.memory)
        self._open([worker])
        settings = [("set_attr", *pair) for pair in self.attributes.items()]
        for request in (self.attachment, *settings, ("restart", self.seed, self.players, self.restarts)):
            worker.send(request)
            self._expect(worker, DEFAULT_TIMEOUT)

    def info_keys(self) -> list[str]:
        return self.apply(Group.info_keys) if self._end_workers.alive else []

    def share_buffers(self, specs: Sequence[EnvSpec]) -> list[StepBuffer]:
        buffers = step_buffers(specs, self.num_envs, map_memory(self.memory, size_of(specs, self.num_envs)))
        self.attachment = ("attach", self.memory, specs, self.num_envs)
        self._request(self.attachment, lambda: self.own.attach(buffers))
        return buffers

    def step(self) -> list[str]:
        return self._request(None, self.own.step)

    def conclude(self, stays_open: bool) -> list[str]:
        return self.apply(Group.conclude, stays_open) if self._end_workers.alive else []

    def restart(self, seed: int | None, players: int | None) -> None:
        self.seed = self.seed if seed is None else seed
        self.players = None if players is None else 0  # A replacement worker idles until the next restart.
        self.apply(Group.restart, seed, players)

    def begin(self, seeds: Sequence[int]) -> None:
        self.players = 0
        self.apply(Group.begin, seeds)

    def set_attr(self, name: str, value: Any) -> None:
        sent = _sendable(value, name)
        self.apply(Group.set_attr, name, value)
        self.attributes[name] = sent

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        _sendable((args, kwargs), name)
        return self.apply(Group.call, name, args, kwargs)

    def restore(self, snapshots: Sequence[Any]) -> list[str | None]:
        self.attributes = dict(pair for _, each in snapshots[0]["attributes"] for pair in attributes.from_data(each))
        return self.apply(Group.restore, snapshots, has_timeout=False)


def _sendable(value: Any, name: str) -> Any:
    """Returns a copy of the value, as a worker would receive it."""
    try:
        return cloudpickle.loads(cloudpickle.dumps(value))
    except Exception as error:
        raise BellmaxError(f"The value given for {name} cannot be sent to a worker: {error}.") from None


def _close(workers: Sequence[Worker], memory: int | str) -> None:
    for worker in workers:
        worker.send(("close",))
    for index, worker in enumerate(workers):
        worker.end(patience=2 if index == 0 else 0.5)
    if isinstance(memory, int):
        os.close(memory)
