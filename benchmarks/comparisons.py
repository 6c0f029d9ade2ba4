"""Measures how often the interval of a paired difference holds the truth, and writes that into the manual."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from tables import write_row

import bellmax as bx

PAGE = Path(__file__).parents[1] / "docs/baselines.md"
EPISODES = (5, 10, 20, 50, 200)
Draw = Callable[[np.random.Generator, int], np.ndarray]
SCORES: dict[str, tuple[Draw, float]] = {
    "normal": (lambda rng, count: rng.normal(1, 1, count), 1),
    "skewed (exponential)": (lambda rng, count: rng.exponential(1, count), 1),
    "heavy-tailed (lognormal)": (lambda rng, count: rng.lognormal(0, 1, count), np.exp(0.5)),
    "wins, draws and losses": (lambda rng, count: rng.choice([-1.0, 0, 1], count, p=[0.05, 0.8, 0.15]), 0.1),
    "a crash in one episode of ten": (lambda rng, count: rng.normal(0, 1, count) - 50 * (rng.random(count) < 0.1), -5),
}
"""Ways in which two policies may differ from episode to episode, each with the true mean of the difference."""


def coverage(name: str, episodes: int, repeats: int) -> float:
    (draw, truth), rng, held = SCORES[name], np.random.default_rng(0), 0
    for _ in range(repeats):
        luck = rng.integers(1000, size=episodes).astype(float)
        returns = {"a": luck + draw(rng, episodes), "b": luck}
        result = bx.Comparison({name: bx.Evaluation(each, np.ones(episodes)) for name, each in returns.items()})
        _, low, high = result.difference("a", "b")
        held += low <= truth <= high
    return held / repeats


if __name__ == "__main__":
    for kind in SCORES:
        write_row(PAGE, "coverage", kind, [f"{coverage(kind, count, 4_000):.0%}" for count in EPISODES])
