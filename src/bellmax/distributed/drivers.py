"""Drivers that feed a learner from remote actors."""

import abc
import contextlib
import time
from collections.abc import Iterator

import numpy as np

from bellmax.agents.base import Collection, OffPolicyAgent
from bellmax.data import experience
from bellmax.data.experience import Rollout
from bellmax.distributed.cluster import connection, ray
from bellmax.distributed.collector import Delivery
from bellmax.distributed.config import Actors
from bellmax.distributed.fleet import ActorSlot, Fleet
from bellmax.distributed.hosting import SentPolicy
from bellmax.drivers.base import Driver, Round
from bellmax.envs.source import Env
from bellmax.errors import BellmaxError
from bellmax.learning.engine import LearnerEngine


class RemoteDriver(Driver):
    def __init__(self, fleet: Fleet, learner: LearnerEngine) -> None:
        super().__init__(learner, fleet, actors=fleet)
        self.fleet = fleet
        self.updates = 0
        self.published = None

    @abc.abstractmethod
    def _allowance(self) -> int:
        """Returns the most steps that the next request may take."""

    def _next(self, slots: list[ActorSlot], depth: int) -> tuple[ActorSlot, Delivery, int]:
        """Keeps `depth` requests open with each of these actors, and returns the first rollout that arrives."""
        start = time.perf_counter()
        received = None
        while received is None:
            self._top_up(slots, depth)
            received = self.fleet.receive(slots)
        self._seconds["waiting for actors"] += time.perf_counter() - start
        return received

    def _top_up(self, slots: list[ActorSlot], depth: int) -> None:
        for slot in slots:
            while len(slot.requests) < depth and (allowance := self._allowance()) > 0:
                if self.published is None:
                    self.published = ray().put(SentPolicy.of(self.learner.collect_policy))
                self.fleet.request(slot, self.published, self._epsilon(slot), self.updates, allowance)

    def _epsilon(self, slot: ActorSlot) -> float | None:
        agent = self.learner.setup.agent
        warm = isinstance(agent, OffPolicyAgent) and self.learner.steps >= agent.warmup_steps
        return self.fleet.settings.epsilon_of(slot.index) if warm else None

    def _learn(self, rollout: Rollout) -> dict[str, float]:
        start = time.perf_counter()
        metrics = self.learner.learn(experience.padded(rollout, self.fleet.collection.length), trusted=True)
        self.updates += int(metrics["updates"])
        self.published = None
        self._seconds["learning"] += time.perf_counter() - start
        return metrics

    def _samples(self, slot: ActorSlot, delivery: Delivery, version: int) -> dict[str, np.ndarray]:
        own = {"policy_lag": self.updates - version, f"actor/{slot.index}/steps_per_second": delivery.steps_per_second}
        return delivery.episodes | {name: np.array([value]) for name, value in own.items()}


class InStepDriver(RemoteDriver):
    """Every actor collects with the newest weights, and the learner takes all their rollouts as one."""

    def _allowance(self) -> int:
        return -(-self.budget // len(self.fleet.slots))

    def advance(self, until: int) -> Iterator[Round]:
        waiting = list(self.fleet.slots)
        received = []
        while waiting:
            received.append(self._next(waiting, depth=1))
            waiting.remove(received[-1][0])
        received.sort(key=lambda item: item[0].index)  # The order of arrival must not change the result.
        for item in received:
            yield Round(self._samples(*item), {"updates": 0})
        yield Round({}, self._learn(experience.side_by_side([delivery.rollout for _, delivery, _ in received])))


class RunningAheadDriver(RemoteDriver):
    """The learner takes one rollout at a time. Only then does its actor get a new request, which bounds the lead."""

    def __init__(self, fleet: Fleet, learner: LearnerEngine, columns: int) -> None:
        super().__init__(fleet, learner)
        self.queue = list(fleet.slots)
        self._columns = columns
        self._most_steps = (fleet.collection.length or 1) * columns
        self._unlearned_steps = 0

    def _allowance(self) -> int:
        """Returns the steps that are left to request. A request may overshoot its budget by one step of its batch."""
        budgets = (request.budget for slot in self.queue for request in slot.requests)
        requested = sum(min(budget + self._columns - 1, self._most_steps) for budget in budgets)
        return min(self._most_steps, self.budget - self._unlearned_steps - requested)

    def advance(self, until: int) -> Iterator[Round]:
        slot, delivery, version = self._next(self.queue, self.fleet.settings.lead)
        self.queue.remove(slot)
        self.queue.append(slot)  # Where the learner is the slow side, the actors take turns.
        self._unlearned_steps = int(delivery.rollout.valid.sum())
        self._top_up([slot], self.fleet.settings.lead)
        self._unlearned_steps = 0
        yield Round(self._samples(slot, delivery, version), self._learn(delivery.rollout))


@contextlib.contextmanager
def remote_driver(
    actors: Actors, env: Env, num_envs: int, columns: int, workers: int, seed: int, learner: LearnerEngine
) -> Iterator[Driver]:
    agent = learner.setup.agent
    off_policy = isinstance(agent, OffPolicyAgent)
    collection = agent.collection(columns)
    if actors.epsilons and not off_policy:
        raise BellmaxError("An on-policy agent must act on its own policy. Leave out the actors' epsilons.")
    if collection.episodes:
        collection = Collection(episodes=-(-collection.episodes // actors.count))
    with (
        connection.to(actors.address),
        contextlib.closing(Fleet(actors, env, num_envs, workers, seed, collection)) as fleet,
    ):
        yield RunningAheadDriver(fleet, learner, columns) if off_policy else InStepDriver(fleet, learner)
