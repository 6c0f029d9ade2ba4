"""What the rewards of training say about the task, as sums that any number of rounds can share."""

import math
from collections.abc import Mapping

import numpy as np

from bellmax.storage.folder import Row

RAW = ("reward", "age", "cut")
"""Samples that go into these sums, and are no metrics by themselves."""
HIDDEN = ("_square", "_log_size", "_square_of_return", "_square_of_untrained_return")


def sums(samples: Mapping[str, np.ndarray], gamma: float) -> dict[str, tuple[float, float]]:
    """Totals with their counts.

    `age` is each step's number in its episode, from 1 on. `cut` has the return and length at each time limit.
    """
    if not len(reward := samples.get("reward", np.zeros(0))):
        return {}
    size, square = np.abs(reward), reward * reward
    paid, squares = size[size > 0], square.sum()
    found = {
        "reward": (reward.sum(), len(size)),
        "reward_size": (size.sum(), len(size)),
        "_square": (squares, len(size)),
        "_log_size": (np.log(paid).sum(), len(paid)),
    }
    if "age" in samples:
        found["reward_age"] = (square.dot(samples["age"]), squares)
        found["_square_of_return"] = (samples["return"].dot(samples["return"]), len(samples["return"]))
        found["earned_value"] = (_returns_to_go(samples, gamma), len(size))
    return {name: (float(total), float(count)) for name, (total, count) in found.items()}


def _returns_to_go(samples: Mapping[str, np.ndarray], gamma: float) -> float:
    """Summed over states. Each reward counts for all earlier states of its episode.

    Values look past a time limit, so such an episode is taken to go on at its mean reward.
    """
    if gamma == 1:
        return float(samples["reward"].dot(samples["age"]))
    total = samples["reward"].dot(1 - gamma ** samples["age"])
    if len(samples["cut"]):
        returns, lengths = samples["cut"].T
        total += (returns / lengths / (1 - gamma) * gamma * (1 - gamma**lengths)).sum()
    return float(total / (1 - gamma))


def extremes(samples: Mapping[str, np.ndarray]) -> Row:
    """Each is the largest so far of its name, once the sign of a minimum is turned."""
    found = {f"max_{of}": float(samples[of].max()) for of in ("return", "reward") if len(samples.get(of, ()))}
    return found | {"min_reward": -float(samples["reward"].min())} if "max_reward" in found else found


def finished(means: Row, largest: Row) -> Row:
    """The metrics of one row, from the means of `sums` among others."""
    row = {name: value for name, value in means.items() if name not in HIDDEN}
    row |= {name: -value if name == "min_reward" else value for name, value in largest.items()}
    for name in ("return", "untrained_return"):
        if f"_square_of_{name}" in means:
            row[f"{name}_deviation"] = math.sqrt(max(means[f"_square_of_{name}"] - means[name] ** 2, 0))
    if "_log_size" in means:
        row["typical_reward"] = math.exp(means["_log_size"])
    if "_square" in means:
        row["reward_deviation"] = math.sqrt(max(means["_square"] - means["reward"] ** 2, 0))
    return row
