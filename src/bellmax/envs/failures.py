"""Turns exceptions from an environment's code into errors that say where they happened."""

import contextlib
from typing import Any

from bellmax.errors import BellmaxError, EnvError

FAILURES = (Exception, SystemExit)
"""The exceptions to catch. Some simulators call `sys.exit`, which would end the program as if it had succeeded."""


class NotForWorkers(BellmaxError):
    """A factory cannot be sent to a worker, or what it makes there is already a batch."""


def failure(place: str, error: BaseException) -> EnvError:
    if isinstance(error, BellmaxError):
        return EnvError(f"{place}: {error}").with_traceback(error.__traceback__)
    named = EnvError(f"{place}: the environment {what_it_did(error)}.")
    named.__cause__ = error
    return named


def what_it_did(error: BaseException) -> str:
    return f"called sys.exit({error.code!r})" if isinstance(error, SystemExit) else f"raised {error!r}"


def close(env: Any) -> None:
    with contextlib.suppress(SystemExit):  # It would hide the result, or an error that is being raised.
        getattr(env, "close", lambda: None)()
