"""Lets several batches take turns on the same simulators."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from bellmax.envs.layers import layers

_OPEN: "weakref.WeakSet[Tenancy]" = weakref.WeakSet()


class Tenancy:
    """A batch's claim on its simulators. When another batch takes one of them, `evicted` is called.

    Batches share a simulator when, for example, a user evaluates on the hardware that is being trained on.
    """

    def __init__(self, envs: Iterable[Any], evicted: Callable[[], None]) -> None:
        self._simulators = {id(layer): layer for env in envs for layer in layers(env)}
        self.first_env = list(self._simulators.values())[:1]
        self.ids = self._simulators.keys()
        self._evicted = evicted
        self._holds = False
        _OPEN.add(self)
        self.take()

    def take(self) -> None:
        """Takes the simulators over from any other batch. Call it before every use of them."""
        if not self._holds:
            for other in self._others():
                other.evict()
            self._holds = True

    def evict(self) -> None:
        if self._holds:
            self._holds = False
            self._evicted()

    def leave(self) -> bool:
        """Gives up the claim, and returns whether the simulators can be closed because no other batch needs them."""
        _OPEN.discard(self)
        return not self._others()

    def other_batches(self) -> list[Any]:
        """Returns one environment from each open batch that shares no simulator with this one."""
        return [env for other in _OPEN if other.ids.isdisjoint(self.ids) for env in other.first_env]

    def _others(self) -> list["Tenancy"]:
        return [other for other in _OPEN if other is not self and not other.ids.isdisjoint(self.ids)]
