"""Checks a log's actions, rewards and propensities, and decides its schema."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from jaxtyping import Float, Int

from bellmax.errors import BellmaxError, warn
from bellmax.settings import Settings
from bellmax.settings.schema import Range
from bellmax.tables.cells import LARGEST, CellError, Label, Vocabulary, is_gap, key_of
from bellmax.tables.columns import Column, Inputs
from bellmax.tables.frames import Frame
from bellmax.tables.inference import ColumnType, Inference
from bellmax.tables.leaks import Outcomes
from bellmax.tables.schema import Table
from bellmax.tables.units import units_of
from bellmax.tables.weights import typical_propensities

MAX_ACTIONS = 4096
MAX_COLUMNS = 2048
"""Each may give two arrays, and a policy file takes twice as many."""
MANY_NUMBERS = 50
"""More different numbers than this may be a continuous action."""


class LogSource(Settings):
    """The settings that name a log in a configuration."""

    table: Any
    action: str
    reward: str
    propensity: str | None = None
    context: tuple[str, ...] | None = None
    types: dict[str, ColumnType] = dataclasses.field(default_factory=dict)
    reward_range: tuple[float | None, ...] | None = None
    folds: (
        Annotated[int, Range("0, a whole number from 2 to 30", lambda count: count == 0 or 2 <= count <= 30)] | None
    ) = None


class Decisions:
    """A log's checked outcomes. Its context is typed only on demand, since a policy reads it by its own schema."""

    def __init__(self, source: LogSource, frame: Frame) -> None:
        self.source = source
        self.name = frame.name
        self.frame = frame
        outcome = [frame.column(name) for name in (source.action, source.reward, source.propensity) if name is not None]
        self._others = [name for name in frame.rows.columns if name not in outcome]
        self.context = self._others if source.context is None else list(map(frame.column, source.context))
        if twice := [name for name, count in collections.Counter(outcome + self.context).items() if count > 1]:
            raise BellmaxError(f"The column {twice[0]!r} can be only one of action, reward, propensity and context.")
        self.types = {frame.column(name): kind for name, kind in source.types.items()}
        self.action_name = outcome[0]
        with frame.cells(self.action_name) as self._taken:
            self._taken.require((not is_gap(cell) for cell in self._taken.distinct), "must be a label")
        self.reward_range = _reward_range(source.reward_range)
        self.rewards = self._required(outcome[1], "must be a finite number", -LARGEST, LARGEST)
        self.require(self.rewards == self.rewards.clip(*self.reward_range), outcome[1], "must lie in reward_range")
        self.propensities = None
        if source.propensity is not None:
            self.propensities = self._required(outcome[2], "must be a probability above 0 and at most 1", 1e-100, 1)
            self._check_propensities(1 / self.propensities, outcome[2])

    def require(self, holds: np.ndarray, column: str, rule: str, advice: str = "") -> None:
        if not holds.all():
            raise BellmaxError(self.frame.in_words(CellError(~holds, rule, advice), column))

    def _required(self, name: str, rule: str, low: float, high: float) -> Float[np.ndarray, " N"]:
        with self.frame.cells(name) as cells:
            try:
                numbers, _ = cells.numbers(self.frame.decimal)
            except CellError as error:
                raise error if error.advice else CellError(error.wrong, rule) from None
        self.require((low <= numbers) & (numbers <= high), name, rule)
        return numbers

    def arms_among(self, actions: Sequence[Label]) -> Int[np.ndarray, " N"]:
        """Returns the index of each row's action, or -1 for one that is not among these."""
        return Vocabulary(actions).places(self._taken)

    @cached_property
    def _arms(self) -> Int[np.ndarray, " N"]:
        return np.unique(self.arms_among(tuple(self._taken.distinct)), return_inverse=True)[1]

    @cached_property
    def same_action(self) -> float:
        """The probability that two decisions in the same context come out alike."""
        shares = np.bincount(self._arms)[self._arms] / len(self._arms)
        return float((shares if self.propensities is None else self.propensities).mean())

    @cached_property
    def units(self) -> Int[np.ndarray, " N"]:
        """The decision that each row belongs to. Any column may show that, also one that is not in the context."""

        def columns() -> Iterator[np.ndarray]:
            for name in self._others:
                with contextlib.suppress(BellmaxError), self.frame.cells(name) as cells:  # It may hold arrays.
                    yield cells.places

        return units_of(columns(), self._arms, self.rewards, self.same_action)

    @cached_property
    def outcomes(self) -> Outcomes:
        return Outcomes(self._arms, self.rewards, self.propensities, self.units)

    def _check_propensities(self, weights: Float[np.ndarray, " N"], name: str) -> None:
        """Weighted by inverse propensities, the rows of one action can stand for the whole log, and for no more."""
        totals, squares = (np.bincount(self._arms, weights**power) for power in (1, 2))
        if (excess := totals - 1.2 * len(weights) - 5 * np.sqrt(squares)).max() > 0:
            rows = self._arms == excess.argmax()
            action = self._taken.distinct[self._taken.places[rows.argmax()]]
            warn(
                f"{self.name}: the action {str(action)!r:.40} was taken in {rows.mean():.0%} of the rows, which is "
                f"more than {name!r} allows. That column must hold the probability of each row's own action."
            )

    @cached_property
    def table(self) -> Table:
        """The schema that a new policy gets from this log."""
        if len(self.context) > MAX_COLUMNS:
            raise BellmaxError(
                f"{self.name} has {len(self.context):,} columns of context, and the limit is {MAX_COLUMNS:,}. "
                "Name those that matter with context=."
            )
        actions = self.actions
        columns = []
        for column, notices in map(self.column, self.context):
            columns += [column] if column else []
            for notice in notices:
                warn(notice)
        arms = self.arms_among(actions)
        return Table(tuple(columns), actions, typical_propensities(arms, self.propensities, len(actions)))

    def column(self, name: str) -> tuple[Column | None, list[str]]:
        """Returns how a new policy reads a column, or None if it does not, and what the user should know of that."""
        inference = Inference(self.frame, name, self.outcomes.are_codes)
        is_named = self.source.context is not None
        column = inference.column(self.types.get(name), is_named)
        if column is None:
            return None, inference.notices
        inputs = self.read(column)
        leak = self.leak_in(column, inputs)
        start = f"{self.name}: {name!r}"
        if leak and not is_named:
            advice = "If it was known before the decision, name it in context=."
            return None, [f"{start} {leak}. So it was probably filled in afterwards, and is left out. {advice}"]
        if leak:
            inference.notices.append(
                f"{start} {leak}. Unless it was known before the decision, take it out of context."
            )
        elif self.outcomes.decides_action(_one_number(column, inputs), column.type != "number"):
            inference.notices.append(
                f"{start} gives away the action. If it was filled in afterwards, leave it out with context=. If it "
                "decided the action, the log cannot show what another action would have earned."
            )
        return column, inference.notices

    def read(self, column: Column) -> Inputs:
        with self.frame.cells(column.name) as cells:
            return column.read(cells, self.frame.decimal)

    def leak_in(self, column: Column, inputs: Inputs) -> str | None:
        return self.outcomes.leak(_one_number(column, inputs), are_labels=column.type != "number")

    @cached_property
    def actions(self) -> tuple[Label, ...]:
        """The distinct actions, each in its most common spelling."""
        spellings: dict[str, Label] = {}
        labels = self._action_labels()
        for label in (labels[place] for place in np.argsort(-self._taken.counts, kind="stable")):
            if (usual := spellings.setdefault(key_of(label), label)) != label:
                warn(f"{self.name}: the actions {usual!r} and {label!r} count as one. If they differ, rename one.")
        actions: list[Any] = list(spellings.values())
        start = f"{self.name}: {self.action_name!r} has {len(actions):,} different"
        if len(actions) > MANY_NUMBERS and self._action_numbers is not None and self.action_name not in self.types:
            advice = (
                f"{start} numbers, and each would be an action of its own, unrelated to its neighbours. If they are "
                f"continuous, round them to a few levels. For codes, say types={{{self.action_name!r}: 'label'}}."
            )
            if any(each % 1 for each in self._action_numbers) or len(self.rewards) < 10 * len(actions):
                raise BellmaxError(advice)
            warn(advice)
        if not 1 < len(actions) <= MAX_ACTIONS:
            raise BellmaxError(f"{start} values, and a log must choose among 2 to {MAX_ACTIONS:,} actions.")
        return tuple(sorted(actions, key=key_of if any(isinstance(each, str) for each in actions) else None))

    @cached_property
    def _action_numbers(self) -> Any:
        """The number in each distinct action, or None unless all are numbers."""
        try:
            numbers, _ = self._taken._replace(places=np.arange(len(self._taken.distinct))).numbers(self.frame.decimal)
        except CellError:
            return None
        return numbers if (np.abs(numbers) < 2**53).all() else None

    def _action_labels(self) -> list[Label]:
        """Returns each distinct action. A file's text becomes numbers only if they are plain and stay distinct."""
        cells, numbers = self._taken.distinct, self._action_numbers
        is_plain = self.frame.separator and all(_is_plain_number(cell) for cell in cells)
        are_decimals = all(isinstance(cell, Decimal) for cell in cells)
        if numbers is not None and (is_plain or are_decimals) and len(set(numbers)) == len(cells):
            return list((numbers if (numbers % 1).any() else numbers.astype(int)).tolist())
        values = (cell.item() if isinstance(cell, np.generic) else cell for cell in cells)
        return [each if isinstance(each, int | float) else str(each).strip() for each in values]


def _is_plain_number(text: str) -> bool:
    """Whether the text is a number that loses nothing as one, unlike 10%, $5 or 07."""
    return set(text) <= set("-0123456789.,") and not (text[0] == "0" and text[1:2].isdecimal())


def _one_number(column: Column, inputs: Inputs) -> Float[np.ndarray, " N"]:
    """Returns the number or the label's index that a column has in each row, with NaN for a missing number."""
    values: np.ndarray = inputs[next(iter(column.spaces))].astype(float)
    return values if values.ndim == 1 else np.where(values[:, 1:].any(1), np.nan, values[:, 0])


def _reward_range(given: tuple[float | None, ...] | None) -> tuple[float, float]:
    low, high = given if given and len(given) == 2 else (None, None)
    ends = -math.inf if low is None else low, math.inf if high is None else high
    if given is not None and (len(given) != 2 or ends[0] >= ends[1]):
        raise BellmaxError(f"reward_range must be the lowest and the highest reward, or None for either, not {given}.")
    return ends
