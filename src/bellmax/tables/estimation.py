"""Doubly robust estimates (Dudik et al. 2011) of what a policy would have earned on a log, with cross-fitted models."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bellmax.data.experience import map_arrays
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError, import_extra, warn
from bellmax.maths.intervals import interval
from bellmax.policies import questions
from bellmax.policies.engine import PolicyEngine
from bellmax.policies.policy import Policy, engine_of
from bellmax.tables.decisions import MAX_LABELS, Decisions
from bellmax.tables.log import Log, LogData, decisions_of

FOLDS = 3
FEWEST_ROWS = 30
MOST_FITTED = 100_000
"""The most rows that each model is fitted to. More would only narrow the interval a little."""
CHUNK = 2**14
"""The number of action probabilities that one compiled call computes."""
LEAST_PROPENSITY = 0.002
"""The lower bound on an estimated propensity."""
FEW_ROWS = 50
UNCOVERED_SHARE = 0.05


class Estimate(NamedTuple):
    """What a policy would have earned on a log, as a mean reward per row."""

    value: float
    low: float
    """From `low` to `high` is a 95% interval."""
    high: float
    logged: float
    """What the log's own decisions earned."""
    effective_rows: float
    """How many rows of the policy's own decisions the log is worth."""


class ActionProbabilities(NamedTuple):
    """A sparse table of the policy's probabilities, with an entry for each action that it might take in each row."""

    row: Int[np.ndarray, " M"]
    arm: Int[np.ndarray, " M"]
    probability: Float[np.ndarray, " M"]

    def expected(self, values: Float[np.ndarray, " M"], rows: int) -> Float[np.ndarray, " N"]:
        return np.bincount(self.row, self.probability * values, rows)


def estimate(policy: Policy, log: Log) -> Estimate:
    """Estimates what the policy would have earned in the log's rows. Use rows that it has not learned from.

    Args:
        policy: Any policy with one discrete action. A sampled or exploring one is weighted by its probabilities.
        log: The past decisions. Without a propensity column, the propensities are estimated from its context.
    """
    engine, decisions = engine_of(policy), decisions_of(log)
    rewards, rows = decisions.rewards, len(log)
    if rows < FEWEST_ROWS:
        raise BellmaxError(f"{decisions.name} has {rows} rows, and an estimate needs at least {FEWEST_ROWS}.")
    data = LogData(decisions, policy.spec)
    arms = data.arms
    observation, legal = data.observations_and_masks
    probabilities = _probabilities(engine, observation, legal, rows)
    context = _Context(decisions, policy.spec, observation)
    propensities = decisions.propensities
    if propensities is None:
        warn(
            f"{decisions.name} has no propensity column, so its actions' probabilities are estimated. The result "
            "holds only if its context has all that the decisions depended on."
        )
        propensities = context.propensities(arms)
    weights = probabilities.expected(probabilities.arm == arms[probabilities.row], rows) / propensities
    if decisions.propensities is None:  # True weights average at most 1, so an excess is the estimate's error.
        weights /= max(weights.mean(), 1)
    of_logged, of_policy = context.rewards(arms, rewards, probabilities)
    scores = probabilities.expected(of_policy, rows) + weights * (rewards - of_logged)
    effective_rows = weights.sum() ** 2 / max((weights**2).sum(), 1e-300)
    _warn_of_coverage(decisions.name, weights, effective_rows)
    low, high = interval(scores)
    return Estimate(*map(float, (scores.mean(), low, high, rewards.mean(), effective_rows)))


def _warn_of_coverage(name: str, weights: Float[np.ndarray, " N"], effective_rows: float) -> None:
    """Warns of poor coverage. Weights average 1, minus the share of the policy's decisions that the log never tries."""
    if effective_rows < FEW_ROWS:
        cause = f"it is worth {effective_rows:.0f} rows of its decisions"
    elif 1 - weights.mean() > max(UNCOVERED_SHARE, 4 * weights.std() / len(weights) ** 0.5):
        cause = f"about {1 - weights.mean():.0%} of its decisions were never tried in such rows"
    else:
        return
    warn(
        f"{name} hardly covers what this policy does: {cause}. The estimate rests on a model there, and its "
        "interval may be far too narrow. Log more of these actions."
    )


def _probabilities(engine: PolicyEngine, observation: Any, legal: np.ndarray | None, rows: int) -> ActionProbabilities:
    function = engine.function
    size = max(CHUNK // function.model.spec.layout.choices, 1)
    start_of_episodes = np.ones(size, bool), function.blank_state(size)
    found = []
    for start in range(0, rows, size):
        places = np.minimum(np.arange(start, start + size), rows - 1)
        seen, allowed = map_arrays(lambda column: column[places], (observation, legal))  # noqa: B023
        table = engine.program(questions.acting_probabilities)(engine.arrays, seen, allowed, *start_of_episodes)
        table = np.asarray(table)[: rows - start, 0]
        row, arm = np.nonzero(table > 1e-9)
        found.append((start + row, arm, table[row, arm]))
    return ActionProbabilities(*map(np.concatenate, zip(*found, strict=True)))


class _Context:
    """Predicts propensities and rewards from a log's context. No model predicts for a row that it was fitted to."""

    def __init__(self, decisions: Decisions, spec: EnvSpec, observation: Any) -> None:
        self._trees = import_extra("sklearn.ensemble", "tables")
        rows = len(decisions.rewards)
        parts = [(each.encoded(decisions.context[each.name]), each.labels is not None) for each in decisions.columns]
        if not spec.table:
            parts += [(array, False) for array in spec.observation.flatten(observation)]
        arrays = [array.reshape(rows, -1) for array, _ in parts]
        self._features = np.concatenate([np.zeros((rows, 1)), *arrays], axis=1, dtype=np.float32)
        self._is_label = [False, *(kind for array, (_, kind) in zip(arrays, parts, strict=True) for _ in array.T)]
        self._order = np.random.default_rng(0).permutation(rows)

    def _folds(self) -> Iterator[tuple[Int[np.ndarray, " fitted"], Bool[np.ndarray, " N"]]]:
        folds = np.argsort(self._order) % FOLDS
        for fold in range(FOLDS):
            yield self._order[folds[self._order] != fold][:MOST_FITTED], folds == fold

    def propensities(self, arms: Int[np.ndarray, " N"]) -> Float[np.ndarray, " N"]:
        found = np.zeros(len(arms))
        for fitted, held_out in self._folds():
            leaf = int(2 * len(fitted) ** 0.5)  # The reciprocal of a noisy share is too large on average.
            forest = self._trees.RandomForestClassifier(
                40, min_samples_leaf=leaf, max_features=0.7, max_samples=min(len(fitted), 20_000), random_state=0
            ).fit(self._features[fitted], arms[fitted])
            for rows in np.array_split(np.flatnonzero(held_out), len(arms) * len(forest.classes_) // 2**24 + 1):
                is_taken = forest.classes_ == arms[rows, None]
                found[rows] = (forest.predict_proba(self._features[rows]) * is_taken).sum(1)
        return np.maximum(found, LEAST_PROPENSITY)

    def rewards(
        self, arms: Int[np.ndarray, " N"], rewards: Float[np.ndarray, " N"], probabilities: ActionProbabilities
    ) -> tuple[Float[np.ndarray, " N"], Float[np.ndarray, " M"]]:
        """Returns the predicted rewards of the logged actions, and of the policy's."""
        asked_rows = np.concatenate([np.arange(len(arms)), probabilities.row])
        asked_arms = np.concatenate([arms, probabilities.arm])
        is_label = [*self._is_label, bool(asked_arms.max() < MAX_LABELS)]
        unit = rewards.std() or 1.0  # The trees' tolerances are absolute.
        found = np.zeros(len(asked_rows))
        for fitted, held_out in self._folds():
            leaves = 8 if len(fitted) < 10_000 else 31
            model = self._trees.HistGradientBoostingRegressor(
                learning_rate=0.2,
                max_iter=5 * leaves,
                max_leaf_nodes=leaves,
                min_samples_leaf=5,  # Leaves are small, since an action that was seldom taken matters most.
                categorical_features=is_label,
                random_state=0,
            ).fit(np.column_stack([self._features[fitted], arms[fitted] + 1]), rewards[fitted] / unit)
            for asked in np.array_split(np.flatnonzero(held_out[asked_rows]), len(asked_rows) // 2**18 + 1):
                features = np.column_stack([self._features[asked_rows[asked]], asked_arms[asked] + 1])
                found[asked] = model.predict(features)
        return unit * found[: len(arms)], unit * found[len(arms) :]
