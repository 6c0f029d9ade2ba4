"""Standard output for a result that another program will read."""

import atexit
import contextlib
import os
import sys
from collections.abc import Iterator

OUTPUT, ERROR = 1, 2


@contextlib.contextmanager
def output_reserved() -> Iterator[None]:
    """What Python, C or a new process prints inside this goes to standard error, as does all that comes at exit."""
    original = os.dup(OUTPUT)
    _divert()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, OUTPUT)
        os.close(original)
        atexit.register(_divert)  # The last to register runs first, and C empties its buffers later still.


def _divert() -> None:
    sys.stdout.flush()
    os.dup2(ERROR, OUTPUT)
