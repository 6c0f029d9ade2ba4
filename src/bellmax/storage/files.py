"""Writing a file whole or not at all."""

import contextlib
import os
import re
import secrets
import shutil
import socket
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import filelock
import psutil
import safetensors

from bellmax.errors import FileError

PathLike = str | os.PathLike[str]
Result = TypeVar("Result")

PARTIAL = ".partial"
SCRATCH_NAME = re.compile(r"\..+\.(?P<pid>\d{1,9})(?:-(?P<machine>[0-9a-f]{8})-[0-9a-f]{8})?\.partial")
ABANDONED_SECONDS = 3600
"""A write from another machine that has made no progress for this long is taken to be dead."""
RETRY_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)

_under_way: set[str] = set()
"""The names of the scratch folders in which this process is writing."""


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a path to write to, which then takes the place of `path` whole or not at all.

    A link at `path` is replaced, and the file that it leads to stays as it is.
    """
    path = Path(path).expanduser()
    # A folder, since safetensors makes a temporary file of its own beside the one that it writes.
    scratch = path.with_name(f".{path.name}.{os.getpid()}-{_machine()}-{secrets.token_hex(4)}{PARTIAL}")
    partial = scratch / path.name
    _under_way.add(scratch.name)
    try:
        _remove_abandoned_writes(path.parent)
        scratch.mkdir(parents=True)
        yield partial
        partial.chmod(scratch.stat().st_mode & 0o666)  # as the umask says, where safetensors allows the owner only
        with retrying(partial.open, "rb+") as file:
            os.fsync(file.fileno())
        retrying(partial.replace, path)
        _sync_folder(path.parent)
    except (OSError, safetensors.SafetensorError) as error:
        raise FileError(f"Cannot write {path}: {error}. Any earlier file of that name is unchanged.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        _under_way.discard(scratch.name)


@contextlib.contextmanager
def taking_turns(path: PathLike) -> Iterator[None]:
    """Keeps other processes that take turns from writing a file while this one looks at it and replaces it."""
    path = Path(path).expanduser()
    lock = path.with_name(f".{path.name}.lock")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # The write that follows says why the folder cannot be used.
            stack.enter_context(filelock.FileLock(lock))
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                lock.unlink()


def retrying(operation: Callable[..., Result], *arguments: Any) -> Result:
    """Repeats a file operation for a few seconds. Windows denies it while another program has the file open."""
    for seconds in RETRY_SECONDS:
        with contextlib.suppress(PermissionError):
            return operation(*arguments)
        time.sleep(seconds)
    return operation(*arguments)


def is_link(path: Path) -> bool:
    """Whether writing into this file would change one of another name, through a symbolic or a hard link."""
    return path.is_symlink() or (path.is_file() and path.stat().st_nlink > 1)


def require_inside(path: Path, folder: Path) -> None:
    """Refuses a subfolder that is a link to a place outside `folder`, which may itself be reached through a link."""
    target = Path(os.path.realpath(path))
    if not target.is_relative_to(os.path.realpath(folder)):
        raise FileError(
            f"{path} is a link to {target}, and Bellmax writes nothing outside {folder}. "
            "Put a real folder in its place. To use another disk, move the whole folder there."
        )


def remove_partial_files(path: Path) -> None:
    """Clears every unfinished write of this file, whose name may be a pattern. The caller holds the folder's lock."""
    for scratch in list(path.parent.glob(f".{path.name}.*{PARTIAL}")):
        shutil.rmtree(scratch, ignore_errors=True)


def _remove_abandoned_writes(folder: Path) -> None:
    """Clears what killed processes left in a folder where others may still be writing."""
    for scratch in list(folder.glob(f".*{PARTIAL}")):
        with contextlib.suppress(OSError):  # Its writer may have just finished.
            if _is_abandoned(scratch):
                shutil.rmtree(scratch)


def _is_abandoned(scratch: Path) -> bool:
    writer = SCRATCH_NAME.fullmatch(scratch.name)
    if writer is None or scratch.name in _under_way:
        return False
    if writer["machine"] in (None, _machine()):
        # A restarted container gives its program the same process id again.
        return int(writer["pid"]) == os.getpid() or not psutil.pid_exists(int(writer["pid"]))
    return time.time() - max(path.stat().st_mtime for path in (scratch, *scratch.iterdir())) > ABANDONED_SECONDS


def _machine() -> str:
    """Returns a short name for the host and the container, which is the scope of a process id."""
    namespace = Path(os.path.realpath("/proc/self/ns/pid")).name
    return f"{zlib.crc32(f'{socket.gethostname()} {namespace}'.encode()):08x}"


def _sync_folder(folder: Path) -> None:
    """Makes a rename survive a power cut, where the system offers that."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
