"""Reads and checks the columns of a log, and derives its spec from them."""

import collections
from functools import cached_property
from typing import Any

import numpy as np

from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError, warn
from bellmax.settings import Settings
from bellmax.tables.frames import Frame
from bellmax.tables.schema import Column, Label, Table, is_gap, key_of

MAX_LABELS = 254
MAX_ACTIONS = 4096
ENOUGH_ROWS = 64
"""A column with more labels than this, all of them different, is taken to hold names or ids."""
LARGEST = 1e30


class LogSource(Settings):
    """The settings that name a log in a configuration."""

    table: Any
    action: str
    reward: str
    propensity: str | None = None
    context: tuple[str, ...] | None = None


class Decisions:
    """The actions, rewards, propensities and context of a log, checked and converted to arrays."""

    def __init__(self, source: LogSource, frame: Frame) -> None:
        self.source = source
        self.name = frame.name
        self.frame = frame
        outcome = [frame.column(name) for name in (source.action, source.reward, source.propensity) if name is not None]
        rest = [name for name in frame.rows.columns if name not in outcome]
        context = rest if source.context is None else list(map(frame.column, source.context))
        if twice := [name for name, count in collections.Counter(outcome + context).items() if count > 1]:
            raise BellmaxError(f"The column {twice[0]!r} can be only one of action, reward, propensity and context.")
        self.action_name = outcome[0]
        self.labels = self._action_labels()
        self.rewards = frame.required_numbers(outcome[1])
        self.require(np.abs(self.rewards) < LARGEST, outcome[1], "must be a finite number")
        self.propensities = None if source.propensity is None else frame.required_numbers(outcome[2])
        if self.propensities is not None:
            is_valid = (self.propensities > 0) & (self.propensities <= 1)
            self.require(is_valid, outcome[2], "must be a probability above 0 and at most 1")
        self.context = {name: self._values(name) for name in context}

    def require(self, holds: np.ndarray, column: str, rule: str) -> None:
        if not holds.all():
            raise self.frame.refusal(~holds, self.frame.rows[column], rule)

    def _values(self, name: str) -> np.ndarray:
        if (numbers := self.frame.numbers(name)) is None:
            return self._objects(name)
        self.require(~(np.abs(numbers) >= LARGEST), name, "must be finite or empty")
        return numbers

    def _objects(self, name: str) -> np.ndarray:
        values: np.ndarray = self.frame.rows[name].to_numpy(object, na_value=None)
        return values

    def _action_labels(self) -> np.ndarray:
        """Returns each row's action. Text becomes numbers only if all labels are plain numbers that stay distinct."""
        labels = self._objects(self.action_name)
        is_label = np.array([np.isscalar(each) and each != "" for each in labels])
        self.require(is_label, self.action_name, "must be a label")
        numbers = self.frame.numbers(self.action_name) if self.frame.is_text else None
        if numbers is None or not (np.abs(numbers) < 2**53).all() or len(set(numbers)) < len(set(labels)):
            return labels
        are_plain = all(set(label) <= set("-0123456789.,") for label in set(labels))  # and not 10% or $5
        return labels if not are_plain else (numbers if (numbers % 1).any() else numbers.astype(int)).astype(object)

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        """The context columns that hold numbers or labels."""
        found = (self._column(name, values) for name, values in self.context.items() if not _holds_arrays(values))
        return tuple(filter(None, found))

    def _column(self, name: str, values: np.ndarray) -> Column | None:
        if values.dtype != object:
            gaps = np.isnan(values)
            return Column(name, None, 0.0 if gaps.all() else float(values[~gaps].mean()), bool(gaps.any()))
        counts: collections.Counter[str] = collections.Counter()
        for label, count in collections.Counter(values).items():
            counts[key_of(label)] += 0 if is_gap(label) else count
        counts = +counts
        if len(counts) <= MAX_LABELS and not len(counts) == counts.total() > ENOUGH_ROWS:
            return Column(name, tuple(sorted(counts))) if counts else None
        ranked = sorted(counts, key=lambda key: (-counts[key], key))
        common = [key for key in ranked[:MAX_LABELS] if counts[key] > 1]
        if 2 * sum(counts[key] for key in common) < counts.total():
            fate = f"all but the {len(common)} commonest count as one" if common else "so it is left out"
            warn(
                f"{self.name}: {name!r} has {len(counts):,} different labels, such as {values[0]!r:.40}, and {fate}. "
                "Turn it into numbers, or name the other columns with context=."
            )
        return Column(name, tuple(sorted(common))) if common else None

    @cached_property
    def spec(self) -> EnvSpec:
        if arrays := [name for name, values in self.context.items() if _holds_arrays(values)]:
            raise BellmaxError(
                f"{self.name}: {arrays[0]!r} holds arrays, whose spaces no log tells. Pass train an environment."
            )
        table = Table(self.columns, self._actions())
        return EnvSpec(table.observation, table.action, task=table)

    def _actions(self) -> tuple[Label, ...]:
        """Returns the distinct actions, each in its most common spelling."""
        spellings: dict[str, Any] = {}
        for label, _ in collections.Counter(self.labels).most_common():
            label = label.strip() if isinstance(label, str) else np.asarray(label).item()
            if (usual := spellings.setdefault(key_of(label), label)) != label:
                warn(f"{self.name}: the actions {usual!r} and {label!r} count as one. If they differ, rename one.")
        if not 1 < len(spellings) <= MAX_ACTIONS:
            raise BellmaxError(
                f"{self.name}: {self.action_name!r} has {len(spellings):,} different values, and a log must "
                f"choose among 2 to {MAX_ACTIONS:,} actions."
            )
        are_numbers = not any(isinstance(label, str) for label in spellings.values())
        return tuple(sorted(spellings.values(), key=None if are_numbers else key_of))


def _holds_arrays(values: np.ndarray) -> bool:
    first = next((each for each in values if each is not None), None) if values.dtype == object else None
    return isinstance(first, list | tuple | dict | np.ndarray)
