"""Simulated logs whose truth is known, for the tables of docs/logs.md."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import bellmax as bx

Rng = np.random.Generator
COLUMNS = {"action": "action", "reward": "reward", "propensity": "propensity"}


def customers(rng: Rng, rows: int) -> pd.DataFrame:
    numbers = pd.DataFrame(rng.normal(size=(rows, 3)), columns=["x", "y", "z"])
    return numbers.assign(region=rng.choice(["north", "south", "east", "west"], rows))


def appeal(table: pd.DataFrame, actions: int) -> np.ndarray:
    """Each action suits another direction of the customers' x and y."""
    angles = 2 * np.pi * np.arange(actions) / actions
    return np.tanh(table[["x", "y"]].to_numpy() @ [np.cos(angles), np.sin(angles)])


def uniform(means: np.ndarray) -> np.ndarray:
    return np.full(means.shape, 1 / means.shape[1])


def mostly(sign: int, least: float) -> Callable[[np.ndarray], np.ndarray]:
    """Favours the best action, or with a negative sign the worst, and gives each other one the `least` propensity."""
    return lambda means: least + (1 - least * means.shape[1]) * np.eye(means.shape[1])[(sign * means).argmax(1)]


def softmax(sharpness: float) -> Callable[[np.ndarray], np.ndarray]:
    return lambda means: (odds := np.exp(sharpness * means)) / odds.sum(1, keepdims=True)


def normal(rng: Rng, means: np.ndarray) -> np.ndarray:
    return means + rng.normal(size=len(means))


def clicks(rng: Rng, means: np.ndarray) -> np.ndarray:
    return 1.0 * (rng.random(len(means)) < means)


def lognormal(rng: Rng, means: np.ndarray) -> np.ndarray:
    return means * rng.lognormal(-(1.5**2) / 2, 1.5, len(means))


def baskets(rng: Rng, means: np.ndarray) -> np.ndarray:
    return lognormal(rng, 50 * clicks(rng, means / 50))


class Task(NamedTuple):
    rows: int
    actions: int
    reward: Callable[[Rng, np.ndarray], np.ndarray]
    mean: float = 1.0
    logging: Callable[[np.ndarray], np.ndarray] = uniform

    def means(self, table: pd.DataFrame) -> np.ndarray:
        return self.mean * (1 + appeal(table, self.actions) / 2)

    def table(self, seed: int) -> pd.DataFrame:
        rng = np.random.default_rng(seed)
        table = customers(rng, self.rows)
        means = self.means(table)
        propensities = self.logging(means / self.mean)
        taken = np.arange(self.rows), (rng.random((self.rows, 1)) > propensities.cumsum(1)).sum(1)
        return table.assign(action=taken[1], reward=self.reward(rng, means[taken]), propensity=propensities[taken])

    def worth(self, policy: Any) -> float:
        table = customers(np.random.default_rng(2**31), 100_000)
        return float(self.means(table)[np.arange(len(table)), policy.act_batch(table)[0]].mean())


def learned(table: pd.DataFrame, **options: Any) -> Any:
    return bx.train(bx.LinUCB(), dataset=bx.Log(table, **COLUMNS | {"folds": 0} | options), progress=False)


INTERVALS = {
    "Normal, 2 actions, 200 rows": Task(200, 2, normal),
    "Normal, 3 actions, 2,000 rows": Task(2_000, 3, normal),
    "Normal, 30 actions, 2,000 rows": Task(2_000, 30, normal),
    "Normal, propensities from a softmax, 2,000 rows": Task(2_000, 5, normal, logging=softmax(-3)),
    "Normal, propensity 0.01, 2,000 rows": Task(2_000, 3, normal, logging=mostly(-1, 0.01)),
    "Normal, propensity 0.001, 2,000 rows": Task(2_000, 3, normal, logging=mostly(-1, 0.001)),
    "Normal, a log that mostly agrees, 2,000 rows": Task(2_000, 3, normal, logging=mostly(1, 0.01)),
    "Clicks at 0.2%, 2 actions, 2,000 rows": Task(2_000, 2, clicks, 0.002),
    "Clicks at 0.5%, 30 actions, 10,000 rows": Task(10_000, 30, clicks, 0.005),
    "Clicks at 5%, propensity 0.01, 5,000 rows": Task(5_000, 3, clicks, 0.05, mostly(-1, 0.01)),
    "Lognormal, 2 actions, 500 rows": Task(500, 2, lognormal),
    "1% buy a lognormal basket, 2 actions, 2,000 rows": Task(2_000, 2, baskets, 0.5),
    "1% buy a lognormal basket, 5 actions, 10,000 rows": Task(10_000, 5, baskets, 0.5),
}


class Seasons(NamedTuple):
    """The last action sells 3 points better all year. The log has no date, and gave it most of the weak months."""

    rows: int
    shares: tuple[float, ...]
    """The last action's propensity in each month. Sales fall from 20% in the first month to 5% in the last."""

    def table(self, seed: int) -> pd.DataFrame:
        rng = np.random.default_rng(seed)
        month = np.arange(self.rows) * len(self.shares) // self.rows
        share = np.take(self.shares, month)
        is_new = rng.random(self.rows) < share
        sales = clicks(rng, np.linspace(0.2, 0.05, len(self.shares))[month] + 0.03 * is_new)
        outcomes = {"action": 1 * is_new, "reward": sales, "propensity": np.where(is_new, share, 1 - share)}
        return customers(rng, self.rows)[["x"]].assign(**outcomes)

    def means(self, table: pd.DataFrame) -> np.ndarray:
        return np.tile([0.125, 0.155], (len(table), 1))


WEIGHTING: dict[str, Task | Seasons] = {
    "Needed: a split of 10% became 90% as sales fell, 20,000 rows": Seasons(20_000, (0.1, 0.9)),
    "Needed: a bandit settled on its action as sales fell, 20,000 rows": Seasons(20_000, (0.5, 0.7, 0.9, 0.95, 0.98)),
    "Needless: propensities from a softmax, 2,000 rows": Task(2_000, 5, normal, logging=softmax(3)),
    "Needless: other actions had 0.02 each, 5,000 rows": Task(5_000, 3, normal, logging=mostly(1, 0.02)),
    "Needless: clicks at 5%, from a softmax, 20,000 rows": Task(20_000, 5, clicks, 0.05, softmax(3)),
}


def regret(task: Task | Seasons, policy: Any) -> float:
    """Returns the share that the policy misses of the best policy's lead over random choice."""
    table = customers(np.random.default_rng(2**31), 20_000)
    means = task.means(table)
    earned = means[np.arange(len(table)), policy.act_batch(table)[0]].mean()
    return float((means.max(1).mean() - earned) / (means.max(1).mean() - means.mean()))


def regret_in_service(agent: Any, task: Task, seed: int, propensity: str | None, days: int = 40) -> float:
    """Returns that share for all the decisions of a bandit that learns from its own log each day."""
    rng = np.random.default_rng(seed)
    learner, missed = bx.Learner(agent, bx.Log(task.table(0), **COLUMNS).spec, seed=seed), []
    for day in range(days):
        table, policy = customers(rng, task.rows), learner.collect_policy
        means, (actions, _) = task.means(table), policy.act_batch(table, seed=day)
        chances = [
            policy.probabilities(row)[action] for row, action in zip(table.to_dict("records"), actions, strict=True)
        ]
        earned = means[np.arange(task.rows), actions]
        table = table.assign(action=actions, reward=task.reward(rng, earned), propensity=np.clip(chances, 1e-6, 1))
        learner.learn(bx.Log(table, **COLUMNS | {"propensity": propensity}))
        missed.append((means.max(1).mean() - earned.mean()) / (means.max(1).mean() - means.mean()))
    return float(np.mean(missed))
