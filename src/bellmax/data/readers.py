"""Reads and checks what an environment returns, in the many forms that environments give it."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bellmax.data.checks import REWARD, is_stuck, link_faults, mask_faults
from bellmax.data.declarations import ADAPTED_DISCOUNT_KEY, REWARD_PART
from bellmax.data.fields import DISCOUNT, StepField
from bellmax.data.masks import Warn
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError, suggest

STEP = "observation, reward, terminated, truncated, info"
RESET = "observation, info"
COST = "cost"
"""The key in info for the cost that a `step` of Safety-Gymnasium returns after the reward."""


def unpack(result: Any, method: str, expected: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != expected.count(",") + 1:
        raise BellmaxError(f"{method} must return ({expected}), but returned {result!r:.80}.")
    return result


def unpack_step(result: Any) -> Any:
    """Returns Gymnasium's five values. A sixth, which is Safety-Gymnasium's cost, moves into info."""
    if isinstance(result, tuple | list) and len(result) == 6 and isinstance(result[-1], Mapping):
        observation, reward, cost, terminated, truncated, info = result
        return observation, reward, terminated, truncated, {**info, COST: cost}
    return unpack(result, "step", STEP)


def one_number(value: Any, name: str, kind: str = "one number", xp: Any = np, batch: tuple[int, ...] = ()) -> Any:
    """Returns one number for each step of the batch. A list or array of one element counts as a number."""
    try:
        array = xp.asarray(value)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.size != math.prod(batch) or array.dtype.kind in "OSUcmM":
        raise BellmaxError(f"{name} must be {kind}{' for each step' * bool(batch)}, but is {value!r:.80}.")
    return array.reshape(batch)


def read_reward(value: Any) -> Any:
    if type(value) is int and abs(value) < 2**24:  # common, and exact in float32
        return value
    try:
        number = one_number(value, REWARD.name)
    except BellmaxError as error:
        has_parts = isinstance(value, Mapping | list | tuple) or getattr(value, "size", 1) > 1
        raise BellmaxError(str(error) + " If it has parts, weigh them with Env(reward_weights=)." * has_parts) from None
    return REWARD.to_storage(number)


def weigh_reward(spec: EnvSpec, reward: Any, xp: Any = np) -> tuple[Any, dict[str, Any]]:
    """Returns the weighted sum of a reward's parts, and the parts under their keys in info."""
    weights = dict(spec.reward_weights)
    if not isinstance(reward, Mapping):
        parts = reward if isinstance(reward, list | tuple) else xp.ravel(reward)
        reward = dict(enumerate(parts))
    parts = {str(name): one_number(part, f"The part {name!r} of the reward", xp=xp) for name, part in reward.items()}
    if parts.keys() != weights.keys():
        raise BellmaxError(
            f"The reward has the parts {list(parts)}, and reward_weights has {list(weights)}. Give one weight for "
            "each part, even if it is 0: in a dict for a dict, and in a list for a vector."
        )
    total = sum(weight * parts[name] for name, weight in weights.items())
    return total, {REWARD_PART + name: part for name, part in parts.items()}


def read_flag(value: Any, name: str, warn_once: Warn) -> bool:
    """Reads `terminated` or `truncated`. `bool` would end an episode on `[False]`, "False" or a misplaced info."""
    if type(value) is int and value in (0, 1):
        return bool(value)
    if value is None:
        warn_once(f"{name} is None, which counts as False. Return True or False.")
        return False
    if isinstance(value, Mapping):
        raise BellmaxError(f"{name} must be True or False, but is {value!r:.80}. step must return ({STEP}).")
    plain = value.tolist() if hasattr(value, "tolist") else value  # A tensor may lie on another device.
    number = one_number(plain, name, "True or False").item()
    if math.isnan(number):
        raise BellmaxError(f"{name} must be True or False, but is nan.")
    if number not in (0, 1):
        warn_once(f"{name} is a number other than 0 and 1, which counts as True. step must return ({STEP}).")
    return bool(number)


def read_info(info: Any, kept: tuple[str, ...], warn_once: Warn) -> Any:
    """Returns info as a mapping. An environment may omit it if no keys are to be kept."""
    if hasattr(info, "get"):
        return info
    if kept:
        raise BellmaxError(f"info must be a dict to keep {list(kept)} from it, but is {info!r:.80}.")
    if info is not None:
        warn_once(f"info is of the type {type(info).__name__}, and is ignored with any mask in it. Return a dict.")
    return {}


def read_field(field: StepField, info: Any, is_discounted: Any, batch: tuple[int, ...] = (), xp: Any = np) -> Any:
    """Reads a field from the info of one step, of a batch of steps, or of a step that is being traced.

    Nothing is discounted on the way into a first step, or after a termination.
    """
    key = field.info_key
    if field.name != DISCOUNT:
        value = info.get(key, math.nan)
        if isinstance(value, int | float) and not abs(value) > 1e38:
            return value
        with np.errstate(over="ignore"):  # The infinity is reported where it matters.
            return one_number(value, f'info["{key}"]', "one number to be kept", xp, batch).astype(np.float32)
    if is_discounted is False:
        return 1.0
    name = "The discount" if key == ADAPTED_DISCOUNT_KEY else f'The discount info["{key}"]'
    if key not in info:
        raise BellmaxError(f"{name} is missing. Give it on every step that does not terminate. {suggest(key, info)}")
    discount = one_number(info[key], name, xp=xp, batch=batch)
    if is_discounted is not True:  # The rules in `checks` cover the range of these.
        return xp.where(is_discounted, discount, 1.0)
    if not 0 <= float(discount) <= 1:
        raise BellmaxError(f"{name} must be from 0 to 1, but is {float(discount):g}.")
    return discount


def read_legal(
    spec: EnvSpec, observation: Any, mask: Any, last: Any = False, batch: tuple[int, ...] = (), warn: Warn | None = None
) -> np.ndarray:
    """Returns a raw mask as a checked flat one. If a final observation allows nothing, the result allows everything."""
    legal = spec.legal(observation, mask, batch, warn_once=warn)
    if not spec.options.parents and not spec.layout.stuck(legal).any():  # This avoids formatting the rules.
        return legal
    faults = mask_faults(spec, legal)
    for rule, where in faults.items():
        if (where & np.logical_not(last)).any():
            raise BellmaxError(f"{rule[0].upper()}{rule[1:]}. Allow an action, or end the episode.")
    return legal | is_stuck(faults)[..., None]


def require_links(spec: EnvSpec, observation: Any, batch: int = 0) -> None:
    for rule, where in link_faults(spec, observation, batch).items():
        if where.any():
            raise BellmaxError(f"In the observation, {rule}.")


def read_mask(
    spec: EnvSpec, key: str, observation: Any, info: Any, method: Callable[[], Any] | None, last: Any, warn_once: Warn
) -> np.ndarray | None:
    """Returns the mask of one step or of a batch as bits. `method` gives it where the observation and info do not."""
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
    return np.packbits(read_legal(spec, observation, mask, last, getattr(last, "shape", ()), warn_once), -1)


def mask_source(spec: EnvSpec, key: str, has_method: bool) -> str | None:
    """Describes where `read_mask` finds the mask."""
    if not spec.masked:
        return None
    if spec.mask_key:
        return f'observation["{key}"]'
    return "action_masks()" if has_method else f'info["{key}"]'
