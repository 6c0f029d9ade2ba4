"""What a replay server holds and does. It knows nothing of Ray: callers that must wait are coroutines."""

import asyncio
import collections
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from bellmax.agents.base import description
from bellmax.data import checks, experience
from bellmax.data.experience import Rollout, Span
from bellmax.distributed.terms import ServerSettings
from bellmax.distributed.weights import SentPolicy
from bellmax.errors import BellmaxError, WaitError, warn
from bellmax.learning.sources import News
from bellmax.learning.statistics import Statistics
from bellmax.learning.updates import ReplayUpdate
from bellmax.replay.ring import Drawn, Ring
from bellmax.replay.store import ReplayStore
from bellmax.settings.resolution import resolved
from bellmax.settings.tables import to_table
from bellmax.storage import checkpoints
from bellmax.storage.checkpoints import Checkpoint, Snapshot
from bellmax.storage.names import fill, named_arrays


class ServerTable:
    kind = "table"

    def __init__(self, terms: ServerSettings) -> None:
        self.queue = collections.deque[Rollout]()
        self.inserted = self.sampled = self.version = 0
        self.weights: SentPolicy | None = None
        self.waited = {"add": 0.0, "sample": 0.0}
        self.changed = asyncio.Event()
        self.save_is_due = False
        if terms.checkpoint is not None and terms.checkpoint.exists():
            with Checkpoint.read(terms.checkpoint).part("table", self.kind) as snapshot:
                self._set_up(terms.saved_in(snapshot))
                self.restore(snapshot)
        else:
            self._set_up(terms)
        if self.store:  # After a restart, clients still hold keys, and the rows that those named may be gone.
            self.store.renumber()

    def _set_up(self, terms: ServerSettings) -> None:
        self.terms = resolved(terms)
        self._min_size = self.terms.min_size or 0
        self.store: ReplayStore | None = None
        self.measured: Statistics | None = None
        self._setup = self.terms.setup()
        if self._setup is not None:
            update = ReplayUpdate(self._setup)
            self.store = ReplayStore(update.ring, update.spec.inputs, update.carry)
            self.measured = update.fresh_statistics()
            self._measure = jax.jit(update.measured)
        elif terms.replay is not None:
            self.store = ReplayStore(
                Ring.holding(terms.spec.blank_rollout(1, 1), terms.replay, terms.length), terms.spec
            )

    async def describe(self) -> ServerSettings:
        return self.terms

    async def add(self, rollout: Rollout, timeout: float | None) -> None:
        await self._until("add", self._why_not_add, timeout)
        if self.store:
            stored = checks.conform(self.store.spec, rollout, self.store.carry)
            self.store.add(stored, Span.of(rollout))
            if self.measured is not None:
                self.measured = self._measure(self.measured, stored)
        else:
            checks.conform(self.terms.spec, rollout)
            self.queue.append(jax.tree.map(np.array, rollout))  # out of the object store
        self.inserted += int(rollout.valid.sum())
        self._moved_on()

    async def sample(self, count: int, correction: float | None, timeout: float | None) -> tuple[Drawn, News]:
        if not self.store:
            raise BellmaxError(f"The table {self.terms.name!r} is a queue. Call take().")
        await self._until("sample", self._why_not_sample, timeout)
        drawn = jax.device_get(self.store.draw(count, correction))
        self.sampled += count
        self._moved_on()
        return drawn, News(self.inserted, jax.device_get(jax.tree.leaves(self.measured)))

    async def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        assert self.store
        self.store.reprioritize(keys, priorities)

    async def wait_for_rollout(self, timeout: float | None) -> None:
        if self.store:
            raise BellmaxError(f"The table {self.terms.name!r} is no queue. Call sample(count).")
        await self._until("sample", lambda: None if self.queue else "a rollout: the queue is empty", timeout)

    async def take(self, timeout: float | None) -> Rollout:
        await self.wait_for_rollout(timeout)
        rollout = self.queue.popleft()
        self.sampled += int(rollout.valid.sum())
        self._moved_on()
        return rollout

    async def publish(self, weights: SentPolicy) -> None:
        self.weights = weights
        self.version = time.time_ns()  # A count would start again after a restart.
        self._moved_on()

    async def policy(self, known: int, timeout: float | None) -> tuple[int, SentPolicy | None]:
        """The weights are left out if the caller's are the newest, or all that there is."""
        await self._until(None, lambda: None if known or self.weights else "a policy: none is published", timeout)
        return (self.version, self.weights) if self.version not in (0, known) else (known, None)

    async def statistics(self) -> dict[str, float]:
        size = self.store.windows() if self.store else len(self.queue)
        waits = {f"{side}_wait_seconds": seconds for side, seconds in self.waited.items()}
        capacity = self.store.ring.capacity if self.store else self.terms.queue or 0
        return {"size": size, "capacity": capacity, "inserted": self.inserted, "sampled": self.sampled, **waits}

    async def save(self) -> None:
        if self.terms.checkpoint is None:
            raise BellmaxError(f"The table {self.terms.name!r} has no file. Start it with checkpoint=.")
        checkpoints.save(self.terms.checkpoint, {"table": self})

    @property
    def _lead(self) -> float:
        """The transitions by which writers are ahead of samplers. One side is always free to go on."""
        rate = self.terms.samples_per_insert
        return self.inserted - self._min_size - self.sampled / rate if rate else 0

    def _why_not_add(self) -> str | None:
        if self.terms.queue and len(self.queue) >= self.terms.queue:
            return f"a reader: the queue is full with {len(self.queue)} rollouts"
        if self._lead > self.terms.slack and self.store and self.store.can_draw():
            return f"samplers: {self._balance()}"
        return None

    def _why_not_sample(self) -> str | None:
        assert self.store
        if self.inserted < self._min_size:
            return f"writers: it has {self.inserted:,} transitions, and min_size is {self._min_size:,}"
        if self._lead < -self.terms.slack:
            return f"writers: {self._balance()}"
        return None if self.store.can_draw() else "writers: it holds no whole window yet"

    def _balance(self) -> str:
        terms = self.terms
        return (
            f"{self.sampled:,} windows were sampled for {self.inserted - self._min_size:,} transitions beyond "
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
            checkpoints.save(path, {"table": self})
        except BellmaxError as error:
            warn(str(error))

    def snapshot(self) -> Snapshot:
        setup = self._setup
        return {
            "spec": self.terms.spec.to_json(),
            "agent": None if setup is None else description(setup.agent),
            "normalizers": None if setup is None else to_table(setup.normalization),
            "statistics": named_arrays(self.measured),
            "replay": None if self.store is None else self.store.snapshot(),
            "queue": [experience.to_data(rollout) for rollout in self.queue],
            "inserted": self.inserted,
            "sampled": self.sampled,
        }

    def restore(self, snapshot: Snapshot) -> None:
        if self.store:
            self.store.restore(snapshot["replay"])
        self.measured = fill(self.measured, snapshot["statistics"])
        self.queue.extend(map(experience.from_data, snapshot["queue"]))
        self.inserted = snapshot["inserted"]
        self.sampled = snapshot["sampled"]
