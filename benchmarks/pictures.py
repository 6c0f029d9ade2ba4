"""Draws the README's speed comparison from the table of docs/performance.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"


def ratios() -> dict[str, float]:
    """By workload and its fastest other library."""
    table = (DOCS / "performance.md").read_text().partition("<!-- rates -->\n\n")[2].partition("\n\n")[0]
    found = {}
    for workload, ratio, others in re.findall(r"\| (\S+) \|.*\*\*(.*)\*\* \| (.*) \|", table):
        rates = dict(part.rsplit(" ", 1) for part in others.split("; ") if not part.startswith("Bellmax"))
        found[f"{workload}, against {max(rates, key=lambda name: float(rates[name].replace(',', '')))}"] = float(ratio)
    return dict(sorted(found.items(), key=lambda item: item[1]))


if __name__ == "__main__":
    figure, bars = Figure((6.5, 4), layout="constrained"), ratios()
    panel = figure.subplots()
    panel.bar_label(panel.barh(list(bars), list(bars.values())), fmt="%.1fx", padding=3)
    panel.axvline(1, color="white", linewidth=1)
    panel.set(xticks=[], xmargin=0.12)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Speed over the fastest other library, on two cores")
    figure.savefig(DOCS / "speed.png", dpi=130)
