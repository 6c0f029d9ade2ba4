"""Draws the README's pictures from the manual's tables."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
BACKING = {"facecolor": "white", "edgecolor": "none", "pad": 1}
TITLES = {
    "ppo-cartpole": "PPO, CartPole",
    "ppo-cheetah": "PPO, HalfCheetah",
    "ppo-lstm": "PPO with an LSTM",
    "ppo-compiled": "PPO, CartPole in JAX",
    "dqn-cartpole": "DQN, updating each step",
    "dqn-bursts": "DQN, updating in bursts",
    "sac-cheetah": "SAC, HalfCheetah",
    "ppo-pixels": "PPO, Pong's pixels",
    "dqn-pixels": "DQN, Pong's pixels",
    "envs-cartpole": "16 CartPoles",
    "envs-cheetah": "16 HalfCheetahs",
    "replay": "Prioritized replay",
    "solve-cartpole": "Solving CartPole, stock PPO",
    "solve-pendulum": "Solving Pendulum, stock SAC",
}
SIMULATORS = {
    "ppo-heating": "Heating a house\n(PPO)",
    "dqn-servers": "Renting servers\n(DQN)",
    "ppo-tickets": "Pricing tickets\n(PPO)",
}
PLAYERS = {"Bellmax": "C0", "Stable-Baselines3": "C1", "with VecNormalize": "C1", "A sensible rule": "grey"}


def rows(table: str, page: str = "performance.md") -> dict[str, list[str]]:
    body = (DOCS / page).read_text().partition(f"<!-- {table} -->\n\n")[2].partition("\n\n")[0]
    cells = (line.strip("| ").split(" | ") for line in body.splitlines()[2:])
    return {name: rest for name, *rest in cells}


def peers(cell: str) -> dict[str, float]:
    pairs = (part.rsplit(" ", 1) for part in cell.split("; ") if not part.startswith("Bellmax"))
    return {name: float(figure.replace(",", "")) for name, figure in pairs}


def ratios() -> dict[str, float]:
    """By workload and its fastest other library."""
    found = {"Starting, without a cache (SB3)": 1 / float(rows("first-update")["A fresh process"][1])}
    for workload, (_, ratio, others) in rows("rates").items():
        rates = peers(others)
        found[f"{TITLES[workload]} ({max(rates, key=rates.get)})"] = float(ratio.strip("*"))
    for workload, (_, _, stock, others, _) in rows("solving").items():
        seconds = peers(others)
        found[f"{TITLES[workload]} ({min(seconds, key=seconds.get)})"] = min(seconds.values()) / float(stock)
    return dict(sorted(found.items(), key=lambda item: item[1]))


def draw_speed() -> None:
    figure, bars = Figure((7, 5.2), layout="constrained"), ratios()
    panel = figure.subplots()
    colours = ["C0" if ratio >= 1 else "C3" for ratio in bars.values()]
    panel.bar_label(panel.barh(list(bars), list(bars.values()), color=colours), fmt="%.2fx", padding=3, bbox=BACKING)
    panel.axvline(1, color="black", linewidth=1, linestyle="--", zorder=1, label="as fast as the other")
    panel.set(xticks=[1, 5, 10, 15], xmargin=0.12, xlabel="times as fast")
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(loc="lower right", frameon=False)
    figure.suptitle("Bellmax against the fastest other library (in brackets), on two cores")
    figure.savefig(DOCS / "speed.png", dpi=130)


def draw_units() -> None:
    figure, table = Figure((8, 2.9), layout="constrained"), rows("odd-units", "results.md")
    for panel, (name, title) in zip(figure.subplots(1, 3, sharey=True), SIMULATORS.items(), strict=True):
        _, ours, _, *others = table[name]
        for place, (cell, colour) in enumerate(zip([ours, *others], PLAYERS.values(), strict=True)):
            mean, *seeds = map(float, re.findall(r"-?[\d.]+", cell))
            panel.plot(seeds, [place] * len(seeds), "|", color=colour)
            panel.plot(mean, place, "o", color=colour, markersize=8)
            label = f"{mean / 1e6:.3g}M" if abs(mean) > 1e6 else f"{mean:g}"
            panel.annotate(label, (mean, place), (0, 7), textcoords="offset points", ha="center", fontsize=9)
        panel.set(title=title, xticks=[], xmargin=0.18, ylim=(3.5, -0.8), xlabel="more return \N{RIGHTWARDS ARROW}")
        panel.set_yticks(range(len(PLAYERS)), list(PLAYERS))
        panel.grid(axis="y", alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Simulators in their own units, each library from its defaults (ticks are seeds)")
    figure.savefig(DOCS / "units.png", dpi=130)


if __name__ == "__main__":
    draw_speed()
    draw_units()
