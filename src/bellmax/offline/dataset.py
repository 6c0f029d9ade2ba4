"""A Minari dataset as one stream of rollouts."""

import dataclasses
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bellmax.compute import trees
from bellmax.data import checks, experience, spaces
from bellmax.data.experience import Rollout, TimeStep
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError, FileError, import_extra
from bellmax.storage import migrations

PIECE_ROWS, PIECE_BYTES = 2048, 2**25


class Dataset:
    """`spec` and `mask_key` are the environment's, where the run has one."""

    def __init__(self, source: Any, spec: EnvSpec | None, mask_key: str) -> None:
        self.data, self.name = _open(source), source if isinstance(source, str | os.PathLike) else "The dataset"
        if not self.data.total_steps:
            raise FileError(f"{self.name} holds no steps.")
        own = self.data.storage.metadata.get("bellmax")
        recorded = None
        if own:
            recorded = EnvSpec.from_json(migrations.migrated(own, "dataset", own["version"], self.name)["spec"])
        self.mask_key = (recorded.mask_key or "action_mask") if recorded else mask_key
        if recorded and spec:
            recorded.require_same(spec, "the dataset", "The environment")
        if not (recorded or spec):
            masked = mask_key in (self.data[0].infos or {})
            spec = EnvSpec.of(self.data.observation_space, self.data.action_space, mask_key, masked, ())
        found = spec or recorded
        assert found is not None
        self.spec: EnvSpec = dataclasses.replace(found, info=())
        row_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(self.spec.blank_step(())))
        self.rows = int(self.data.total_steps + self.data.total_episodes)
        self.piece = max(min(PIECE_ROWS, PIECE_BYTES // row_bytes, self.rows), 1)

    def capacity(self, window: int) -> int:
        """The rows of replay that `rollouts` fills."""
        return -(-(self.rows + 2 * window) // self.piece) * self.piece + 1

    def rollouts(self, window: int) -> Iterator[Rollout]:
        """Pieces of one length. Idle rows at both ends give the first and last transitions whole windows."""
        opening, closing = self._idle(window + 1), self._idle(self.capacity(window) - self.rows - window - 1)
        held, rows, position, stream = [opening], window + 1, 0, experience.new_streams(1)
        for part in itertools.chain(map(self._episode, self.data.iterate_episodes()), [closing]):
            held.append(part)
            rows += len(part[0].first)
            while rows > self.piece:
                joined = experience.concatenated(held) if len(held) > 1 else held[0]
                steps, action = trees.rows(joined, (slice(self.piece + 1), None))
                yield Rollout(steps, trees.rows(action, slice(1, None)), stream=stream, position=np.array([position]))
                held = [trees.rows(joined, slice(self.piece, None))]
                rows, position = rows - self.piece, position + self.piece

    def _idle(self, rows: int) -> tuple[TimeStep, Any]:
        return self.spec.blank_step((rows,)), spaces.zeros(self.spec.action, (rows,))

    def _episode(self, episode: Any) -> tuple[TimeStep, Any]:
        """Its rows, each with the action that led to it."""
        spec, length = self.spec, len(episode.rewards)
        steps, action = self._idle(length + 1)
        if not length:
            return steps, action
        try:
            if not np.shape(episode.terminations) == np.shape(episode.truncations) == (length,):
                raise BellmaxError(f"It must have {length} terminations and truncations, like its rewards.")
            steps.observation = spaces.to_storage(spec.observation, episode.observations, (length + 1,))
            steps.reward[1:] = checks.REWARD.to_storage(episode.rewards, (length,))
            steps.first[1:] = False
            steps.terminated[1:] = episode.terminations
            steps.truncated[1:] = episode.truncations
            if spec.masked:
                legal = checks.read_legal(spec, self._mask(episode), np.arange(length + 1) == length, (length + 1,))
                steps.mask = np.packbits(legal, axis=-1)
            action = spaces.to_storage(spec.action, episode.actions, (length,))
            checks.require_transitions(spec, Rollout(*trees.rows((steps, action), (slice(None), None))))
        except BellmaxError as error:
            raise FileError(f"{self.name}, episode {episode.id}: {error}") from None
        return steps, experience.concatenated([trees.rows(action, slice(1)), action])  # Nothing led to the first row.

    def _mask(self, episode: Any) -> Any:
        for home in (episode.observations, episode.infos):
            if isinstance(home, dict) and self.mask_key in home:
                return home[self.mask_key]
        raise BellmaxError(f"Neither its observations nor its infos have the action mask {self.mask_key!r}.")


def _open(source: Any) -> Any:
    minari = import_extra("minari", "offline")
    if isinstance(source, minari.MinariDataset):
        return source
    if not isinstance(source, str | os.PathLike):
        raise BellmaxError(f"dataset must be a folder, a Minari id or a MinariDataset, not {source!r:.80}.")
    root = Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets")
    folders = [Path(*parts).expanduser() for parts in ((source, "data"), (source,), (root, source, "data"))]
    folder = next((folder for folder in folders if (folder / "metadata.json").exists()), None)
    if folder is None:
        raise FileError(f"There is no dataset {str(source)!r}, here or in {root}. `minari download ID` fetches one.")
    try:
        # Minari would otherwise make the environment that the file names, and so import it.
        if not {"observation_space", "action_space"} <= json.loads((folder / "metadata.json").read_bytes()).keys():
            raise ValueError("it does not state its spaces; if you trust it, pass minari.load_dataset(...)")
        data = minari.MinariDataset(folder)
        if data.total_episodes:
            data[int(data.total_episodes) - 1]
    except (OSError, ValueError, KeyError, AssertionError, AttributeError) as error:
        raise FileError(f"{source} is not a whole Minari dataset: {error}.") from None
    return data
