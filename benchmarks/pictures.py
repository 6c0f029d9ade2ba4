"""Draws the README's speed comparison from the tables of docs/performance.md."""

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


def rows(table: str) -> dict[str, list[str]]:
    body = (DOCS / "performance.md").read_text().partition(f"<!-- {table} -->\n\n")[2].partition("\n\n")[0]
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


if __name__ == "__main__":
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
