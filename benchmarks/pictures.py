"""Draws the README's speed comparison from the table of docs/performance.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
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
}


def ratios() -> dict[str, float]:
    """By workload and its fastest other library."""
    table = (DOCS / "performance.md").read_text().partition("<!-- rates -->\n\n")[2].partition("\n\n")[0]
    found = {}
    for workload, ratio, others in re.findall(r"\| (\S+) \|.*\*\*(.*)\*\* \| (.*) \|", table):
        rates = dict(part.rsplit(" ", 1) for part in others.split("; ") if not part.startswith("Bellmax"))
        fastest = max(rates, key=lambda name: float(rates[name].replace(",", "")))
        found[f"{TITLES[workload]} ({fastest})"] = float(ratio)
    return dict(sorted(found.items(), key=lambda item: item[1]))


if __name__ == "__main__":
    figure, bars = Figure((7, 4.5), layout="constrained"), ratios()
    panel = figure.subplots()
    panel.bar_label(panel.barh(list(bars), list(bars.values())), fmt="%.1fx", padding=3)
    panel.axvline(1, color="black", linewidth=1, linestyle="--", label="as fast as the other")
    panel.set(xticks=[1, 5, 10, 15], xmargin=0.12, xlabel="times as fast")
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(loc="lower right", frameon=False)
    figure.suptitle("Bellmax against the fastest other library (in brackets), on two cores")
    figure.savefig(DOCS / "speed.png", dpi=130)
