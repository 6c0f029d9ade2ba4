"""What all of Bellmax's pictures have in common."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bellmax.errors import import_extra
from bellmax.storage import files

AS_TYPED = {"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}


@contextlib.contextmanager
def drawing(path: Path, inches: tuple[float, float], extra: str) -> Iterator[Any]:
    """A Matplotlib figure, which is then written whole or not at all."""
    with import_extra("matplotlib", extra).rc_context(AS_TYPED):
        figure = import_extra("matplotlib.figure", extra).Figure(inches, layout="constrained")
        yield figure
        with files.replacing(path) as partial:
            figure.savefig(partial, dpi=130)


def tidy(panel: Any) -> None:
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(alpha=0.25)
