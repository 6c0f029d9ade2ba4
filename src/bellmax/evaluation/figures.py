"""The setup that all of Bellmax's figures share."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bellmax.errors import import_extra
from bellmax.storage import files

LITERAL_TEXT = {"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}


@contextlib.contextmanager
def drawing(path: Path, inches: tuple[float, float], extra: str) -> Iterator[Any]:
    """Yields a Matplotlib figure, and then writes it to `path` atomically."""
    with import_extra("matplotlib", extra).rc_context(LITERAL_TEXT):
        figure = import_extra("matplotlib.figure", extra).Figure(inches, layout="constrained")
        yield figure
        with files.replacing(path) as partial:
            figure.savefig(partial, dpi=130)


def tidy(panel: Any) -> None:
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(alpha=0.25)


def add_legend(panel: Any, drawn: Sequence[Any], labels: Sequence[str], **options: Any) -> None:
    """Sets the labels afterwards, since Matplotlib leaves out those that begin with an underscore."""
    legend = panel.legend(drawn, ["label"] * len(drawn), frameon=False, **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
