"""The rules by which the code of version 1 read an observation and scaled an action. They must never change."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

Content = dict[str, Any]

NATURE = [{"channels": 32, "side": 8, "stride": 4}, {"channels": 64, "side": 4, "stride": 2}]
NATURE += [{"channels": 64, "side": 3, "stride": 1}]
MINATAR = [{"channels": 16, "side": 3, "stride": 1}]


def model_rules(spec: Content, frames: int) -> Content:
    arrays = list(_arrays(spec["observation"]))
    encodings = [_encoding(array, frames, alone=len(arrays) == 1) for array in arrays]
    learning = {"critic_amounts": "raw", "module_mode": "inference"}
    return {"encodings": encodings, "widest_range": 1e9, "dueling_centre": "legal", **learning}


def normalizers(spec: Content, agent: Content) -> Content:
    return {
        "observation": observation_normalizers(spec, agent.get("normalize_observations", False)),
        "reward": {"epsilon": 1e-12, "limit": "none"} if agent.get("normalize_rewards") else "none",
        "horizon": {},
    }


def observation_normalizers(spec: Content, normalized: bool) -> list[Any]:
    normalizer = {"epsilon": 1e-8, "limit": 10.0} if normalized else "none"
    return [normalizer if _is_float(array) else "none" for array in _arrays(spec["observation"])]


def has_floats(spec: Content) -> bool:
    return any(map(_is_float, _arrays(spec["observation"])))


def _arrays(space: Content) -> Iterator[Content]:
    if "parts" in space:
        for part in space["parts"]:
            yield from _arrays(part)
    else:
        yield space


def _bounds(array: Content) -> tuple[list[float], list[float]]:
    low = [-math.inf if value is None else value for value in array["low"]]
    high = [math.inf if value is None else value for value in array["high"]]
    return low, high


def _is_float(array: Content) -> bool:
    """Integers beyond 32 bits are held as floats."""
    low, high = _bounds(array)
    return np.dtype(array["dtype"]).kind == "f" or min(low) < -(2**31) or max(high) >= 2**31


def _encoding(array: Content, frames: int, alone: bool) -> Content:
    low, high = _bounds(array)
    plain = {"scaling": "none", "width": "none", "height_axis": 0, "convolutions": []}
    if array["categorical"] and (min(low), max(high)) != (0, 1):
        values = np.max(np.subtract(high, low)) + 1
        return plain | {"encoder": "labels", "width": 32 if values > 512 else "none"}
    if not _is_float(array):
        plain["scaling"] = "log" if max(high) - min(low) >= 2**16 else "bounds"
    if image := _image(array, varies=max(high) > min(low)):
        return plain | image
    wide = not alone and frames * math.prod(array["shape"]) > 64
    return plain | {"encoder": "numbers", "width": 64 if wide else "none"}


def _image(array: Content, varies: bool) -> Content | None:
    shape = array["shape"]
    if len(shape) == 2 and array["dtype"] == "uint8" and min(shape) >= 16:
        first, size = False, shape
    elif len(shape) == 3 and varies and min(shape) > 0:
        first = (shape[0] < shape[2] and shape[0] <= 4 < shape[1]) or shape[1] == shape[2] != shape[0]
        size = shape[1:] if first else shape[:2]
    else:
        return None
    if min(size) < 5:
        return None
    convolutions, width = (NATURE, 512) if min(size) >= 36 else (MINATAR, 128)
    convolutions = [layer | {"padded": False} for layer in convolutions]
    return {"encoder": "image", "width": width, "height_axis": int(first), "convolutions": convolutions}
