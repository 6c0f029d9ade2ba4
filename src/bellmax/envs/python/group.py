"""Several environments stepped in turn, in this process or inside a worker."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from bellmax.data.specs import EnvSpec
from bellmax.envs.adapters.interfaces import Adapter
from bellmax.envs.base import member_seed
from bellmax.envs.python.runner import EnvRunner
from bellmax.envs.python.step_buffer import StepBuffer
from bellmax.errors import BellmaxError


class Group:
    def __init__(self, build: Callable[[], Any], indices: range, mask_key: str, info: tuple[str, ...]) -> None:
        self.runners: list[EnvRunner] = []
        try:
            for index in indices:
                self.runners.append(EnvRunner(build(), index, mask_key, info))
            if len({id(_innermost(runner.env)) for runner in self.runners}) < len(indices):
                raise BellmaxError(
                    "The same environment object was given for several environments. "
                    "Pass its class, or a function that makes a new one on each call."
                )
        except BaseException:
            self.close()
            raise

    def specs(self) -> list[EnvSpec]:
        return [runner.spec for runner in self.runners]

    def attach(self, buffer: StepBuffer) -> None:
        for runner in self.runners:
            runner.attach(buffer)

    def step(self) -> None:
        for runner in self.runners:
            runner.step()

    def restart(self, seed: int | None, players: int | None, generation: int = 0) -> None:
        for runner in self.runners:
            own_seed = None if seed is None else member_seed(seed, runner.index, generation)
            runner.restart(own_seed, math.inf if players is None else int(runner.index < players))

    def snapshot(self) -> list[Any]:
        return [runner.snapshot() for runner in self.runners]

    def restore(self, snapshots: Sequence[Any]) -> list[str | None]:
        return [runner.restore(snapshots[runner.index]) for runner in self.runners]

    def close(self) -> None:
        for runner in self.runners:
            getattr(runner.env, "close", lambda: None)()


def _innermost(env: Any) -> Any:
    env = getattr(env, "unwrapped", env)
    return env.original if isinstance(env, Adapter) else env
