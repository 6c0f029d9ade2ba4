"""The ring with its state, and the bookkeeping that tells which rollout continues which."""

import contextlib
import dataclasses
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

from bellmax.compute.keys import next_key, seed_key
from bellmax.data.experience import Rollout, Span
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.maths.schedules import Schedule
from bellmax.replay.config import DEFAULT_BYTES, DEFAULT_CAPACITY, Replay
from bellmax.replay.ring import Drawn, Ring, RingState, Rows
from bellmax.settings import Count, Natural, Share, checked
from bellmax.settings.schema import differences, to_table
from bellmax.storage.names import fill, named_arrays

MAX_WRITERS = 4096
"""Beyond this many actors, the one silent for longest is forgotten; its next rollout counts as after a gap."""
BOOKKEEPING_BYTES = 8.3
"""For each row: its link, and its share of the sum tree."""


class ReplayBuffer:
    """Replay on its own, for a training loop of yours. A `Learner` makes its own.

    Args:
        spec: The environment's, from `envs.spec`.
        replay: The capacity and the way of drawing. The default is `Replay()`.
        length: The transitions in one drawn window.
        seed: Fixes what is drawn.
    """

    _context: int = 0
    _carry: Any = None

    def __init__(self, spec: EnvSpec, *, replay: Replay | None = None, length: int = 1, seed: int = 0) -> None:
        self._spec, replay = checked(spec, EnvSpec, "spec"), checked(replay, Replay | None, "replay") or Replay()
        length = checked(length, Count, "length")
        example = spec.blank_rollout(1, 1, self._carry)
        row_bytes = BOOKKEEPING_BYTES + sum(leaf[0].nbytes for leaf in jax.tree.leaves(Rows.of(example)))
        capacity = replay.capacity or min(DEFAULT_CAPACITY, int(DEFAULT_BYTES / row_bytes))
        if length >= capacity:
            raise BellmaxError(f"A capacity of {capacity} rows cannot hold windows of {length} transitions.")
        device = jax.local_devices(backend="cpu")[0] if replay.host else None
        _require_room(capacity, row_bytes, device or jax.local_devices()[0])
        self._ring = Ring(replay, capacity, length + 1, self._context)
        self._device = device
        self._state: RingState = jax.jit(self._ring.empty, keep_unused=True)(jax.device_put(example, device))
        self._tails: dict[tuple[int, ...], tuple[np.ndarray, Any]] = {}
        self._key = seed_key(checked(seed, Natural, "seed"), "replay")
        self._add = jax.jit(self._ring.add, donate_argnums=0)
        self._reprioritize = jax.jit(self._ring.reprioritize, donate_argnums=0)
        self._draw = jax.jit(self._draw_and_split, static_argnums=1)
        self._can_draw = jax.jit(self._ring.can_draw)

    @property
    def capacity(self) -> int:
        return self._ring.capacity

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self._state))

    def add(self, rollout: Rollout) -> None:
        """Stores a rollout of any length, from any number of environments."""
        self._write(self._spec.conform(rollout, self._carry), Span.of(rollout))

    def _write(self, conformed: Rollout, span: Span) -> None:
        self._state, tail = self._add(self._state, conformed, *self._tail_before(span))
        self._remember(span, tail)

    def sample(self, count: int, *, correction: float | None = None) -> Drawn:
        """Draws `count` windows as `rollout, keys, weights`. `correction` overrides the start of the replay's own."""
        if correction is None:
            own = self._ring.replay.correction
            correction = own.start if isinstance(own, Schedule) else own
        arguments = checked(count, Count, "count"), checked(correction, Share, "correction"), self._key
        drawn, possible, self._key = self._draw(self._state, *arguments)
        if not possible:
            raise BellmaxError(f"Replay holds no window of {self._ring.window} consecutive rows yet. Add more first.")
        return Drawn(*drawn)

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Sets the priorities of drawn windows. Those overwritten in the meantime are left out."""
        self._state = self._reprioritize(self._state, *checked_priorities(self._ring.replay, keys, priorities))

    def _windows(self) -> int:
        return int(np.count_nonzero(self._state.weights[0]))

    def _draw_and_split(self, state: RingState, count: int, correction: Any, key: Any) -> tuple[Drawn, Any, Any]:
        kept, used = next_key(key)
        return self._ring.draw(state, count, correction, used), self._ring.can_draw(state), kept

    def _require_room_for(self, streams: int) -> None:
        if (needed := self._ring.window * streams) > self.capacity:
            raise BellmaxError(
                f"A replay of {self.capacity:,} rows cannot hold a window of {self._ring.window} rows for each of "
                f"{streams} environments. Its capacity must be {needed:,} at the very least."
            )

    def _tail_before(self, span: Span) -> tuple[Any, np.ndarray]:
        """The tail that these streams left, and which of them go on from it without a gap."""
        self._require_room_for(len(span.stream))
        if (known := self._tails.get(tuple(span.stream.tolist()))) is None:
            return np.zeros((self._ring.window - 1, len(span.stream)), np.uint32), np.zeros(len(span.stream), bool)
        return known[1], known[0] == span.position

    def _remember(self, span: Span, tail: Any) -> None:
        writer = tuple(span.stream.tolist())
        self._tails.pop(writer, None)
        self._tails[writer] = (span.position + span.length, tail)
        if len(self._tails) > MAX_WRITERS:
            del self._tails[next(iter(self._tails))]

    def _description(self) -> dict[str, Any]:
        ring = self._ring
        return {
            **to_table(dataclasses.replace(ring.replay, host=False)),
            "length": ring.window - 1,
            "context": ring.context,
        }

    def _snapshot(self) -> dict[str, Any]:
        # Rows that were never written are left out. Of the others, only the one that leads to slot 0 has no link.
        filled = np.flatnonzero(np.asarray(self._state.links)).max(initial=0) + 2
        rows = jax.tree.map(lambda ring: np.asarray(ring)[:filled], self._state.rows)
        return {
            "description": self._description(),
            "spec": self._spec.to_json(),
            "ring": named_arrays(self._state._replace(rows=rows)),
            "tails": [[writer, position, np.asarray(tail)] for writer, (position, tail) in self._tails.items()],
            "key": np.asarray(self._key),
        }

    def _restore(self, snapshot: dict[str, Any]) -> None:
        EnvSpec.from_json(snapshot["spec"]).require_same(self._spec, "the saved one", "The environment")
        if found := differences(snapshot["description"], self._description()):
            raise BellmaxError(f"Replay is not set up like the saved one: {'; '.join(found)}.")
        saved = snapshot["ring"]
        rows = {name: _padded(array, self.capacity) for name, array in saved.items() if name.startswith("rows.")}
        self._state = fill(self._state, saved | rows)  # Frees the old ring before the copy below.
        self._state = jax.device_put(self._state, self._device)
        self._tails = {tuple(writer): (position, tail) for writer, position, tail in snapshot["tails"]}
        self._key = snapshot["key"]


class AgentReplay(ReplayBuffer):
    """Also stores each row's `carry`. The first `context` transitions of a window only lead up to a real one."""

    def __init__(self, spec: EnvSpec, *, context: int, carry: Any, **options: Any) -> None:
        self._context, self._carry = context, carry
        super().__init__(spec, **options)


def _padded(rows: np.ndarray, capacity: int) -> np.ndarray:
    if len(rows) >= capacity:
        return rows
    ring = np.zeros((capacity, *rows.shape[1:]), rows.dtype)  # Its pages take no memory until they are written.
    ring[: len(rows)] = rows
    return ring


def checked_priorities(replay: Replay, keys: Any, priorities: Any) -> tuple[np.ndarray, np.ndarray]:
    if not replay.prioritized:
        raise BellmaxError("This replay has no priorities. Make it with Replay(prioritized=True).")
    keys, priorities = np.asarray(keys, np.uint32), np.asarray(priorities, np.float32)
    if priorities.shape != keys.shape or not (0 <= priorities.min() <= priorities.max() < math.inf):
        raise BellmaxError(f"Priorities must be {len(keys)} finite numbers of 0 or more, but are {priorities!r:.80}.")
    return keys, priorities


def _require_room(capacity: int, row_bytes: float, device: Any) -> None:
    if capacity * row_bytes > (available := _available_bytes(device)):
        way_out = "" if device.platform == "cpu" else " Replay(host=True) keeps it in the host's memory instead."
        raise BellmaxError(
            f"A replay of {capacity:,} rows of {row_bytes:,.0f} bytes needs {capacity * row_bytes / 2**30:,.1f} "
            f"GiB, and {available / 2**30:,.1f} GiB are free. At most {int(available / row_bytes):,} rows fit.{way_out}"
        )


def _available_bytes(device: Any) -> float:
    if (memory := device.memory_stats()) and "bytes_limit" in memory:
        return float(memory["bytes_limit"] - memory["bytes_in_use"])
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # a container's limit
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return float(available)
