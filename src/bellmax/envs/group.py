"""Several environments stepped in turn, in this process or inside a worker."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from bellmax.envs.base import member_seed
from bellmax.envs.board import Board
from bellmax.envs.foreign import Adapter
from bellmax.envs.member import Member
from bellmax.errors import BellmaxError
from bellmax.specs import EnvSpec


class Group:
    def __init__(self, build: Callable[[], Any], indices: range, mask_key: str, info: tuple[str, ...]) -> None:
        self.members: list[Member] = []
        try:
            for index in indices:
                self.members.append(Member(build(), index, mask_key, info))
            if len({id(_innermost(member.env)) for member in self.members}) < len(indices):
                raise BellmaxError(
                    "The same environment object was given for several environments. "
                    "Pass its class, or a function that makes a new one on each call."
                )
        except BaseException:
            self.close()
            raise

    def specs(self) -> list[EnvSpec]:
        return [member.spec for member in self.members]

    def attach(self, board: Board) -> None:
        for member in self.members:
            member.attach(board)

    def step(self) -> None:
        for member in self.members:
            member.step()

    def restart(self, seed: int | None, players: int | None, generation: int = 0) -> None:
        for member in self.members:
            own_seed = None if seed is None else member_seed(seed, member.index, generation)
            member.restart(own_seed, math.inf if players is None else int(member.index < players))

    def snapshot(self) -> list[Any]:
        return [member.snapshot() for member in self.members]

    def restore(self, snapshots: Sequence[Any]) -> list[str | None]:
        return [member.restore(snapshots[member.index]) for member in self.members]

    def close(self) -> None:
        for member in self.members:
            getattr(member.env, "close", lambda: None)()


def _innermost(env: Any) -> Any:
    env = getattr(env, "unwrapped", env)
    return env.original if isinstance(env, Adapter) else env
