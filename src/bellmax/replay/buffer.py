"""The public `ReplayBuffer`."""

import math
from typing import Any

import numpy as np

from bellmax.data import checks
from bellmax.data.experience import Rollout, Span
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.replay.config import Replay
from bellmax.replay.ring import Drawn, Ring
from bellmax.replay.store import ReplayStore
from bellmax.settings import Count, Natural, Share, checked
from bellmax.settings.resolution import resolved
from bellmax.settings.schema import Default, Rows
from bellmax.storage.checkpoints import Checkpointed, CheckpointPart, Snapshot

ONE_TRANSITION = Default(1)


class ReplayBuffer(Checkpointed):
    """Replay on its own, for a training loop of yours. A `Learner` makes its own.

    Args:
        spec: The environment's spec, from `envs.spec`.
        replay: The capacity and the way of sampling. The default is `Replay()`.
        length: The number of transitions in one sampled window.
        seed: The seed for sampling.
    """

    def __init__(
        self, spec: EnvSpec, *, replay: Replay | None = None, length: int = ONE_TRANSITION, seed: int = 0
    ) -> None:
        self._spec = checked(spec, EnvSpec, "spec")
        self._replay = (checked(replay, Replay | None, "replay") or Replay()).without_hindsight("a ReplayBuffer")
        self._length = length
        ring = Ring.holding(spec.blank_rollout(1, 1), self._replay, checked(length, Count, "length"))
        self._store = ReplayStore(ring, spec, seed=checked(seed, Natural, "seed"))

    @property
    def capacity(self) -> int:
        return self._store.ring.capacity

    @property
    def nbytes(self) -> int:
        return self._store.nbytes

    def add(self, rollout: Rollout) -> None:
        """Stores a rollout of any length, from any number of environments."""
        self._store.add(checks.conform(self._spec, rollout), Span.of(rollout))

    def sample(self, count: int, *, correction: float | None = None) -> Drawn:
        """Samples `count` windows as `rollout, keys, weights`. `correction` defaults to `Replay.correction`'s start."""
        return self._store.draw(*checked_draw(count, correction))

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Sets the priorities of drawn windows. Those overwritten in the meantime are left out."""
        self._store.reprioritize(*checked_priorities(self._store.ring.replay, keys, priorities))

    def _part(self) -> CheckpointPart:
        return CheckpointPart(self._store.kind, self._store.snapshot, self._restore)

    def _restore(self, snapshot: Snapshot) -> None:
        stored = snapshot["settings"]
        length = stored["length"] if isinstance(self._length, Default) else self._store.ring.window - 1
        ring = Ring.holding(self._spec.blank_rollout(1, 1), resolved(self._replay, stored), length)
        store = self._store if ring.description() == self._store.ring.description() else ReplayStore(ring, self._spec)
        store.restore(snapshot)
        self._store = store


def checked_draw(count: Any, correction: Any) -> tuple[int, float | None]:
    return checked(count, Rows, "count"), None if correction is None else checked(correction, Share, "correction")


def checked_priorities(replay: Replay, keys: Any, priorities: Any) -> tuple[np.ndarray, np.ndarray]:
    if not replay.prioritized:
        raise BellmaxError("This replay has no priorities. Make it with Replay(prioritized=True).")
    keys = np.asarray(keys, np.uint32)
    priorities = np.asarray(priorities, np.float32)
    if priorities.shape != keys.shape or not (0 <= priorities.min() <= priorities.max() < math.inf):
        raise BellmaxError(f"Priorities must be {len(keys)} finite numbers of 0 or more, but are {priorities!r:.80}.")
    return keys, priorities
