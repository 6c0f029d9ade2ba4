"""Writing a file whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import safetensors
import safetensors.numpy

from bellmax.errors import FileError

PathLike = str | os.PathLike[str]
PARTIAL = ".partial"


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Gives a path to write to, which then takes the place of `path` whole or not at all."""
    path = Path(path).expanduser()
    # A folder, since safetensors makes a temporary file of its own beside the one that it writes.
    scratch = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    partial = scratch / path.name
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.chmod(scratch.stat().st_mode & 0o666)  # as the umask says, where safetensors allows the owner only
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
        _sync_folder(path.parent)
    except (OSError, safetensors.SafetensorError) as error:
        raise FileError(f"Cannot write {path}: {error}. Any earlier file of that name is unchanged.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def remove_partial_files(path: Path) -> None:
    """Clears what a killed process left half written of this file, whose name may be a pattern."""
    for scratch in list(path.parent.glob(f".{path.name}.*{PARTIAL}")):
        shutil.rmtree(scratch, ignore_errors=True)


def _sync_folder(folder: Path) -> None:
    """Makes a rename survive a power cut, where the system offers that."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
