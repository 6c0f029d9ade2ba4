"""A table of past decisions, as its users hold it."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from bellmax.data.experience import Rollout
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.learning.learner import Logged
from bellmax.offline.decisions import Decisions, LogSource
from bellmax.offline.frames import frame_of
from bellmax.offline.log_data import LogData


class Log(Logged):
    """Past decisions, one to a row. It serves `train` as `dataset`, `Learner.learn` and `estimate`.

    Args:
        table: A CSV or Parquet file, a data frame, or a list of dicts.
        action: The column of what was done.
        reward: The column of what came of it.
        propensity: The column of the chance with which that action was chosen.
        context: The columns that were known beforehand. The default is all the others.
    """

    def __init__(
        self,
        table: Any,
        *,
        action: str,
        reward: str,
        propensity: str | None = None,
        context: Sequence[str] | None = None,
    ) -> None:
        place = os.fspath(table) if isinstance(table, str | os.PathLike) else object()  # No file holds a data frame.
        known: Any = context if context is None or isinstance(context, str) else tuple(context)
        source = LogSource(table=place, action=action, reward=reward, propensity=propensity, context=known)
        self._decisions = Decisions(source, frame_of(table, [source.action, source.reward]))

    @property
    def spec(self) -> EnvSpec:
        """For a `Learner`. It holds the columns, their labels and the actions."""
        return self._decisions.spec

    def __len__(self) -> int:
        return len(self._decisions.rewards)

    def _rollouts(self, spec: EnvSpec) -> Iterator[Rollout]:
        return LogData(self._decisions, spec).rollouts()


def decisions_of(log: Log) -> Decisions:
    if not isinstance(log, Log):
        raise BellmaxError(f"Expected a Log, as in Log(path, action=..., reward=...), not {log!r:.80}.")
    return log._decisions  # noqa: SLF001 (the facade hands over its engine)
