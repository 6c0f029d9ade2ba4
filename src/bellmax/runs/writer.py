"""Writes a run's folder. There is one writer at a time, and nothing in the folder is ever lost."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import filelock

from bellmax.errors import BellmaxError, FileError, NewerFileError, shell_word, warn
from bellmax.policies import storage
from bellmax.policies.function import PolicyFunction
from bellmax.storage import checkpoints
from bellmax.storage.checkpoints import Checkpoint, Restorable
from bellmax.storage.files import is_link, remove_partial_files, require_inside, retrying
from bellmax.storage.folder import RunFolder, write_table

KEPT_CHECKPOINTS = 3


class Rescored(NamedTuple):
    """A run's best policy, with the score that a changed `Evaluate` gives it."""

    path: Path
    policy: PolicyFunction
    old_score: float
    score: float
    changes: list[str]
    is_expected: bool
    """Whether only Bellmax's own choice of the number of episodes has changed, which needs no warning."""


def locked(folder: RunFolder) -> contextlib.AbstractContextManager[Any]:
    """Creates and locks the folder at once. Leaving the returned context releases the lock."""
    for subfolder in folder.subfolders:
        require_inside(subfolder, folder.path)
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        # Locking empties the file. An empty hard link, as in a snapshot of a live run, may be another process's lock.
        if folder.lock.is_symlink() or (is_link(folder.lock) and folder.lock.stat().st_size):
            folder.lock.unlink()
        return filelock.FileLock(folder.lock, timeout=0).acquire()
    except filelock.Timeout:
        raise BellmaxError(
            f"Another process is training in {folder.path}. Stop it, or choose another folder."
        ) from None
    except OSError as error:
        raise FileError(f"Cannot use {folder.path} as a run folder: {error.strerror}.") from None


def how_to_resume(path: Path) -> str:
    return f"resume=True or `bellmax resume {shell_word(path)}`"


def _rename(path: Path, place: Path) -> None:
    try:
        retrying(path.replace, place)
    except OSError as error:
        raise FileError(f"Cannot write {place}: {error.strerror}.") from None


class RunWriter:
    def __init__(self, folder: RunFolder, resume: bool) -> None:
        self.folder = folder
        self._resume = resume
        self._lock = contextlib.ExitStack()
        self._is_new = not folder.path.exists()
        self._damaged: dict[Path, FileError] = {}

    def __enter__(self) -> Self:
        path = self.folder.path
        self._lock.enter_context(locked(self.folder))
        resumable = self.folder.configuration.exists()
        if (taken := self.folder.contents()) and not (self._resume and resumable):
            self._lock.close()
            advice = f"Continue it with {how_to_resume(path)}, or choose" if resumable else "Choose"
            raise BellmaxError(f"{path} already holds a run ({taken[0].name}). {advice} another folder.")
        for pattern in self.folder.patterns():
            remove_partial_files(pattern)
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()
        if self._is_new and not self.folder.configuration.exists():  # A run that never began leaves nothing behind.
            with contextlib.suppress(OSError):
                self.folder.lock.unlink(missing_ok=True)
                self.folder.path.rmdir()

    def newest_checkpoint(self) -> Checkpoint | None:
        """Returns the newest undamaged checkpoint, or None if the run never saved one and so starts over."""
        for path in reversed(self.folder.saved_checkpoints()):
            try:
                return Checkpoint.read(path)
            except NewerFileError:
                raise
            except FileError as error:
                self._damaged[path] = error
        if self._damaged or self.folder.last_policy.exists():
            raise FileError(
                f"{self.folder.path} has no whole checkpoint. {' '.join(map(str, self._damaged.values()))} "
                f"To go on from its weights, train in a new folder with start_from={str(self.folder.path)!r}."
            )
        return None

    def restore(self, checkpoint: Checkpoint, parts: Mapping[str, Restorable]) -> None:
        """Restores the parts, and only then sets aside any damaged checkpoints that are newer."""
        checkpoint.restore(parts)
        for path, problem in self._damaged.items():
            warn(f"{problem} Resuming from {Path(checkpoint.path).name} instead.")
            _rename(path, path.with_suffix(".damaged"))

    def save_settings(self, table: Mapping[str, Any], rescored: Sequence[Rescored]) -> None:
        """Writes the settings and the new scores, in an order in which no crash leaves a score with other settings."""
        for best in rescored:
            place = self.folder.next_earlier_best()
            cause = "; ".join(best.changes) or "it, or its environment, gives another result"
            if not best.is_expected:
                warn(
                    f"Evaluate is not what it was: {cause:.300}. {best.path} scored {best.old_score:,.6g}, and scores "
                    f"{best.score:,.6g} now, which is the score to beat. The file as it was is kept as {place.name}."
                )
            _rename(best.path, place)
        write_table(self.folder.configuration, table)
        for best in rescored:
            storage.save(best.policy, best.path, best.score)

    def save(self, steps: int, parts: Mapping[str, Restorable], policy: PolicyFunction) -> None:
        checkpoints.save(self.folder.checkpoint(steps), parts)
        for old in self.folder.saved_checkpoints()[:-KEPT_CHECKPOINTS]:
            with contextlib.suppress(OSError):  # Another program has it open. The next save tries again.
                retrying(old.unlink)
        storage.save(policy, self.folder.last_policy)

    def repair_last_policy(self, policy: PolicyFunction) -> None:
        """Saves the policy unless its file is up to date. A crash may have come between a checkpoint and its policy."""
        with contextlib.suppress(FileError):
            if storage.holds(self.folder.last_policy, policy):
                return
        storage.save(policy, self.folder.last_policy)

    def keep_if_best(self, name: str, policy: PolicyFunction, score: float, sign: int) -> None:
        """Saves the policy if it beats the score in the best policy's file, so a resume cannot lose a better one."""
        path = self.folder.best_policy(name)
        with contextlib.suppress(FileError):
            best = storage.score_in(path)
            if best is not None and sign * best >= sign * score:
                return
        storage.save(policy, path, score)
