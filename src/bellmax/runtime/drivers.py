"""The loops that alternate collecting and learning."""

import time
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bellmax import backend
from bellmax.agents.base import OffPolicyAgent, OnPolicyAgent
from bellmax.envs.compiled import CompiledEnvs
from bellmax.experience import Span, TimeStep
from bellmax.packing import Packed
from bellmax.runtime.actor import Actor
from bellmax.runtime.collection import Place, collect
from bellmax.runtime.learner import Learner
from bellmax.runtime.learning import Report, Store
from bellmax.schedules import split_count

OFF_POLICY_ROUND = 32
"""Transitions between bursts of updates: enough to pay for the call, too few for the policy to go stale."""
MAX_ROUNDS, MAX_ROWS = 256, 2**18
"""Bounds on the record that one call of the compiled loop keeps."""
CALL_SECONDS = 0.5


class Round(NamedTuple):
    arrivals: TimeStep
    """`[T, B]`, of which only the rewards, flags and info are needed."""
    metrics: dict[str, float]


def collection_for(learner: Learner, num_envs: int) -> dict[str, int]:
    agent = learner._learning.agent
    if isinstance(agent, OnPolicyAgent):
        return agent.collection
    assert isinstance(agent, OffPolicyAgent)
    return {"length": agent.rollout_steps or max(OFF_POLICY_ROUND // num_envs, 1)}


class Driver:
    """Calls the actor and the learner in turn."""

    def __init__(self, actor: Actor, learner: Learner) -> None:
        self.actor, self.learner = actor, learner
        self.collection = collection_for(learner, actor._envs.num_envs)
        self.seconds: dict[str, float] = defaultdict(float)
        self._collect = functools.partial(actor._collect if "length" in self.collection else actor.run, **self.collection)

    def advance(self, until: int) -> Iterator[Round]:
        """Does one round or more, and none after the first that reaches `until` steps."""
        start, waited = time.perf_counter(), self.actor._env_seconds
        rollout = self._collect(self.learner.collect_policy)
        collected, waited = time.perf_counter(), self.actor._env_seconds - waited
        metrics = self.learner._learn(self.learner._prepare(rollout, trusted=True), Span.of(rollout))
        self.seconds["environment"] += waited
        self.seconds["acting"] += collected - start - waited
        self.seconds["learning"] += time.perf_counter() - collected
        yield Round(_arrivals(rollout.steps), metrics)


class Progress(NamedTuple):
    state: Packed
    place: Place
    fault: Any
    report: Report


class CompiledDriver(Driver):
    """Does many rounds inside one compiled call. How many makes no difference to the result."""

    def __init__(self, actor: Actor, learner: Learner) -> None:
        super().__init__(actor, learner)
        self.length = self.collection["length"]
        self.most = min(max(MAX_ROWS // (self.length * actor._envs.num_envs), 1), MAX_ROUNDS)
        self.rounds = 1
        self._round = jax.jit(self._collect_and_learn, inline=True)
        self._loop = jax.jit(self._repeat, donate_argnums=0)

    def _collect_and_learn(
        self, packed: Packed, place: Place, store: Store | None
    ) -> tuple[Progress, Any, TimeStep]:
        learning, packing, envs = self.learner._learning, self.learner._packing, self.actor._envs
        state = packing.unpack(packed)
        assert isinstance(envs, CompiledEnvs)
        place, rollout, fault = collect(learning.behaviour(state, exploring=True), envs, self.length, place)
        state, store, report = learning.learn(state, store, rollout)
        return Progress(packing.pack(state), place, fault, report), store, _arrivals(rollout.steps)

    def _repeat(self, store: Store | None, state: Packed, place: Place, until: Any, rounds: Any) -> Any:
        progress, _, arrivals = jax.eval_shape(self._round, state, place, store)
        record = jax.tree.map(lambda leaf: jnp.zeros((self.most, *leaf.shape), leaf.dtype), (arrivals, progress.report))
        opening = Progress(state, place, jnp.full(3, -1, jnp.int32), backend.zeros_like(progress.report))

        def going(carry: Any) -> Any:
            done, progress, *_ = carry
            healthy = (progress.fault[0] < 0) & (progress.report.values[-1] == 1)
            clock = self.learner._packing.unpack(progress.state).clock
            return (done == 0) | ((done < rounds) & healthy & ~clock.reached(until))

        def one_more(carry: Any) -> Any:
            done, progress, store, record = carry
            progress, store, arrivals = self._round(progress.state, progress.place, store)
            record = jax.tree.map(lambda table, row: table.at[done].set(row), record, (arrivals, progress.report))
            return done + 1, progress, store, record

        return jax.lax.while_loop(going, one_more, (jnp.int32(0), opening, store, record))

    def advance(self, until: int) -> Iterator[Round]:
        actor, learner, start = self.actor, self.learner, time.perf_counter()
        assert isinstance(actor._envs, CompiledEnvs)
        if actor._structure is None:
            actor._meet(learner.collect_policy)
        store = learner._store(actor._span(0))
        arguments = (store, learner._packed, actor._place, split_count(until), np.int32(self.rounds))
        done, progress, store, record = self._loop(*arguments)
        done, (arrivals, reports) = int(done), jax.device_get(record)
        actor._envs.steps += (done - 1) * self.length
        actor._envs.account(progress.fault, self.length)
        steps = int((~arrivals.first[:done]).sum())
        learner._commit(progress.state, store, progress.report, actor._span(done * self.length), steps)
        actor._position += done * self.length
        actor._place, seconds = progress.place, time.perf_counter() - start
        self.rounds = min(max(int(done * CALL_SECONDS / seconds), 1), self.most)
        self.seconds["the compiled loop"] += seconds
        for index in range(done):
            yield Round(arrivals[index], Report(reports.names, reports.values[index]).read()[0])


def _arrivals(steps: TimeStep) -> TimeStep:
    info = steps.info and {key: values[1:] for key, values in steps.info.items()}
    return TimeStep(None, steps.reward[1:], steps.first[1:], steps.terminated[1:], steps.truncated[1:], info=info)


def driver_for(actor: Actor, learner: Learner) -> Driver:
    """Whole episodes have no fixed length, so they cannot be collected inside a compiled loop."""
    fixed = "length" in collection_for(learner, actor._envs.num_envs)
    return (CompiledDriver if fixed and isinstance(actor._envs, CompiledEnvs) else Driver)(actor, learner)
