"""JAX's cache of compiled programs, in a folder of limited size."""

import contextlib
import os
import sys
from pathlib import Path

from bellmax.storage.files import PathLike

MAX_BYTES = 512 * 2**20
VARIABLE = "JAX_COMPILATION_CACHE_DIR"
THRESHOLD = "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"


def use_compilation_cache(folder: PathLike | None = None) -> None:
    """Keeps compiled programs on disk, so that later processes start sooner. The command line does so by itself.

    This is JAX's own cache, so after this call it serves the process's other JAX code too.

    Args:
        folder: The cache's folder, whose size is then yours to limit. The default is the command line's folder.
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
    """Sets the environment variables that JAX reads on import, here and in the processes that this one starts."""
    os.environ.setdefault(THRESHOLD, "0")
    if VARIABLE not in os.environ and (folder := _own_folder()):
        os.environ[VARIABLE] = str(folder)
        _trim(folder)


def _own_folder() -> Path | None:
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bellmax"
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # Batch jobs often have no home, or one that they cannot write.
        return None
    return folder if os.access(folder, os.W_OK) else None


def _trim(folder: Path) -> None:
    """Deletes the least recently used entries until the rest fit in `MAX_BYTES`."""
    # JAX's own limit reads a file for every entry on every write, and fails on entries made without it.
    with contextlib.suppress(OSError):  # Another command may be trimming too.
        entries = [(path.stat(), path) for path in folder.glob("*-cache")]
        entries.sort(key=lambda entry: max(entry[0].st_atime, entry[0].st_mtime), reverse=True)
        total = 0
        for status, path in entries:
            total += status.st_size
            if total > MAX_BYTES:
                path.unlink()
