"""The settings and the table of a replay server. The table does not use Ray, and calls that wait are coroutines."""

import asyncio
import collections
import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bellmax.agents.base import OffPolicyAgent, description
from bellmax.data import checks, experience
from bellmax.data.experience import Rollout, Span
from bellmax.data.specs import EnvSpec
from bellmax.distributed.hosting import SentPolicy
from bellmax.errors import BellmaxError, WaitError, warn
from bellmax.learning.setup import Setup
from bellmax.learning.sources import ServerProgress
from bellmax.learning.statistics import Normalization, Statistics
from bellmax.learning.updates.off_policy import ReplayUpdate
from bellmax.replay.config import Replay
from bellmax.replay.ring import Drawn, Ring
from bellmax.replay.store import ReplayStore
from bellmax.settings import Count, Natural, NonNegative, Positive, Settings
from bellmax.settings.resolution import resolved, with_defaults, with_stored
from bellmax.settings.schema import from_table
from bellmax.settings.tables import differences, to_table
from bellmax.storage import checkpoints
from bellmax.storage.checkpoints import Checkpoint, Snapshot
from bellmax.storage.names import fill, named_arrays


class ServerSettings(Settings):
    name: str
    spec: EnvSpec
    agent: OffPolicyAgent | None
    replay: Replay | None
    length: Count
    queue: Count | None
    min_size: Natural | None
    samples_per_insert: NonNegative | None
    slack: Natural
    checkpoint: Path | None
    checkpoint_seconds: Positive
    normalization: Normalization | None = None
    """The normalization of a saved table. None chooses it by the current rules."""
    whole_windows: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.replay:
            self.replay.without_hindsight("a ReplayServer")

    def setup(self) -> Setup | None:
        """Returns the setup of the learner that the table is made for."""
        if self.agent is None:
            return None
        setup = Setup.chosen_for(self.agent, self.spec, self.replay, served=True)
        normalization = self.normalization or setup.normalization
        return dataclasses.replace(setup, normalization=normalization, whole_windows=self.whole_windows)

    def saved_in(self, snapshot: Snapshot) -> "ServerSettings":
        """Returns the settings of a saved table, wherever the user gave nothing else."""
        EnvSpec.from_json(snapshot["spec"]).require_same(self.spec, "the saved one", "The spec")
        if (snapshot["replay"] is None) != (self.replay is None):
            raise BellmaxError("One of them is a queue, and the other is not.")
        if self.replay is None:
            return self
        stored = snapshot["replay"]["settings"]
        settings = with_defaults(self, replay=resolved(self.replay, stored), whole_windows=stored["whole"])
        if self.agent is None or snapshot["agent"] is None:
            return with_stored(settings, {"length": stored["length"]} if self.agent is None else {})
        # An agent that only learns differently may take over a table. One that normalizes differently may not.
        agent = with_stored(self.agent, snapshot["agent"])
        normalization = from_table(Normalization, snapshot["normalizers"])
        wanted = Setup.chosen_for(agent, self.spec, self.replay, served=True).normalization
        measured = self._measured(normalization, snapshot["agent"].get("fit_gamma", False))
        if found := differences(measured, self._measured(wanted, agent.fit_gamma)):
            raise BellmaxError(f"It was made for another agent: {'; '.join(found)}.")
        return with_defaults(settings, agent=agent, normalization=normalization)

    def derived_defaults(self) -> dict[str, Any]:
        if (agent := self.agent) is None:
            return {"min_size": 0, "samples_per_insert": 0}
        windows = agent.updates_per_step * agent.batch_shape.sequences
        return {"min_size": agent.warmup_steps, "samples_per_insert": windows}

    def _measured(self, normalization: Normalization, fit_gamma: bool | None) -> dict[str, bool]:
        """Returns the agent's settings that decide what the table measures. Integers follow a rule, so are left out."""
        leaves = zip(self.spec.observation.leaves, normalization.observation, strict=True)
        floats = any(normalizer for leaf, normalizer in leaves if leaf.storage.kind == "f")
        return {
            "normalize_observations": floats,
            "normalize_rewards": bool(normalization.reward),
            "fit_gamma": bool(fit_gamma),
        }


class ServerTable:
    kind = "table"

    def __init__(self, settings: ServerSettings) -> None:
        self.queue = collections.deque[Rollout]()
        self.inserted = self.sampled = self.version = 0
        self.weights: SentPolicy | None = None
        self.waited = {"add": 0.0, "sample": 0.0}
        self.changed = asyncio.Event()
        self.save_is_due = False
        if settings.checkpoint is not None and settings.checkpoint.exists():
            with Checkpoint.read(settings.checkpoint).part("table", self.kind) as snapshot:
                self._set_up(settings.saved_in(snapshot))
                self.restore(snapshot)
        else:
            self._set_up(settings)
        if self.store:  # After a restart, clients still hold keys, and the rows that those named may be gone.
            self.store.renumber()

    def _set_up(self, settings: ServerSettings) -> None:
        self.settings = resolved(settings)
        self._min_size = self.settings.min_size or 0
        self.store: ReplayStore | None = None
        self.measured: Statistics | None = None
        self._setup = self.settings.setup()
        if self._setup is not None:
            update = ReplayUpdate(self._setup)
            self.store = ReplayStore(update.ring, update.spec.inputs, update.carry)
            self.measured = update.fresh_statistics()
            self._measure = jax.jit(update.measured)
        elif settings.replay is not None:
            ring = Ring.holding(settings.spec.blank_rollout(1, 1), settings.replay, settings.length)
            self.store = ReplayStore(ring, settings.spec)

    async def describe(self) -> ServerSettings:
        return self.settings

    async def add(self, rollout: Rollout, timeout: float | None) -> None:
        await self._until("add", self._why_not_add, timeout)
        if self.store:
            stored = checks.conform(self.store.spec, rollout, self.store.carry)
            self.store.add(stored, Span.of(rollout))
            if self.measured is not None:
                self.measured = self._measure(self.measured, stored)
        else:
            checks.conform(self.settings.spec, rollout)
            self.queue.append(jax.tree.map(np.array, rollout))  # out of the object store
        self.inserted += int(rollout.valid.sum())
        self._announce_change()

    async def sample(self, count: int, correction: float | None, timeout: float | None) -> tuple[Drawn, ServerProgress]:
        if not self.store:
            raise BellmaxError(f"The table {self.settings.name!r} is a queue. Call take().")
        await self._until("sample", self._why_not_sample, timeout)
        drawn = jax.device_get(self.store.draw(count, correction))
        self.sampled += count
        self._announce_change()
        return drawn, ServerProgress(self.inserted, jax.device_get(jax.tree.leaves(self.measured)))

    async def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        assert self.store
        self.store.reprioritize(keys, priorities)

    async def wait_for_rollout(self, timeout: float | None) -> None:
        if self.store:
            raise BellmaxError(f"The table {self.settings.name!r} is no queue. Call sample(count).")
        await self._until("sample", lambda: None if self.queue else "a rollout: the queue is empty", timeout)

    async def take(self, timeout: float | None) -> Rollout:
        await self.wait_for_rollout(timeout)
        rollout = self.queue.popleft()
        self.sampled += int(rollout.valid.sum())
        self._announce_change()
        return rollout

    async def publish(self, weights: SentPolicy) -> None:
        self.weights = weights
        self.version = time.time_ns()  # A count would start again after a restart.
        self._announce_change()

    async def policy(self, known: int, timeout: float | None) -> tuple[int, SentPolicy | None]:
        """Returns the version and the weights. The weights are None if the table has none that the caller lacks."""
        await self._until(None, lambda: None if known or self.weights else "a policy: none is published", timeout)
        return (self.version, self.weights) if self.version not in (0, known) else (known, None)

    async def statistics(self) -> dict[str, float]:
        size = self.store.windows() if self.store else len(self.queue)
        waits = {f"{side}_wait_seconds": seconds for side, seconds in self.waited.items()}
        capacity = self.store.ring.capacity if self.store else self.settings.queue or 0
        return {"size": size, "capacity": capacity, "inserted": self.inserted, "sampled": self.sampled, **waits}

    async def save(self) -> None:
        if self.settings.checkpoint is None:
            raise BellmaxError(f"The table {self.settings.name!r} has no file. Start it with checkpoint=.")
        checkpoints.save(self.settings.checkpoint, {"table": self})

    @property
    def _lead(self) -> float:
        """The transitions by which writers are ahead of samplers. One side is always free to go on."""
        rate = self.settings.samples_per_insert
        return self.inserted - self._min_size - self.sampled / rate if rate else 0

    def _why_not_add(self) -> str | None:
        if self.settings.queue and len(self.queue) >= self.settings.queue:
            return f"a reader: the queue is full with {len(self.queue)} rollouts"
        if self._lead > self.settings.slack and self.store and self.store.can_draw():
            return f"samplers: {self._balance()}"
        return None

    def _why_not_sample(self) -> str | None:
        assert self.store
        if self.inserted < self._min_size:
            return f"writers: it has {self.inserted:,} transitions, and min_size is {self._min_size:,}"
        if self._lead < -self.settings.slack:
            return f"writers: {self._balance()}"
        return None if self.store.can_draw() else "writers: it holds no whole window yet"

    def _balance(self) -> str:
        rate, slack = self.settings.samples_per_insert, self.settings.slack
        return (
            f"{self.sampled:,} windows were sampled for {self.inserted - self._min_size:,} transitions beyond "
            f"min_size, and samples_per_insert is {rate:g} with a slack of {slack:,}"
        )

    async def _until(self, side: str | None, obstacle: Callable[[], str | None], timeout: float | None) -> None:
        start = time.monotonic()
        while reason := obstacle():
            since = time.monotonic()
            try:
                await asyncio.wait_for(self.changed.wait(), None if timeout is None else start + timeout - since)
            except TimeoutError:
                message = f"After {timeout:g} s, the table {self.settings.name!r} still waits for {reason}."
                raise WaitError(message) from None
            finally:
                if side:
                    self.waited[side] += time.monotonic() - since

    def _announce_change(self) -> None:
        """Wakes the callers that are waiting, and schedules a checkpoint unless one is due already."""
        self.changed.set()
        self.changed = asyncio.Event()
        if self.settings.checkpoint and not self.save_is_due:
            self.save_is_due = True
            loop = asyncio.get_running_loop()
            loop.call_later(self.settings.checkpoint_seconds, self._timed_save, self.settings.checkpoint)

    def _timed_save(self, path: Path) -> None:
        self.save_is_due = False
        try:
            checkpoints.save(path, {"table": self})
        except BellmaxError as error:
            warn(str(error))

    def snapshot(self) -> Snapshot:
        setup = self._setup
        return {
            "spec": self.settings.spec.to_json(),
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
