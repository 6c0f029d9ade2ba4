"""Guards what all copies of an environment share with the live one: class attributes, globals and global generators."""

import contextlib
from collections.abc import Iterator
from typing import Any

from bellmax.data.masks import Warn
from bellmax.envs.copies import GENERATORS
from bellmax.envs.python import suspects
from bellmax.envs.python.variables import Reading, assign, checksum
from bellmax.errors import BellmaxError
from bellmax.search.images import borrowed
from bellmax.search.python import UnrepeatableError


def shared_generators(env: Any) -> list[Any]:
    """Returns the generators that all copies share, which are the global ones and those of classes and modules."""
    found = (each.value for each in Reading.of(env, None).shared.values())
    return list({id(each): each for each in found if isinstance(each, GENERATORS)}.values())


class SharedVariables:
    """Readings of the variables that an environment shares with its copies."""

    def __init__(self, live: Any) -> None:
        self._live = live
        self._readings = [Reading.of(live, None)]

    def look(self) -> None:
        """A counter only grows, while state is also set back by a reset. That shows only between readings."""
        self._readings.append(Reading.of(self._live, None))

    def changed(self) -> list[str]:
        """Returns the names of those that differ from the first reading, except for dicts, which are mostly caches."""
        before, now = self._readings[0].shared, Reading.of(self._live, None).shared
        return [
            name
            for name, each in before.items()
            if name in now and each.has_data and not isinstance(each.value, (*GENERATORS, Iterator, dict))
            if checksum(each.data) != checksum(now[name].data)
        ]

    def overwritten(self) -> list[str]:
        self.look()
        return suspects.overwritten(self._readings)

    def refuse(self, names: list[str]) -> None:
        """If there are names, it puts their values back and raises."""
        before = self._readings[0].shared
        for name in before.keys() & names:
            if before[name].has_data:
                assign(before[name], before[name].data)
        if names:
            raise BellmaxError(
                f"All copies of the environment share {', '.join(names[:4])}, so a search would disturb the live one. "
                "Keep that state in attributes that are set in __init__ or reset."
            ) from None


@contextlib.contextmanager
def leaving_undisturbed(live: Any, warn_once: Warn) -> Iterator[SharedVariables]:
    """Puts the shared generators back, and refuses an environment whose copies share its state."""
    variables = SharedVariables(live)
    with borrowed(shared_generators(live), 0):
        try:
            yield variables
        except UnrepeatableError:
            variables.refuse(variables.changed())
            raise
    variables.refuse(variables.overwritten())
    if names := variables.changed():
        warn_once(
            f"The steps of the search also change {', '.join(names[:4])}, which all copies share with the live "
            "environment. If that should show only real steps, keep it in an attribute that is set in __init__."
        )
