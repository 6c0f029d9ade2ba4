"""Policies and rules as the guides of a search: what they would do in a batch of positions."""

import abc
import copy
import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellmax.acting.rules import Player, mask_for, write_answers
from bellmax.compute import trees
from bellmax.compute.precision import in_32_bits
from bellmax.data import spaces
from bellmax.data.experience import TimeStep, map_arrays
from bellmax.data.specs import EnvSpec
from bellmax.envs.rule_images import RuleImage
from bellmax.envs.rules import Rule, View, naming_failures, reset_of
from bellmax.games.opponents import seat_numbers
from bellmax.games.seat_input import with_seats
from bellmax.maths.distributions import ILLEGAL
from bellmax.models.heads import StochasticModel
from bellmax.policies import questions
from bellmax.policies.engine import PolicyEngine
from bellmax.policies.function import PolicyFunction, PolicyState
from bellmax.search.rows import Rows
from bellmax.search.simulators import Advice, Position

VALUE_SPREAD = 4.0
"""Action values have no natural scale, so the worst legal one gets a score that is this much below the best one's."""


class Guide(abc.ABC):
    has_values = False
    has_memory = False

    @abc.abstractmethod
    def advise(self, positions: Sequence[Position], with_values: bool) -> None:
        """Sets each position's advice, and moves its memory past its observation."""

    def saved(self, memory: dict[int, Any]) -> dict[int, Any]:
        return memory

    def restored(self, memory: dict[int, Any]) -> dict[int, Any]:
        return memory


@in_32_bits
def advice_of(function: PolicyFunction, with_values: bool, step: TimeStep, state: PolicyState) -> tuple[Any, ...]:
    """Returns a batch of greedy actions, the scores of their options, the values of the states, and the new state."""
    function, model = function.greedy(), function.model
    observation = model.spec.joins.in_steps(step, jnp).observation
    legal = model.spec.inputs.fitted_to(observation, batch=1).unpack(step.mask, jnp)
    features, after = function.perceive(observation, step.first, state)
    _, chosen, _ = function.choose(features, legal, None, None)
    scores = None
    if isinstance(model, StochasticModel) and model.spec.layout.sizes:
        scores = model.distribution(features, legal).discrete.given(chosen.discrete).log_probs
    elif model.has_option_values:
        table = jnp.nan_to_num(model.option_values(features, legal), nan=ILLEGAL)
        is_legal, below = table > ILLEGAL / 2, table - table.max(-1, keepdims=True)
        widest = jnp.where(is_legal, -below, 0).max(-1, keepdims=True)
        scores = jnp.where(is_legal, VALUE_SPREAD * below / jnp.maximum(widest, 1e-12), ILLEGAL)
    values = questions.state_value(function, observation, legal, step.first, state) if with_values else None
    return model.spec.layout.decode(chosen, jnp), scores, values, after


class PolicyGuide(Guide):
    def __init__(self, policy: PolicyEngine, rows: Rows, seats: Sequence[str]) -> None:
        self.policy = policy = policy.for_python_environments()
        self._rows = rows
        self.seat_numbers = seat_numbers(policy, seats) if seats else None
        if not seats:
            policy.require_ready()
        function = policy.function.greedy()
        self.blank = function.blank_state(1)
        self.has_memory = bool(jax.tree.leaves(self.blank))
        has_unit = bool(function.reward_scale if function.reward_unit is None else function.reward_unit)
        self.has_values = has_unit and not questions.objection_to_state_value(function)
        self.unit = questions.unit_of_values(function) if self.has_values else 0.0

    def advise(self, positions: Sequence[Position], with_values: bool) -> None:
        step, count = self._rows.batch([each.row for each in positions]), len(positions)
        padded = [*positions, *[positions[0]] * (len(step.first) - count)]
        step = dataclasses.replace(step, first=np.array([each.seat not in each.memory for each in padded]), fields={})
        if self.seat_numbers is not None:
            step = with_seats(step, self.seat_numbers[[each.seat for each in padded]], False, np)
        state = self.blank
        if self.has_memory:
            state = jax.tree.map(lambda *rows: np.concatenate(rows), *(p.memory.get(p.seat, state) for p in padded))
        program = self.policy.program(advice_of, with_values and self.has_values)
        actions, scores, values, after = jax.tree.map(np.asarray, program(self.policy.arrays, step, state))
        for index, (position, action) in enumerate(zip(positions, self._rows.actions(actions), strict=False)):
            value = 0.0 if values is None else float(values[index]) * self.unit
            position.advice = Advice(action, None if scores is None else scores[index], value)
            if self.has_memory:
                position.memory = position.memory | {position.seat: trees.rows(after, slice(index, index + 1))}


class RuleGuide(Guide):
    """Each line of play gets its own copy of a rule that has state. The user's own object is never called."""

    def __init__(self, rule: Rule, rows: Rows) -> None:
        self._rule, self._rows = rule, rows
        with naming_failures(f"Copying the rule {rule.name}"):
            self._fresh = RuleImage((rule.function, rule.adjustment and rule.adjustment()))
            self._shared = self._fresh.copy()
            self._untouched = RuleImage(self._shared).data
        if self._fresh.holds_another_environment and "env" not in rule.extras:
            rows.warn_once(
                f"The rule {rule.name} holds an environment, and sees no step of the search there. To read the copy "
                "that is being searched, give the rule a parameter named env."
            )
        if self._fresh.uncopyable:
            rows.warn_once(
                f"The rule {rule.name} holds {self._fresh.uncopyable}, which cannot be copied, so all lines of the "
                "search share that. If its answers depend on it, keep that state in plain attributes."
            )
        self.has_memory = rule.has_reset or rule.adjustment is not None
        self._calls = 0

    def advise(self, positions: Sequence[Position], with_values: bool) -> None:
        spec, rule = self._rows.spec, self._rule
        step = self._rows.batch([each.row for each in positions])
        answers, adjustments = {}, []
        with naming_failures(f"The rule {rule.name}"):
            for index, position in enumerate(positions):
                step.first[index] = position.seat not in position.memory
                function, adjust = self._copy_for(position)
                view = View(position.observation, position.info, position.env)
                answers[index] = copy.deepcopy(rule.answer(function, view, mask_for(rule, spec, step, index)))
                adjustments.append(adjust)
                self._watch(position)
        batch = spec.layout.to_env_dtype(spaces.nearest_to_zero(spec.action, step.first.shape))
        batch = map_arrays(np.copy, batch)
        write_answers(rule, spec, step, answers, batch, self._rows.warn_once)
        actions = self._rows.actions(batch)
        for index, (position, adjust) in enumerate(zip(positions, adjustments, strict=True)):
            own = slice(index, index + 1)
            adjusted = adjust and self._rows.actions(adjust(step[own], trees.rows(batch, own)))[0]
            position.advice = Advice(adjusted or actions[index])

    def _copy_for(self, position: Position) -> Any:
        if not self.has_memory:
            return self._shared
        if position.seat not in position.memory:
            position.memory = position.memory | {position.seat: self._fresh.copy()}
            if reset := reset_of(position.memory[position.seat][0]):
                reset()
        return position.memory[position.seat]

    def _watch(self, position: Position) -> None:
        """Looks whether a call has changed a rule that has no `reset`. That takes time, so it is done ever less."""
        self._calls += 1
        is_due = not self.has_memory and self._calls.bit_count() == 1
        if is_due and RuleImage(self._shared).data != self._untouched:
            self.has_memory, position.memory = True, {position.seat: self._shared}

    def saved(self, memory: dict[int, Any]) -> dict[int, Any]:
        return {seat: RuleImage(each) for seat, each in memory.items()}

    def restored(self, memory: dict[int, Any]) -> dict[int, Any]:
        return {seat: each.copy() for seat, each in memory.items()}


class RandomGuide(Guide):
    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def advise(self, positions: Sequence[Position], with_values: bool) -> None:
        for position in positions:
            seed = zlib.crc32(position.row, zlib.crc32(b"".join(position.actions[-8:]), len(position.actions)))
            position.advice = Advice(random_action(self._rows, position, np.random.default_rng(seed)))


def random_action(rows: Rows, position: Position, rng: np.random.Generator) -> bytes:
    legal = rows.legal(position.row)
    return rows.actions(rows.spec.layout.random(rng, 1, None if legal is None else legal[None]))[0]


def guide_for(player: Player, rows: Rows, seats: Sequence[str]) -> Guide:
    if isinstance(player, PolicyEngine):
        return PolicyGuide(player, rows, seats)
    return RuleGuide(player, rows) if player.function else RandomGuide(rows)


def as_seen_by(player: Player, spec: EnvSpec) -> EnvSpec:
    """Returns the environment's spec, with its keys in the order in which a policy scores the options.

    A policy that learned within limits keeps them in an environment that declares none.
    """
    if isinstance(player, Rule):
        return spec
    own = player.function.model.spec
    own.require_playable(spec, "the policy", "The environment")
    spec = dataclasses.replace(spec, constraints=spec.constraints or own.constraints)
    return spec if spec.mask_bytes else spec.ordered_like(own.env)
