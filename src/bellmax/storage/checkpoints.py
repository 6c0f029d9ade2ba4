"""Saving and restoring everything that a run has in memory."""

from typing import Any, Protocol

from bellmax.errors import BellmaxError, suggest
from bellmax.storage.files import Format, PathLike

CHECKPOINT = Format("checkpoint", version=1)


class Restorable(Protocol):
    def _snapshot(self) -> dict[str, Any]: ...

    def _restore(self, snapshot: dict[str, Any]) -> None: ...


def save_checkpoint(path: PathLike, /, **parts: Restorable) -> None:
    """Writes learners, actors and replay buffers to one file, whole or not at all.

    Name them as you like: `save_checkpoint(path, learner=learner, actor=actor)`.
    """
    _check(parts)
    CHECKPOINT.write(path, {name: part._snapshot() for name, part in parts.items()})


def restore_checkpoint(path: PathLike, /, **parts: Restorable) -> None:
    """Puts the saved state into parts that were made like the saved ones. They may be only some of them."""
    _check(parts)
    restore(CHECKPOINT.read(path), path, parts)


def restore(content: dict[str, Any], path: PathLike, parts: dict[str, Restorable]) -> None:
    for name in parts:
        if name not in content:
            raise BellmaxError(f"{path} holds nothing named {name!r}. {suggest(name, content)}")
    for name, part in parts.items():
        try:
            part._restore(content[name])
        except BellmaxError as error:
            raise BellmaxError(f"Cannot restore {name} from {path}. {error}") from error.__cause__
        except KeyError:
            raise BellmaxError(f"{name} in {path} is not a saved {type(part).__name__} of this kind.") from None


def _check(parts: dict[str, Restorable]) -> None:
    if not parts or not all(hasattr(part, "_restore") for part in parts.values()):
        raise BellmaxError(f"A checkpoint holds one or more of Learner, Actor and ReplayBuffer, not {parts!r:.120}.")
