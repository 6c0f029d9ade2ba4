"""Starts a run's remote actors, requests rollouts from them, replaces those that die, and saves their state."""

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
"""The seconds that an actor may take to answer before a warning is given."""
CLOSING_SECONDS = 5.0


class RolloutRequest(NamedTuple):
    reference: Any
    version: int
    budget: int


@dataclass
class ActorSlot:
    """The state of one actor, which outlives the processes that run it."""

    index: int
    handle: Any = None
    generation: int = 0
    """How many processes have run it before. Each gets another seed."""
    restarts: int = 0
    running: bool = False
    last_heard: float = 0.0
    """When it last answered, or was last given work while it had none. Infinite once its silence is reported."""
    requests: collections.deque[RolloutRequest] = field(default_factory=collections.deque)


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
        """The attributes set so far, which a replacement actor gets too."""
        self.make_envs = functools.partial(make_envs, env.portable(), num_envs=num_envs, workers=workers)
        self.cpus = 0 if connection.is_local else max(workers, 1) if settings.cpus is None else settings.cpus
        self.slots = [ActorSlot(index) for index in range(settings.count)]
        for slot in self.slots:
            self._start(slot)

    def _start(self, slot: ActorSlot) -> None:
        seed = member_seed(self.seed, slot.index, slot.generation)
        build = functools.partial(RemoteCollector, self.make_envs, self.attributes, seed)
        slot.handle = hosting.start(hosting.Host, build, num_cpus=self.cpus, scheduling_strategy="SPREAD")
        slot.running, slot.last_heard = False, time.monotonic()
        slot.requests.clear()

    def _replace(self, slot: ActorSlot) -> None:
        if slot.restarts == self.settings.restarts:
            raise BellmaxError(
                f"Actor {slot.index} was lost again, after {slot.restarts} restarts. "
                "Fix the environment or the cluster, or raise Actors(restarts=)."
            )
        slot.restarts += 1
        limit = self.settings.restarts
        warn(f"Actor {slot.index} or its node died. Restart {slot.restarts} of {limit}: its episodes start again.")
        self._restart(slot)

    def _restart(self, slot: ActorSlot) -> None:
        ray().kill(slot.handle)
        slot.generation += 1
        self._start(slot)

    def request(self, slot: ActorSlot, weights: Any, epsilon: float | None, version: int, budget: int) -> None:
        slot.last_heard = slot.last_heard if slot.requests else time.monotonic()
        reference = slot.handle.call.remote("collect", weights, epsilon, self.collection._replace(budget=budget))
        slot.requests.append(RolloutRequest(reference, version, budget))

    def receive(self, slots: list[ActorSlot]) -> tuple[ActorSlot, Delivery, int] | None:
        """Returns the first of these actors that has a rollout, that rollout, and the version of the policy that acted.

        None means that an actor was replaced, and has no requests yet.
        """
        waiting = {slot.requests[0].reference: slot for slot in slots if slot.requests}
        slot = self._first_to_answer(waiting)
        request = slot.requests.popleft()
        try:
            delivery = hosting.result(request.reference)
        except hosting.crash_errors():
            self._replace(slot)
            return None
        except BellmaxError as error:
            raise type(error)(f"Actor {slot.index}: {error}") from None
        slot.running, slot.last_heard = True, time.monotonic()
        for message in delivery.warnings:
            self.warn_once(message)
        return slot, delivery, request.version

    def _first_to_answer(self, waiting: dict[Any, ActorSlot]) -> ActorSlot:
        while True:
            ready, _ = ray().wait(list(waiting), timeout=PATIENCE / 4, fetch_local=False)
            for reference, slot in waiting.items():
                if time.monotonic() - slot.last_heard > PATIENCE and not ray().wait([reference], timeout=0)[0]:
                    hint = f"It may be waiting for a node with {self.cpus:g} free CPUs."
                    if slot.running:
                        hint = "If environments can hang, give them workers, which have a timeout."
                    warn(f"Actor {slot.index} has not answered for {PATIENCE:g} s. {hint}")
                    slot.last_heard = math.inf
            if ready:
                return waiting[ready[0]]

    def _ask(self, requests: dict[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Returns the answers of the actors that are alive. The next rollout request finds out about the others."""
        asked = {index: self.slots[index].handle.call.remote(*words) for index, words in requests.items()}
        answers = {}
        for index, reference in asked.items():
            self.slots[index].last_heard = time.monotonic()
            self._first_to_answer({reference: self.slots[index]})
            with contextlib.suppress(*hosting.crash_errors()):
                answers[index] = hosting.result(reference)
        return answers

    def set_attr(self, name: str, value: Any) -> None:
        for messages in self._ask({slot.index: ("set_attr", name, value) for slot in self.slots}).values():
            for message in messages:
                self.warn_once(message)
        self.attributes[name] = copy.deepcopy(value)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        answers = self._ask({slot.index: ("call", name, args, kwargs) for slot in self.slots})
        return [result for results in answers.values() for result in results]

    def snapshot(self) -> dict[str, Any]:
        saved = self._ask({slot.index: ("snapshot",) for slot in self.slots if slot.running})
        slots = [{"generation": slot.generation, "actor": saved.get(slot.index)} for slot in self.slots]
        return {"posts": slots, "attributes": attributes.to_data(self.attributes.items())}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.attributes = dict(attributes.from_data(snapshot["attributes"]))
        for name, value in self.attributes.items():  # Saved actors set them again at the right steps.
            self._ask({slot.index: ("set_attr", name, value) for slot in self.slots[len(snapshot["posts"]) :]})
        requests = {}
        for slot, saved in zip(self.slots, snapshot["posts"], strict=False):  # The count may have changed.
            slot.generation = saved["generation"]
            if saved["actor"] is None:
                self._restart(slot)
            else:
                requests[slot.index] = ("restore", saved["actor"])
        for index, messages in self._ask(requests).items():
            for message in messages:
                warn(f"Actor {index}: {message}")

    def close(self) -> None:
        answers = []
        if closing := [slot.handle.call.remote("close") for slot in self.slots if slot.running]:
            closed, _ = ray().wait(closing, num_returns=len(closing), timeout=CLOSING_SECONDS)
            with contextlib.suppress(BellmaxError, *hosting.crash_errors()):
                answers = [hosting.result(reference) for reference in closed]
        for slot in self.slots:
            ray().kill(slot.handle)
        if answers and all(answers):  # These warn of what never happened, which may have happened to another actor.
            for message in answers[0]:
                self.warn_once(message)
