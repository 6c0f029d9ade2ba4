"""The rules for valid experience, whether it comes from an environment, a dataset or the user's own rollout."""

import functools
import operator
from typing import Any

import numpy as np

from bellmax.data import sets, spaces
from bellmax.data.experience import Rollout, TimeStep, blank_carry, map_arrays
from bellmax.data.fields import DISCOUNT, INFO, filled_fields
from bellmax.data.spaces import ArraySpec
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError

REWARD = ArraySpec("the reward", (), np.dtype(np.float32), (-np.inf,), (np.inf,))
DISCOUNT_RULE = "the discount must be from 0 to 1"

Faults = dict[str, Any]
"""Maps the description of each rule to `[T, B]` flags of where it is broken."""


def mask_faults(spec: EnvSpec, legal: Any, xp: Any = np) -> Faults:
    """Returns where the mask leaves no possible action."""
    shortages = spec.options.shortages(legal, xp) if spec.choices else {}
    return {**shortages, "the action mask allows nothing, yet the episode goes on": spec.layout.stuck(legal, xp)}


def link_faults(spec: EnvSpec, observation: Any, batch: int) -> Faults:
    """Returns where a link of a set points beyond its rows. `batch` is the number of leading axes."""
    linked = [(each, each.links) for each in spec.sets if each.links]
    arrays = sets.by_path(spec.observation, observation) if linked else {}
    faults = {}
    for each, links in linked:
        is_beyond = arrays[links] >= np.shape(arrays[each.rows[0]])[batch]
        faults[f"the set {each.path!r} has a link to a row that it does not have"] = is_beyond.any((-2, -1))
    return faults


def is_stuck(faults: Faults) -> Any:
    return functools.reduce(operator.or_, faults.values())


def make_terminal(step: TimeStep) -> None:
    """Turns truncations into terminations, in place."""
    step.terminated, step.truncated = step.last, step.truncated & False


def _is_invalid_discount(values: Any, xp: Any) -> Any:
    return xp.logical_not(xp.abs(values - 0.5) <= 0.5)


def step_faults(spec: EnvSpec, steps: TimeStep, xp: Any = np) -> Faults:
    """Checks the values of time steps whose shapes are already right. `xp` may be `jax.numpy`."""
    faults = {}
    for leaf, values in spaces.pairs(spec.observation, steps.observation):
        wrong = leaf.unfit(values, xp).reshape(*steps.first.shape, leaf.size)
        faults[f"{leaf.name} must be {leaf if leaf.categorical else 'finite'}"] = wrong.any(-1)
    faults["the reward must be finite"] = REWARD.unfit(steps.reward, xp)
    if DISCOUNT in steps.fields:
        faults[DISCOUNT_RULE] = _is_invalid_discount(steps.discount, xp)
    faults |= link_faults(spec, steps.observation, steps.first.ndim)
    if spec.mask_bytes:
        stuck = mask_faults(spec, spec.unpack(steps.mask, xp), xp)
        faults |= {rule: where & ~steps.last for rule, where in stuck.items()}
    return faults


def transition_faults(spec: EnvSpec, rollout: Rollout) -> Faults:
    """Checks the transitions from one time step to the next. Resets and padding are exempt."""
    layout, steps = spec.layout, rollout.steps
    choices = layout.encode(rollout.action, rollout.valid.shape, np).discrete
    inside = (choices >= 0) & (choices < layout.sizes)
    faults = {
        "the episode goes on after a step that ends it": steps.last[:-1],
        "the action is outside the action space": ~inside.all(-1),
        DISCOUNT_RULE: _is_invalid_discount(steps[1:].discount, np),
    }
    for leaf, values in spaces.pairs(spec.action, rollout.action):
        outside = leaf.outside(values).reshape(*rollout.valid.shape, leaf.size).any(-1)
        faults[f"{leaf.name} is outside its space, {leaf}"] = outside
    places = layout.offsets.astype(int) + np.where(inside, choices, 0)
    if spec.options.parents:
        legal = spec.options.given(spec.unpack(steps[:-1].mask), choices, np)
        faults["the action is masked out, or repeats a distinct pick"] = ~np.take_along_axis(legal, places, -1).all(-1)
    elif spec.mask_bytes:
        bytes_ = np.take_along_axis(steps.mask[:-1], places // 8, -1)
        faults["the action is masked out"] = (bytes_ & 128 >> places % 8 == 0).any(-1)
    return {rule: where & rollout.valid for rule, where in faults.items()}


def require_transitions(spec: EnvSpec, rollout: Rollout) -> None:
    for rule, where in transition_faults(spec, rollout).items():
        if where.any():
            step, column = np.argwhere(where)[0]
            environment = f" of environment {column}" if where.shape[1] > 1 else ""
            raise BellmaxError(f"at step {step}{environment}, {rule}.")


def conform(spec: EnvSpec, rollout: Rollout, carry: Any = None) -> Rollout:
    """Checks a rollout from any source, and converts it to storage dtypes.

    `carry` is one row of the recurrent states to keep. A state that the rollout lacks is filled with zeros.
    """
    if not isinstance(rollout, Rollout) or np.ndim(rollout.steps.first) != 2 or len(rollout.steps.first) < 2:
        raise BellmaxError(f"Expected a Rollout of [T+1, B] time steps with T of 1 or more, not {rollout!r:.80}.")
    try:
        stored = _to_storage(spec, rollout, carry)
        require_transitions(spec, stored)
    except BellmaxError as error:
        raise BellmaxError(f"The rollout does not fit the spec: {error}") from None
    return stored


def _to_storage(spec: EnvSpec, rollout: Rollout, carry: Any) -> Rollout:
    steps = rollout.steps
    rows, columns = steps.first.shape
    observation = spaces.to_storage(spec.observation, steps.observation, (rows, columns))
    action = spaces.to_storage(spec.action, rollout.action, (rows - 1, columns))
    reward = REWARD.to_storage(steps.reward, (rows, columns))
    blank = map_arrays(lambda leaf: np.broadcast_to(leaf, (rows, columns, *leaf.shape)), spec.blank_step(()))
    if missing := [key for key in spec.info if INFO + key not in steps.fields]:
        raise BellmaxError(f"its info lacks {missing[0]!r}.")
    if DISCOUNT not in blank.fields and np.any(steps.discount != 1):
        raise BellmaxError("its steps have discounts of their own, which the spec does not declare.")
    fields = filled_fields(spec.fields_of("environment"), (rows, columns), steps.fields)
    extras = spec.extras((rows - 1, columns), rollout.extras)
    rest = (_like(name, getattr(steps, name), getattr(blank, name)) for name in TimeStep.__slots__[2:-1])
    carry = blank_carry(carry, rows, columns)
    for name, zeros in (carry or {}).items():
        given = () if rollout.carry is None else rollout.carry.get(name, ())
        if _holds_state(zeros) and _holds_state(given):
            carry[name] = _like("carry", given, zeros)
    return Rollout(TimeStep(observation, reward, *rest, fields=fields), action, carry=carry, extras=extras)


def _like(name: str, value: Any, blank: Any) -> Any:
    found, wanted = (map_arrays(np.shape, tree) for tree in (value, blank))
    if found != wanted:
        raise BellmaxError(f"its {name} must have shape {wanted}, but has {found}.")
    return map_arrays(lambda array, model: np.asarray(array, model.dtype), value, blank)


def _holds_state(carry: Any) -> bool:
    return not isinstance(carry, tuple) or len(carry) > 0
