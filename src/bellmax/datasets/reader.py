"""Reads a Minari dataset as one stream of rollouts."""

import dataclasses
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
import jax
import numpy as np

from bellmax.compute import trees
from bellmax.data import checks, spaces
from bellmax.data.declarations import ADAPTED_DISCOUNT_KEY, Declarations
from bellmax.data.experience import Rollout, TimeStep
from bellmax.data.fields import StepField, declared_fields
from bellmax.data.specs import NOTHING, EnvSpec
from bellmax.data.streams import Stream, Stretch
from bellmax.datasets.files import minari_root, versioned
from bellmax.drivers.offline import Data
from bellmax.envs.buffers import Slot, StepBuffer
from bellmax.errors import BellmaxError, FileError, WarnOnce, import_extra, warn
from bellmax.storage import migrations

PIECE_ROWS, PIECE_BYTES = 2048, 2**25
NOISE_WIDTHS = 3
"""How many widths of its range Gaussian exploration may take a continuous action beyond its bounds."""


class Dataset(Data):
    """A Minari dataset to learn from. `spec` and `declared` come from the run's environment, if it has one."""

    def __init__(self, source: Any, spec: EnvSpec | None, declared: Declarations = NOTHING) -> None:
        self.data = _open(source)
        self.name = str(source) if isinstance(source, str | os.PathLike) else "The dataset"
        if not self.data.total_steps:
            raise FileError(f"{self.name} holds no steps.")
        self.mask_key = declared.mask_key
        self._warn_once = WarnOnce()
        infos = self.data[0].infos or {}
        of_policy: tuple[StepField, ...] = ()
        if own := self.data.storage.metadata.get("bellmax"):
            recorded = EnvSpec.from_json(migrations.migrated(own, "dataset", own["version"], self.name)["spec"])
            self.mask_key = recorded.mask_key or "action_mask"
            if spec is not None:
                recorded.require_same(spec, "the dataset", "The environment", any_order=True)
            spec = spec or recorded
            if dict(spec.reward_weights) != dict(recorded.reward_weights):
                raise BellmaxError(f"{self.name} was recorded with the reward_weights {dict(recorded.reward_weights)}.")
            of_policy = recorded.fields_of("policy")
        spec = spec or self._declared_spec()
        discount_key = ADAPTED_DISCOUNT_KEY if ADAPTED_DISCOUNT_KEY in infos else declared.discount_key
        fields = declared_fields((key for key in spec.info if key in infos), discount_key)
        spec = dataclasses.replace(spec, constraints=tuple(sorted(declared.constraints.items())))
        if missing := [key for key in declared.constraints if key not in infos]:
            raise BellmaxError(f"{self.name} does not hold info[{missing[0]!r}], so it cannot show how to limit it.")
        self.spec: EnvSpec = dataclasses.replace(spec, fields=fields + of_policy)
        self._buffered = dataclasses.replace(spec, fields=fields, mask_key=None)  # `_mask` looks in both places.
        self._other_bounds = self._arrays_with_other_bounds()
        row_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(self.spec.blank_step(())))
        self.rows = int(self.data.total_steps + self.data.total_episodes)
        self.piece = max(min(PIECE_ROWS, PIECE_BYTES // row_bytes, self.rows), 1)

    def _declared_spec(self) -> EnvSpec:
        left_out: list[str] = []
        observation = _arrays_of(self.data.observation_space, "observation", left_out)
        if observation is None or _arrays_of(self.data.action_space, "action", []) != self.data.action_space:
            raise BellmaxError(
                f"{self.name} has the spaces {self.data.observation_space!s:.80} and {self.data.action_space!s:.80}, "
                "and Bellmax needs arrays of a fixed size. Record it from an environment that is wrapped to have those."
            )
        if left_out:
            warn(f"{self.name}: {', '.join(left_out)} is no array of a fixed size, so the policy will not see it.")
        masked = self.mask_key in (self.data[0].infos or {})
        return EnvSpec.of(observation, self.data.action_space, masked, Declarations(self.mask_key))

    def _arrays_with_other_bounds(self) -> set[str]:
        """Names the arrays whose bounds differ between the dataset and the spec, which suggests other units."""
        observation = _arrays_of(self.data.observation_space, "observation", [])
        declared = () if observation is None else spaces.from_gymnasium(observation, "observation").leaves
        if _arrays_of(self.data.action_space, "action", []) == self.data.action_space:
            declared += spaces.from_gymnasium(self.data.action_space, "action").leaves
        bounds = {leaf.name: (leaf.low, leaf.high) for leaf in declared}
        leaves = self.spec.observation.leaves + self.spec.action.leaves
        return {leaf.name for leaf in leaves if bounds.get(leaf.name, (leaf.low, leaf.high)) != (leaf.low, leaf.high)}

    @property
    def stream_rows(self) -> int:
        """The rows that `rollouts` yields: one idle row, the episodes, and idle rows that fill the last piece."""
        return -(-self.rows // self.piece) * self.piece + 1

    def rollouts(self) -> Iterator[Rollout]:
        stream = Stream(Stretch.idle(self.spec, 1), self.piece)
        for episode in self.data.iterate_episodes():
            yield from stream.add(self._episode(episode))
        yield from stream.add(Stretch.idle(self.spec, self.stream_rows - self.rows - 1))

    def rewards(self) -> np.ndarray:
        """Returns the rewards of the first episodes, which are enough to show their size."""
        episodes = itertools.islice(self.data.iterate_episodes(), 100)
        return np.concatenate([episode.rewards for episode in episodes], dtype=np.float64)

    def _episode(self, episode: Any) -> Stretch:
        spec = self.spec
        length = len(episode.rewards)
        if not length:
            return Stretch.idle(spec, 1)
        try:
            if not np.shape(episode.terminations) == np.shape(episode.truncations) == (length,):
                raise BellmaxError(f"It must have {length} terminations and truncations, like its rewards.")
            steps = self._steps(episode, length)
            self._require_same_units(steps.observation)
            action = self._clipped(spaces.to_storage(spec.action, episode.actions, (length,)))
            recorded = {field.name for field in spec.fields_of("policy")} & (episode.infos or {}).keys()
            extras = spec.extras((length,), {name: episode.infos[name][-length:] for name in recorded})
            steps, action, extras = trees.rows((steps, action, extras), (slice(None), None))
            rollout = Rollout(steps, action, extras=extras)
            checks.require_transitions(spec, rollout)
        except BellmaxError as error:
            raise FileError(f"{self.name}, episode {episode.id}: {error}") from None
        return Stretch.of(rollout, column=0)

    def _steps(self, episode: Any, length: int) -> TimeStep:
        """Converts an episode's steps. Minari has no reward or flags for the reset, and may lack its info."""
        first = np.arange(length + 1) == 0
        reward, *ends = (np.insert(each, 0, 0) for each in (episode.rewards, episode.terminations, episode.truncations))
        terminated, truncated = np.array(ends, bool)
        keys = {field.info_key for field in self._buffered.fields} & (episode.infos or {}).keys()
        info = {key: np.append(np.nan, episode.infos[key])[-length - 1 :] for key in keys}
        if any(
            len(episode.infos[key]) not in (length, length + 1) or np.size(episode.infos[key]) > length + 1
            for key in keys
        ):
            raise BellmaxError(f"Its infos must have one number for each step in {list(keys)}.")
        buffer = StepBuffer(self._buffered, length + 1)
        slot = Slot(buffer, slice(None), self.mask_key, lambda: self._mask(episode), self._warn_once)
        needs_no_mask = truncated | first[::-1]  # The last step's mask is unused.
        slot.write(first, episode.observations, reward, terminated, needs_no_mask, info)
        return dataclasses.replace(buffer.read(lambda row: f"step {row}"), truncated=truncated)

    def _require_same_units(self, observations: Any) -> None:
        for leaf, values in spaces.pairs(self.spec.observation, observations):
            if leaf.name in self._other_bounds and leaf.outside(values).any():
                raise BellmaxError(
                    f"{leaf.name} runs from {values.min():g} to {values.max():g}, and the environment's is {leaf}."
                )

    def _clipped(self, action: Any) -> Any:
        """Clips continuous actions that were logged with noise. Those far out of bounds have other units, and stay."""
        values = []
        for leaf, value in spaces.pairs(self.spec.action, action):
            low, high = (bound.astype(np.float64) for bound in leaf.bounds)
            reach = NOISE_WIDTHS * (high - low)
            may_be_noise = leaf.storage.kind == "f" and leaf.name not in self._other_bounds
            if may_be_noise and leaf.outside(value).any() and ((low - reach <= value) & (value <= high + reach)).all():
                self._warn_once(f"{self.name}: {leaf.name} leaves its bounds, {leaf}, and is clipped to them.")
                value = np.clip(value, low, high).astype(leaf.storage)
            values.append(value)
        return self.spec.action.unflatten(values)

    def _mask(self, episode: Any) -> Any:
        for home in (episode.observations, episode.infos):
            if isinstance(home, dict) and self.mask_key in home:
                return home[self.mask_key]
        raise BellmaxError(f"Neither its observations nor its infos have the action mask {self.mask_key!r}.")


def _arrays_of(space: gymnasium.Space, name: str, left_out: list[str]) -> gymnasium.Space | None:
    """Returns the space without the parts that are not fixed-size arrays, and adds their names to `left_out`."""
    if isinstance(space, gymnasium.spaces.Dict):
        parts = {key: _arrays_of(part, f'{name}["{key}"]', left_out) for key, part in space.items()}
        kept = [(key, part) for key, part in parts.items() if part is not None]
        return gymnasium.spaces.Dict(kept) if kept else None
    try:
        spaces.from_gymnasium(space, name)
    except BellmaxError:
        left_out.append(name)
        return None
    return space


def _open(source: Any) -> Any:
    if isinstance(source, str) and Path(source).expanduser().is_file():
        raise BellmaxError(
            f"{source} is a file. For a table of decisions, name its columns with --action and --reward, "
            "or pass Log(path, action=..., reward=...)."
        )
    minari = import_extra("minari", "offline")
    if isinstance(source, minari.MinariDataset):
        return source
    if not isinstance(source, str | os.PathLike):
        raise BellmaxError(f"dataset must be a folder, a Minari id or a MinariDataset, not {source!r:.80}.")
    root = minari_root()
    homes = [Path(source).expanduser(), root / source]
    folders = [homes[0] / "data", homes[0], homes[1] / "data", *(versioned(home) / "data" for home in homes)]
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
    except ImportError as error:
        raise BellmaxError(
            f'{source} is in a format that needs the "offline" extra ({error}). In your clone of Bellmax, run: '
            'pip install ".[offline]"'
        ) from None
    except (OSError, ValueError, KeyError, AssertionError, AttributeError) as error:
        raise FileError(f"{source} is not a whole Minari dataset: {error}.") from None
    return data
