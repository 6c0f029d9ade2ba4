"""The report's pictures. Each is small and stands alone, so that a page can arrange them for any width."""

import base64
import contextlib
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bellmax.errors import import_extra
from bellmax.evaluation.figures import LITERAL_TEXT, add_legend, tidy
from bellmax.evaluation.report.inputs import Response
from bellmax.maths.intervals import Interval

INCHES = (3.9, 2.6)
STYLE = LITERAL_TEXT | {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9, "axes.formatter.useoffset": False}
COLOURS = ("#1f66b3", "#d9730d")
"""The colours of the policy and of its rival."""
LONGEST_LABEL, MOST_LINES = 24, 4
FRAMES = 5


@dataclass
class Picture:
    caption: str
    address: str = ""
    """The picture itself, as a data URL."""


@contextlib.contextmanager
def _drawn(caption: str, inches: tuple[float, float] = INCHES) -> Iterator[tuple[Picture, Any]]:
    picture, stream = Picture(caption), io.BytesIO()
    with import_extra("matplotlib", "plot").rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text, with its own fonts.
        figure = import_extra("matplotlib.figure", "plot").Figure(inches, layout="constrained")
        tidy(panel := figure.add_subplot())
        yield picture, panel
        figure.savefig(stream, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    picture.address = f"data:image/svg+xml;base64,{base64.b64encode(stream.getvalue()).decode()}"


def _short(label: str) -> str:
    label = "".join(each if each.isprintable() else " " for each in label)
    return label if len(label) <= LONGEST_LABEL else f"{label[: LONGEST_LABEL - 1]}…"


def curve(
    caption: str, steps: np.ndarray, values: np.ndarray, baseline: float | None, limit: float | None = None
) -> Picture:
    with _drawn(caption) as (picture, panel):
        drawn = {"policy": panel.plot(steps, values, color=COLOURS[0], marker="o" if len(steps) < 5 else None)[0]}
        if baseline is not None:
            drawn["baseline"] = panel.axhline(baseline, color=COLOURS[1], linestyle="--")
        if limit is not None:
            drawn["limit"] = panel.axhline(limit, color="0.2", linestyle=":")
        if len(drawn) > 1:
            add_legend(panel, list(drawn.values()), list(drawn))
        panel.xaxis.set_major_formatter(import_extra("matplotlib.ticker", "plot").EngFormatter(sep=""))
        panel.set(xlabel="steps")
    return picture


def pairs(caption: str, returns: Mapping[str, np.ndarray]) -> Picture:
    """Draws the first one's return in each episode against the second's."""
    (one, own), (other, theirs) = returns.items()
    with _drawn(caption) as (picture, panel):
        panel.scatter(theirs, own, s=16, color=COLOURS[0], alpha=0.6)
        ends = [min(own.min(), theirs.min()), max(own.max(), theirs.max())]
        panel.plot(ends, ends, color="0.5", linewidth=1)
        panel.set(xlabel=other, ylabel=one)
    return picture


def leads(caption: str, by_label: Mapping[str, Interval]) -> Picture:
    labels = ["\n".join(map(_short, label.split(", ")[:MOST_LINES])) for label in by_label]
    lines = max(label.count("\n") for label in labels) + 1
    with _drawn(caption, (INCHES[0], 0.6 + (0.12 + 0.16 * lines) * len(labels))) as (picture, panel):
        for place, (value, low, high) in enumerate(by_label.values()):
            colour = COLOURS[0] if low > 0 else COLOURS[1] if high < 0 else "0.45"
            panel.plot([low, high], [place, place], color=colour)
            panel.plot(value, place, "o", color=colour)
        panel.axvline(0, color="0.3", linewidth=1)
        panel.set_yticks(range(len(by_label)), labels)
        panel.set(ylim=(len(by_label) - 0.5, -0.5))
    return picture


def over_time(caption: str, series: Mapping[str, np.ndarray]) -> Picture:
    with _drawn(caption, (INCHES[0], 1.9)) as (picture, panel):
        lines = []
        for values, colour, width in zip(series.values(), COLOURS, (2.2, 1), strict=False):  # Equal lines both show.
            style = "default" if values.dtype.kind == "f" else "steps-post"
            width *= 1 if len(values) < 150 else 0.5
            lines += panel.plot(values, color=colour, drawstyle=style, linewidth=width, marker="." * (len(values) < 30))
        add_legend(panel, lines, list(series), loc="lower right", bbox_to_anchor=(1, 0.98), ncols=2, borderpad=0)
        panel.locator_params(axis="x", integer=True)
        panel.set(xlabel="step")
    return picture


def film_strip(caption: str, images: np.ndarray) -> Picture:
    """Draws a few of `[N, height, width, channels]` images. Unless they have three channels, those are averaged."""
    places = np.unique(np.linspace(0, len(images) - 1, FRAMES).astype(int))
    shown = images[places].astype(float)
    shown = (shown - shown.min()) / (np.ptp(shown) or 1)
    with _drawn(caption, (INCHES[0], 1.1)) as (picture, panel):
        panel.set_visible(False)
        for cell, place, image in zip(
            panel.figure.subplots(1, FRAMES), [*places, *[None] * FRAMES], [*shown, *[None] * FRAMES], strict=False
        ):
            cell.axis("off")
            if image is not None:
                cell.imshow(image if image.shape[-1] == 3 else image.mean(-1), cmap="gray", vmin=0, vmax=1)
                cell.set_title(f"step {place}", fontsize=8)
    return picture


def continuous_response(caption: str, response: Response, actions: np.ndarray) -> Picture:
    """Draws the mean of `[values, states]` actions, and the range that holds four states in five."""
    low, high = np.quantile(actions, [0.1, 0.9], axis=1)
    with _drawn(caption) as (picture, panel):
        places = _along_x(panel, response)
        if response.labels or len(places) == 1:
            panel.vlines(places, low, high, color=COLOURS[0], alpha=0.3, linewidth=8)
            panel.plot(places, actions.mean(1), "o", color=COLOURS[0])
        else:
            panel.fill_between(places, low, high, color=COLOURS[0], alpha=0.2, linewidth=0)
            panel.plot(places, actions.mean(1), color=COLOURS[0])
    return picture


def discrete_response(caption: str, response: Response, chosen: np.ndarray, names: Sequence[str]) -> Picture:
    """Draws the share of the states in which each option is chosen, given `[values, states]` options."""
    options, palette = np.unique(chosen), import_extra("matplotlib", "plot").colormaps["viridis"]
    with _drawn(caption) as (picture, panel):
        places, bottom, bars = _along_x(panel, response), np.zeros(len(chosen)), []
        width = 0.8 if response.labels or len(places) == 1 else np.diff(places).min()
        for option in options:
            share = (chosen == option).mean(1)
            bars.append(panel.bar(places, share, width, bottom, color=palette(option / max(len(names) - 1, 1))))
            bottom = bottom + share
        labels = [_short(names[option]) for option in options]
        add_legend(panel, bars[::-1], labels[::-1], loc="upper left", bbox_to_anchor=(1, 1), handlelength=1)
        panel.yaxis.set_major_formatter("{x:.0%}")
        panel.grid(False)
    return picture


def _along_x(panel: Any, response: Response) -> np.ndarray:
    if not response.labels:
        panel.locator_params(axis="x", nbins=5)
        return response.values.astype(float)
    slant = {"rotation": 35, "ha": "right"} if sum(map(len, response.labels)) > 24 else {}
    panel.set_xticks(range(len(response.labels)), list(map(_short, response.labels)), **slant)
    return np.arange(len(response.labels))
