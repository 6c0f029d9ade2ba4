"""The rules for valid experience, whether it comes from an environment, a dataset or the user's own rollout."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bellmax.data import spaces
from bellmax.data.experience import Rollout, TimeStep, blank_carry, map_arrays
from bellmax.data.spaces import ArraySpec
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError

REWARD = ArraySpec("the reward", (), np.dtype(np.float32), (-np.inf,), (np.inf,))
NOTHING_IS_LEGAL = "the action mask allows nothing, yet the episode goes on"

Faults = dict[str, Any]
"""For each rule in words, `[T, B]` flags of where it is broken."""


def read_reward(value: Any) -> np.ndarray:
    return REWARD.to_storage(value[0] if np.shape(value) == (1,) else value)


def read_legal(spec: EnvSpec, mask: Any, last: Any = False, batch: tuple[int, ...] = ()) -> np.ndarray:
    """A raw mask as `bool[*batch, choices]`. A final observation may allow nothing; it then allows all."""
    legal = spec.layout.read_mask(mask, batch)
    stuck = spec.layout.stuck(legal)
    if not stuck.any():
        return legal
    if (stuck & np.logical_not(last)).any():
        raise BellmaxError(f"{NOTHING_IS_LEGAL.capitalize()}. Allow an action, or end it.")
    return legal | stuck[..., None]


def read_mask(
    spec: EnvSpec, key: str, observation: Any, info: Any, method: Callable[[], Any] | None, last: bool
) -> np.ndarray | None:
    """One environment's mask as bits. `method` gives it where neither the observation nor info does."""
    if not spec.masked:
        if info and key in info:
            raise BellmaxError(f'info["{key}"] came from step but not from reset. Give it in both.')
        return None
    if spec.mask_key:
        mask = spec.mask_in(observation)
    elif method:
        mask = method()
    elif (mask := info.get(key)) is None and not last:
        raise BellmaxError(f'info["{key}"] is missing. Give it on every step that does not end an episode.')
    return np.packbits(read_legal(spec, mask, last))


def read_info(info: Any, key: str) -> Any:
    value = info.get(key, math.nan)
    if np.shape(value) != () or np.asarray(value).dtype.kind not in "biuf":
        raise BellmaxError(f'info["{key}"] must be one number to be kept, but is {value!r:.80}.')
    return value


def step_faults(spec: EnvSpec, steps: TimeStep, xp: Any = np) -> Faults:
    """The rules for the values of time steps that have the right shapes. `xp` may be `jax.numpy`."""
    faults = {}
    for leaf, values in spaces.pairs(spec.observation, steps.observation):
        wrong = leaf.unfit(values, xp).reshape(*steps.first.shape, leaf.size)
        faults[f"{leaf.name} must be {leaf if leaf.categorical else 'finite'}"] = wrong.any(-1)
    faults["the reward must be finite"] = REWARD.unfit(steps.reward, xp)
    if spec.masked:
        faults[NOTHING_IS_LEGAL] = spec.layout.stuck(spec.unpack(steps.mask, xp), xp) & ~steps.last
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
    if spec.masked:
        places = layout.offsets + np.where(inside, choices, 0)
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
