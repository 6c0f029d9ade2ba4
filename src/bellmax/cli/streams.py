"""Reserves standard output for a result that another program will read."""

import atexit
import contextlib
import os
import sys
from collections.abc import Iterator

STDOUT, STDERR = 1, 2


@contextlib.contextmanager
def stdout_reserved() -> Iterator[None]:
    """Sends all that Python, C or a child process prints to standard error, both inside this block and at exit."""
    original = os.dup(STDOUT)
    _divert_stdout()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, STDOUT)
        os.close(original)
        atexit.register(_divert_stdout)  # The last to register runs first, and C empties its buffers later still.


def _divert_stdout() -> None:
    sys.stdout.flush()
    os.dup2(STDERR, STDOUT)
