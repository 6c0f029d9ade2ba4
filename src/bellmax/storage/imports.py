"""Keeps Python from importing a file that came in a run's folder.

The command line puts the current directory on `sys.path`, for the user's own modules. That directory may be a
stranger's folder or hold one, and libraries try to import many modules that are not installed.
"""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

VARIABLE = "BELLMAX_GUARDED_FOLDERS"
"""The environment variable that passes the guard on to child processes."""


class GuardedImportError(ModuleNotFoundError):
    """A library that tries an optional import takes this for a module that is not installed."""


def lies_in(path: Path, folder: Path) -> bool:
    """Whether a path is in a folder, is reached through it, or is a link that leads into it."""
    real = os.path.realpath(folder)
    return any(Path(os.path.realpath(each)).is_relative_to(real) for each in (path, *path.parents))


class ImportGuard:
    """Refuses the modules that are found through the directory `home` and lie in one of `folders`."""

    def __init__(self, home: str, folders: Sequence[str]) -> None:
        self._home = home
        self._folders = folders

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> None:
        package = name.partition(".")[0]
        if not PathFinder.find_spec(package, [self._home]):
            return
        spec = PathFinder.find_spec(name.rpartition(".")[2], path)
        if spec is None or spec.origin is None or not (file := Path(spec.origin)).is_relative_to(self._home):
            return
        # A virtual environment inside the directory is on the path by itself.
        is_through_home = file.relative_to(self._home).parts[0].partition(".")[0] == package
        if is_through_home and any(lies_in(file, Path(folder)) for folder in self._folders):
            raise GuardedImportError(
                f"{file} lies in a run's folder, so it is not imported. If you trust it, move it out of that folder."
            )


@contextlib.contextmanager
def guarding(folders: Sequence[Path]) -> Iterator[None]:
    """Guards the folders in this process, and in the child processes that call `inherit`."""
    if not folders:
        yield
        return
    os.environ[VARIABLE] = json.dumps([str(Path.cwd()), [str(folder.absolute()) for folder in folders]])
    guard = inherit()
    try:
        yield
    finally:
        sys.meta_path.remove(guard)
        del os.environ[VARIABLE]


def inherit() -> Any:
    """Installs the guard that the environment variable describes, if any, and returns it."""
    guard = ImportGuard(*json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None
    if guard:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), guard)
    return guard
