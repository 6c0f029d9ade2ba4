"""Turns a row of a table into an observation, and an action into a label. Policy files store this schema."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bellmax.data.spaces import ArraySpec, NestSpec
from bellmax.data.task import Task
from bellmax.errors import BellmaxError, suggest

Label = str | int | float | bool
TRUTHS = {"true": "1", "false": "0"}


def is_gap(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip()) or str(value) in ("nan", "<NA>", "NaT")


def key_of(label: Any) -> str:
    """Returns the key that names and labels are compared by. It ignores case, outer spaces and a file's types."""
    is_whole = isinstance(label, float | np.floating) and label.is_integer()
    return str(int(label) if is_whole else label).strip().casefold()


def _number(value: Any) -> float:
    return math.nan if is_gap(value) else float(TRUTHS.get(key_of(value), value))


def numbered(values: Iterable[Any], labels: Sequence[Label]) -> np.ndarray:
    """Returns the index of each value among the labels, or -1."""
    places = {key_of(label): place for place, label in enumerate(labels)}
    place_of = functools.lru_cache(None, typed=True)(
        lambda value: -1 if is_gap(value) else places.get(key_of(value), -1)
    )
    return np.fromiter(map(place_of, values), np.int32)


@dataclass(frozen=True)
class Column:
    """A column of a log's context, as a policy sees it."""

    name: str
    labels: tuple[str, ...] | None = None
    """The labels, which are numbered from 1. A missing or unknown label is 0. None means a column of numbers."""
    fill: float = 0.0
    """The value that replaces a missing number."""
    flags_gaps: bool = False
    """Whether a second number is 1 where the first was missing."""

    @property
    def space(self) -> ArraySpec:
        name = f'observation["{self.name}"]'
        if self.labels is not None:
            return ArraySpec(name, (), np.dtype(np.int32), (0,), (len(self.labels),), categorical=True)
        return ArraySpec(name, (1 + self.flags_gaps,), np.dtype(np.float64), (-math.inf,), (math.inf,))

    def encoded(self, values: Sequence[Any] | np.ndarray) -> np.ndarray:
        try:
            if self.labels is not None:
                return numbered(values, self.labels) + 1
            is_plain = isinstance(values, np.ndarray) and values.dtype.kind in "biuf"
            numbers = np.asarray(values if is_plain else list(map(_number, values)))
        except (TypeError, ValueError) as error:
            kind = "numbers" if self.labels is None else "labels"
            raise BellmaxError(
                f"The policy learned {self.name!r} as {kind}, and cannot read it now: {error}."
            ) from None
        gaps = np.isnan(numbers)
        return np.stack([np.where(gaps, self.fill, numbers), gaps][: 1 + self.flags_gaps], -1)


@dataclass(frozen=True)
class Table(Task):
    """The columns and actions of a log."""

    columns: tuple[Column, ...]
    actions: tuple[Label, ...]
    _kinds: tuple[type, ...] = field(init=False, repr=False)
    """The actions' types. Python finds 1, 1.0 and True equal, and equal specs share compiled programs and labels."""

    has_unseen_label = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "_kinds", tuple(map(type, self.actions)))

    @property
    def table(self) -> "Table":
        return self

    def action_from(self, action: Any, is_batch: bool) -> Any:
        return np.take(self.actions, action) if is_batch else self.actions[action]

    def answer_from(self, by_option: Any) -> dict[Label, float]:
        return dict(zip(self.actions, by_option.tolist(), strict=True))

    @property
    def observation(self) -> NestSpec:
        names = tuple(column.name for column in self.columns)
        return NestSpec("observation", names, tuple(column.space for column in self.columns), is_dict=True)

    @property
    def action(self) -> ArraySpec:
        return ArraySpec("action", (), np.dtype(np.int32), (0,), (len(self.actions) - 1,), categorical=True)

    def observation_from(self, rows: Any, is_batch: bool) -> dict[str, np.ndarray]:
        """Encodes one row given as a dict, or a batch given as a dict of columns. Data frames and rows also work."""
        if not hasattr(rows, "keys"):
            raise BellmaxError(f"This policy takes a row as a dict of {self.observation.keys}, not {rows!r:.80}.")
        names = {key_of(name): name for name in rows.keys()}  # noqa: SIM118 (a pandas row iterates over its values)
        encoded = {}
        for column in self.columns:
            if (name := names.get(key_of(column.name))) is None:
                raise BellmaxError(
                    f"The column {column.name!r} is missing; a gap is None. {suggest(column.name, names.values())}"
                )
            encoded[column.name] = column.encoded(rows[name]) if is_batch else column.encoded([rows[name]])[0]
        if is_batch and not encoded:  # The policy reads no column, and the batch must still show its size.
            return {"": np.zeros(len(rows[next(iter(names.values()))]))}
        return encoded

    def to_json(self) -> dict[str, Any]:
        columns = [vars(each) | {"labels": each.labels and list(each.labels)} for each in self.columns]
        return {"table": {"columns": columns, "actions": list(self.actions)}}

    @classmethod
    def from_json(cls, spec: Mapping[str, Any]) -> "Table":
        data = spec["table"]
        columns = (Column(**each | {"labels": each["labels"] and tuple(each["labels"])}) for each in data["columns"])
        return cls(tuple(columns), tuple(data["actions"]))
