"""A table's schema, which policy files store, and the one reader that turns rows into observations by it."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from bellmax.data.spaces import ArraySpec, NestSpec
from bellmax.data.task import Task
from bellmax.errors import BellmaxError, suggest, warn
from bellmax.tables.cells import CellError, Cells, Label, key_of
from bellmax.tables.columns import TYPES, Column, Inputs, NumberColumn

MOST_EXACT_FEATURES = 128
MOST_EXACT_LABELS = 32
"""A linear bandit's exact regression costs the square of its features, so it takes only so many, and small labels."""
ENOUGH_CELLS = 30


@dataclass(frozen=True)
class Table(Task):
    """The columns and actions of a log."""

    columns: tuple[Column, ...]
    actions: tuple[Label, ...]
    """The labels of the actions, which are numbered from 0."""
    propensities: tuple[float, ...] = ()
    """The propensity that was typical of each action in the first log. A row that has it gets the weight 1."""
    _kinds: tuple[type, ...] = field(init=False, repr=False)
    """The actions' types. Python finds 1, 1.0 and True equal, and equal specs share compiled programs and labels."""

    has_unseen_label = is_inferred = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "_kinds", tuple(map(type, self.actions)))

    @property
    def table(self) -> "Table":
        return self

    @cached_property
    def observation(self) -> NestSpec:
        spaces = {key: space for column in self.columns for key, space in column.spaces.items()}
        return NestSpec("observation", tuple(spaces), tuple(spaces.values()), is_dict=True)

    @property
    def action(self) -> ArraySpec:
        return ArraySpec("action", (), np.dtype(np.int32), (0,), (len(self.actions) - 1,), categorical=True)

    @property
    def derived_inputs(self) -> frozenset[str]:
        return frozenset(each.code_key for each in self.columns if isinstance(each, NumberColumn) and each.codes)

    @property
    def sparse_inputs(self) -> frozenset[str]:
        """Codes and dates are always among these, since they often say nothing and their effects then shrink to 0."""
        sizes = {each.name: 1 + each.flags_gaps for each in self.columns if isinstance(each, NumberColumn)}
        counts = sorted((len(each.labels), each.name) for each in self.columns if each.labels)
        sizes |= {name: count + 1 for count, name in counts if count <= MOST_EXACT_LABELS}
        totals = np.cumsum(list(sizes.values()))
        exact = {name for name, total in zip(sizes, totals, strict=True) if total <= MOST_EXACT_FEATURES}
        return frozenset(map(str, self.observation.keys)) - exact

    def completed(self, observation: Inputs, xp: Any) -> Inputs:
        return observation | {key: part for each in self.columns for key, part in each.derived(observation, xp).items()}

    def reader(self) -> "Reader":
        return Reader(self)

    def action_from(self, action: Any, is_batch: bool) -> Any:
        is_mixed = str in self._kinds and len(set(self._kinds)) > 1
        return np.array(self.actions, object if is_mixed else None)[action] if is_batch else self.actions[action]

    def answer_from(self, by_option: Any) -> dict[Label, float]:
        return dict(zip(self.actions, by_option.tolist(), strict=True))

    def to_json(self) -> dict[str, Any]:
        columns = [{"type": each.type, **dataclasses.asdict(each)} for each in self.columns]
        return {"table": _as(list, {"columns": columns, "actions": self.actions, "propensities": self.propensities})}

    @classmethod
    def from_json(cls, spec: Mapping[str, Any]) -> "Table":
        data = _as(tuple, spec["table"])
        return cls(**data | {"columns": tuple(TYPES[each.pop("type")](**each) for each in data["columns"])})


def _as(sequence: Callable[[Iterable[Any]], Any], node: Any) -> Any:
    """Converts all the lists and tuples in a nest to one of the two."""
    if isinstance(node, dict):
        return {key: _as(sequence, part) for key, part in node.items()}
    return sequence(_as(sequence, part) for part in node) if isinstance(node, list | tuple) else node


class Reader:
    """Reads rows by a schema, and warns once of each column whose recent cells mostly mean nothing to the policy."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._reported: set[str] = set()
        self._recent: dict[str, tuple[int, int]] = {}
        """The number of each column's cells since it was last judged, and how many of those were unfamiliar."""

    def __call__(self, rows: Any, is_batch: bool) -> Inputs:
        """Reads one row that is given as a dict, or a batch: a data frame, a list of rows or a dict of columns."""
        if is_batch and isinstance(rows, list) and rows and all(isinstance(row, Mapping) for row in rows):
            rows = {name: [row.get(name) for row in rows] for name in {name for row in rows for name in row}}
        if not hasattr(rows, "keys"):
            names = [column.name for column in self._table.columns]
            raise BellmaxError(f"This policy takes a row as a dict of {names!s:.200}, not {rows!r:.80}.")
        given = {key_of(name): name for name in rows.keys()}  # noqa: SIM118 (a pandas row iterates over its values)
        inputs: Inputs = {}
        for column in self._table.columns:
            if (name := given.get(key_of(column.name))) is None:
                advice = f"{suggest(column.name, given.values()):.300} If its value is unknown, give it as None."
                raise BellmaxError(f"The column {column.name!r} is missing. {advice}")
            inputs |= self._served(column, rows[name] if is_batch else [rows[name]])
        if is_batch and not inputs:  # The policy reads no column, and the batch must still show its size.
            return {"": np.zeros(len(rows[next(iter(given.values()))]))}
        return inputs if is_batch else {key: values[0] for key, values in inputs.items()}

    def _served(self, column: Column, values: Any) -> Inputs:
        start = f"The policy learned {column.name!r} as {column.type}s, and cannot read"
        try:
            cells = Cells.of(values)
            return self.read(column, cells, getattr(column, "decimal", None))
        except TypeError:
            raise BellmaxError(f"{start} {values!r:.80}.") from None
        except CellError as error:
            cell = cells.distinct[cells.places[error.wrong.argmax()]]
            raise BellmaxError(f"{start} {str(cell)!r:.80}, which {error.rule}.") from None

    def read(self, column: Column, cells: Cells, decimal: str | None) -> Inputs:
        inputs = column.read(cells, decimal)
        if column.name not in self._reported:
            self._watch(column, cells, column.unfamiliar(cells, inputs))
        return inputs | column.derived(inputs, np)

    def _watch(self, column: Column, cells: Cells, unfamiliar: list[int]) -> None:
        total, odd = self._recent.get(column.name, (0, 0))
        total, odd = total + len(cells.places), odd + (int(cells.counts[unfamiliar].sum()) if unfamiliar else 0)
        if total < ENOUGH_CELLS or not unfamiliar or 2 * odd <= total:
            self._recent[column.name] = (total, odd) if total < ENOUGH_CELLS else (0, 0)
            return
        self._reported.add(column.name)
        known = f" It knows labels such as {column.labels[0]!r:.40}." if column.labels else ""
        warn(
            f"{odd:,} of the last {total:,} values of {column.name!r} are unknown to the policy, such as "
            f"{str(cells.distinct[unfamiliar[0]])!r:.40}, and count as gaps.{known}"
        )
