"""The names under which files store a class's arrays. These are part of the file formats, unlike fields' names."""

from collections.abc import Callable
from typing import TypeVar

Class = TypeVar("Class", bound=type)

_DECLARED: dict[type, dict[str, str]] = {}


def stored_as(*same: str, **renamed: str) -> Callable[[Class], Class]:
    """Declares each field's stored name. An empty name leaves the level out.

    To rename a field, write `new="old"` here. To change a stored name, also write a migration.
    """

    def declare(cls: Class) -> Class:
        _DECLARED[cls] = {name: name for name in same} | renamed
        return cls

    return declare


def stored_name(cls: type, field: str) -> str:
    """Returns the name under which a field is stored. A class from outside Bellmax keeps its own names."""
    for base in cls.__mro__:
        if field in _DECLARED.get(base, ()):
            return _DECLARED[base][field]
    if cls.__module__.startswith("bellmax."):
        raise LookupError(f"{cls.__name__}.{field} needs a name from @stored_as.")
    return field
