"""Small hashable descriptions of Gymnasium spaces, and the checks that values must pass."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from bellmax.errors import BellmaxError

ROUNDING = 1e-5
MAX_NUMBERS = 2**27
"""The limit on the size of one array of a space, and on the options of all discrete actions."""


@dataclass(frozen=True)
class ArraySpec:
    """One array of an observation or action. A bound is one number, or one for each element."""

    name: str
    """The array's place in the observation or action, as in `observation["lidar"]`."""
    shape: tuple[int, ...]
    dtype: np.dtype
    low: tuple[float, ...]
    high: tuple[float, ...]
    categorical: bool = False
    """Whether the values are labels rather than quantities."""

    def __post_init__(self) -> None:
        if self.size > MAX_NUMBERS or min(self.shape, default=0) < 0:
            raise BellmaxError(f"{self.name} has shape {self.shape}; the limit is {MAX_NUMBERS:,} numbers.")

    def __str__(self) -> str:
        kind = "choice" if self.categorical else self.dtype.name
        return f"{kind}{list(self.shape) or ''} from {min(self.low):g} to {max(self.high):g}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = (np.broadcast_to(np.array(b, self.dtype), self.size) for b in (self.low, self.high))
        return low.reshape(self.shape), high.reshape(self.shape)

    @cached_property
    def storage(self) -> np.dtype:
        """The dtype inside Bellmax. JAX has 32 bits, and integers beyond them would silently wrap around."""
        if self.dtype.itemsize < 4:
            return self.dtype
        fits = self.dtype.kind != "f" and min(self.low) >= -(2**31) and max(self.high) < 2**31
        return np.dtype(np.int32 if fits else np.float32)

    def to_storage(self, value: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        """Returns a checked copy of `value` in the storage dtype."""
        try:
            array = np.asarray(value)
        except ValueError:
            array = np.asarray(None)
        if array.dtype.kind not in "biuf":
            raise BellmaxError(f"{self.name} must be numbers of shape {batch + self.shape}, but is {value!r:.80}.")
        if array.shape != batch + self.shape:
            raise BellmaxError(f"{self.name} must have shape {batch + self.shape}, but has {array.shape}.")
        with np.errstate(all="ignore"):
            stored = array.astype(self.storage)
        if self.storage.kind == "f":
            if (unfit := self.unfit(stored)).any():
                raise BellmaxError(f"{self.name} must be finite, but holds {array[unfit].flat[0]}.")
        elif (stored != array).any() or (self.categorical and self.unfit(stored).any()):
            raise BellmaxError(f"{self.name} must be {self}, but is {value!r:.80}.")
        return stored

    def unfit(self, stored: Any, xp: Any = np) -> Any:
        """Returns where a label is out of range, or a number is not finite. A number may exceed its bounds."""
        if not self.categorical:
            return ~xp.isfinite(stored)
        low, high = self.bounds
        return (stored < low.astype(self.storage)) | (stored > high.astype(self.storage))

    def outside(self, stored: np.ndarray) -> np.ndarray:
        """Returns where a value exceeds its bounds by more than a rounding error."""
        low, high = (bound.astype(np.float64) for bound in self.bounds)
        size = np.maximum(*(np.abs(np.nan_to_num(bound, posinf=0, neginf=0)) for bound in (low, high)))
        slack = ROUNDING * size
        return (stored < low - slack) | (stored > high + slack)

    def contains(self, array: np.ndarray) -> bool:
        return bool(((self.bounds[0] <= array) & (array <= self.bounds[1])).all())

    def to_env_dtype(self, stored: Any) -> np.ndarray:
        array = np.asarray(stored, self.dtype)
        # A narrow float64 range may hold no float32 at all.
        return np.asarray(np.clip(array, *self.bounds)) if self.dtype.char == "d" else array

    def name_at(self, element: int) -> str:
        """Returns the name that the user knows for the array that holds this element."""
        return self.name

    def member(self, array: np.ndarray) -> Any:
        """Returns a copy of one value as Gymnasium gives it: a hashable scalar for `Discrete`, or else an array."""
        return array[()] if self.categorical and not self.shape else array.copy()

    @property
    def leaves(self) -> tuple["ArraySpec", ...]:
        return (self,)

    def flatten(self, value: Any) -> list[Any]:
        return [value]

    def unflatten(self, values: Iterable[Any]) -> Any:
        return next(iter(values))


@dataclass(frozen=True)
class NestSpec:
    """A dict or tuple of spaces. Parts keep their declared order, which a flat mask follows."""

    name: str
    keys: tuple[str | int, ...]
    parts: tuple["Space", ...]
    is_dict: bool

    @cached_property
    def leaves(self) -> tuple[ArraySpec, ...]:
        return tuple(leaf for part in self.parts for leaf in part.leaves)

    @cached_property
    def paths(self) -> tuple[str, ...]:
        return tuple(paths(self))

    def flatten(self, value: Any) -> list[Any]:
        require_parts(self, value)
        return [leaf for key, part in zip(self.keys, self.parts, strict=True) for leaf in part.flatten(value[key])]

    def unflatten(self, values: Iterable[Any]) -> Any:
        remaining: Iterator[Any] = iter(values)
        parts = [part.unflatten(remaining) for part in self.parts]
        return dict(zip(self.keys, parts, strict=True)) if self.is_dict else tuple(parts)


Space = ArraySpec | NestSpec


def require_parts(space: NestSpec, value: Any) -> None:
    if not space.is_dict:
        if not (hasattr(value, "__len__") and len(value) == len(space.keys)):
            raise BellmaxError(f"{space.name} must be a tuple of {len(space.keys)} parts, but is {value!r:.80}.")
        return
    if type(value) is not dict and not isinstance(value, Mapping):
        raise BellmaxError(f"{space.name} must be a dict with the keys {list(space.keys)}, but is {value!r:.80}.")
    for key, part in zip(space.keys, space.parts, strict=True):
        if key not in value:
            raise BellmaxError(f"{part.name} is missing; the given keys are {list(value)}.")


def with_leaves(space: Space, leaves: Iterable[ArraySpec]) -> Space:
    remaining = iter(leaves)
    if isinstance(space, ArraySpec):
        return next(remaining)
    return dataclasses.replace(space, parts=tuple(with_leaves(part, remaining) for part in space.parts))


def child_path(path: str, key: str | int) -> str:
    return f"{path}.{key}" if path else str(key)


def pairs(space: Space, value: Any) -> Iterator[tuple[ArraySpec, Any]]:
    return zip(space.leaves, space.flatten(value), strict=True)


def paths(space: Space, root: str = "") -> list[str]:
    """Returns the keys that lead to each leaf, joined by dots."""
    if isinstance(space, ArraySpec):
        return [root]
    children = zip(space.keys, space.parts, strict=True)
    return [path for key, part in children for path in paths(part, child_path(root, key))]


def to_storage(space: Space, value: Any, batch: tuple[int, ...] = ()) -> Any:
    return space.unflatten([leaf.to_storage(part, batch) for leaf, part in pairs(space, value)])


def zeros(space: Space, batch: tuple[int, ...]) -> Any:
    return space.unflatten([np.zeros(batch + leaf.shape, leaf.storage) for leaf in space.leaves])


def nearest_to_zero(space: Space, batch: tuple[int, ...]) -> Any:
    """Returns a placeholder value that passes the checks of its space."""
    blanks = pairs(space, zeros(space, batch))
    return space.unflatten([np.asarray(np.clip(blank, *leaf.bounds), leaf.storage) for leaf, blank in blanks])


def _child_name(name: str, key: str | int) -> str:
    return f'{name}["{key}"]' if isinstance(key, str) else f"{name}[{key}]"


def from_gymnasium(
    space: Any, name: str, special: Callable[[Any, str, str], Space | None] | None = None, path: str = ""
) -> Space:
    """Converts a Gymnasium space. `special(space, name, path)` may convert any part in its own way."""
    if special and (converted := special(space, name, path)):
        return converted
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts: dict[Any, Any] = dict(space.spaces if isinstance(space, spaces.Dict) else enumerate(space.spaces))
        children = (from_gymnasium(parts[key], _child_name(name, key), special, child_path(path, key)) for key in parts)
        return NestSpec(name, tuple(parts), tuple(children), is_dict=isinstance(space, spaces.Dict))
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
    elif isinstance(space, spaces.Discrete):
        low, high = np.asarray(space.start), np.asarray(space.start + (space.n - 1))
    elif isinstance(space, spaces.MultiDiscrete):
        low, high = space.start, space.start + (space.nvec - 1)
    elif isinstance(space, spaces.MultiBinary):
        low, high = np.asarray(0), np.asarray(1)
    else:
        raise BellmaxError(_refusal(space, name))
    labels = not isinstance(space, spaces.Box)
    leaf = ArraySpec(name, tuple(map(int, space.shape)), np.dtype(space.dtype), compact(low), compact(high), labels)
    if labels and leaf.storage.kind == "f":
        raise BellmaxError(f"{name} is {space}, whose values do not fit in 32 bits. Renumber them in a wrapper.")
    return leaf


def to_gymnasium(space: Space) -> spaces.Space:
    if isinstance(space, NestSpec):
        parts = [(str(key), to_gymnasium(part)) for key, part in zip(space.keys, space.parts, strict=True)]
        return spaces.Dict(parts) if space.is_dict else spaces.Tuple(part for _, part in parts)
    low, high = space.bounds
    if not space.categorical:
        return spaces.Box(low, high, space.shape, space.dtype.type)
    if not space.shape:
        return spaces.Discrete(int(high) - int(low) + 1, start=int(low))
    return spaces.MultiDiscrete(high - low + 1, space.dtype.type, start=low)


def compact(bound: np.ndarray) -> tuple[float, ...]:
    flat = bound.ravel()
    return tuple((flat[:1] if (flat == flat[:1]).all() else flat).tolist()) or (0,)


def _refusal(space: Any, name: str) -> str:
    if name.startswith("action"):
        remedy = "Replace it with gymnasium.wrappers.TransformAction."
    else:
        remedy = (
            "Drop it with gymnasium.wrappers.FilterObservation(env, filter_keys=[the keys to keep]), "
            "or turn it into an array with gymnasium.wrappers.TransformObservation."
        )
    return (
        f"{name} is a {type(space).__name__} space. Bellmax needs arrays of a fixed size: "
        f"Gymnasium's Box, Discrete, MultiDiscrete and MultiBinary, or a Dict or Tuple of them. {remedy}"
    )


def to_json(space: Space) -> dict[str, Any]:
    if isinstance(space, NestSpec):
        parts = [to_json(part) for part in space.parts]
        return {"keys": list(space.keys), "parts": parts} if space.is_dict else {"parts": parts}
    bounds = {end: [None if math.isinf(value) else value for value in getattr(space, end)] for end in ("low", "high")}
    return {"shape": list(space.shape), "dtype": space.dtype.name, **bounds, "categorical": space.categorical}


def from_json(data: Mapping[str, Any], name: str) -> Space:
    if "parts" in data:
        keys = tuple(data.get("keys", range(len(data["parts"]))))
        parts = (from_json(part, _child_name(name, key)) for key, part in zip(keys, data["parts"], strict=True))
        return NestSpec(name, keys, tuple(parts), "keys" in data)
    dtype = np.dtype(data["dtype"])
    if dtype.kind not in "biuf":
        raise BellmaxError(f"{name} has the dtype {dtype}, which is not a number.")
    shape = tuple(map(int, data["shape"]))
    low = tuple(-math.inf if value is None else value for value in data["low"])
    high = tuple(math.inf if value is None else value for value in data["high"])
    return ArraySpec(name, shape, dtype, low, high, data["categorical"])
