"""The range that each input had in training, and whether an observation lies far outside it."""

import functools
import math
import operator
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from bellmax.data import spaces
from bellmax.data.joins import JoinedSpec
from bellmax.data.sets import by_path
from bellmax.data.spaces import ArraySpec
from bellmax.errors import OutOfRangeWarning
from bellmax.maths.moments import Moments, Normalizer
from bellmax.networks.rules import encoded_leaves
from bellmax.policies.function import PolicyFunction

FAR = 3
"""An input is far out of range when it lies more than this many widths of its training range beyond that range."""
LARGEST = np.finfo(np.float32).max
MAX_NAMED = 5


class InputRange(NamedTuple):
    """The training range of one array. An axis along which elements share their statistics has size 1."""

    leaf: ArraySpec
    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    lowest_trusted: np.ndarray
    highest_trusted: np.ndarray

    @classmethod
    def of(cls, leaf: ArraySpec, moments: Moments | None, normalizer: Normalizer | None) -> "InputRange":
        low: Any
        high: Any
        mean: Any
        if moments is None or normalizer is None or not moments.rows:
            low, high = leaf.bounds if leaf.categorical else (-np.inf, np.inf)
            mean, reach = 0.0, 0.0
        elif moments.low is None or moments.high is None:  # It kept no range, so its clipping stands in for one.
            spread = (normalizer.limit or np.inf) * np.sqrt(moments.variance + (normalizer.epsilon or 0))
            low, high, mean, reach = moments.mean - spread, moments.mean + spread, moments.mean, 0.0
        else:
            low, high, mean = moments.low, moments.high, moments.mean
            reach = 0.0 if leaf.categorical else FAR * moments.width
        arrays = (low, high, mean, np.maximum(low - reach, -LARGEST), np.minimum(high + reach, LARGEST))
        return cls(leaf, *(np.array(array, np.float32, ndmin=len(leaf.shape)) for array in arrays))

    def is_far(self, values: Any) -> Any:
        """Returns where values are far out of range. NaN and infinity always are."""
        values = values.astype(np.float32)
        return ~((self.lowest_trusted <= values) & (values <= self.highest_trusted))

    def members(self) -> Iterator["InputRange"]:
        """Yields the ranges of the observation's own arrays, of which several may have been joined into this one."""
        if not isinstance(self.leaf, JoinedSpec):
            yield self
            return
        edges = np.cumsum([member.size for member in self.leaf.members])[:-1]
        pieces = [np.split(np.broadcast_to(array, self.leaf.shape), edges) for array in self[1:]]
        for member, *arrays in zip(self.leaf.members, *pieces, strict=True):
            yield InputRange(member, *(array.reshape(member.shape) for array in arrays))


class TrainingRanges:
    """What a policy knows of the inputs that it was trained on. The size of a set counts as an input."""

    def __init__(self, function: PolicyFunction) -> None:
        self._spec = spec = function.model.spec
        self._preprocessor = preprocessor = function.preprocessor
        arrays = (encoded_leaves(spec.inputs), jax.device_get(preprocessor.moments), preprocessor.normalizers)
        self._ranges = list(map(InputRange.of, *arrays))

    def far_inputs(self, observation: Any, valid: Bool[np.ndarray, "*batch"]) -> dict[str, str]:
        """Returns a sentence for each input that is far out of range in the valid observations, by the input's name."""
        observation = self._spec.joins(observation, np, valid)
        found: dict[str, str] = {}
        for each, (values, used) in zip(self._ranges, self._preprocessor.in_use(observation, valid, np), strict=True):
            if each.is_far(values).any():
                found |= _described(each, values[used])
        for path, size in self._sizes(observation, valid.ndim, np).items():
            if (largest := size[valid].max(initial=0)) > self._largest_trusted_size(path):
                limit = self._spec.rows[path]
                found[path] = f"The set {path!r} has {largest:,.0f} rows, and had at most {limit:,} in training."
        return found

    def untrusted(self, observation: Any, count: Any) -> Bool[Array, " B"]:
        """Whether each observation of a batch has an input that is far out of range. It runs inside an export."""
        flags = [size > self._largest_trusted_size(path) for path, size in self._sizes(observation, 1, jnp).items()]
        arrays = self._preprocessor.in_use(observation, jnp.ones(count, bool), jnp)
        for each, (values, used) in zip(self._ranges, arrays, strict=True):
            far = each.is_far(values) & used.reshape(used.shape + (1,) * (values.ndim - used.ndim))
            flags.append(far.astype(jnp.float32).reshape(count, math.prod(far.shape[1:])).sum(1) > 0)
        return functools.reduce(operator.or_, flags, jnp.zeros(count, bool))

    def repaired(self, observation: Any) -> Any:
        """Replaces NaN with the training mean, since it would otherwise stay in the recurrent state for good."""

        def repair(each: InputRange, values: Array) -> Array:
            if each.leaf.storage.kind != "f":
                return values
            return jnp.where(jnp.abs(values) <= np.inf, values, each.mean.astype(values.dtype))

        space = self._preprocessor.space
        return space.unflatten(map(repair, self._ranges, space.flatten(self._spec.joins(observation, jnp))))

    def as_json(self) -> dict[str, dict[str, Any]]:
        """Returns the ends of each known range, by the name that the array has in an export."""
        observed = self._spec.observation
        paths = dict(zip((leaf.name for leaf in observed.leaves), spaces.paths(observed, "observation"), strict=True))
        members = (member for each in self._ranges for member in each.members())
        return {
            paths[each.leaf.name]: {"low": each.low.tolist(), "high": each.high.tolist()}
            for each in members
            if np.isfinite([each.low, each.high]).all()
        }

    def _sizes(self, observation: Any, batch: int, xp: Any) -> dict[str, Any]:
        if not self._spec.sets:
            return {}
        arrays = by_path(self._preprocessor.space, self._spec.joins(observation, xp))
        return {each.path: each.flags(arrays, batch, xp).astype(np.float32).sum(-1) for each in self._spec.sets}

    def _largest_trusted_size(self, path: str) -> int:
        return (1 + FAR) * self._spec.rows[path]


def _described(joined: InputRange, rows: np.ndarray) -> dict[str, str]:
    """Returns a sentence for each of the first few elements that are far out of range in any of the rows."""
    sizes = [member.leaf.size for member in joined.members()]
    columns = np.split(rows.reshape(len(rows), sum(sizes)), np.cumsum(sizes)[:-1], axis=1)
    found = {}
    for each, values in zip(joined.members(), columns, strict=True):
        values = values.reshape(len(rows), *each.leaf.shape)
        far = each.is_far(values)
        is_shared = each.low.shape != each.leaf.shape
        for index in map(tuple, np.argwhere(far.any(0))[: 1 if is_shared else MAX_NAMED].tolist()):
            name = each.leaf.name + (str(list(index)) if each.leaf.size > 1 and not is_shared else "")
            value = values[:, *index][far[:, *index]][0]
            low, high = (np.broadcast_to(end, each.leaf.shape)[index] for end in (each.low, each.high))
            seen = f"was always {low:.6g}" if low == high else f"lay between {low:.6g} and {high:.6g}"
            found[name] = f"{name} is {value:.6g}, and {seen} in training."
    return found


def warn_of(far_inputs: dict[str, str], stacklevel: int) -> None:
    if not far_inputs:
        return
    sentences = list(far_inputs.values())
    more = " Further inputs are out of range too." * (len(sentences) > MAX_NAMED)
    advice = "The policy has not learned what to do there, so do not rely on its action."
    warnings.warn(f"{' '.join(sentences[:MAX_NAMED])}{more} {advice}", OutOfRangeWarning, stacklevel=stacklevel)
