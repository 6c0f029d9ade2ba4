"""What a replay server holds and does. It knows nothing of Ray: callers that must wait are coroutines."""

import asyncio
import collections
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bellmax.agents.base import OffPolicyAgent
from bellmax.data import experience
from bellmax.data.experience import Rollout, Span
from bellmax.data.specs import EnvSpec
from bellmax.distributed.weights import Weights
from bellmax.errors import BellmaxError, WaitError, warn
from bellmax.learning.sources import News
from bellmax.learning.updates import Learning
from bellmax.replay.buffer import ReplayBuffer
from bellmax.replay.config import Replay
from bellmax.replay.ring import Drawn
from bellmax.settings import Count, Natural, Positive, Settings
from bellmax.storage import checkpoints
from bellmax.storage.names import fill, named_arrays


class Terms(Settings):
    """The settings of a `ReplayServer`, which describes them."""

    name: str
    spec: EnvSpec
    agent: OffPolicyAgent | None
    replay: Replay | None
    length: Count
    queue: Count | None
    min_size: Natural
    samples_per_insert: Positive | None
    slack: Natural
    checkpoint: Path | None
    checkpoint_seconds: Positive


class Table:
    def __init__(self, terms: Terms) -> None:
        self.terms, self.learning = terms, terms.agent and Learning(terms.agent, terms.spec)
        self.buffer: ReplayBuffer | None = None
        self.measured = self.learning and self.learning.fresh_statistics()
        if terms.replay and self.learning:
            self.buffer, self.absorb = self.learning.buffer(terms.replay), jax.jit(self.learning.absorb)
        elif terms.replay:
            self.buffer = ReplayBuffer(terms.spec, replay=terms.replay, length=terms.length)
        self.queue = collections.deque[Rollout]()
        self.inserted = self.sampled = self.version = 0
        self.weights: Weights | None = None
        self.waited = {"add": 0.0, "sample": 0.0}
        self.changed, self.save_is_due = asyncio.Event(), False
        if terms.checkpoint and terms.checkpoint.exists():
            checkpoints.restore_checkpoint(terms.checkpoint, table=self)

    async def describe(self) -> Terms:
        return self.terms

    async def add(self, rollout: Rollout, timeout: float | None) -> None:
        await self._until("add", self._why_not_add, timeout)
        if self.buffer:
            stored = self.terms.spec.conform(rollout, self.buffer._carry)
            self.buffer._write(stored, Span.of(rollout))
            if self.learning:
                self.measured = self.absorb(self.measured, stored)
        else:
            self.terms.spec.conform(rollout)
            self.queue.append(jax.tree.map(np.array, rollout))  # out of the object store
        self.inserted += int(rollout.valid.sum())
        self._moved_on()

    async def sample(self, count: int, correction: float | None, timeout: float | None) -> tuple[Drawn, News]:
        if not self.buffer:
            raise BellmaxError(f"The table {self.terms.name!r} is a queue. Call take().")
        await self._until("sample", self._why_not_sample, timeout)
        drawn = jax.device_get(self.buffer.sample(count, correction=correction))
        self.sampled += count
        self._moved_on()
        return drawn, News(self.inserted, jax.device_get(jax.tree.leaves(self.measured)))

    async def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        assert self.buffer
        self.buffer.update_priorities(keys, priorities)

    async def take(self, timeout: float | None) -> Rollout:
        if self.buffer:
            raise BellmaxError(f"The table {self.terms.name!r} is no queue. Call sample(count).")
        await self._until("sample", lambda: None if self.queue else "a rollout: the queue is empty", timeout)
        rollout = self.queue.popleft()
        self.sampled += int(rollout.valid.sum())
        self._moved_on()
        return rollout

    async def publish(self, weights: Weights) -> None:
        self.weights, self.version = weights, time.time_ns()  # A count would start again after a restart.
        self._moved_on()

    async def policy(self, known: int, timeout: float | None) -> tuple[int, Weights | None]:
        """The weights are left out if the caller's are the newest, or all that there is."""
        await self._until(None, lambda: None if known or self.weights else "a policy: none is published", timeout)
        return (self.version, self.weights) if self.version not in (0, known) else (known, None)

    async def statistics(self) -> dict[str, float]:
        size = self.buffer._windows() if self.buffer else len(self.queue)
        waits = {f"{side}_wait_seconds": seconds for side, seconds in self.waited.items()}
        capacity = self.buffer.capacity if self.buffer else self.terms.queue or 0
        return {"size": size, "capacity": capacity, "inserted": self.inserted, "sampled": self.sampled, **waits}

    async def save(self) -> None:
        if self.terms.checkpoint is None:
            raise BellmaxError(f"The table {self.terms.name!r} has no file. Start it with checkpoint=.")
        checkpoints.save_checkpoint(self.terms.checkpoint, table=self)

    @property
    def _lead(self) -> float:
        """The transitions by which writers are ahead of samplers. One side is always free to go on."""
        rate = self.terms.samples_per_insert
        return self.inserted - self.terms.min_size - self.sampled / rate if rate else 0

    def _why_not_add(self) -> str | None:
        if self.terms.queue and len(self.queue) >= self.terms.queue:
            return f"a reader: the queue is full with {len(self.queue)} rollouts"
        if self._lead > self.terms.slack and self.buffer and self.buffer._can_draw(self.buffer._state):
            return f"samplers: {self._balance()}"
        return None

    def _why_not_sample(self) -> str | None:
        assert self.buffer
        if self.inserted < self.terms.min_size:
            return f"writers: it has {self.inserted:,} transitions, and min_size is {self.terms.min_size:,}"
        if self._lead < -self.terms.slack:
            return f"writers: {self._balance()}"
        return None if self.buffer._can_draw(self.buffer._state) else "writers: it holds no whole window yet"

    def _balance(self) -> str:
        terms = self.terms
        return (
            f"{self.sampled:,} windows were sampled for {self.inserted - terms.min_size:,} transitions beyond "
            f"min_size, and samples_per_insert is {terms.samples_per_insert:g} with a slack of {terms.slack:,}"
        )

    async def _until(self, side: str | None, obstacle: Callable[[], str | None], timeout: float | None) -> None:
        start = time.monotonic()
        while reason := obstacle():
            since = time.monotonic()
            try:
                await asyncio.wait_for(self.changed.wait(), None if timeout is None else start + timeout - since)
            except TimeoutError:
                raise WaitError(
                    f"After {timeout:g} s, the table {self.terms.name!r} still waits for {reason}."
                ) from None
            finally:
                if side:
                    self.waited[side] += time.monotonic() - since

    def _moved_on(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()
        if self.terms.checkpoint and not self.save_is_due:
            self.save_is_due = True
            asyncio.get_running_loop().call_later(
                self.terms.checkpoint_seconds, self._save_unasked, self.terms.checkpoint
            )

    def _save_unasked(self, path: Path) -> None:
        self.save_is_due = False
        try:
            checkpoints.save_checkpoint(path, table=self)
        except BellmaxError as error:
            warn(str(error))

    def _snapshot(self) -> dict[str, Any]:
        return {
            "spec": self.terms.spec.to_json(),
            "replay": self.buffer and self.buffer._snapshot(),
            "intake": named_arrays(self.measured),
            "queue": [experience.to_data(rollout) for rollout in self.queue],
            "counts": [self.inserted, self.sampled],
        }

    def _restore(self, snapshot: dict[str, Any]) -> None:
        EnvSpec.from_json(snapshot["spec"]).require_same(self.terms.spec, "the saved one", "The spec")
        if (snapshot["replay"] is None) != (self.buffer is None):
            raise BellmaxError("One of them is a queue, and the other is not.")
        if self.buffer:
            self.buffer._restore(snapshot["replay"])
        self.measured = fill(self.measured, snapshot["intake"])
        self.queue.extend(map(experience.from_data, snapshot["queue"]))
        self.inserted, self.sampled = snapshot["counts"]
