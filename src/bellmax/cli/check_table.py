"""The report of `bellmax check` on a table, which shows how each column will be read."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bellmax.cli.first_command import quoted
from bellmax.errors import BellmaxError, kept_warnings
from bellmax.settings import checked
from bellmax.settings.schema import from_table
from bellmax.tables.cells import is_gap
from bellmax.tables.columns import Column
from bellmax.tables.decisions import Decisions, LogSource
from bellmax.tables.frames import Frame, frame_of
from bellmax.tables.inference import ColumnType, Inference

EXAMPLES = 3


def report(path: str, flags: dict[str, Any], typed: Sequence[str]) -> int:
    """Prints a line for each column, and returns 1 if any of them cannot be read."""
    if flags.keys() - {"types"} and not {"action", "reward"} <= flags.keys():
        raise BellmaxError("Give both --action and --reward, or neither.")
    frame = frame_of(path, [flags[name] for name in ("action", "reward") if name in flags])
    decisions = Decisions(from_table(LogSource, {"table": path, **flags}), frame) if "action" in flags else None
    types = checked(flags.get("types", {}), dict[str, ColumnType], "--types")
    types = {frame.column(name): kind for name, kind in types.items()}
    print(f"{path} has {len(frame.rows):,} rows and {len(frame.rows.columns):,} columns.")
    width, status = min(max(map(len, frame.rows.columns)), 30) + 2, 0
    for name in frame.rows.columns:
        try:
            lines = list(_described(frame, name, decisions, types.get(name)))
        except BellmaxError as error:
            lines, status = ["cannot be read", str(error)], 1
        for index, line in enumerate(lines):
            print(f"{'' if index else name + ' ':{width}}{line}")
    if decisions is None:
        print("With --action and --reward, this also finds columns that give those away, and numbers that are codes.")
    elif not status:
        print(f"Try first: bellmax train linucb --dataset {' '.join(map(quoted, typed))}")
        print("A linear bandit reads each row once, and ends with an estimate of what its policy would have earned.")
    return status


def _described(frame: Frame, name: str, decisions: Decisions | None, given: ColumnType | None) -> Iterator[str]:
    if decisions is None:
        inference = Inference(frame, name, are_codes=lambda numbers: False)
        column, notices = inference.column(given, is_named=False), inference.notices
    elif name in decisions.context:
        column, notices = decisions.column(name)
    else:
        yield from _outcome(decisions, name)
        return
    yield "is left out" if column is None else f"{column.in_words()}: {_examples(frame, column)}"
    yield from (notice.removeprefix(f"{frame.name}: ") for notice in notices)


def _outcome(decisions: Decisions, name: str) -> Iterator[str]:
    source, spelling = decisions.source, decisions.frame.column
    if name == decisions.action_name:
        with kept_warnings() as notices:
            actions = decisions.actions
        yield f"the action, one of {len(actions):,}: {', '.join(map(repr, actions)):.200}"
        yield from notices
    elif name == spelling(source.reward):
        yield f"the reward, from {decisions.rewards.min():g} to {decisions.rewards.max():g}"
    elif decisions.propensities is not None and name == spelling(source.propensity or ""):
        yield f"the propensity, from {decisions.propensities.min():g} to {decisions.propensities.max():g}"
    else:
        yield "is not in the context"


def _examples(frame: Frame, column: Column) -> str:
    """Shows the first few distinct cells, and what a number or a date is read as."""
    with frame.cells(column.name) as cells:
        places = [place for place, cell in enumerate(cells.distinct[: 10 * EXAMPLES]) if not is_gap(cell)][:EXAMPLES]
        inputs = column.read(cells, frame.decimal)
    rows = [int(np.argmax(cells.places == place)) for place in places]
    texts = [f"{str(cells.distinct[place])!r:.40}" for place in places]
    return ", ".join(text + column.meaning(inputs, row) for text, row in zip(texts, rows, strict=True))
