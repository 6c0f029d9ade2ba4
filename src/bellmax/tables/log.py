"""`Log`, a table of past decisions, and its conversion to rollouts."""

import dataclasses
import os
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from bellmax.agents.base import Agent, RolloutAgent
from bellmax.data import readers, spaces
from bellmax.data.declarations import MASK_KEY
from bellmax.data.experience import Rollout, Sample, map_arrays, new_streams
from bellmax.data.spaces import NestSpec
from bellmax.data.specs import EnvSpec
from bellmax.drivers.offline import Data
from bellmax.errors import BellmaxError, suggest
from bellmax.learning.learner import Logged
from bellmax.storage.checkpoints import Restorable, Snapshot
from bellmax.tables.decisions import Decisions, LogSource
from bellmax.tables.frames import frame_of
from bellmax.tables.schema import Label, numbered

SMALL_PIECE, LARGE_PIECE = 64, 1024
"""The two sizes of a rollout, in rows. Each further size would cost a compilation."""


class LogData(Data):
    """A log as one-step episodes that fit a spec. A checkpoint holds its digest, so that a change is noticed."""

    kind = "log"
    has_single_steps = True

    def __init__(self, decisions: Decisions, spec: EnvSpec) -> None:
        self._decisions = decisions
        self.name = decisions.name
        self.spec = spec
        self._rows = len(decisions.rewards)
        self._piece = SMALL_PIECE if self._rows < 16 * LARGE_PIECE else LARGE_PIECE
        self.arms: Int[np.ndarray, " N"] = numbered(decisions.labels, _options(spec))
        """The index of each row's action, or -1 for an action that the spec lacks."""

    @property
    def stream_rows(self) -> int:
        return 2 * (self._rows + self._piece)

    def rewards(self) -> np.ndarray:
        return self._decisions.rewards

    @cached_property
    def observations_and_masks(self) -> tuple[Any, Bool[np.ndarray, "N options"] | None]:
        """Each row's observation in storage dtypes, and its legal actions if the spec has masks."""
        if self.spec.table:
            observations = self.spec.table.observation_from(self._decisions.context or {"": self.arms}, is_batch=True)
            return spaces.to_storage(self.spec.observation, observations, (self._rows,)), None
        return map_arrays(lambda *parts: np.stack(parts), *map(self._row, range(self._rows)))

    def _row(self, place: int) -> tuple[Any, np.ndarray | None]:
        spec = self.spec
        cells = {name: values[place] for name, values in self._decisions.context.items()}
        mask_key = spec.mask_key or MASK_KEY
        try:
            if spec.masked and mask_key not in cells:
                raise BellmaxError(f"The environment has masks, so the log needs the column {mask_key!r}.")
            mask = cells.pop(mask_key, None)
            observation = spaces.to_storage(spec.observation, spec.padded(_observation(spec, cells)))
            return observation, readers.read_legal(spec, observation, mask) if spec.mask_bytes else None
        except BellmaxError as error:
            raise BellmaxError(f"{self.name}, row {self._decisions.frame.rows.index[place]}: {error}") from None

    def rollouts(self) -> Iterator[Rollout]:
        """Yields rollouts with one transition in each column. All rows are checked before the first is yielded."""
        decisions, arms = self._decisions, self.arms
        if arms.min() < 0:
            advice = suggest(decisions.labels[arms.argmin()], _options(self.spec))
            decisions.require(arms >= 0, decisions.action_name, f"must be a known action ({advice:.200})")
        observation, legal = self.observations_and_masks
        if legal is not None:
            decisions.require(legal[np.arange(self._rows), arms], decisions.action_name, "must be a legal action")
        mask = None if legal is None else np.packbits(legal, axis=-1)
        action = self.spec.layout.decode(Sample(arms[:, None], np.zeros((self._rows, 0), np.float32)), np)
        stream = new_streams(self._piece)
        for start in range(0, self._rows, self._piece):
            rollout = self._rollout((observation, mask, action, decisions.rewards), start)
            yield dataclasses.replace(rollout, stream=stream, position=np.zeros_like(stream))

    def _rollout(self, columns: tuple[Any, ...], start: int) -> Rollout:
        places = np.arange(start, start + self._piece)
        is_real = places < self._rows
        observation, mask, action, reward = map_arrays(lambda column: column.take(places, 0, mode="clip"), columns)
        steps = self.spec.blank_step((2, self._piece))
        steps.observation, steps.mask = map_arrays(lambda rows: np.stack([rows, rows]), (observation, mask))
        steps.reward[1] = reward * is_real
        steps.first[1] = ~is_real
        steps.terminated[1] = is_real
        return Rollout(steps, map_arrays(lambda rows: rows[None], action))

    @property
    def parts(self) -> dict[str, Restorable]:
        return {"log": self}

    def snapshot(self) -> Snapshot:
        return {"digest": self.digest}

    def restore(self, snapshot: Snapshot) -> None:
        if snapshot["digest"] != self.digest:
            raise self.has_changed()

    @cached_property
    def digest(self) -> int:
        arrays = [*self.spec.observation.flatten(self.observations_and_masks[0]), self.arms, self.rewards()]
        return zlib.crc32(b"".join(each.tobytes() for each in arrays))


def _observation(spec: EnvSpec, cells: dict[str, Any]) -> Any:
    """Builds an environment's observation from a column per key of a `Dict`, from one array, or from its numbers."""
    if isinstance(spec.observation, NestSpec) and spec.observation.is_dict:
        return cells
    parts = list(cells.values())
    is_whole = len(parts) == 1 and (np.ndim(parts[0]) or not getattr(spec.observation, "shape", ()))
    return parts[0] if is_whole else parts


def _options(spec: EnvSpec) -> Sequence[Label]:
    if spec.table:
        return spec.table.actions
    if len(spec.layout.sizes) != 1 or spec.layout.amounts:
        raise BellmaxError("A log holds one choice in each row, and this action is something else.")
    low = int(spec.action.leaves[0].low[0])
    return range(low, low + spec.layout.choices)


class Log(Logged):
    """Past decisions, one to a row. It serves `train` as `dataset`, `Learner.learn` and `estimate`.

    Args:
        table: A CSV or Parquet file, a data frame, or a list of dicts.
        action: The column of the action that was taken.
        reward: The column of the reward that followed.
        propensity: The column of the probability with which that action was chosen.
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
        """The spec to give a `Learner`. It holds the columns, their labels and the actions."""
        return self._decisions.spec

    def __len__(self) -> int:
        return len(self._decisions.rewards)

    def _rollouts(self, agent: Agent, spec: EnvSpec) -> Iterator[Rollout]:
        require_single_steps(agent)
        return LogData(self._decisions, spec).rollouts()


def decisions_of(log: Log) -> Decisions:
    if not isinstance(log, Log):
        raise BellmaxError(f"Expected a Log, as in Log(path, action=..., reward=...), not {log!r:.80}.")
    return log._decisions  # noqa: SLF001 (the facade hands over its engine)


def require_single_steps(agent: Agent) -> None:
    """Refuses an agent that cannot learn from a `Log`."""
    if agent.needs_own_rollouts:
        raise BellmaxError(f"{type(agent).__name__} learns only from its own actions. For a Log, use a bandit.")
    if agent.network.memory or agent.network.frames > 1:
        raise BellmaxError("The rows of a Log do not follow from each other, so leave out memory and frames.")


def reads_each_row_once(agent: Agent) -> bool:
    """Whether the agent learns from a `Log` without replay, so that a step is one row."""
    return isinstance(agent, RolloutAgent) and not agent.needs_own_rollouts
