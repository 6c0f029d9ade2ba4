"""A run's folder: one writer at a time, and nothing in it is ever lost."""

import contextlib
from pathlib import Path
from typing import Self

import filelock

from bellmax.errors import BellmaxError, FileError, NewerFileError, warn
from bellmax.policies import storage
from bellmax.policies.policy import Policy
from bellmax.storage import checkpoints
from bellmax.storage.checkpoints import CHECKPOINT, Restorable
from bellmax.storage.files import remove_partial_files

CONFIGURATION, METRICS, BEST_POLICY = "config.toml", "metrics.jsonl", "best.policy"
KEPT_CHECKPOINTS = 3


class RunFolder:
    def __init__(self, path: Path, resume: bool) -> None:
        self.path, self.resume = path, resume
        self.configuration, self.checkpoints = path / CONFIGURATION, path / "checkpoints"
        self._lock = filelock.FileLock(path / ".lock", timeout=0)
        self._is_new = not path.exists()

    def __enter__(self) -> Self:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise BellmaxError(
                f"Another process is training in {self.path}. Stop it, or choose another folder."
            ) from None
        except OSError as error:
            raise FileError(f"Cannot use {self.path} as a run folder: {error.strerror}.") from None
        own = (CONFIGURATION, METRICS, BEST_POLICY, storage.LAST_POLICY, "checkpoints", "tensorboard", "exports")
        taken = [name for name in own if (self.path / name).exists()]
        if taken and not (self.resume and self.configuration.exists()):
            self._lock.release()
            way_on = (
                f"Continue it with resume=True or `bellmax resume {self.path}`, or choose"
                if CONFIGURATION in taken
                else "Choose"
            )
            raise BellmaxError(f"{self.path} already holds a run ({taken[0]}). {way_on} another folder.")
        remove_partial_files(self.path)
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        if self._is_new and not self.configuration.exists():  # A run that never began leaves nothing behind.
            with contextlib.suppress(OSError):
                Path(self._lock.lock_file).unlink(missing_ok=True)
                self.path.rmdir()

    def _saved(self) -> list[Path]:
        """Oldest first."""
        return sorted(path for path in self.checkpoints.glob("*.checkpoint") if path.stem.isdigit())

    @property
    def has_checkpoint(self) -> bool:
        return bool(self._saved())

    @property
    def has_progress(self) -> bool:
        """Without any, a resumed run starts over, and so may have other settings."""
        return self.has_checkpoint or any(self.path.rglob("*.policy"))

    def save(self, steps: int, parts: dict[str, Restorable], policy: Policy) -> None:
        checkpoints.save_checkpoint(self.checkpoints / f"{steps:015d}.checkpoint", **parts)
        for old in self._saved()[:-KEPT_CHECKPOINTS]:
            old.unlink()
        self.save_policy(policy)

    def save_policy(self, policy: Policy) -> None:
        policy.save(self.path / storage.LAST_POLICY)

    def restore(self, parts: dict[str, Restorable]) -> None:
        """From the newest checkpoint that is whole. A run that never saved one starts over."""
        damaged: dict[Path, FileError] = {}
        for path in reversed(self._saved()):
            try:
                content = CHECKPOINT.read(path)
            except NewerFileError:
                raise
            except FileError as error:
                damaged[path] = error
                continue
            checkpoints.restore(content, path, parts)
            for other, problem in damaged.items():
                warn(f"{problem} Resuming from {path.name} instead.")
                other.replace(other.with_suffix(".damaged"))
            return
        if damaged or (self.path / storage.LAST_POLICY).exists():
            raise FileError(
                f"{self.path} has no whole checkpoint. {' '.join(map(str, damaged.values()))} "
                f"To go on from its weights, train in a new folder with start_from={str(self.path)!r}."
            )

    def keep_if_best(self, policy: Policy, score: float) -> None:
        """The score to beat lives in the file itself, so a resumed run cannot replace a better policy."""
        with contextlib.suppress(FileError):
            if (best := storage.POLICY.read(self.path / BEST_POLICY)["score"]) is not None and best >= score:
                return
        storage.save(policy._behaviour, self.path / BEST_POLICY, score)
