"""The public `Actor`, which checks its arguments and hands them to a collector."""

from collections.abc import Callable, Iterable

from bellmax.acting.collectors import Collector, collector_for
from bellmax.acting.episodes import arrivals_of
from bellmax.agents.base import Collection
from bellmax.data.experience import Rollout
from bellmax.envs.base import Envs
from bellmax.errors import BellmaxError
from bellmax.policies.policy import Policy, engine_of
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

    def run(self, policy: Policy, *, length: int | None = None, episodes: int | None = None) -> Rollout:
        """Collects `length` steps in each environment, or that many whole `episodes` over all of them.

        Whole episodes begin with a reset, and are divided among the environments beforehand, so short ones are not
        favoured. An environment that has played its share waits, and its rows are not `valid`.
        """
        if (length is None) == (episodes is None):
            raise BellmaxError("Actor.run takes either length= or episodes=.")
        if length is not None:
            collection = Collection(length=checked(length, Rows, "length"))
        else:
            collection = Collection(episodes=checked(episodes, Repeats, "episodes"))
        rollout = self._collector.run(engine_of(policy), collection)
        self._collector.envs.watch(arrivals_of(rollout.steps))
        for observer in self._observers:
            observer(rollout)
        return rollout

    def _part(self) -> Collector:
        return self._collector
