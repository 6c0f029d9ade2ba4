"""Records rollouts as a Minari dataset."""

import importlib.metadata
from pathlib import Path
from typing import Any, NamedTuple, Self

import gymnasium
import numpy as np

from bellmax.compute import trees
from bellmax.data import checks, spaces
from bellmax.data.declarations import ADAPTED_DISCOUNT_KEY
from bellmax.data.experience import Rollout, Span, TimeStep, concatenated, map_arrays
from bellmax.data.fields import DISCOUNT, INFO
from bellmax.data.specs import EnvSpec
from bellmax.datasets.files import EpisodeFiles, place_and_id
from bellmax.errors import BellmaxError, FileError, import_extra
from bellmax.settings import checked
from bellmax.storage import migrations
from bellmax.storage.files import PathLike

EPISODES_AT_ONCE, BYTES_AT_ONCE = 256, 2**26
"""Each write makes a file, so episodes are written in groups of at most this size."""


class OpenEpisode(NamedTuple):
    steps: list[TimeStep]
    actions: list[Any]
    """Pairs of actions and the policy's fields."""


class DatasetWriter:
    """An actor's observer that writes whole episodes. Close it, or use it in a `with`.

    An episode that is broken off, or under way at the end, is written as truncated.

    Args:
        path: The dataset's new folder. Under Minari's own folder it is an id, and gets `-v0` if it has no version.
        spec: The environment's spec, from `envs.spec`.
    """

    def __init__(self, path: PathLike, spec: EnvSpec) -> None:
        self._minari = import_extra("minari", "offline")
        self._spec = checked(spec, EnvSpec, "spec")
        folder, dataset_id = place_and_id(checked(path, Path, "path"))
        if (folder / "data").exists():
            raise FileError(f"{folder} already holds a dataset. Choose another folder.")
        _require_plain_keys(spec.observation)
        _require_plain_keys(spec.action)
        observation: Any = spaces.to_gymnasium(spec.observation)
        if spec.mask_key:
            observation[spec.mask_key] = gymnasium.spaces.MultiBinary(spec.options.mask_size)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            storage = self._minari.dataset.minari_storage.MinariStorage.new(
                folder.absolute() / "data", observation, spaces.to_gymnasium(spec.action), jpeg_encoding=False
            )
        except OSError as error:
            raise FileError(f"Cannot write {folder}: {error.strerror}.") from None
        names = {"dataset_id": dataset_id, "minari_version": importlib.metadata.version("minari")}
        own = {"version": migrations.version_of("dataset"), "spec": spec.to_json()}  # Minari loses the order of keys.
        storage.update_metadata(names | {"bellmax": own})
        self._files = EpisodeFiles(storage)
        self._underway: dict[int, OpenEpisode] = {}
        self._positions: dict[int, int] = {}
        self._ended: list[Any] = []
        self._bytes = 0

    def __call__(self, rollout: Rollout) -> None:
        conformed, span = checks.conform(self._spec, rollout), Span.of(rollout)
        for column, (stream, position) in enumerate(zip(span.stream.tolist(), span.position.tolist(), strict=True)):
            if self._positions.get(stream) != position:
                self._end(stream)
            self._positions[stream] = position + span.length
            actions = trees.rows((conformed.action, conformed.extras), (slice(None), column))
            self._follow(stream, conformed.steps[:, column], actions)
        if len(self._ended) >= EPISODES_AT_ONCE or self._bytes >= BYTES_AT_ONCE:
            self._write()

    def _follow(self, stream: int, steps: TimeStep, actions: Any) -> None:
        real = np.concatenate([[False], ~steps.first[1:], [False]])
        starts, ends = np.flatnonzero(np.diff(real)).reshape(-1, 2).T
        if not real[1]:
            self._end(stream)
        for start, end in zip(starts, ends, strict=True):
            episode = self._underway.setdefault(stream, OpenEpisode([steps[start : start + 1]], []))
            episode.steps.append(steps[start + 1 : end + 1])
            episode.actions.append(trees.rows(actions, slice(start, end)))
            if steps.last[end] or end < len(steps.first) - 1:
                self._end(stream)

    def _end(self, stream: int) -> None:
        if (episode := self._underway.pop(stream, None)) is None:
            return
        spec, steps, (actions, extras) = self._spec, concatenated(episode.steps), concatenated(episode.actions)
        steps.truncated[-1] |= not steps.terminated[-1]
        columns = [column.astype(leaf.dtype) for leaf, column in spaces.pairs(spec.observation, steps.observation)]
        observations = spec.observation.unflatten(columns)
        fields = steps.fields | map_arrays(lambda rows: np.concatenate([rows[:1], rows]), extras or {})
        infos = {
            ADAPTED_DISCOUNT_KEY if name == DISCOUNT else name.removeprefix(INFO): each for name, each in fields.items()
        }
        if spec.masked:
            home = observations if spec.mask_key else infos
            home[spec.mask_key or "action_mask"] = spec.unpack(steps.mask).astype(np.int8)
        self._bytes += sum(part.nbytes for part in columns)
        self._ended.append(
            self._minari.data_collector.EpisodeBuffer(
                observations=observations,
                actions=spec.layout.to_env_dtype(actions),
                rewards=steps.reward[1:],
                terminations=steps.terminated[1:],
                truncations=steps.truncated[1:],
                infos=infos,
            )
        )

    def _write(self) -> None:
        if self._ended:
            self._files.add(self._ended)
        self._ended, self._bytes = [], 0

    def close(self) -> None:
        for stream in list(self._underway):
            self._end(stream)
        self._write()
        self._files.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _require_plain_keys(space: spaces.Space) -> None:
    if isinstance(space, spaces.NestSpec):
        for key, part in zip(space.keys, space.parts, strict=True):
            if space.is_dict and (not isinstance(key, str) or "/" in key):
                raise BellmaxError(f"Minari cannot store {part.name}: keys must be text without a slash. Rename it.")
            _require_plain_keys(part)
