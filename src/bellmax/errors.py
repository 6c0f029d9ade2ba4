"""Errors and warnings. A message says what was expected, what was found, where, and what to do."""

import contextlib
import difflib
import importlib
import re
import shlex
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any


class BellmaxError(Exception):
    """The base of every error that Bellmax raises."""


class EnvError(BellmaxError):
    """An environment raised, or returned something that its spaces do not allow."""


class RuleError(BellmaxError):
    """A user's rule raised, or answered with something that is no legal action."""


class FileError(BellmaxError):
    """A file cannot be written, is incomplete, or is not of the expected kind."""


class NewerFileError(FileError):
    """A file is intact, but only a later release can read it."""


class UnmetLimitError(BellmaxError):
    """A trial of a study found no policy that meets the limits."""


class DivergenceError(BellmaxError):
    """Learning gave NaN or infinity."""


class WaitError(BellmaxError, TimeoutError):
    """A replay server did not become ready in time."""


class BellmaxWarning(UserWarning):
    """Something went wrong, but the work continues."""


class OutOfRangeWarning(BellmaxWarning):
    """A policy was given an input that lies far outside the range that it had in training."""


def warn(message: str) -> None:
    warnings.warn(message, BellmaxWarning, stacklevel=3)


def suggest(word: object, options: Iterable[object]) -> str:
    """Returns a sentence that suggests the closest option, or lists all of them if none is close."""
    names = [str(option) for option in options]
    near = difflib.get_close_matches(str(word), names, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"The choices are: {', '.join(names) or 'none'}."


def shell_word(path: object) -> str:
    """Returns a path quoted for the shell."""
    text = str(path)
    if text.startswith("-"):
        text = f"./{text}"
    if sys.platform == "win32":
        return text if re.fullmatch(r"[\w.:/\\-]+", text) else f'"{text}"'
    return shlex.quote(text)


def with_traceback(error: BaseException) -> str:
    """Returns the error's message, followed by the traceback if the user's code failed."""
    if isinstance(error, EnvError | RuleError) and error.__cause__:
        return f"{error}\n\n{''.join(traceback.format_exception(error.__cause__))}".rstrip()
    return str(error)


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise BellmaxError(
            f"This needs {error.name}, which comes with the {extra!r} extra. "
            f'In your clone of Bellmax, run: pip install ".[{extra}]"'
        ) from None


class WarnOnce:
    """Gives each warning once. A message must therefore contain nothing that varies, such as a step number."""

    def __init__(self, say: Callable[[str], None] = warn) -> None:
        self._say = say
        self._said: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._say(message)


@contextlib.contextmanager
def kept_warnings() -> Iterator[list[str]]:
    """Collects Bellmax's warnings so that they can be shown elsewhere. Other warnings are shown as usual."""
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
