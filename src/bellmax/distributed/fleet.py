"""A run's remote actors: started, asked, replaced when they are lost, and saved."""

import collections
import contextlib
import copy
import functools
import math
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bellmax.agents.base import Collection
from bellmax.distributed import hosting
from bellmax.distributed.cluster import connection, ray
from bellmax.distributed.collector import Delivery, RemoteCollector
from bellmax.distributed.config import Actors
from bellmax.envs import attributes
from bellmax.envs.base import member_seed
from bellmax.envs.make import make_envs
from bellmax.envs.source import Env
from bellmax.errors import BellmaxError, WarnOnce, warn

PATIENCE = 60.0
"""Seconds after which an actor that owes an answer is mentioned."""
CLOSING_SECONDS = 5.0


class Order(NamedTuple):
    reference: Any
    version: int
    budget: int


@dataclass
class Post:
    """The place of one actor, whoever holds it."""

    index: int
    handle: Any = None
    generation: int = 0
    """How many have held it before. Each gets another seed."""
    restarts: int = 0
    running: bool = False
    last_heard: float = 0.0
    """When it last answered, or was last given work while it had none. Infinite once its silence is reported."""
    orders: collections.deque[Order] = field(default_factory=collections.deque)


class Fleet:
    kind = "actors"

    def __init__(
        self, settings: Actors, env: Env, num_envs: int, workers: int, seed: int, collection: Collection
    ) -> None:
        self.settings = settings
        self.seed = seed
        self.collection = collection
        self.warn_once = WarnOnce()
        self.attributes: dict[str, Any] = {}
        """For an actor that takes another's place."""
        self.make_envs = functools.partial(make_envs, env.portable(), num_envs=num_envs, workers=workers)
        self.cpus = 0 if connection.is_local else max(workers, 1) if settings.cpus is None else settings.cpus
        self.posts = [Post(index) for index in range(settings.count)]
        for post in self.posts:
            self._fill(post)

    def _fill(self, post: Post) -> None:
        seed = member_seed(self.seed, post.index, post.generation)
        build = functools.partial(RemoteCollector, self.make_envs, self.attributes, seed)
        post.handle = hosting.start(hosting.Host, build, num_cpus=self.cpus, scheduling_strategy="SPREAD")
        post.running, post.last_heard = False, time.monotonic()
        post.orders.clear()

    def _replace(self, post: Post) -> None:
        if post.restarts == self.settings.restarts:
            raise BellmaxError(
                f"Actor {post.index} was lost again, after {post.restarts} restarts. "
                "Mend the environment or the cluster, or raise Actors(restarts=)."
            )
        ray().kill(post.handle)
        post.generation += 1
        post.restarts += 1
        limit = self.settings.restarts
        warn(f"Actor {post.index} or its node died. Restart {post.restarts} of {limit}: its episodes begin anew.")
        self._fill(post)

    def order(self, post: Post, weights: Any, epsilon: float | None, version: int, budget: int) -> None:
        post.last_heard = post.last_heard if post.orders else time.monotonic()
        reference = post.handle.call.remote("collect", weights, epsilon, self.collection._replace(budget=budget))
        post.orders.append(Order(reference, version, budget))

    def receive(self, posts: list[Post]) -> tuple[Post, Delivery, int] | None:
        """The next rollout of the earliest of these actors that has one, and the version that acted.

        None means that an actor was replaced, and has no orders yet.
        """
        waiting = {post.orders[0].reference: post for post in posts if post.orders}
        post = self._first_to_answer(waiting)
        order = post.orders.popleft()
        try:
            delivery = hosting.result(order.reference)
        except hosting.losses():
            self._replace(post)
            return None
        except BellmaxError as error:
            raise type(error)(f"Actor {post.index}: {error}") from None
        post.running, post.last_heard = True, time.monotonic()
        for message in delivery.warnings:
            self.warn_once(message)
        return post, delivery, order.version

    def _first_to_answer(self, waiting: dict[Any, Post]) -> Post:
        while True:
            ready, _ = ray().wait(list(waiting), timeout=PATIENCE / 4, fetch_local=False)
            for reference, post in waiting.items():
                if time.monotonic() - post.last_heard > PATIENCE and not ray().wait([reference], timeout=0)[0]:
                    place = f"It may be waiting for a node with {self.cpus:g} free CPUs."
                    hint = (
                        "If environments can hang, give them workers, which have a timeout." if post.running else place
                    )
                    warn(f"Actor {post.index} has not answered for {PATIENCE:g} s. {hint}")
                    post.last_heard = math.inf
            if ready:
                return waiting[ready[0]]

    def _ask(self, requests: dict[int, tuple[Any, ...]]) -> dict[int, Any]:
        """The answers of those actors that are alive. The next order finds out about the others."""
        asked = {index: self.posts[index].handle.call.remote(*words) for index, words in requests.items()}
        answers = {}
        for index, reference in asked.items():
            self.posts[index].last_heard = time.monotonic()
            self._first_to_answer({reference: self.posts[index]})
            with contextlib.suppress(*hosting.losses()):
                answers[index] = hosting.result(reference)
        return answers

    def set_attr(self, name: str, value: Any) -> None:
        for messages in self._ask({post.index: ("set_attr", name, value) for post in self.posts}).values():
            for message in messages:
                self.warn_once(message)
        self.attributes[name] = copy.deepcopy(value)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        answers = self._ask({post.index: ("call", name, args, kwargs) for post in self.posts})
        return [result for results in answers.values() for result in results]

    def snapshot(self) -> dict[str, Any]:
        saved = self._ask({post.index: ("snapshot",) for post in self.posts if post.running})
        posts = [{"generation": post.generation, "actor": saved.get(post.index)} for post in self.posts]
        return {"posts": posts, "attributes": attributes.to_data(self.attributes.items())}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.attributes = dict(attributes.from_data(snapshot["attributes"]))
        for name, value in self.attributes.items():  # Saved actors set them again at the right steps.
            self._ask({post.index: ("set_attr", name, value) for post in self.posts[len(snapshot["posts"]) :]})
        requests = {}
        for post, saved in zip(self.posts, snapshot["posts"], strict=False):  # The count may have changed.
            post.generation = saved["generation"]
            if saved["actor"] is None:
                ray().kill(post.handle)
                post.generation += 1
                self._fill(post)
            else:
                requests[post.index] = ("restore", saved["actor"])
        for index, messages in self._ask(requests).items():
            for message in messages:
                warn(f"Actor {index}: {message}")

    def close(self) -> None:
        answers = []
        if closing := [post.handle.call.remote("close") for post in self.posts if post.running]:
            closed, _ = ray().wait(closing, num_returns=len(closing), timeout=CLOSING_SECONDS)
            with contextlib.suppress(BellmaxError, *hosting.losses()):
                answers = [hosting.result(reference) for reference in closed]
        for post in self.posts:
            ray().kill(post.handle)
        if answers and all(answers):  # What never came to one actor may have come to another.
            for message in answers[0]:
                self.warn_once(message)
