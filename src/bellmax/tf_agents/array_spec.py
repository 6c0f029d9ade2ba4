"""The specs of TF-Agents environments."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from bellmax.errors import BellmaxError

__all__ = ["ArraySpec", "BoundedArraySpec"]


class ArraySpec:
    """An array of a fixed shape and dtype."""

    def __init__(self, shape: Iterable[int], dtype: Any, name: str | None = None) -> None:
        self.shape, self.dtype, self.name = tuple(shape), np.dtype(dtype), name

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in vars(self).items())})"

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return all(key == "name" or np.array_equal(value, vars(other)[key]) for key, value in vars(self).items())

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))


class BoundedArraySpec(ArraySpec):
    """An array within inclusive bounds. A bound is one number, one for each element, or None for the dtype's own."""

    def __init__(
        self, shape: Iterable[int], dtype: Any, minimum: Any = None, maximum: Any = None, name: str | None = None
    ) -> None:
        super().__init__(shape, dtype, name)
        low, high = dtype_bounds(self.dtype)
        # An infinite bound on integers means the dtype's own.
        self.minimum = np.asarray(low if minimum is None or np.all(np.isneginf(minimum)) else minimum, self.dtype)
        self.maximum = np.asarray(high if maximum is None or np.all(np.isposinf(maximum)) else maximum, self.dtype)
        try:
            ordered = np.all(np.broadcast_to(self.minimum, self.shape) <= np.broadcast_to(self.maximum, self.shape))
        except ValueError:
            raise BellmaxError(f"The bounds of {self} do not fit its shape.") from None
        if not ordered:
            raise BellmaxError(f"The minimum of {self} is above its maximum.")


def dtype_bounds(dtype: np.dtype) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
