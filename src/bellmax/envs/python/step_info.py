"""What a step gives beside its observation and reward: the action mask, and the numbers kept from info."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError


def packed_mask(
    spec: EnvSpec, key: str, observation: Any, info: Any, method: Callable[[], Any] | None, last: bool
) -> np.ndarray | None:
    """One environment's mask as bits. `method` gives it where neither the observation nor info does."""
    if not spec.masked:
        if info and key in info:
            raise BellmaxError(f'info["{key}"] came from step but not from reset. Give it in both.')
        return None
    mask = spec.mask_in(observation) if spec.mask_key else method() if method else info.get(key)
    if mask is None and not (last or method or spec.mask_key):
        raise BellmaxError(f'info["{key}"] is missing. Give it on every step that does not end an episode.')
    return np.packbits(spec.legal(mask, last))


def kept_number(info: Any, key: str) -> Any:
    value = info.get(key, math.nan)
    if np.shape(value) != () or np.asarray(value).dtype.kind not in "biuf":
        raise BellmaxError(f'info["{key}"] must be one number to be kept, but is {value!r:.80}.')
    return value
