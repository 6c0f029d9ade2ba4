"""Warnings about what is only suspicious, and so may come on every step."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from bellmax.errors import BellmaxWarning, warn


class Doubts:
    """Says each message once. A message so holds nothing that varies, such as a step's number."""

    def __init__(self, say: Callable[[str], None] = warn) -> None:
        self._say = say
        self._said: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._say(message)


@contextlib.contextmanager
def kept_warnings() -> Iterator[list[str]]:
    """Gathers Bellmax's warnings, to be shown elsewhere. Other warnings go their usual way."""
    messages: list[str] = []
    show = warnings.showwarning

    def keep(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if category is BellmaxWarning:
            messages.append(str(message))
        else:
            show(message, category, *place, **more)

    with warnings.catch_warnings(action="always", category=BellmaxWarning):
        warnings.showwarning = keep
        yield messages
