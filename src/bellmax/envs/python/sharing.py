"""One simulator in several batches, as when its owner evaluates in the rig that is being trained in."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from bellmax.envs.layers import layers

_OPEN: "weakref.WeakSet[Tenancy]" = weakref.WeakSet()


class Tenancy:
    """A batch's hold on its simulators. When another batch takes one of them, `evicted` is called."""

    def __init__(self, envs: Iterable[Any], evicted: Callable[[], None]) -> None:
        self._simulators = {id(layer): layer for env in envs for layer in layers(env)}
        self.first_env = list(self._simulators.values())[:1]
        self._evicted = evicted
        self._holds = False
        _OPEN.add(self)
        self.take()

    def take(self) -> None:
        """Comes before every use of the simulators."""
        if not self._holds:
            for other in self._others():
                other.give_way()
            self._holds = True

    def give_way(self) -> None:
        if self._holds:
            self._holds = False
            self._evicted()

    def leave(self) -> bool:
        """Returns whether no other batch needs the simulators."""
        _OPEN.discard(self)
        return not self._others()

    def other_batches(self) -> list[Any]:
        """One environment of each open batch that has simulators of its own."""
        return [env for other in _OPEN if not other.has_any(self._simulators) for env in other.first_env]

    def _others(self) -> list["Tenancy"]:
        return [other for other in _OPEN if other is not self and other.has_any(self._simulators)]

    def has_any(self, ids: Iterable[int]) -> bool:
        return not self._simulators.keys().isdisjoint(ids)
