"""The public `Actor`, which checks its arguments and hands them to a collector."""

from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

from bellmax.acting.collectors import Collector, collector_for
from bellmax.acting.episodes import arrivals_of
from bellmax.acting.rules import Player, player_of
from bellmax.agents.base import Collection
from bellmax.data.experience import Rollout
from bellmax.envs.base import Envs
from bellmax.envs.rules import Rule
from bellmax.errors import BellmaxError
from bellmax.settings import Natural, checked
from bellmax.settings.schema import Repeats, Rows
from bellmax.storage.checkpoints import Checkpointed


class Actor(Checkpointed):
    """Collects experience from a batch of environments. Each run continues where the last one stopped.

    Args:
        envs: The result of `make_envs`. The actor seeds and resets the environments.
        seed: The seed of the environments and of the exploration.
        observers: Functions to call with each `Rollout`.
    """

    def __init__(self, envs: Envs, *, seed: int = 0, observers: Iterable[Callable[[Rollout], object]] = ()) -> None:
        if not isinstance(envs, Envs):
            raise BellmaxError(f"An Actor takes the result of bellmax.make_envs(...), not {envs!r:.80}.")
        self._observers = list(observers)
        self._collector = collector_for(envs, checked(seed, Natural, "seed"))
        self._last: tuple[Any, Player] | None = None

    def run(self, policy: Any, *, length: int | None = None, episodes: int | None = None) -> Rollout:
        """Collects `length` steps in each environment, or that many whole `episodes` over all of them.

        Whole episodes begin with a reset, and are divided among the environments beforehand, so short ones are not
        favoured. An environment that has played its share waits, and its rows are not `valid`.
        `policy` may also be a rule, which keeps its state from one run to the next.
        """
        if (length is None) == (episodes is None):
            raise BellmaxError("Actor.run takes either length= or episodes=.")
        if length is not None:
            collection = Collection(length=checked(length, Rows, "length"))
        else:
            collection = Collection(episodes=checked(episodes, Repeats, "episodes"))
        rollout = self._collector.run(self._player_of(policy), collection)
        self._collector.envs.watch(arrivals_of(rollout.steps))
        for observer in self._observers:
            observer(rollout)
        return rollout

    def _player_of(self, given: Any) -> Player:
        last = self._last
        if last is None or not (given is last[0] or (isinstance(given, str | MethodType) and given == last[0])):
            last = self._last = given, player_of(given)
        return last[1] if isinstance(last[1], Rule) else player_of(given)

    def _part(self) -> Collector:
        return self._collector
