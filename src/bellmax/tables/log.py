"""The public `Log`, a table of past decisions."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bellmax.agents.base import Agent
from bellmax.data.experience import Rollout
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError, warn
from bellmax.learning.learner import Logged
from bellmax.tables.data import LogData
from bellmax.tables.decisions import Decisions, LogSource
from bellmax.tables.frames import frame_of


class Log(Logged):
    """Past decisions, one to a row. It serves `train` as `dataset`, `Learner.learn` and `estimate`.

    Args:
        table: A CSV file, which may be compressed, an .xlsx or Parquet file, a data frame, or a list of dicts.
        action: The column of the action that was taken.
        reward: The column of the reward that followed.
        propensity: The column of the probability with which that action was chosen.
        context: The columns that were known beforehand. The default is all the others, except those that show
            that they were filled in afterwards.
        types: "number", "label" or "date" for any column whose type should not be inferred. A policy that exists
            reads the table by its own types.
        reward_range: The lowest and the highest reward that is possible, with None for an open end. It makes the
            interval of an estimate allow for rewards that the log happens to lack.
        folds: The number of times that `train` learns again, each time without some rows, to estimate the policy's
            worth on those. The default is 5 for a linear bandit on up to 200,000 rows, and otherwise 3. 0 skips it.
    """

    def __init__(
        self,
        table: Any,
        *,
        action: str,
        reward: str,
        propensity: str | None = None,
        context: Sequence[str] | None = None,
        types: Mapping[str, str] | None = None,
        reward_range: Sequence[float | None] | None = None,
        folds: int | None = None,
    ) -> None:
        place = os.fspath(table) if isinstance(table, str | os.PathLike) else object()  # No file holds a data frame.
        options: dict[str, Any] = {"propensity": propensity, "types": types or {}, "folds": folds}
        options["context"] = context if context is None or isinstance(context, str) else tuple(context)
        if isinstance(reward_range, tuple | list):
            reward_range = [None if end in (-math.inf, math.inf) else end for end in reward_range]
        source = LogSource(table=place, action=action, reward=reward, reward_range=reward_range, **options)  # type: ignore[arg-type]
        self._decisions = Decisions(source, frame_of(table, [source.action, source.reward]))

    @property
    def spec(self) -> EnvSpec:
        """The spec to give a `Learner`. It holds the columns with their types and labels, and the actions."""
        table = self._decisions.table
        return EnvSpec(table.observation, table.action, task=table).logged()

    def __len__(self) -> int:
        return len(self._decisions.rewards)

    def _rollouts(self, agent: Agent, spec: EnvSpec, row_counts: Any) -> Iterator[Rollout]:
        data = LogData(self._decisions, spec, agent)
        if data.rows.are_counted_in(row_counts):
            warn(f"{data.name} has rows that the learner has learned from already, and they now count twice.")
        return data.rollouts()


def decisions_of(log: Log) -> Decisions:
    if not isinstance(log, Log):
        raise BellmaxError(f"Expected a Log, as in Log(path, action=..., reward=...), not {log!r:.80}.")
    return log._decisions  # noqa: SLF001 (the facade hands over its engine)
