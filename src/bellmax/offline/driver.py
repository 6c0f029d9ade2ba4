"""Feeding a learner from a dataset. A step is then one update."""

import dataclasses
import time
from collections.abc import Iterator

import jax

from bellmax.agents.base import Agent, OffPolicyAgent
from bellmax.data.experience import Rollout, Span, blank_carry
from bellmax.drivers.base import Driver, Round
from bellmax.errors import BellmaxError
from bellmax.learning.learner import Learner
from bellmax.learning.updates import window_of
from bellmax.offline.dataset import Dataset
from bellmax.replay.config import Replay

ROUND = 50


def replay_holding(dataset: Dataset, agent: Agent, replay: Replay | None) -> Replay:
    if not isinstance(agent, OffPolicyAgent) or replay is None:
        raise BellmaxError(f"{type(agent).__name__} learns only from its own actions. For a dataset, use BC or CQL.")
    needed = dataset.capacity(window_of(agent)[0])
    if (replay.capacity or needed) < needed:
        raise BellmaxError(f"The dataset needs a replay of {needed:,} rows. Leave capacity out.")
    return dataclasses.replace(replay, capacity=needed)


class OfflineDriver(Driver):
    def __init__(self, dataset: Dataset, learner: Learner) -> None:
        super().__init__(learner)
        learning, buffer, state = learner._learning, learner._buffer, learner._state
        assert buffer is not None
        statistics, absorb = state.statistics, jax.jit(learning.absorb)
        for rollout in dataset.rollouts(buffer._ring.window - 1):
            carry = blank_carry(learning.carry, *rollout.steps.first.shape)
            stored = Rollout(rollout.steps, rollout.action, carry=carry)
            buffer._write(stored, Span.of(rollout))
            statistics = absorb(statistics, stored)
        learner._state = state._replace(statistics=statistics)

    def advance(self, until: int) -> Iterator[Round]:
        start = time.perf_counter()
        metrics = self.learner._update(ROUND, steps=ROUND)
        self.seconds["learning"] += time.perf_counter() - start
        yield Round({}, metrics)
