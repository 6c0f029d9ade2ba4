"""Minari's folder, in which a dataset's path is its id. One wrong name there breaks the listing of all."""

import os
import re
from pathlib import Path

from bellmax.errors import FileError

VERSIONED = re.compile(r".+-v\d+")


def minari_root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()


def versioned(folder: Path) -> Path:
    return folder if VERSIONED.fullmatch(folder.name) else Path(f"{folder}-v0")


def place_and_id(folder: Path) -> tuple[Path, str]:
    """Where a new dataset goes, and its id."""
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
