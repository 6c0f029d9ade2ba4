"""The owner of a ring's state, and of the tails that tell which rollout continues which."""

import contextlib
import dataclasses
import functools
import secrets
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from bellmax.compute import platforms
from bellmax.compute.keys import KeyData, next_key, seed_key
from bellmax.compute.memory import NotEnoughMemory, available_bytes
from bellmax.compute.packing import Packing
from bellmax.data.experience import Rollout, Span
from bellmax.data.fields import filled_fields
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError, warn
from bellmax.maths.schedules import Schedule
from bellmax.replay.config import Replay
from bellmax.replay.ring import FIRST, FLAG_BITS, Drawn, Ring, RingState, row_bytes
from bellmax.settings.tables import differences
from bellmax.storage.checkpoints import Snapshot
from bellmax.storage.names import fill, named_arrays

MAX_WRITERS = 4096
"""Beyond this many actors, the one silent for longest is forgotten; its next rollout counts as after a gap."""


_empty = jax.jit(Ring.empty, static_argnums=0, keep_unused=True)
_add = jax.jit(Ring.add, static_argnums=0, donate_argnums=1)
_reprioritize = jax.jit(Ring.reprioritize, static_argnums=0, donate_argnums=1)
_can_draw = jax.jit(Ring.can_draw, static_argnums=0)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _draw(ring: Ring, count: int, state: RingState, correction: Any, key: KeyData) -> tuple[Drawn, Any, Any]:
    kept, used = next_key(key)
    return ring.draw(state, count, correction, used), ring.can_draw(state), kept


class Inlet(NamedTuple):
    """The ring's state, and how the next rollout connects to the rows in it."""

    ring: RingState
    tail: Any
    """`[window-1, B]`: the last rows of each stream."""
    continues: Any
    """`[B]`: which streams go on from their tail without a gap."""


class Loan:
    """Lends the ring to compiled programs that take it as their donated first argument and return it first."""

    def __init__(self, inlet: Inlet | None) -> None:
        self.inlet: Any = inlet
        self.rows: int | None = None
        """How many rows the programs have added to each stream, once that is known."""

    def run(self, program: Callable[..., tuple[Any, Any]], *arguments: Any) -> Any:
        self.inlet, result = program(self.inlet, *arguments)
        return result

    @contextlib.contextmanager
    def packed(self) -> Iterator[Packing]:
        """Packs the inlet for a series of small calls, which then take and return it packed."""
        packing = Packing(self.inlet)
        self.inlet = packing.pack_on_host(self.inlet)
        try:
            yield packing
        finally:
            self.inlet = packing.unpack(self.inlet)


class ReplayStore:
    """Holds a ring's state. `carry` is one row of recurrent state. `placement` is a device, a sharding or None."""

    kind = "replay"

    def __init__(self, ring: Ring, spec: EnvSpec, carry: Any = None, seed: int = 0, placement: Any = None) -> None:
        self.ring = ring
        self.spec = spec
        self.carry = carry
        host = platforms.host() if ring.replay.host else None
        if ring.replay.host and host is None:
            warn("JAX was started without the CPU, so replay stays on the accelerator. Add ,cpu to JAX_PLATFORMS.")
        self._placement = host or placement
        example = spec.blank_rollout(1, 1, carry)
        _require_room(ring.capacity, row_bytes(example), host or jax.local_devices()[0])
        empty = _empty(dataclasses.replace(ring, replay=Replay()), jax.device_put(example, host))
        self._state: RingState = jax.device_put(empty, self._placement)
        self._tails: dict[tuple[int, ...], tuple[np.ndarray, Any]] = {}
        self._key = seed_key(seed, "replay")

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self._state))

    def windows(self) -> int:
        return int(np.count_nonzero(self._state.weights[0]))

    def can_draw(self) -> bool:
        return bool(_can_draw(self.ring, self._state))

    def require_room_for(self, streams: int) -> None:
        if (needed := self.ring.window * streams) > self.ring.capacity:
            raise BellmaxError(
                f"A replay of {self.ring.capacity:,} rows cannot hold a window of {self.ring.window} rows for each of "
                f"{streams} environments. Its capacity must be {needed:,} at the very least."
            )

    def add(self, conformed: Rollout, span: Span) -> None:
        self._state, tail = _add(self.ring, self._state, conformed, *self._tail_before(span))
        self._remember(span, tail)

    def draw(self, count: int, correction: float | None = None) -> Drawn:
        """Without a clock, a scheduled correction stays at its start."""
        if correction is None:
            own = self.ring.replay.correction
            correction = own.start if isinstance(own, Schedule) else own
        drawn, possible, self._key = _draw(self.ring, count, self._state, np.float32(correction), self._key)
        if not possible:
            raise BellmaxError(f"Replay holds no window of {self.ring.window} consecutive rows yet. Add more first.")
        return Drawn(*drawn)

    def reprioritize(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        self._state = _reprioritize(self.ring, self._state, keys, priorities)

    def renumber(self) -> None:
        """Invalidates the keys that an earlier store gave out. Only differences of serials matter, so rows stay."""
        shift = np.uint32(2**30 + secrets.randbelow(2**31))
        written = np.asarray(self._state.written)[None] + shift
        self._state = self._state._replace(written=jax.device_put(written[0], self._placement))
        self._tails = {writer: (position, np.asarray(tail) + shift) for writer, (position, tail) in self._tails.items()}

    @contextlib.contextmanager
    def lend(self, span: Span | None = None) -> Iterator[Loan]:
        """Lends the ring, to draw from or to add to the streams of `span`. It comes back whatever happens.

        Rows that the borrower has not counted are followed by a gap.
        """
        nowhere = np.zeros(0, np.uint32), np.zeros(0, bool)
        loan = Loan(Inlet(self._state, *(nowhere if span is None else self._tail_before(span))))
        try:
            yield loan
        finally:
            self._state = loan.inlet.ring
            if span is not None and loan.rows is not None:
                self._remember(span._replace(length=loan.rows), loan.inlet.tail)
            elif span is not None:
                self._tails.pop(_writer(span), None)

    def _tail_before(self, span: Span) -> tuple[Any, np.ndarray]:
        """Returns the tail that these streams left, and which of them continue from it without a gap."""
        streams = len(span.stream)
        self.require_room_for(streams)
        if (known := self._tails.get(_writer(span))) is None:
            return np.zeros((self.ring.window - 1, streams), np.uint32), np.zeros(streams, bool)
        position, tail = known
        return tail, position == span.position

    def _remember(self, span: Span, tail: Any) -> None:
        writer = _writer(span)
        self._tails.pop(writer, None)
        self._tails[writer] = (span.position + span.length, tail)
        if len(self._tails) > MAX_WRITERS:
            del self._tails[next(iter(self._tails))]

    def filled_rows(self) -> int:
        """Returns a bound on the rows written. Each has a nonzero link, except the one that leads to slot 0."""
        return int(np.flatnonzero(np.asarray(self._state.links)).max(initial=0)) + 2

    def snapshot(self) -> Snapshot:
        filled = self.filled_rows()
        rows = jax.tree.map(lambda ring: np.asarray(ring)[:filled], self._state.rows)
        return {
            "settings": self.ring.description(),
            "spec": self.spec.to_json(),
            "ring": named_arrays(self._state._replace(rows=rows)),
            "tails": [[writer, position, np.asarray(tail)] for writer, (position, tail) in self._tails.items()],
            "key": np.asarray(self._key),
        }

    def restore(self, snapshot: Snapshot) -> None:
        own = EnvSpec.from_json(self.spec.to_json())  # A file names joined arrays by their keys.
        EnvSpec.from_json(snapshot["spec"]).require_same(own, "the saved one", "The environment")
        if found := differences(snapshot["settings"], self.ring.description()):
            raise BellmaxError(f"Replay is not set up like the saved one: {'; '.join(found)}.")
        saved = snapshot["ring"]
        rows = {name: _padded(array, self.ring.capacity) for name, array in saved.items() if name.startswith("rows.")}
        for field in self.spec.fields_of("environment"):  # An older release may not have read it.
            if (name := f"rows.fields.{field.name}") not in rows:
                rows[name] = filled_fields([field], (self.ring.capacity,))[field.name]
        self._state = fill(self._state, saved | rows)  # Frees the old ring before the copy below.
        self._state = jax.device_put(self._state, self._placement)
        self._tails = {tuple(writer): (position, tail) for writer, position, tail in snapshot["tails"]}
        self._key = snapshot["key"]


def same_transitions(one: Snapshot, other: Snapshot) -> bool:
    """Whether two stores of a single stream hold the same real transitions, whatever idle rows lie between.

    The second may have more fields than the first.
    """

    def used(ring: dict[str, np.ndarray], name: str) -> np.ndarray:
        links = ring["links"]
        real = (links != 0) & (links & FIRST == 0)
        array = links & (1 << FLAG_BITS) - 1 if name == "links" else ring[name]
        return array[(real | np.roll(real, -1))[: len(array)]]

    names, others = ({name for name in each["ring"] if name.startswith("rows.")} for each in (one, other))
    if not names <= others:
        return False
    return all(np.array_equal(used(one["ring"], name), used(other["ring"], name)) for name in ("links", *names))


def _writer(span: Span) -> tuple[int, ...]:
    return tuple(span.stream.tolist())


def _padded(rows: np.ndarray, capacity: int) -> np.ndarray:
    if len(rows) >= capacity:
        return rows
    ring = np.zeros((capacity, *rows.shape[1:]), rows.dtype)  # Its pages take no memory until they are written.
    ring[: len(rows)] = rows
    return ring


def _require_room(capacity: int, row_bytes: float, device: Any) -> None:
    if capacity * row_bytes > (available := available_bytes(device)):
        advice = "" if device.platform == "cpu" else " Replay(host=True) keeps it in the host's memory instead."
        raise NotEnoughMemory(
            f"A replay of {capacity:,} rows of {row_bytes:,.0f} bytes needs {capacity * row_bytes / 2**30:,.1f} "
            f"GiB, and {available / 2**30:,.1f} GiB are free. At most {int(available / row_bytes):,} rows fit.{advice}"
        )
