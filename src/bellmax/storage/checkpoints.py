"""Saving and restoring everything that a run has in memory."""

import abc
import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from bellmax.errors import BellmaxError, FileError, suggest
from bellmax.storage.archives import Format
from bellmax.storage.files import PathLike, taking_turns

CHECKPOINT = Format("checkpoint")
ROW_COUNTS = "statistics.observation.row_counts"
"""The array in a learner's state that counts the logged decisions that it has learned from, by their hashes."""
_LAST_USED: "weakref.WeakKeyDictionary[Checkpointed, dict[Path, str | None]]" = weakref.WeakKeyDictionary()

Snapshot = dict[str, Any]


class Restorable(Protocol):
    """An object whose state a checkpoint can hold. Its `kind` tells readers and migrations what the snapshot is."""

    @property
    def kind(self) -> str: ...

    def snapshot(self) -> Snapshot: ...

    def restore(self, snapshot: Snapshot, /) -> None: ...


class CheckpointPart(NamedTuple):
    kind: str
    snapshot: Callable[[], Snapshot]
    restore: Callable[[Snapshot], None]


class Checkpointed(abc.ABC):
    """A public class whose objects `save_checkpoint` takes."""

    @abc.abstractmethod
    def _part(self) -> Restorable: ...


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been read."""

    path: PathLike
    content: dict[str, Snapshot]

    @classmethod
    def read(cls, path: PathLike) -> "Checkpoint":
        return cls(path, CHECKPOINT.read(path))

    @contextlib.contextmanager
    def part(self, name: str, kind: str) -> Iterator[Snapshot]:
        """Yields a part's snapshot. An error in using it names the file and the part."""
        if name not in self.content:
            raise BellmaxError(f"{self.path} holds nothing named {name!r}. {suggest(name, self.content)}")
        try:
            if self.content[name]["kind"] != kind:
                raise BellmaxError(f"It is a saved {self.content[name]['kind']}, and no {kind}.")
            yield self.content[name]
        except BellmaxError as error:
            raise BellmaxError(f"Cannot restore {name} from {self.path}. {error}") from error.__cause__
        except KeyError:
            raise BellmaxError(f"{name} in {self.path} is not a saved {kind} of this kind.") from None

    def restore(self, parts: Mapping[str, Restorable]) -> None:
        for name, part in parts.items():
            with self.part(name, part.kind):  # A wrong name is found before any part has changed.
                pass
        for name, part in parts.items():
            with self.part(name, part.kind) as snapshot:
                part.restore(snapshot)


def save(path: PathLike, parts: Mapping[str, Restorable]) -> None:
    CHECKPOINT.write(path, _content(parts))


def size_of(path: PathLike, parts: Mapping[str, Restorable]) -> int:
    """Returns roughly the bytes that `save` would write, and refuses the same content."""
    return CHECKPOINT.size_of(path, _content(parts))


def _content(parts: Mapping[str, Restorable]) -> dict[str, Snapshot]:
    return {name: {"kind": part.kind, **part.snapshot()} for name, part in parts.items()}


def save_checkpoint(path: PathLike, /, **parts: Checkpointed) -> None:
    """Writes learners, actors and replay buffers to one file, whole or not at all.

    Name them as you like: `save_checkpoint(path, learner=learner, actor=actor)`. A save is refused if it would lose
    what another learner has saved there since this one last used the file, or any rows of a `Log`.
    """
    content = _content(_restorable(parts))
    learners = [part for name, part in parts.items() if content[name]["kind"] == "learner"]
    with taking_turns(path):
        checksum, saved = CHECKPOINT.peek(path, ROW_COUNTS)
        own = [each["state"][ROW_COUNTS] for each in content.values() if ROW_COUNTS in each.get("state", ())]
        loses_rows = any(counts.any() and all((counts > each).any() for each in own) for counts in saved.values())
        has_changed = any(_last_used(each).get(_place(path), checksum) != checksum for each in learners)
        if learners and checksum and (loses_rows or has_changed):
            raise FileError(
                f"{path} holds what another learner has learned, and saving would lose that. Restore it and learn "
                "this learner's new experience again, or save to another file. To start over, remove the file."
            )
        CHECKPOINT.write(path, content)
        _note_use(path, learners, CHECKPOINT.peek(path, ROW_COUNTS)[0])


def restore_checkpoint(path: PathLike, /, **parts: Checkpointed) -> None:
    """Loads the saved state into parts that were made like the saved ones. You may pass only some of the parts.

    A setting that you did not give takes the saved value.
    """
    restorable = _restorable(parts)
    checksum, _ = CHECKPOINT.peek(path, ROW_COUNTS)
    Checkpoint.read(path).restore(restorable)
    _note_use(path, parts.values(), checksum)


def _place(path: PathLike) -> Path:
    return Path(path).expanduser().resolve()


def _last_used(part: Checkpointed) -> dict[Path, str | None]:
    """Returns the checksum that each file had when this object was last saved to it or restored from it."""
    return _LAST_USED.setdefault(part, {})


def _note_use(path: PathLike, parts: Iterable[Checkpointed], checksum: str | None) -> None:
    for part in parts:
        _last_used(part)[_place(path)] = checksum


def _restorable(parts: Mapping[str, Checkpointed]) -> dict[str, Restorable]:
    if not parts or not all(isinstance(part, Checkpointed) for part in parts.values()):
        raise BellmaxError(f"A checkpoint holds one or more of Learner, Actor and ReplayBuffer, not {parts!r:.120}.")
    return {name: part._part() for name, part in parts.items()}  # noqa: SLF001 (the facade hands over its engine)
