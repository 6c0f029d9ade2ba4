"""A policy that is a rule plus a bounded correction: how it acts, is scored and is exported."""

import dataclasses
import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from bellmax.acting.rules import rule_of
from bellmax.data import spaces
from bellmax.data.experience import TimeStep, map_arrays
from bellmax.data.spaces import NestSpec
from bellmax.data.specs import EnvSpec
from bellmax.data.task import Task
from bellmax.envs.rules import Adjustment, Rule, RuleCopies
from bellmax.errors import BellmaxError, WarnOnce
from bellmax.imitation.corrected_env import (
    OBSERVATION,
    RULE_ACTION,
    Correction,
    first_member,
    rule_actions,
    with_rule_action,
)
from bellmax.policies.engine import PolicyEngine
from bellmax.policies.function import PolicyFunction
from bellmax.policies.policy import Policy


@dataclass(frozen=True, eq=False)
class HeldRule:
    """Holds a policy's rule. It compares by identity, so only policies that hold the same one share compiled code."""

    rule: Rule


class CorrectedState(NamedTuple):
    policy: Any
    rule: RuleCopies


def _correction_in(spec: EnvSpec) -> tuple[Correction, bool]:
    """Returns the correction that a policy's spec describes, and whether the observation was put into a dict."""
    seen = cast(NestSpec, spec.observation)
    correction = Correction(seen.parts[seen.keys.index(RULE_ACTION)], tuple(spec.layout.limits[1].tolist()))
    return correction, set(seen.keys) == {OBSERVATION, RULE_ACTION}


class CorrectedPolicy(Policy):
    """Takes the environment's own observations, asks the rule, and returns the corrected action."""

    def __init__(self, engine: PolicyEngine) -> None:
        super().__init__(engine)
        self._correction, self._is_wrapped = _correction_in(self.spec)
        self._warn_once = WarnOnce()

    def act(self, observation: Any, state: Any = None, *, mask: Any = None, seed: int | None = None) -> tuple[Any, Any]:
        space, memory, copies = self._correction.action, *self._parts_of(state)
        base = rule_actions(copies, space, [observation], [state is None], self._warn_once)
        seen = with_rule_action(observation, first_member(space, base), self._is_wrapped)
        change, memory = super().act(seen, memory, seed=seed)
        return first_member(space, self._correction.applied(base, change[None], np)), CorrectedState(memory, copies)

    def act_batch(
        self, observations: Any, state: Any = None, *, first: Any = None, mask: Any = None, seed: int | None = None
    ) -> tuple[Any, Any]:
        memory, copies = self._parts_of(state)
        count = len(jax.tree.leaves(observations, is_leaf=lambda part: isinstance(part, list))[0])
        first = np.zeros(count, bool) | (state is None) | (False if first is None else np.asarray(first, bool))
        rows = [
            map_arrays(lambda column, index=index: np.asarray(column)[index], observations) for index in range(count)
        ]
        base = rule_actions(copies, self._correction.action, rows, first.tolist(), self._warn_once)
        actions, memory = self.corrected(observations, base, memory, first, seed)
        return actions, CorrectedState(memory, copies)

    def corrected(self, observations: Any, base: Any, memory: Any, first: Any, seed: int | None) -> tuple[Any, Any]:
        """Returns a batch of the rule's actions with their corrections, and the policy's new state."""
        seen = with_rule_action(observations, base, self._is_wrapped)
        changes, memory = super().act_batch(seen, memory, first=first, seed=seed)
        space = self._correction.action
        applied = self._correction.applied(spaces.to_storage(space, base, first.shape), changes, np)
        return space.unflatten(leaf.to_env_dtype(rows) for leaf, rows in spaces.pairs(space, applied)), memory

    def state_value(self, observation: Any, state: Any = None, *, mask: Any = None) -> float:
        raise BellmaxError(
            "The critic of a policy with max_correction needs the rule's action, and asking the rule for it would "
            "advance the rule's own state."
        )

    def out_of_range(self, observation: Any) -> list[str]:
        space = self._correction.action
        base = rule_actions(self._parts_of(None)[1], space, [observation], [True], self._warn_once)
        return super().out_of_range(with_rule_action(observation, first_member(space, base), self._is_wrapped))

    def _parts_of(self, state: Any) -> tuple[Any, RuleCopies]:
        if isinstance(state, CorrectedState):
            return state
        rule = _rule_in(self._engine.function)
        return state, RuleCopies(rule) if rule.has_reset else self._shared_copies

    @cached_property
    def _shared_copies(self) -> RuleCopies:
        return RuleCopies(_rule_in(self._engine.function))


def _rule_in(function: PolicyFunction) -> Rule:
    if function.rule is None:
        raise BellmaxError(
            "This policy corrects a rule, and a policy file holds no code. "
            "Pass the rule that it was trained with: bellmax.load_policy(path, rule=...)."
        )
    return cast(HeldRule, function.rule).rule


@dataclass(frozen=True)
class CorrectionTask(Task):
    """Marks a spec whose observation holds a rule's action, and whose action is the correction to that."""

    policy_class = CorrectedPolicy

    def with_rule(self, policy_function: PolicyFunction, rule: Any) -> PolicyFunction:
        held = rule if isinstance(rule, HeldRule | None) else HeldRule(rule_of(rule))
        policy_function = dataclasses.replace(policy_function, rule=held)
        _rule_in(policy_function)
        return policy_function

    def player(self, policy_engine: PolicyEngine) -> Rule:
        """Lets the rule play, in an environment as the user wrote it, and corrects each batch of its actions."""
        policy = CorrectedPolicy(policy_engine)

        def adjustment() -> Adjustment:
            memory, seeds = None, itertools.count()

            def correct(step: TimeStep, action: Any) -> Any:
                nonlocal memory
                action, memory = policy.corrected(step.observation, action, memory, step.first, next(seeds))
                return action

            return correct

        return _rule_in(policy_engine.function)._replace(adjustment=adjustment)

    def exported(self, spec: EnvSpec, program: Any, example: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Gives the inputs the names that they have without a rule, and applies the correction to the output."""
        correction, is_wrapped = _correction_in(spec)

        def outer(name: str) -> str:
            rest = name.removeprefix("observation.")
            return rest if is_wrapped or rest.partition(".")[0] == RULE_ACTION else name

        def corrected(inputs: dict[str, Any]) -> dict[str, Any]:
            outputs = program({name: inputs[outer(name)] for name in example})
            base = correction.action.unflatten(inputs[name] for name in spaces.paths(correction.action, RULE_ACTION))
            action = correction.action.flatten(correction.applied(base, outputs.pop("action"), jnp))
            return dict(zip(spaces.paths(correction.action, "action"), action, strict=True)) | dict(outputs)

        return corrected, {outer(name): array for name, array in example.items()}

    def to_json(self) -> dict[str, Any]:
        return {"correction": True}

    @classmethod
    def from_json(cls, spec: Any) -> "CorrectionTask":
        return cls()
