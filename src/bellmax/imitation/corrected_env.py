"""An environment in which a policy learns a bounded correction to a rule. It loads no JAX, so it runs in a worker."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

from bellmax.data import readers, spaces
from bellmax.data.masks import Warn
from bellmax.data.spaces import Space
from bellmax.envs.rule_images import RuleImage
from bellmax.envs.rules import Question, Rule, RuleCopies, View, read_answer
from bellmax.envs.source import Env
from bellmax.errors import BellmaxError, WarnOnce

OBSERVATION, RULE_ACTION = "observation", "rule_action"
NEEDS_PYTHON = (
    "max_correction runs the rule inside each environment, so it needs a Python environment with one player, and not "
    "a game, a batch or a compiled one. Pass a function that makes one environment."
)
ROUNDING = 2.0**-22
"""The bound is tightened by this share of an action's size, so that rounding to 32 bits cannot carry a sum past it."""


@dataclass(frozen=True)
class Correction:
    """How far each number in an action's `Box` spaces may be moved from the rule's. Choices stay the rule's."""

    action: Space
    bounds: tuple[float, ...]

    @classmethod
    def of(cls, action: Space, given: float | tuple[float, ...]) -> Self:
        count = sum(leaf.size for leaf in action.leaves if not leaf.categorical)
        bounds = given if isinstance(given, tuple) else (given,) * count
        if not count:
            raise BellmaxError(
                "max_correction needs an action with a Box in it, and this one has only discrete choices."
            )
        if len(bounds) != count or not any(bounds):
            raise BellmaxError(
                f"max_correction must be one number above 0, or a list with one for each of the {count} numbers "
                f"in the action's Box spaces, but is {given}."
            )
        return cls(action, bounds)

    def applied(self, rule_action: Any, correction: Any, xp: Any) -> Any:
        """Returns a batch of corrected actions, which lie within both the bound and the action space."""
        values, used = [], 0
        for leaf, base in spaces.pairs(self.action, rule_action):
            if leaf.categorical:  # ONNX cannot pass an input on as an output without some operation.
                values.append(xp.clip(base, *(end.astype(base.dtype) for end in leaf.bounds)))
                continue
            own = slice(used, used + leaf.size)
            used += leaf.size
            bound = np.array(self.bounds[own], np.float32).reshape(leaf.shape)
            change = correction[:, own].reshape(base.shape)
            if leaf.dtype.kind == "f":
                room = xp.maximum(bound - ROUNDING * (xp.abs(base) + bound), 0)
            else:
                room, change = np.floor(bound), xp.round(change)
            low, high = (np.float32(np.clip(np.float64(end), -3e38, 3e38)) for end in leaf.bounds)
            values.append(xp.clip(base + xp.clip(change, -room, room), low, high).astype(base.dtype))
        return self.action.unflatten(values)


def with_rule_action(observation: Any, rule_action: Any, is_wrapped: bool) -> dict[str, Any]:
    """Returns what the policy sees. A dict keeps its keys, since sets and encoders are declared by them."""
    return ({OBSERVATION: observation} if is_wrapped else dict(observation)) | {RULE_ACTION: rule_action}


def rule_actions(
    copies: RuleCopies, space: Space, observations: Sequence[Any], first: Sequence[bool], warn: Warn
) -> Any:
    """Asks the rule about each observation, and returns its checked answers as a batch in storage dtypes."""
    views = {index: View(observation, {}, None) for index, observation in enumerate(observations)}
    answers = copies.answers(views, {index: Question(None, flag) for index, flag in enumerate(first)}, 0, warn)
    columns = zip(*(read_answer(copies.rule, space, answer, warn) for answer in answers.values()), strict=True)
    return space.unflatten(np.array(rows, leaf.storage) for leaf, rows in zip(space.leaves, columns, strict=True))


def first_member(space: Space, batch: Any) -> Any:
    return space.unflatten(leaf.member(leaf.to_env_dtype(rows)[0, ...]) for leaf, rows in spaces.pairs(space, batch))


class CorrectedEnv(gymnasium.Wrapper):
    """Shows the rule's action beside the observation, and takes a correction to it as its own action.

    Each copy has its own rule, whose state a resumed run regains by replaying the episode.
    """

    def __init__(self, env: Any, rule: Rule, max_correction: float | tuple[float, ...], mask_key: str) -> None:
        if not isinstance(env, gymnasium.Env):
            raise BellmaxError(NEEDS_PYTHON)
        super().__init__(env)
        self._correction = Correction.of(spaces.from_gymnasium(env.action_space, "action"), max_correction)
        seen, bounds = env.observation_space, np.array(self._correction.bounds, np.float32)
        self._is_wrapped = not isinstance(seen, Dict) or list(seen) == [OBSERVATION]
        self.observation_space = Dict(list(with_rule_action(seen, env.action_space, self._is_wrapped).items()))
        self.action_space = Box(-bounds, bounds)
        self._mask_key = mask_key
        self._copies = RuleCopies(rule._replace(function=RuleImage(rule.function).copy()))
        self._warn_once = WarnOnce()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = readers.unpack(self.env.reset(seed=seed, options=options), "reset", readers.RESET)
        shown = self._shown(observation, is_first=True)
        if self._mask_key in (*shown, *(info or ())) or self.has_wrapper_attr("action_masks"):
            raise BellmaxError("max_correction cannot be combined with an action mask. Leave it out.")
        return shown, info

    def step(self, action: Any) -> Any:
        applied = first_member(self._correction.action, self._correction.applied(self._rule_action, action[None], np))
        observation, *rest = readers.unpack_step(self.env.step(applied))
        return self._shown(observation, is_first=False), *rest

    def _shown(self, observation: Any, is_first: bool) -> dict[str, Any]:
        space = self._correction.action
        self._rule_action = rule_actions(self._copies, space, [observation], [is_first], self._warn_once)
        return with_rule_action(observation, first_member(space, self._rule_action), self._is_wrapped)


def corrected(env: Any, rule: Rule, max_correction: float | tuple[float, ...]) -> Env:
    """Returns the environment to train a correction in."""
    if not isinstance(env, Env) or env.is_known_batch:
        raise BellmaxError(NEEDS_PYTHON)
    if rule.extras:
        raise BellmaxError(
            f"With max_correction, the policy calls the rule {rule.name} wherever it acts, and has no "
            f"{rule.extras[0]}= to give it there. Put what the rule needs in the observation."
        )
    wrapper = functools.partial(CorrectedEnv, rule=rule, max_correction=max_correction, mask_key=env.mask_key)
    return dataclasses.replace(env, wrappers=(*env.wrappers, wrapper))
