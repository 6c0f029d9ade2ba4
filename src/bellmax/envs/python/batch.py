"""Gymnasium environments, in this process or in workers. Where they run never changes the result."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np

from bellmax.data import checks
from bellmax.data.experience import TimeStep
from bellmax.data.spaces import ArraySpec
from bellmax.envs.base import Envs
from bellmax.envs.doubts import Doubts
from bellmax.envs.python.group import Group
from bellmax.envs.python.pool import Pool
from bellmax.envs.python.step_buffer import StepBuffer
from bellmax.envs.source import Env
from bellmax.errors import BellmaxError, EnvError, warn
from bellmax.settings import checked
from bellmax.settings.limits import at_most


class PythonEnvs(Envs):
    def __init__(
        self, source: Env, doubts: Doubts, build: Callable[[], Any], num_envs: int, workers: int, helping: bool = False
    ) -> None:
        super().__init__(source, num_envs, doubts)
        checked(num_envs, Annotated[int, at_most(65_536)], "For environments written in Python, num_envs")
        self.workers = workers
        self.group: Pool | Group
        if workers:
            self.group = Pool(source, num_envs, workers, helping)
        else:
            self.group = Group(build, range(num_envs), source.declarations)
        try:
            self.spec, *others = self.group.specs()
            for index, other in enumerate(others, 1):
                if other != self.spec:
                    self.spec.require_same(other, "environment 0", f"Environment {index}")
            if isinstance(self.group, Pool):
                self.buffer = self.group.share_buffer(self.spec)
            else:
                self.buffer = StepBuffer(self.spec, num_envs)
                self.group.attach(self.buffer)
            self.mask_source = self.group.mask_sources()[0]
            for message in self.group.take_doubts():
                doubts(message)
        except BaseException:
            self.close()
            raise
        columns = zip(self.spec.observation.leaves, self.buffer.observation, strict=True)
        self._floats = [(leaf, column) for leaf, column in columns if leaf.storage.kind == "f"]

    def step(self, action: Any) -> TimeStep:
        for column, value in zip(self.buffer.action, self.spec.action.flatten(action), strict=True):
            if np.shape(value) != column.shape:
                raise BellmaxError(f"A batch of actions must have shape {column.shape}, but has {np.shape(value)}.")
            column[...] = value
        for message in self.group.step() or ():
            self.doubts(message)
        for leaf, column in self._floats:
            if np.count_nonzero(np.isfinite(column)) < column.size:
                self._refuse(leaf, column)
        step = self.buffer.read()
        if self.source.truncation_is_terminal:
            checks.make_terminal(step)
        return step

    def _refuse(self, leaf: ArraySpec, column: np.ndarray) -> None:
        for index, value in enumerate(column):
            try:
                leaf.to_storage(value)
            except BellmaxError as error:
                raise EnvError(f"Environment {index}, step {self.group.snapshot()[index]['steps']}: {error}") from None

    def restart(self, seed: int | None = None, players: int | None = None) -> None:
        self.group.restart(seed, players)

    def _set_attr(self, name: str, value: Any) -> None:
        self.group.set_attr(name, value)

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return self.group.call(name, args, kwargs)

    def info_keys(self) -> list[str]:
        return self.group.info_keys()

    def snapshot(self) -> Any:
        return self.group.snapshot()

    def restore(self, snapshot: Any) -> None:
        problems = {index: problem for index, problem in enumerate(self.group.restore(snapshot)) if problem}
        if problems:
            warn(
                f"Environments {list(problems)} cannot return to their place, because {next(iter(problems.values()))}. "
                "They start new episodes, so this run will differ from an uninterrupted one."
            )

    def close(self) -> None:
        self.group.close(owned=self.source.is_factory)
