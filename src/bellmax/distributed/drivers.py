"""Feeding a learner from remote actors."""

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
from bellmax.distributed.fleet import Fleet, Post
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
        """The most steps that the next order may take."""

    def _next(self, posts: list[Post], depth: int) -> tuple[Post, Delivery, int]:
        """Keeps `depth` orders open with each of these actors, and returns the first that is filled."""
        start = time.perf_counter()
        received = None
        while received is None:
            self._top_up(posts, depth)
            received = self.fleet.receive(posts)
        self._seconds["waiting for actors"] += time.perf_counter() - start
        return received

    def _top_up(self, posts: list[Post], depth: int) -> None:
        for post in posts:
            while len(post.orders) < depth and (allowance := self._allowance()) > 0:
                if self.published is None:
                    self.published = ray().put(SentPolicy.of(self.learner.collect_policy))
                self.fleet.order(post, self.published, self._epsilon(post), self.updates, allowance)

    def _epsilon(self, post: Post) -> float | None:
        agent = self.learner.setup.agent
        warm = isinstance(agent, OffPolicyAgent) and self.learner.steps >= agent.warmup_steps
        return self.fleet.settings.epsilon_of(post.index) if warm else None

    def _learn(self, rollout: Rollout) -> dict[str, float]:
        start = time.perf_counter()
        metrics = self.learner.learn(experience.padded(rollout, self.fleet.collection.length), trusted=True)
        self.updates += int(metrics["updates"])
        self.published = None
        self._seconds["learning"] += time.perf_counter() - start
        return metrics

    def _samples(self, post: Post, delivery: Delivery, version: int) -> dict[str, np.ndarray]:
        own = {"policy_lag": self.updates - version, f"actor/{post.index}/steps_per_second": delivery.steps_per_second}
        return delivery.episodes | {name: np.array([value]) for name, value in own.items()}


class InStepDriver(RemoteDriver):
    """Every actor collects with the newest weights, and the learner takes all their rollouts as one."""

    def _allowance(self) -> int:
        return -(-self.budget // len(self.fleet.posts))

    def advance(self, until: int) -> Iterator[Round]:
        waiting = list(self.fleet.posts)
        received = []
        while waiting:
            received.append(self._next(waiting, depth=1))
            waiting.remove(received[-1][0])
        received.sort(key=lambda item: item[0].index)  # The order of arrival must not change the result.
        for item in received:
            yield Round(self._samples(*item), {"updates": 0})
        yield Round({}, self._learn(experience.side_by_side([delivery.rollout for _, delivery, _ in received])))


class RunningAheadDriver(RemoteDriver):
    """The learner takes one rollout at a time. An actor gets a new order only then, which bounds its lead."""

    def __init__(self, fleet: Fleet, learner: LearnerEngine, columns: int) -> None:
        super().__init__(fleet, learner)
        self.queue = list(fleet.posts)
        self._columns = columns
        self._most_steps = (fleet.collection.length or 1) * columns
        self._in_hand = 0

    def _allowance(self) -> int:
        """An order's last step of its batch may go beyond its budget."""
        budgets = (order.budget for post in self.queue for order in post.orders)
        ordered = sum(min(budget + self._columns - 1, self._most_steps) for budget in budgets)
        return min(self._most_steps, self.budget - self._in_hand - ordered)

    def advance(self, until: int) -> Iterator[Round]:
        post, delivery, version = self._next(self.queue, self.fleet.settings.lead)
        self.queue.remove(post)
        self.queue.append(post)  # Where the learner is the slow side, the actors take turns.
        self._in_hand = int(delivery.rollout.valid.sum())
        self._top_up([post], self.fleet.settings.lead)
        self._in_hand = 0
        yield Round(self._samples(post, delivery, version), self._learn(delivery.rollout))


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
