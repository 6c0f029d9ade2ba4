"""The one table of format versions.

A migration turns the content of one version into that of the next. It works on plain data and uses nothing
else of Bellmax, so that it stays right however the source and its defaults change. One patch needs the environment,
and so lies outside: replay and collectors give a declared field its default in rows that were stored without it.
"""

from collections.abc import Callable
from typing import Any

from bellmax.errors import FileError, NewerFileError
from bellmax.storage.migrations import from_version_1, from_version_2

Content = dict[str, Any]

MIGRATIONS: dict[str, list[Callable[[Content], Content]]] = {
    "policy": [from_version_1.policy, from_version_2.policy],
    "checkpoint": [from_version_1.checkpoint, from_version_2.checkpoint],
    "configuration": [from_version_1.configuration, from_version_2.configuration],
    "dataset": [from_version_2.with_fields],
    "verdict": [],
    "delivery": [],
    "estimate": [],
    "best episode": [],
    "findings": [],
    "study": [from_version_1.study],
}
"""For each kind of file, the step from version 1 to 2, then from 2 to 3, and so on."""


def version_of(kind: str) -> int:
    """Returns the version that this release writes."""
    return len(MIGRATIONS[kind]) + 1


def require_readable(kind: str, version: Any, path: object) -> None:
    if type(version) is not int or version < 1:
        raise FileError(f"{path} has the version {version!r:.40}, which is not a whole number of 1 or more.")
    if version > version_of(kind):
        raise NewerFileError(
            f"{path} is a {kind} of version {version}, and this release reads "
            f"up to version {version_of(kind)}. Upgrade Bellmax."
        )


def migrated(content: Content, kind: str, version: Any, path: object) -> Content:
    require_readable(kind, version, path)
    try:
        for step in MIGRATIONS[kind][version - 1 :]:
            content = step(content)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise FileError(f"{path} does not describe a {kind} of version {version} ({error!r:.200}).") from None
    return content
