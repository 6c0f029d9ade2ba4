"""JAX's cache of compiled programs, kept small and whole."""

import contextlib
import glob
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

from bellmax.storage.files import PathLike

MAX_BYTES = 512 * 2**20
VARIABLE = "JAX_COMPILATION_CACHE_DIR"
THRESHOLD = "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"
UNREADABLE = "Error reading persistent compilation cache entry for '(.+?)'"
"""JAX's warning, which names the program but not its file."""


def use_compilation_cache(folder: PathLike | None = None) -> None:
    """Keeps compiled programs on disk, so that later processes start sooner. The command line does so by itself.

    This is JAX's own cache, and so from now on it serves the process's other JAX code too.

    Args:
        folder: One whose size is yours to limit. By default it is the one that the command line would use.
    """
    if folder is not None:
        os.environ[VARIABLE] = str(Path(folder).expanduser().absolute())
    set_up()
    if os.environ.get(VARIABLE) and "jax" in sys.modules:  # It has read the environment already.
        import jax
        from jax.experimental.compilation_cache import compilation_cache

        jax.config.update("jax_persistent_cache_min_compile_time_secs", float(os.environ[THRESHOLD]))
        compilation_cache.set_cache_dir(os.environ[VARIABLE])
        compilation_cache.reset_cache()


def set_up() -> None:
    """Through the environment, which JAX reads on import, here and in the processes that this one starts."""
    os.environ.setdefault(THRESHOLD, "0")
    if VARIABLE not in os.environ and (folder := _own_folder()):
        os.environ[VARIABLE] = str(folder)
        _trim(folder)
    if os.environ.get(VARIABLE):
        _replace_unreadable_entries(Path(os.environ[VARIABLE]))


def _own_folder() -> Path | None:
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bellmax"
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # Batch jobs often have no home, or one that they cannot write.
        return None
    return folder if os.access(folder, os.W_OK) else None


def _trim(folder: Path) -> None:
    """JAX's own limit reads a file for every entry on every write, and fails on entries made without it."""
    with contextlib.suppress(OSError):  # Another command may be trimming too.
        entries = [(path.stat(), path) for path in folder.glob("*-cache")]
        entries.sort(key=lambda entry: max(entry[0].st_atime, entry[0].st_mtime), reverse=True)
        total = 0
        for status, path in entries:
            total += status.st_size
            if total > MAX_BYTES:
                path.unlink()


def _replace_unreadable_entries(folder: Path) -> None:
    """After its warning JAX compiles the program, and stores it only if the entry is gone."""
    usual = warnings.showwarning

    def show(message: Any, *details: Any, **more: Any) -> None:
        unreadable = re.match(UNREADABLE, str(message))
        if not (unreadable and _remove(folder, unreadable[1])):
            usual(message, *details, **more)

    warnings.filterwarnings("always", UNREADABLE)
    warnings.showwarning = show


def _remove(folder: Path, program: str) -> bool:
    """Removes the entries of all programs of that name, and returns whether there were any."""
    try:
        entries = list(folder.glob(f"{glob.escape(program)}-*-cache"))
        for entry in entries:
            entry.unlink(missing_ok=True)
    except OSError:
        return False
    return bool(entries)
