"""Lets a command import the user's modules in the current directory, but no file that came with a stored run."""

import contextlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from bellmax.storage import imports
from bellmax.storage.folder import RunFolder

WITHOUT_A_RUN = ("train", "tune", "check")
"""The commands whose first argument is not a stored run."""


@contextlib.contextmanager
def prepared(command: str, arguments: Sequence[str]) -> Iterator[None]:
    """Sets up the import path from the raw arguments, since a command imports its libraries before it parses them."""
    words = [word.partition("=")[2] if word.startswith("--") else word for word in arguments]
    paths = {word: Path(os.path.expanduser(word)) for word in words}  # noqa: PTH111 (it leaves an unknown ~name alone)
    paths = {word: path for word, path in paths.items() if word and os.path.exists(path)}  # noqa: PTH110 (any length)
    runs = [run for run in map(RunFolder.around, (Path(), *paths.values())) if run.is_stored]
    if command not in WITHOUT_A_RUN and words and words[0] in paths:
        runs.append(RunFolder.around(paths[words[0]]))
    named = [place for word in words if word not in paths and (place := _module_in_current_directory(word))]
    # A user who names a module of a folder runs that folder's code anyway, and the module may import its neighbours.
    folders = [run.origin for run in runs if not any(imports.lies_in(place, run.origin) for place in named)]
    if not any(imports.lies_in(Path.cwd(), folder) for folder in folders):
        sys.path.append(str(Path.cwd()))  # for my_module:MyEnv; last, so that a stray file cannot shadow a library
    with imports.guarding(folders):
        yield


def _module_in_current_directory(word: str) -> Path | None:
    """Returns the path of the module in `module:name`, without its suffix, if it is imported from this directory."""
    if not (match := re.match(r"([\w-]+)((?:\.[\w-]+)*):[^\W\d]", word)) or match[1] == "__main__":
        return None
    here, usual = PathFinder.find_spec(match[1], [str(Path.cwd())]), importlib.util.find_spec(match[1])
    if here is None or (usual is not None and usual.origin != here.origin):
        return None
    return Path.cwd().joinpath(*(match[1] + match[2]).split("."))
