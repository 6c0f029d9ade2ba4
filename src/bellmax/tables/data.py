"""A log as a policy sees it: observations by the policy's schema, and episodes of one step to learn from."""

import copy
import dataclasses
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from bellmax.agents.base import Agent, RolloutAgent
from bellmax.data import readers, spaces
from bellmax.data.declarations import MASK_KEY
from bellmax.data.experience import Rollout, Sample, map_arrays, new_streams
from bellmax.data.fields import BUCKET, WEIGHT
from bellmax.data.spaces import NestSpec
from bellmax.data.specs import EnvSpec
from bellmax.drivers.offline import Data
from bellmax.errors import BellmaxError, suggest
from bellmax.settings.schema import hints
from bellmax.storage.checkpoints import Restorable, Snapshot
from bellmax.tables.cells import Label
from bellmax.tables.columns import Inputs
from bellmax.tables.decisions import Decisions
from bellmax.tables.inference import without_outliers
from bellmax.tables.overlap import buckets_of, has_learned_from
from bellmax.tables.weights import learning_weights

SMALL_PIECE, LARGE_PIECE = 64, 1024
"""The two sizes of a rollout, in rows. Each further size would cost a compilation."""


class LogRows:
    """The rows of a log, read by a spec."""

    def __init__(self, decisions: Decisions, spec: EnvSpec) -> None:
        self.decisions = decisions
        self.spec = spec
        self.count = len(decisions.rewards)
        self.actions = _options(spec)
        self.arms: Int[np.ndarray, " N"] = decisions.arms_among(self.actions)
        """The index of each row's action, or -1 for an action that the spec lacks."""
        self.observation: Any
        self.legal: Bool[np.ndarray, "N options"] | None
        self.observation, self.legal = (self._by_table(), None) if spec.table else self._by_spaces()

    def _by_table(self) -> Inputs:
        frame, reader = self.decisions.frame, self.spec.table.reader()
        inputs: Inputs = {}
        for column in self.spec.table.columns:
            with frame.cells(column.name) as cells:
                read = reader.read(column, cells, frame.decimal)
            inputs |= {key: space.to_storage(read[key], (self.count,)) for key, space in column.spaces.items()}
        return inputs

    def _by_spaces(self) -> tuple[Any, Any]:
        columns = {name: self._as_written(name) for name in self.decisions.context}
        rows = (self._row(place, {name: each[place] for name, each in columns.items()}) for place in range(self.count))
        observation, legal = map_arrays(lambda *parts: np.stack(parts), *rows)
        return observation, legal

    def _as_written(self, name: str) -> Any:
        frame = self.decisions.frame
        if frame.separator is None:
            return frame.rows[name].to_numpy(object, na_value=None)
        with frame.cells(name) as cells:
            return cells.numbers(frame.decimal)[0]

    def _row(self, place: int, cells: dict[str, Any]) -> tuple[Any, np.ndarray | None]:
        spec, frame = self.spec, self.decisions.frame
        mask_key = spec.mask_key or MASK_KEY
        try:
            if spec.masked and mask_key not in cells:
                raise BellmaxError(f"The environment has masks, so the log needs the column {mask_key!r}.")
            mask = cells.pop(mask_key, None)
            observation = spaces.to_storage(spec.observation, spec.padded(_observation(spec, cells)))
            return observation, readers.read_legal(spec, observation, mask) if spec.mask_bytes else None
        except BellmaxError as error:
            raise BellmaxError(f"{frame.name}, row {frame.rows.index[place]}: {error}") from None

    def require_known_actions(self) -> None:
        decisions, arms = self.decisions, self.arms
        if arms.min() < 0:
            advice = suggest(decisions.frame.rows[decisions.action_name].iloc[arms.argmin()], self.actions)
            decisions.require(arms >= 0, decisions.action_name, "must be a known action", f"{advice:.200}")
        if self.legal is not None:
            decisions.require(self.legal[np.arange(self.count), arms], decisions.action_name, "must be a legal action")

    @cached_property
    def buckets(self) -> Int[np.ndarray, " N"]:
        return buckets_of([*self.spec.observation.flatten(self.observation), self.arms], self.decisions.rewards)

    def are_counted_in(self, row_counts: Any) -> bool:
        """Whether the policy with these `row_counts` has learned from some of the rows."""
        rewards, same_action = self.decisions.rewards, self.decisions.same_action
        return row_counts is not None and has_learned_from(np.asarray(row_counts), self.buckets, rewards, same_action)

    @cached_property
    def tamed(self) -> Any:
        """The observations that are learned from, in which no outlier of a table's column drowns the other rows."""
        if not self.spec.table:
            return self.observation
        numbers = {key: values for key, values in self.observation.items() if values.dtype.kind == "f"}
        tamed = {key: np.stack(list(map(without_outliers, values.T)), -1) for key, values in numbers.items()}
        return self.observation | tamed

    @cached_property
    def weights(self) -> Float[np.ndarray, " N"] | None:
        if (propensities := self.decisions.propensities) is None:
            return None
        uniform = [1 / len(self.actions)] * len(self.actions)
        typical = np.array((self.spec.table and self.spec.table.propensities) or uniform)
        return learning_weights(self.arms, self.decisions.rewards, propensities, typical, self._sparse_features)

    def _sparse_features(self) -> Any:
        """Returns a constant, the standardized numbers and the one-hot labels of each row."""
        from scipy import sparse  # slow to import

        parts = [sparse.csr_array(np.ones((self.count, 1)))]
        for leaf, values in spaces.pairs(self.spec.observation, self.tamed):
            if leaf.categorical and not leaf.shape:
                parts.append(sparse.csr_array((np.ones(self.count), (np.arange(self.count), values - values.min()))))
            else:
                values = values.reshape(self.count, -1).astype(float)
                parts.append(sparse.csr_array((values - values.mean(0)) / np.maximum(values.std(0), 1e-300)))
        return sparse.hstack(parts, format="csr")


class LogData(Data):
    """A log as one-step episodes for an agent. A checkpoint holds its digest, so that a change is noticed."""

    kind = "log"
    has_single_steps = True

    def __init__(self, decisions: Decisions, spec: EnvSpec, agent: Agent) -> None:
        if agent.needs_own_rollouts:
            raise BellmaxError(f"{type(agent).__name__} learns only from its own actions. For a Log, use a bandit.")
        if agent.network.memory or agent.network.frames > 1:
            raise BellmaxError("The rows of a Log do not follow from each other, so leave out memory and frames.")
        self.rows = LogRows(decisions, spec)
        self.rows.require_known_actions()
        self.name = decisions.name
        self.spec = spec
        self._piece = SMALL_PIECE if self.rows.count < 4 * LARGE_PIECE else LARGE_PIECE
        self._is_weighted = spec.is_logged and "reward_scale" in hints(type(agent))  # Cloning keeps the log's habits.
        # A table that is sorted by a label would mislead one pass over it. With a window, the order is the time.
        is_shuffled = spec.is_logged and reads_each_row_once(agent) and not getattr(agent, "window", None)
        self.order = (
            np.random.default_rng(0).permutation(self.rows.count) if is_shuffled else np.arange(self.rows.count)
        )

    def only(self, is_kept: Bool[np.ndarray, " N"]) -> Self:
        part = copy.copy(self)
        part.order = self.order[is_kept[self.order]]
        return part

    @property
    def stream_rows(self) -> int:
        return 2 * (self.rows.count + self._piece)

    def rewards(self) -> np.ndarray:
        return self.rows.decisions.rewards

    def rollouts(self) -> Iterator[Rollout]:
        """Yields rollouts with one transition in each column."""
        rows = self.rows
        mask = None if rows.legal is None else np.packbits(rows.legal, axis=-1)
        action = self.spec.layout.decode(Sample(rows.arms[:, None], np.zeros((rows.count, 0), np.float32)), np)
        fields = {BUCKET: rows.buckets} if self.spec.is_logged else {}
        fields |= {WEIGHT: rows.weights} if self._is_weighted and rows.weights is not None else {}
        stream = new_streams(self._piece)
        for start in range(0, len(self.order), self._piece):
            rollout = self._rollout((rows.tamed, mask, action, self.rewards(), fields), start)
            yield dataclasses.replace(rollout, stream=stream, position=np.zeros_like(stream))

    def _rollout(self, columns: tuple[Any, ...], start: int) -> Rollout:
        is_real = np.arange(start, start + self._piece) < len(self.order)
        places = self.order.take(np.arange(start, start + self._piece), mode="clip")
        observation, mask, action, reward, fields = map_arrays(lambda column: column[places], columns)
        steps = self.spec.blank_step((2, self._piece))
        steps.observation, steps.mask = map_arrays(lambda rows: np.stack([rows, rows]), (observation, mask))
        steps.reward[1] = reward * is_real
        steps.first[1] = ~is_real
        steps.terminated[1] = is_real
        for name, values in fields.items():
            steps.fields[name][1] = values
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
        rows = self.rows
        arrays = [*self.spec.observation.flatten(rows.observation), rows.arms, self.rewards()]
        arrays += [rows.decisions.propensities] if self._is_weighted and rows.decisions.propensities is not None else []
        return zlib.crc32(b"".join(each.tobytes() for each in arrays))


def reads_each_row_once(agent: Agent) -> bool:
    """Whether the agent learns from a `Log` without replay, so that a step is one row."""
    return isinstance(agent, RolloutAgent) and not agent.needs_own_rollouts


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
