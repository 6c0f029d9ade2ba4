"""Measures which inputs a policy's action depends on, and how, by changing them in states that it has met."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bellmax.acting.steps import ActingState, act
from bellmax.compute import trees
from bellmax.data.experience import Sample, TimeStep
from bellmax.data.sets import by_path, leaves_by_path
from bellmax.data.specs import EnvSpec
from bellmax.evaluation.traces import name_of
from bellmax.policies.engine import PolicyEngine
from bellmax.policies.function import PolicyFunction, PolicyState

STATES = 256
WIDEST_ARRAY = 64
"""A larger array counts as one input, since its single numbers mean little."""
POINTS = 15
MOST_LABELS = 12


class Input(NamedTuple):
    name: str
    paths: tuple[str, ...]
    """The arrays that hold it."""
    place: tuple[int, ...] = ()
    """Its place in each of them, or in each entity's row of them."""
    of_set: str | None = None
    is_number: bool = False
    """Whether the first number of its first array can be varied by itself."""
    labels: tuple[str, ...] | None = None


class Response(NamedTuple):
    values: np.ndarray
    labels: list[str] | None
    """The names of the values, if they are not quantities."""
    actions: Sample
    """The action for each value in each state, as `[values, states, ...]`."""


def inputs_of(spec: EnvSpec) -> Iterator[Input]:
    if spec.table:
        for column in spec.table.columns:
            labels = column.labels and ("(unknown)", *column.labels)
            yield Input(column.name, tuple(column.spaces), is_number=column.type != "date", labels=labels)
        return
    sets = {path: each.path for each in spec.sets for path in each.rows}
    for path, leaf in leaves_by_path(spec.observation).items():
        if path in sets:
            for index in np.ndindex(leaf.shape[1:]) if leaf.size <= WIDEST_ARRAY * leaf.shape[0] else [()]:
                place = f"[:, {', '.join(map(str, index))}]" if index else ""
                yield Input(leaf.name + place, (path,), index, of_set=sets[path])
        elif leaf.size <= WIDEST_ARRAY and path not in spec.counts:
            yield from (Input(name_of(leaf, at), (path,), at, is_number=True) for at in np.ndindex(leaf.shape))
        elif path not in spec.counts:
            yield Input(leaf.name, (path,))


def states_before(function: PolicyFunction, steps: TimeStep) -> PolicyState:
    """Returns what the policy remembers on reaching each of these consecutive steps."""

    def advance(state: PolicyState, step: TimeStep) -> tuple[PolicyState, PolicyState]:
        step = function.model.spec.joins.in_steps(step[None], jnp)
        return function.perceive(step.observation, step.first, state)[1], trees.rows(state, 0)

    return jax.lax.scan(advance, function.blank_state(1), steps)[1]


class Probe:
    """Asks a greedy policy what it would do in a sample of `steps` if one input were different."""

    def __init__(self, policy: PolicyEngine, spec: EnvSpec, steps: TimeStep) -> None:
        self._policy, self.spec = policy, spec
        self._rng = np.random.default_rng(0)
        rows = self._rng.permutation(len(steps.first))[:STATES]
        memory = policy.function.blank_state(len(rows))
        self.has_memory = bool(jax.tree.leaves(memory))
        if self.has_memory:
            memory = trees.rows(policy.program(states_before)(policy.arrays, steps), rows)
        self._state = ActingState(memory, np.zeros(2, np.uint32))
        self._steps = steps[rows]
        self._arrays = by_path(spec.observation, self._steps.observation)
        self._usual = self._actions({})

    def _actions(self, changed: dict[str, np.ndarray]) -> Sample:
        observation = self.spec.observation.unflatten((self._arrays | changed).values())
        step = self._policy.function.model.spec.joins.in_steps(
            dataclasses.replace(self._steps, observation=observation), np
        )
        decision, _ = self._policy.program(act)(
            self._policy.arrays, step.observation, step.mask, step.first, self._state
        )
        return self.spec.layout.encode(jax.tree.map(np.asarray, decision.action), step.first.shape, np)

    def importance(self, given: Input) -> float:
        """Returns how much the action changes when the input is shuffled among the states, or among a set's entities.

        A changed discrete action counts as 1, and a continuous one by its change as a share of its range.
        """
        count = len(self._steps.first)
        rows = (
            self.spec.present(self._steps.observation, 1)[given.of_set].nonzero()
            if given.of_set
            else (np.arange(count),)
        )
        order = self._rng.permutation(len(rows[0]))
        changed = {path: self._arrays[path].copy() for path in given.paths}
        for array in changed.values():
            array[*rows, *given.place] = array[*rows, *given.place][order]
        discrete, continuous = self._actions(changed)
        gaps = [discrete != self._usual.discrete, np.abs(continuous - self._usual.continuous) / 2]
        return float(np.concatenate(gaps, -1).mean())

    def response(self, given: Input) -> Response:
        """Sets the input to each of several values that it takes, in all states at once."""
        path = given.paths[0]
        leaf = leaves_by_path(self.spec.observation)[path]
        index = given.place or (0,) * len(leaf.shape)
        seen, labels = self._arrays[path][:, *index], None
        if leaf.categorical:
            values, counts = np.unique(seen, return_counts=True)
            values = np.sort(values[np.argsort(-counts, kind="stable")[:MOST_LABELS]])
            labels = [given.labels[value] if given.labels else str(value) for value in values]
        else:
            low, high = np.quantile(seen.astype(float), [0.02, 0.98])
            values = np.unique(np.linspace(low, high, POINTS).astype(seen.dtype))

        def actions_at(value: Any) -> Sample:
            array = self._arrays[path].copy()
            array[:, *index] = value
            return self._actions({path: array})

        return Response(values, labels, Sample(*map(np.stack, zip(*map(actions_at, values), strict=True))))
