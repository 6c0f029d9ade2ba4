"""Experience is always a batch of sequences, time first. One environment is a batch of one."""

import dataclasses
import secrets
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bellmax.data.fields import DISCOUNT, INFO, info_in
from bellmax.data.naming import stored_as

Tree = TypeVar("Tree")
_OVERLAPS = {"steps": 1, "carry": 1, "action": 0, "sample": 0, "log_prob": 0, "extras": 0}
"""The parts of a rollout that have a time axis, and how many rows of each the next rollout repeats."""


@stored_as("discrete", "continuous")
class Sample(NamedTuple):
    """An action in the flat form that the policy sees."""

    discrete: Any
    """`int32[..., D]`: the option of each discrete action, counted from 0."""
    continuous: Any
    """`float32[..., C]`: each continuous action, scaled so that its bounds are -1 and 1."""


@stored_as("observation", "reward", "first", "terminated", "truncated", "mask", "fields")
@dataclass(slots=True, init=False)
class TimeStep:
    """What environments return on arriving in a state. Index it like an array: `steps[1:]`.

    An episode's final observation is an ordinary row. The reset takes the next step, and its row is `first`.
    """

    observation: Any
    """Nested like the observation space, without the mask."""
    reward: Any
    first: Any
    terminated: Any
    truncated: Any
    mask: Any
    """The legal options of all discrete actions side by side, as `numpy.packbits` packs them, or None."""
    fields: dict[str, Any]
    """The environment's fields by name, as the spec declares them."""

    def __init__(
        self,
        observation: Any,
        reward: Any,
        first: Any,
        terminated: Any,
        truncated: Any,
        mask: Any = None,
        info: Any = None,
        extras: Any = None,
        *,
        fields: Any = None,
    ) -> None:
        self.observation, self.reward, self.mask = observation, reward, mask
        self.first, self.terminated, self.truncated = first, terminated, truncated
        self.fields = {} if fields is None else fields
        if info or extras:
            self.fields = self.fields | {INFO + key: values for key, values in (info or {}).items()} | (extras or {})

    @property
    def info(self) -> Any:
        """The fields that `Env(info=)` keeps, by their keys, or None. A value is NaN where a step gave none."""
        return info_in(self.fields) or None

    @property
    def extras(self) -> Any:
        """The other fields by name, such as the step's own "discount", or None."""
        return {name: values for name, values in self.fields.items() if not name.startswith(INFO)} or None

    @property
    def last(self) -> Any:
        return self.terminated | self.truncated

    @property
    def discount(self) -> Any:
        """The step's own discount, which multiplies gamma."""
        return self.fields.get(DISCOUNT, 1.0)

    def __getitem__(self, index: Any) -> "TimeStep":
        return map_arrays(lambda array: array[index], self)


def with_fields(step: TimeStep, fields: dict[str, Any]) -> TimeStep:
    return dataclasses.replace(step, fields=step.fields | fields)


def without_fields(step: TimeStep, names: Container[str]) -> TimeStep:
    return dataclasses.replace(step, fields={name: each for name, each in step.fields.items() if name not in names})


def _step_of(parts: list[Any]) -> TimeStep:
    return TimeStep(*parts[:-1], fields=parts[-1])


@dataclass(slots=True)
class Rollout:
    """T actions in each of B environments, and the T+1 time steps around them."""

    steps: TimeStep
    """`[T+1, B]`. The last row is the first row of the actor's next rollout."""
    action: Any
    """`[T, B, ...]`: what the environment received."""
    sample: Sample | None = None
    """`[T, B]`: what an on-policy agent drew, before squashing, clipping and scaling."""
    log_prob: Any = None
    """`[T, B]`: the log-probability of `sample`."""
    carry: Any = None
    """`[T+1, B, ...]`: each recurrent state on entering each row."""
    history: Any = None
    """`[B, frames-1, ...]`: the observations before the first row, when frames are stacked."""
    stream: Any = None
    """`[B]`: a number that identifies each environment among those of all actors."""
    position: Any = None
    """`[B]`: the number of the first row within its stream."""
    extras: Any = None
    """`[T, B, ...]`: the policy's fields by name, or None."""

    @property
    def valid(self) -> Any:
        """`[T, B]`: true for real transitions, false for resets, restarts and padding."""
        return ~self.steps.first[1:]

    @property
    def fields(self) -> dict[str, Any]:
        """`[T, B, ...]`: every field of each transition, whether the policy or the environment produced it."""
        return {name: values[1:] for name, values in self.steps.fields.items()} | (self.extras or {})


class Span(NamedTuple):
    """The streams, and the range of rows in them, that a rollout holds."""

    stream: np.ndarray
    position: np.ndarray
    length: int

    @classmethod
    def of(cls, rollout: Rollout) -> "Span":
        """Returns the rollout's span. A rollout that names no streams is treated as the start of new ones."""
        length, columns = rollout.valid.shape
        if rollout.stream is None or rollout.position is None:
            return cls(new_streams(columns), np.zeros(columns, np.int64), length)
        return cls(rollout.stream, rollout.position, length)


def new_streams(count: int) -> np.ndarray:
    # Not from a seed: two actors with one seed are still two streams. No result depends on the numbers.
    return secrets.randbits(62) + np.arange(count)


def map_arrays(function: Callable[..., Any], tree: Tree, *others: Any) -> Tree:
    """Works like `jax.tree.map`, for processes that have not loaded JAX."""
    node: Any = tree
    if node is None:
        return tree
    if isinstance(node, dict):
        node = {key: map_arrays(function, part, *(other[key] for other in others)) for key, part in node.items()}
    elif isinstance(node, tuple):
        parts = [map_arrays(function, *group) for group in zip(node, *others, strict=True)]
        node = type(node)(*parts) if hasattr(node, "_fields") else tuple(parts)
    elif isinstance(node, TimeStep):
        node = _step_of([map_arrays(function, *(getattr(t, n) for t in (node, *others))) for n in node.__slots__])
    else:
        node = function(node, *others)
    return node


def where(rows: np.ndarray, chosen: Any, other: Tree) -> Tree:
    """Selects between two trees on the host, by flags for their first axis."""
    return map_arrays(lambda b, a: np.where(rows.reshape(-1, *(1,) * (np.ndim(b) - 1)), a, b), other, chosen)


def blank_carry(row: Any, rows: int, columns: int) -> Any:
    """Returns zeros for `Rollout.carry`, given the shapes of one row."""
    return map_arrays(lambda leaf: np.zeros((rows, columns, *leaf.shape), leaf.dtype), row)


def stack(steps: Sequence[TimeStep]) -> TimeStep:
    def stacked(parts: list[Any]) -> Any:
        return np.array(parts) if type(parts[0]) is np.ndarray else map_arrays(lambda *rows: np.array(rows), *parts)

    return _step_of([stacked([getattr(step, name) for step in steps]) for name in TimeStep.__slots__])


def concatenated(trees: Sequence[Tree], axis: int = 0) -> Tree:
    return map_arrays(lambda *parts: np.concatenate(parts, axis), *trees)


def join(rollouts: Sequence[Rollout]) -> Rollout:
    """Concatenates one actor's consecutive rollouts in time."""

    def joined(name: str) -> Any:
        head, *rest = (getattr(rollout, name) for rollout in rollouts)
        return concatenated([head, *map_arrays(lambda array: array[_OVERLAPS[name] :], tuple(rest))])

    return dataclasses.replace(rollouts[0], **{name: joined(name) for name in _OVERLAPS})


def to_data(rollout: Rollout) -> dict[str, Any]:
    """Returns a rollout as plain data that a file can hold."""
    steps = {name: getattr(rollout.steps, name) for name in TimeStep.__slots__}
    return {name: getattr(rollout, name) for name in Rollout.__slots__} | {"steps": steps}


def from_data(data: dict[str, Any]) -> Rollout:
    data = with_tuples(data)
    sample = None if data["sample"] is None else Sample(*data["sample"])
    return Rollout(**data | {"steps": TimeStep(**data["steps"]), "sample": sample})


def with_tuples(node: Any) -> Any:
    """Turns the lists in data from a file back into tuples."""
    if isinstance(node, dict):
        return {key: with_tuples(part) for key, part in node.items()}
    return tuple(map(with_tuples, node)) if isinstance(node, list) else node


def side_by_side(rollouts: Sequence[Rollout]) -> Rollout:
    """Combines several actors' rollouts into one batch. Shorter ones are padded."""
    longest = max(len(rollout.valid) for rollout in rollouts)
    rollouts = [padded(rollout, longest) for rollout in rollouts]

    def joined(name: str) -> Any:
        axis = 1 if name in _OVERLAPS else 0
        return concatenated([getattr(each, name) for each in rollouts], axis)

    return Rollout(*map(joined, Rollout.__slots__))


def padded(rollout: Rollout, length: int | None) -> Rollout:
    """Pads the rollout to `length` with invalid transitions, since each new length would cost a compilation."""
    if length is None or length == len(rollout.valid):
        return rollout
    extra = length - len(rollout.valid)

    def pad(array: Any) -> np.ndarray:
        return np.concatenate([array, np.repeat(array[-1:], extra, axis=0)])

    fields = {name: map_arrays(pad, getattr(rollout, name)) for name in _OVERLAPS}
    fields["steps"].first[length + 1 - extra :] = True
    return dataclasses.replace(rollout, **fields)
