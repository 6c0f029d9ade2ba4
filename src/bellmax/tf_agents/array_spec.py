"""The specs of TF-Agents environments."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np

from bellmax.errors import BellmaxError

__all__ = [
    "ArraySpec",
    "BoundedArraySpec",
    "add_outer_dims_nest",
    "assert_arrays_spec_nest",
    "check_arrays_nest",
    "is_bounded",
    "is_continuous",
    "is_discrete",
    "sample_bounded_spec",
    "sample_spec_nest",
]


class SpecError(BellmaxError, ValueError):
    """An invalid spec or array. It is a `ValueError`, because programs written for TF-Agents catch that."""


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

    def check_array(self, array: Any) -> bool:
        """Whether an array or a number has exactly this shape and dtype, and lies within any bounds."""
        if not isinstance(array, np.ndarray | np.generic | numbers.Number):
            return False
        given = np.asarray(array)
        return (given.shape, given.dtype) == (self.shape, self.dtype)

    @staticmethod
    def from_array(array: Any, name: str | None = None) -> "ArraySpec":
        """Returns the spec of an example array."""
        example = np.asarray(array)
        if example.dtype.kind not in "biuf":
            raise SpecError(f"from_array needs an array of numbers, or a number, not {array!r:.80}.")
        return ArraySpec(example.shape, example.dtype, name)

    @staticmethod
    def from_spec(spec: "ArraySpec") -> "ArraySpec":
        """Returns a copy of the spec without bounds."""
        return ArraySpec(spec.shape, spec.dtype, spec.name)

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with other values for some of the constructor's arguments. None keeps the current value."""
        return type(self)(**vars(self) | {name: value for name, value in changes.items() if value is not None})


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
            raise SpecError(f"The bounds of {self} do not fit its shape.") from None
        if not ordered:
            raise SpecError(f"The minimum of {self} is above its maximum.")

    @property
    def num_values(self) -> Any:
        """How many values each element of an integer array can take. It is None for any other dtype."""
        if not is_discrete(self):
            return None
        return np.broadcast_to(self.maximum, self.shape).astype(np.int64) - self.minimum.astype(np.int64) + 1

    def check_array(self, array: Any) -> bool:
        return super().check_array(array) and bool(np.all((self.minimum <= array) & (array <= self.maximum)))

    @staticmethod
    def from_spec(spec: ArraySpec, name: str | None = None) -> "BoundedArraySpec":
        """Returns a bounded copy of the spec. If the spec has no bounds, the copy takes those of its dtype."""
        return BoundedArraySpec(spec.shape, spec.dtype, *bounds(spec), name=spec.name if name is None else name)


def is_bounded(spec: Any) -> bool:
    """Whether a spec has bounds."""
    return isinstance(spec, BoundedArraySpec)


def is_discrete(spec: Any) -> bool:
    """Whether a spec or a dtype is of integers."""
    return np.dtype(spec).kind in "iu"


def is_continuous(spec: Any) -> bool:
    """Whether a spec or a dtype is of floats."""
    return np.dtype(spec).kind == "f"


def check_arrays_nest(arrays: Any, spec: Any) -> bool:
    """Whether the arrays are nested exactly as the specs are, and each passes its spec's `check_array`."""
    if isinstance(spec, Mapping):
        is_alike = isinstance(arrays, Mapping) and arrays.keys() == spec.keys()
        return is_alike and all(check_arrays_nest(arrays[key], part) for key, part in spec.items())
    if isinstance(spec, tuple | list):
        is_alike = type(arrays) is type(spec) and len(arrays) == len(spec)
        return is_alike and all(map(check_arrays_nest, arrays, spec))
    return isinstance(spec, ArraySpec) and spec.check_array(arrays)


def assert_arrays_spec_nest(arrays: Any, spec: Any) -> None:
    """Raises a `ValueError` unless the arrays pass `check_arrays_nest`."""
    if not check_arrays_nest(arrays, spec):
        raise SpecError(f"{arrays!r:.200} does not fit {spec!r:.400}.")


def add_outer_dims_nest(structure: Any, outer_dims: Iterable[int]) -> Any:
    """Returns the nest of specs with these axes added in front of each."""
    outer = tuple(outer_dims)
    return map_specs(lambda _, spec: spec.replace(shape=outer + spec.shape), structure)


def sample_spec_nest(
    structure: Any, rng: np.random.Generator | np.random.RandomState, outer_dims: Iterable[int] = ()
) -> Any:
    """Returns random arrays for a nest of specs: uniform between finite bounds, and otherwise of a size near 1."""
    generator = rng if isinstance(rng, np.random.Generator) else np.random.default_rng(rng.randint(2**31 - 1))
    outer = tuple(outer_dims)
    return map_specs(lambda _, spec: np.asarray(_sample(spec, generator, outer + spec.shape), spec.dtype), structure)


def sample_bounded_spec(spec: BoundedArraySpec, rng: np.random.Generator | np.random.RandomState) -> Any:
    """Returns one random array within a spec's bounds."""
    return sample_spec_nest(spec, rng)


def _sample(spec: ArraySpec, rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
    low, high = bounds(spec)
    if spec.dtype.kind != "f":
        return rng.integers(low, high, shape, spec.dtype, endpoint=True)
    share, normal = rng.random(shape), rng.standard_normal(shape)
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    with np.errstate(invalid="ignore"):  # Only where a bound is infinite, where another formula is selected.
        choices = [low * (1 - share) + high * share, low + abs(normal), high - abs(normal)]
    return np.select([has_low & has_high, has_low, has_high], choices, normal).clip(low, high)


def bounds(spec: Any) -> tuple[Any, Any]:
    """Returns a spec's minimum and maximum. It also accepts the original specs of TF-Agents and dm_env."""
    return (spec.minimum, spec.maximum) if hasattr(spec, "minimum") else dtype_bounds(spec.dtype)


def dtype_bounds(dtype: np.dtype) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)


def map_specs(function: Callable[..., Any], specs: Any, *values: Any, name: str = "", plain: bool = False) -> Any:
    """Applies `function(name, spec, *values)` to every leaf of a nest. With `plain`, lists become tuples.

    It follows the structure of `specs`, because a value may hold a list in place of an array.
    """
    if isinstance(specs, Mapping):
        names: dict[Any, str] = {key: f'{name}["{key}"]' for key in specs}
    elif isinstance(specs, tuple | list):
        names = {index: f"{name}[{index}]" for index in range(len(specs))}
    else:
        return function(name, specs, *values)
    parts = {}
    for key, part_name in names.items():
        own = [_part(value, key, part_name) for value in values]
        parts[key] = map_specs(function, specs[key], *own, name=part_name, plain=plain)
    if isinstance(specs, Mapping):
        return parts
    if hasattr(specs, "_fields"):
        return type(specs)(*parts.values())
    return (tuple if plain else type(specs))(parts.values())


def leaves(specs: Any) -> list[Any]:
    found: list[Any] = []
    map_specs(lambda _, spec: found.append(spec), specs)
    return found


def _part(value: Any, key: Any, name: str) -> Any:
    try:
        return value[key]
    except (LookupError, TypeError):
        raise SpecError(f"{name} is in the spec, but is missing from {value!r:.80}.") from None
