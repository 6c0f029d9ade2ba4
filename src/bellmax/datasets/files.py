"""Finds a Minari dataset's folder, and adds episodes to it so that a crash never leaves it damaged."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bellmax.errors import FileError, import_extra
from bellmax.storage import files

MAIN_FILE = "main_data.hdf5"
VERSIONED = re.compile(r".+-v\d+")


def minari_root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()


def versioned(folder: Path) -> Path:
    return folder if VERSIONED.fullmatch(folder.name) else Path(f"{folder}-v0")


def place_and_id(folder: Path) -> tuple[Path, str]:
    """Returns a new dataset's folder and id. Under Minari's folder the path is the id, and a bad id breaks Minari."""
    root = minari_root().resolve()
    if not folder.resolve().is_relative_to(root):
        return folder, re.sub(r"[^\w-]", "_", versioned(folder.resolve()).name)
    folder = versioned(folder.resolve())
    name = Path(os.path.relpath(folder, root)).as_posix()
    if not re.fullmatch(r"([\w-]{2,}/)*[\w-]+", name):
        raise FileError(
            f"{name!r} is no id for Minari's folder {root}. Use letters, digits, - and _, as in cartpole/expert-v0."
        )
    return folder, name


class EpisodeFiles:
    """Adds episodes to the Minari `storage` of a dataset, which must start empty.

    Minari appends to its HDF5 file in place, where a crash can damage every earlier episode too. Here each group of
    episodes gets a file of its own, and the main file holds links to them, which HDF5 follows. `join` merges them.
    """

    def __init__(self, storage: Any) -> None:
        self._h5py = import_extra("h5py", "offline")
        self._storage = storage
        self._folder = storage.data_path
        self._episodes = self._steps = 0
        storage.update_episodes([])  # Until this call the main file is empty, and not valid HDF5.

    def add(self, episodes: Sequence[Any]) -> None:
        """Adds episodes, which count only once the metadata is written. A call that failed can be repeated."""
        storage, group = self._storage, self._folder / f"episodes_from_{self._episodes}.hdf5"
        with files.replacing(group) as partial:
            spaces = storage.observation_space, storage.action_space
            storage.new(partial.parent, *spaces, jpeg_encoding=False).update_episodes(episodes)
            files.retrying(partial.with_name(MAIN_FILE).rename, partial)
        with files.replacing(self._folder / MAIN_FILE) as partial:
            shutil.copyfile(self._folder / MAIN_FILE, partial)
            with self._h5py.File(partial, "a", track_order=True) as main:
                for index in range(len(episodes)):
                    name = f"episode_{self._episodes + index}"
                    if main.get(name, getlink=True):
                        del main[name]
                    main[name] = self._h5py.ExternalLink(group.name, f"episode_{index}")
        totals = self._episodes + len(episodes), self._steps + sum(len(episode.rewards) for episode in episodes)
        self._write_metadata(*totals)
        self._episodes, self._steps = totals

    def join(self) -> None:
        if not (groups := list(self._folder.glob("episodes_from_*.hdf5"))):
            return
        with (
            files.replacing(self._folder / MAIN_FILE) as partial,
            self._h5py.File(self._folder / MAIN_FILE, "r") as linked,
            self._h5py.File(partial, "w", track_order=True) as whole,
        ):
            for number in range(self._episodes):
                name = f"episode_{number}"
                whole.copy(linked[name], name)
                whole[name].attrs["id"] = number
        for group in groups:
            with contextlib.suppress(OSError):  # Nothing links to it any more.
                files.retrying(group.unlink)
        self._write_metadata(self._episodes, self._steps)

    def _write_metadata(self, episodes: int, steps: int) -> None:
        path = self._folder / "metadata.json"
        totals = {"total_episodes": episodes, "total_steps": steps, "dataset_size": self._storage.get_size()}
        with files.replacing(path) as partial:
            partial.write_text(json.dumps(json.loads(path.read_bytes()) | totals))
