"""Begins a run by letting the rule act, and by fitting the policy to what it did."""

import math
import time
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from bellmax.acting.collectors import Collector
from bellmax.compute.keys import as_key, seed_key
from bellmax.data import experience
from bellmax.data.experience import Rollout, Sample, TimeStep
from bellmax.drivers.base import Driver, Round
from bellmax.envs.rules import Rule
from bellmax.imitation.cloning import cloned
from bellmax.imitation.defaults import NOISE, RANDOM_CHOICES
from bellmax.models.heads import StochasticModel
from bellmax.settings.schema import hints

PIECE_ROWS = 256


class Disturbance:
    """Adds noise to a rule's actions, and keeps the rule's own as labels.

    The policy then sees how the rule recovers from small mistakes, such as it will make itself (Laskey et al. 2017).
    """

    def __init__(self, collector: Collector, seed: int) -> None:
        self._spec = collector.envs.spec
        self._generator = np.random.default_rng(seed_key(seed, "imitation"))
        self.labels: list[Any] = []

    def __call__(self, step: TimeStep, action: Any) -> Any:
        layout, generator, count = self._spec.layout, self._generator, len(step.first)
        self.labels.append(action)
        own = layout.encode(action, (count,), np)
        other = layout.encode(layout.random(generator, count, self._spec.unpack(step.mask)), (count,), np)
        choices = np.where(generator.random((count, 1)) < RANDOM_CHOICES, other.discrete, own.discrete)
        noisy = own.continuous + NOISE * generator.standard_normal(own.continuous.shape)
        return layout.to_env_dtype(layout.decode(Sample(choices, noisy), np))


class ImitatingDriver(Driver):
    """Prepares the learner by imitation, and leaves the rest of the run to the `inner` driver."""

    def __init__(self, inner: Driver, collector: Collector, rule: Rule, steps: int, seed: int) -> None:
        super().__init__(inner.learner, inner.envs)
        self.parts = inner.parts
        self._inner = inner
        self._collector = collector
        self._rule = rule
        self._steps = steps
        self._seed = seed

    def prepare(self) -> Iterator[Round]:
        start, collector, learner = time.perf_counter(), self._collector, self.learner
        disturbance, pieces = Disturbance(collector, self._seed), list[Rollout]()
        rows = max(self._steps // collector.columns, 1)
        # A game's rows are its seats' turns, to which the labels of its moves could not be matched.
        rule = self._rule if collector.envs.seats else self._rule._replace(adjustment=lambda: disturbance)
        for done in range(0, rows, PIECE_ROWS):
            pieces.append(collector.collect(rule, min(PIECE_ROWS, rows - done)))
            yield Round(collector.episodes_of(pieces[-1]), {"updates": 0})
        learner.preload(pieces)
        played = experience.join(pieces)
        if disturbance.labels:
            played.action = experience.map_arrays(lambda *rows: np.stack(rows), *disturbance.labels)
        agent, policy = learner.setup.agent, learner.policy.function
        if isinstance(policy.model, StochasticModel) and "initial_log_std" not in hints(type(agent)):
            narrow = jnp.full_like(policy.model.log_std, math.log(NOISE))
            policy = eqx.tree_at(lambda policy: policy.model.log_std, policy, narrow)
        labelled = learner.update.joined(Rollout(played.steps, played.action))
        learner.start_from(cloned(agent, policy, labelled, as_key(seed_key(self._seed, "cloning"))))
        steps = int(played.valid.sum())
        learner.tick(steps)
        if learner.source.store is not None:  # The critics learn the rule's values, while the policy is still held.
            yield Round({}, learner.learn_stored(max(int(steps * agent.updates_per_step), 1)))  # type: ignore[attr-defined]
        self._seconds["imitation"] += time.perf_counter() - start

    def advance(self, until: int) -> Iterator[Round]:
        return self._inner.advance(until)

    def take_seconds(self) -> dict[str, float]:
        return super().take_seconds() | self._inner.take_seconds()
