"""The rules for valid experience, whether it comes from an environment, a dataset or the user's own rollout."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bellmax.data import padding, spaces
from bellmax.data.experience import Rollout, TimeStep, blank_carry, map_arrays
from bellmax.data.masks import Doubt
from bellmax.data.spaces import ArraySpec
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError

REWARD = ArraySpec("the reward", (), np.dtype(np.float32), (-np.inf,), (np.inf,))
STEP = "observation, reward, terminated, truncated, info"
RESET = "observation, info"
NOTHING_IS_LEGAL = "the action mask allows nothing, yet the episode goes on"

Faults = dict[str, Any]
"""For each rule in words, `[T, B]` flags of where it is broken."""


def unpack(result: Any, method: str, expected: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != expected.count(",") + 1:
        raise BellmaxError(f"{method} must return ({expected}), but returned {result!r:.80}.")
    return result


def one_number(value: Any, name: str, kind: str = "one number", xp: Any = np) -> Any:
    """A number, also from a list or array of one element, as an array with no axes."""
    try:
        array = xp.asarray(value)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.size != 1 or array.dtype.kind in "OSUcmM":
        raise BellmaxError(f"{name} must be {kind}, but is {value!r:.80}.")
    return array.reshape(())


def read_reward(value: Any) -> Any:
    if type(value) is int and abs(value) < 2**24:  # common, and exact in float32
        return value
    return REWARD.to_storage(one_number(value, REWARD.name))


def read_flag(value: Any, name: str, doubt: Doubt) -> bool:
    """Python's own truth would end an episode on `[False]`, on "False" and on a misplaced info."""
    if type(value) is int and value in (0, 1):
        return bool(value)
    if value is None:
        doubt(f"{name} is None, which counts as False. Return True or False.")
        return False
    if isinstance(value, Mapping):
        raise BellmaxError(f"{name} must be True or False, but is {value!r:.80}. step must return ({STEP}).")
    plain = value.tolist() if hasattr(value, "tolist") else value  # A tensor may lie on another device.
    number = one_number(plain, name, "True or False").item()
    if math.isnan(number):
        raise BellmaxError(f"{name} must be True or False, but is nan.")
    if number not in (0, 1):
        doubt(f"{name} is a number other than 0 and 1, which counts as True. step must return ({STEP}).")
    return bool(number)


def read_info(info: Any, kept: tuple[str, ...], doubt: Doubt) -> Any:
    """Info as something to look keys up in. Where none is to be kept, it may be left out."""
    if hasattr(info, "get"):
        return info
    if kept:
        raise BellmaxError(f"info must be a dict to keep {list(kept)} from it, but is {info!r:.80}.")
    if info is not None:
        doubt(f"info is of the type {type(info).__name__}, and is ignored with any mask in it. Return a dict.")
    return {}


def read_kept(info: Any, key: str) -> Any:
    value = info.get(key, math.nan)
    if isinstance(value, int | float) and not abs(value) > 1e38:
        return value
    with np.errstate(over="ignore"):  # The infinity is reported where it matters.
        return one_number(value, f'info["{key}"]', "one number to be kept").astype(np.float32)


def read_legal(
    spec: EnvSpec, observation: Any, mask: Any, last: Any = False, batch: tuple[int, ...] = ()
) -> np.ndarray:
    """A raw mask as a flat one. A final observation may allow nothing; it then allows all."""
    return _playable(spec, spec.legal(observation, mask, batch), last)


def mask_faults(spec: EnvSpec, legal: Any, xp: Any = np) -> Faults:
    """Where no action is possible."""
    shortages = spec.options.shortages(legal, xp) if spec.choices else {}
    return {**shortages, NOTHING_IS_LEGAL: spec.layout.stuck(legal, xp)}


def is_stuck(faults: Faults) -> Any:
    return functools.reduce(operator.or_, faults.values())


def _playable(spec: EnvSpec, legal: np.ndarray, last: Any) -> np.ndarray:
    if not spec.options.parents and not spec.layout.stuck(legal).any():  # This spares naming the rules.
        return legal
    faults = mask_faults(spec, legal)
    for rule, where in faults.items():
        if (where & np.logical_not(last)).any():
            raise BellmaxError(f"{rule[0].upper()}{rule[1:]}. Allow an action, or end the episode.")
    return legal | is_stuck(faults)[..., None]


def require_links(spec: EnvSpec, observation: Any, batch: int = 0) -> None:
    for rule, where in padding.stray_links(spec.observation, spec.sets, observation, batch).items():
        if where.any():
            raise BellmaxError(f"In the observation, {rule}.")


def read_mask(
    spec: EnvSpec, key: str, observation: Any, info: Any, method: Callable[[], Any] | None, last: bool, doubt: Doubt
) -> np.ndarray | None:
    """One environment's mask as bits. `method` gives it where neither the padded observation nor info does."""
    mask = None
    if not spec.masked:
        if info and key in info:
            raise BellmaxError(f'info["{key}"] came from step but not from reset. Give it in both.')
    elif spec.mask_key:
        mask = spec.mask_in(observation)
    elif method:
        mask = method()
    elif (mask := info.get(key)) is None and not last:
        raise BellmaxError(f'info["{key}"] is missing. Give it on every step that does not end an episode.')
    if not spec.mask_bytes:
        return None
    return np.packbits(_playable(spec, spec.legal(observation, mask, (), doubt=doubt), last))


def mask_source(spec: EnvSpec, key: str, has_method: bool) -> str | None:
    """Where `read_mask` looks, in words."""
    if not spec.masked:
        return None
    if spec.mask_key:
        return f'observation["{key}"]'
    return "action_masks()" if has_method else f'info["{key}"]'


def make_terminal(step: TimeStep) -> None:
    """Turns time limits into true ends."""
    step.terminated, step.truncated = step.last, step.truncated & False


def step_faults(spec: EnvSpec, steps: TimeStep, xp: Any = np) -> Faults:
    """The rules for the values of time steps that have the right shapes. `xp` may be `jax.numpy`."""
    faults = {}
    for leaf, values in spaces.pairs(spec.observation, steps.observation):
        wrong = leaf.unfit(values, xp).reshape(*steps.first.shape, leaf.size)
        faults[f"{leaf.name} must be {leaf if leaf.categorical else 'finite'}"] = wrong.any(-1)
    faults["the reward must be finite"] = REWARD.unfit(steps.reward, xp)
    faults |= padding.stray_links(spec.observation, spec.sets, steps.observation, steps.first.ndim)
    if spec.mask_bytes:
        stuck = mask_faults(spec, spec.unpack(steps.mask, xp), xp)
        faults |= {rule: where & ~steps.last for rule, where in stuck.items()}
    return faults


def transition_faults(spec: EnvSpec, rollout: Rollout) -> Faults:
    """The rules for what leads from one time step to the next. Only real transitions are bound by them."""
    layout, steps = spec.layout, rollout.steps
    choices = layout.encode(rollout.action, rollout.valid.shape, np).discrete
    inside = (choices >= 0) & (choices < layout.sizes)
    faults = {
        "the episode goes on after a step that ends it": steps.last[:-1],
        "the action is outside the action space": ~inside.all(-1),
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
    """A rollout from anywhere, checked and in storage dtypes.

    `carry` is one row of the carry to keep. A memory that the rollout lacks gets zeros.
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
    rest = (_like(name, getattr(steps, name), getattr(blank, name)) for name in TimeStep.__slots__[2:])
    carry = blank_carry(carry, rows, columns)
    for name, zeros in (carry or {}).items():
        given = () if rollout.carry is None else rollout.carry.get(name, ())
        if _is_memory(zeros) and _is_memory(given):
            carry[name] = _like("carry", given, zeros)
    return Rollout(TimeStep(observation, reward, *rest), action, carry=carry)


def _like(name: str, value: Any, blank: Any) -> Any:
    found, wanted = (map_arrays(np.shape, tree) for tree in (value, blank))
    if found != wanted:
        raise BellmaxError(f"its {name} must have shape {wanted}, but has {found}.")
    return map_arrays(lambda array, model: np.asarray(array, model.dtype), value, blank)


def _is_memory(carry: Any) -> bool:
    return not isinstance(carry, tuple) or len(carry) > 0
