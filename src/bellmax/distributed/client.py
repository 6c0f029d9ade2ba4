"""A program's connection to a replay server."""

import contextlib
import math
import time
from typing import Any, Self

from bellmax.data.experience import Rollout
from bellmax.data.specs import EnvSpec
from bellmax.distributed import hosting
from bellmax.distributed.cluster import connection, ray
from bellmax.distributed.hosting import SentPolicy
from bellmax.distributed.table import ServerSettings
from bellmax.errors import BellmaxError, WaitError
from bellmax.learning.learner import ServedReplay
from bellmax.learning.sources import Server, ServerProgress
from bellmax.policies.policy import Policy, engine_of
from bellmax.replay.buffer import checked_draw, checked_priorities
from bellmax.replay.config import Replay
from bellmax.replay.ring import Drawn
from bellmax.settings import NonNegative, checked

NAMESPACE = "bellmax"
RETRY_SECONDS = 0.2


class ReplayClient(ServedReplay):
    """A connection to a table that a `ReplayServer` holds. Close it, or use it in a `with`.

    Args:
        name: The table's name.
        address: The Ray cluster's HOST:PORT, unless this program has joined it already.
        timeout: Seconds that any call may wait, for the table to exist or come back, or for its limiter.
            None waits without end.
    """

    def __init__(self, name: str, *, address: str | None = None, timeout: float | None = 60.0) -> None:
        self._name = checked(name, str, "name")
        self._timeout = checked(timeout, NonNegative | None, "timeout")
        self._handle: Any = None
        self._published: SentPolicy | None = None
        self._policy: Policy | None = None
        self._version = 0
        self._closed = False
        with contextlib.ExitStack() as stack:
            self._open(stack, checked(address, str | None, "address"))
            self._settings: ServerSettings = self._call("describe")
            self._ending = stack.pop_all()

    def _open(self, stack: contextlib.ExitStack, address: str | None) -> None:
        stack.enter_context(connection.to(address, may_start=False))

    @property
    def spec(self) -> EnvSpec:
        """The spec that the table's rollouts must fit."""
        return self._settings.spec

    @property
    def address(self) -> str:
        """The address that other programs pass to reach the table."""
        return connection.address

    def add(self, rollout: Rollout) -> None:
        """Stores a rollout of any length, from any number of environments. It can be an actor's observer."""
        self._call("add", checked(rollout, Rollout, "rollout"), self._timeout)

    def sample(self, count: int, *, correction: float | None = None) -> Drawn:
        """Draws `count` windows as `rollout, keys, weights`, as a `ReplayBuffer` does."""
        return self._draw(*checked_draw(count, correction))[0]

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Sets the priorities of drawn windows. It does not wait for the server."""
        arguments = checked_priorities(self._settings.replay or Replay(), keys, priorities)
        self._found(None).call.remote("update_priorities", *arguments)

    def take(self) -> Rollout:
        """Removes and returns the oldest rollout of a queue."""
        # Waiting is a call that removes nothing, since the server keeps waiting for a reader that died or gave up.
        deadline = self._deadline()
        while True:
            try:
                rollout: Rollout = self._call("take", 0)
                return rollout
            except WaitError:
                if time.monotonic() > deadline:
                    raise
            self._call("wait_for_rollout", self._timeout)

    def publish(self, policy: Policy) -> None:
        """Leaves a policy on the server, for collectors to fetch."""
        checked(policy, Policy, "policy").spec.require_same(self.spec, "the policy", "The table's spec", any_order=True)
        self._published = SentPolicy.of(engine_of(policy))
        self._call("publish", self._published)

    def fetch_policy(self) -> Policy:
        """Returns the policy that was published last. Its weights are transferred only when they are new."""
        self._version, weights = self._call("policy", self._version, self._timeout)
        self._policy = Policy(weights.policy()) if weights else self._policy
        assert self._policy is not None
        return self._policy

    def statistics(self) -> dict[str, float]:
        """Returns `size` in windows, `capacity` in rows, the transitions `inserted` and the windows `sampled` so far,
        `add_wait_seconds` and `sample_wait_seconds`. A queue's `size` and `capacity` are in rollouts.
        """
        return dict(self._call("statistics"))

    def save(self) -> None:
        """Writes the table's checkpoint now."""
        self._call("save")

    def close(self) -> None:
        self._closed = True
        self._ending.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _draw(self, count: int, correction: float | None) -> tuple[Drawn, ServerProgress]:
        return self._call("sample", count, correction, self._timeout)

    def _server(self) -> Server:
        setup = self._settings.setup()
        if setup is None:
            raise BellmaxError(f"A Learner needs a table that is made for it. Start {self._name!r} with agent=.")
        return Server(self._name, setup, self._draw, self.update_priorities)

    def _call(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the table, and retries while the server is being restarted."""
        deadline = None
        while True:
            try:
                if deadline and self._published:  # Otherwise new collectors and the learner would wait for each other.
                    hosting.result(self._found(deadline).call.remote("publish", self._published))
                return hosting.result(self._found(deadline).call.remote(method, *arguments))
            except hosting.crash_errors():
                self._handle = None
                deadline = deadline or self._deadline()
                self._pause(deadline)

    def _found(self, deadline: float | None) -> Any:
        if self._closed:
            raise BellmaxError(f"This connection to {self._name!r} is closed.")
        while self._handle is None:
            try:
                self._handle = ray().get_actor(self._name, NAMESPACE)
            except ValueError:
                self._pause(deadline := deadline or self._deadline())
        return self._handle

    def _deadline(self) -> float:
        return time.monotonic() + (math.inf if self._timeout is None else self._timeout)

    def _pause(self, deadline: float) -> None:
        if time.monotonic() > deadline:
            raise WaitError(f"After {self._timeout:g} s, no ReplayServer named {self._name!r} runs at {self.address}.")
        time.sleep(RETRY_SECONDS)
