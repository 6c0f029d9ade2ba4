"""Joins many small arrays of an observation into one, since XLA takes minutes to compile for a thousand arrays."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bellmax.data.experience import TimeStep, without_fields
from bellmax.data.fields import StepField
from bellmax.data.sets import array_paths, by_path, leaves_by_path
from bellmax.data.spaces import ArraySpec, NestSpec, Space, compact
from bellmax.errors import BellmaxError


@dataclass(frozen=True)
class JoinedSpec(ArraySpec):
    """The spec of several arrays of one dtype that are flattened and concatenated."""

    members: tuple[ArraySpec, ...] = ()

    @classmethod
    def of(cls, members: list[ArraySpec]) -> "JoinedSpec":
        first = members[0]
        low, high = (np.concatenate([each.bounds[end].ravel() for each in members]) for end in (0, 1))
        name = f"{first.name} to {members[-1].name}"
        return cls(name, low.shape, first.dtype, compact(low), compact(high), first.categorical, tuple(members))

    def name_at(self, element: int) -> str:
        ends = np.cumsum([each.size for each in self.members])
        return self.members[np.searchsorted(ends, element, side="right")].name


@dataclass(frozen=True)
class Joins:
    """Joins each group of paths into one array. Any group or field makes the observation a flat dict by path."""

    source: Space
    groups: tuple[tuple[str, ...], ...] = ()
    fields: tuple[StepField, ...] = ()
    """The fields that the actor sees. They follow as the last arrays."""

    def __post_init__(self) -> None:
        grouped = [path for group in self.groups for path in group]
        if grouped and (len(set(grouped)) < len(grouped) or not set(grouped) <= set(array_paths(self.source))):
            raise BellmaxError("The rules must join arrays of the observation, and each only once.")

    @cached_property
    def _leaves(self) -> dict[str, ArraySpec]:
        return leaves_by_path(self.source)

    @cached_property
    def _groups(self) -> dict[str, tuple[str, ...]]:
        return {f"<joined {number}>": group for number, group in enumerate(self.groups)}

    @cached_property
    def space(self) -> Space:
        if not self.groups and not self.fields:
            return self.source
        parts = dict(self._leaves)
        for key, group in self._groups.items():
            parts[key] = JoinedSpec.of([parts.pop(path) for path in group])
        for field in self.fields:
            name = f"the {field.name}"
            parts[path_of(field)] = ArraySpec(name, field.shape, np.dtype(field.dtype), (-np.inf,), (np.inf,))
        return NestSpec(self.source.name, tuple(parts), tuple(parts.values()), is_dict=True)

    def __call__(self, observation: Any, xp: Any = np, rows: Any = None) -> Any:
        """Joins arrays with any leading axes. A joined observation is left alone, so the host may join it first.

        Fields take their defaults, for which `rows` must be an array with those leading axes.
        """
        added = (*self._groups, *map(path_of, self.fields))
        is_joined = isinstance(observation, dict) and all(key in observation for key in added)
        if not added or is_joined or observation is None:
            return observation
        arrays = by_path(self.source, observation)
        for key, group in self._groups.items():
            example = arrays[group[0]]
            batch = example.shape[: example.ndim - len(self._leaves[group[0]].shape)]
            members = [arrays.pop(path).reshape(*batch, self._leaves[path].size) for path in group]
            arrays[key] = xp.concatenate(members, -1)
        return arrays | {path_of(field): repeated(field.default, rows) for field in self.fields}

    def in_steps(self, steps: TimeStep, xp: Any = np) -> TimeStep:
        """Joins the steps' observations, and moves the fields that the actor sees into them."""
        observation = self(steps.observation, xp, steps.first)
        if given := [field for field in self.fields if field.name in steps.fields]:
            observation = observation | {path_of(field): steps.fields[field.name] for field in given}
            steps = without_fields(steps, [field.name for field in given])
        return steps if observation is steps.observation else dataclasses.replace(steps, observation=observation)


def path_of(field: StepField) -> str:
    return f"<{field.name}>"


def repeated(vector: tuple[float, ...], rows: Any) -> Any:
    """Returns the vector for every element of `rows`. It derives from that array so that exports keep a free batch."""
    return rows[..., None].astype(np.float32) * np.float32(0) + np.array(vector, np.float32)
