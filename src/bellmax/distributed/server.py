"""`ReplayServer`, which starts a table on Ray."""

import contextlib
import functools
from pathlib import Path
from typing import Any

from bellmax.agents import catalog
from bellmax.agents.base import OffPolicyAgent
from bellmax.data.specs import EnvSpec
from bellmax.distributed import hosting
from bellmax.distributed.client import NAMESPACE, ReplayClient
from bellmax.distributed.cluster import connection, ray
from bellmax.distributed.table import ServerSettings, ServerTable
from bellmax.errors import BellmaxError
from bellmax.learning.setup import final_agent
from bellmax.replay.buffer import ONE_TRANSITION
from bellmax.replay.config import Replay
from bellmax.settings import checked
from bellmax.storage.files import PathLike


class ReplayServer(ReplayClient):
    """A named table on Ray, which lasts until it is closed or its program ends. It is also a client of itself.

    Args:
        name: The name by which clients find the table.
        spec: The environment's spec, from `envs.spec`.
        agent: The off-policy agent whose `Learner` will use it. It sets the windows, and the defaults of the limiter.
        replay: The capacity and the way of drawing. The default is `Replay()`.
        length: Without an agent, the transitions in one drawn window.
        queue: Makes it a first-in-first-out queue of at most this many rollouts, in place of a replay.
        min_size: Transitions to insert before sampling starts. The default is the agent's `warmup_steps`.
        samples_per_insert: Windows to sample for each transition after those; the side that is ahead waits.
            The default keeps the agent's `updates_per_step`. 0 sets no limit, as does having no agent.
        slack: The transitions by which either side may be ahead.
        checkpoint: A file on this machine. The table starts from it, and saves to it at intervals and on closing.
        checkpoint_seconds: The time between those saves.
        address: A Ray cluster's HOST:PORT. None takes the Ray that this program has joined, or starts one here.
        timeout: The seconds that any call may wait, as for `ReplayClient`.
    """

    def __init__(
        self,
        name: str,
        spec: EnvSpec,
        *,
        agent: OffPolicyAgent | None = None,
        replay: Replay | None = None,
        length: int = ONE_TRANSITION,
        queue: int | None = None,
        min_size: int | None = None,
        samples_per_insert: float | None = None,
        slack: int = 1000,
        checkpoint: PathLike | None = None,
        checkpoint_seconds: float = 60.0,
        address: str | None = None,
        timeout: float | None = 60.0,
    ) -> None:
        if queue and (agent or replay or length != 1 or min_size or samples_per_insert):
            raise BellmaxError("A queue takes none of agent, replay, length, min_size and samples_per_insert.")
        if checked(agent, OffPolicyAgent | None, "agent") and agent:
            agent = final_agent(agent, checked(spec, EnvSpec, "spec"))
            catalog.require_fit(agent, spec)
            if length != 1:
                raise BellmaxError("The agent sets the length of windows. Leave out length=.")
        self._settings = ServerSettings(
            name=name,
            spec=spec,
            agent=agent,
            replay=None if queue else replay or Replay(),
            length=length,
            queue=queue,
            min_size=min_size,
            samples_per_insert=samples_per_insert,
            slack=slack,
            checkpoint=checkpoint and checked(checkpoint, Path, "checkpoint").absolute(),  # type: ignore[arg-type]
            checkpoint_seconds=checkpoint_seconds,
        )
        super().__init__(name, address=address, timeout=timeout)

    def _open(self, stack: contextlib.ExitStack, address: str | None) -> None:
        stack.enter_context(connection.to(address))
        # The table runs on this node, where its checkpoint is. If Ray restarts it, it reads that file again.
        here = ray().util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            ray().get_runtime_context().get_node_id(), soft=False
        )
        options: dict[str, Any] = {"num_cpus": 0, "max_restarts": -1, "scheduling_strategy": here}
        build = functools.partial(ServerTable, self._settings)
        try:
            self._handle = hosting.start(hosting.WaitingHost, build, name=self._name, namespace=NAMESPACE, **options)
        except ValueError:
            raise BellmaxError(f"A table named {self._name!r} runs already. Reach it with ReplayClient.") from None
        self._own = self._handle  # Ray ends an actor whose first handle is dropped.
        stack.callback(ray().kill, self._own)

    def close(self) -> None:
        """Saves the table if it has a checkpoint, and ends it."""
        try:
            if self._settings.checkpoint and not self._closed:
                self.save()
        finally:
            super().close()
