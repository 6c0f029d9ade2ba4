"""Predicts propensities and rewards from a log's context. No model predicts for a row that it was fitted to."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from bellmax.errors import import_extra
from bellmax.tables.units import parts_of

FOLDS = 3
MOST_FITTED = 100_000
MOST_CELLS = 4_000_000
"""The most rows, and cells, that each model is fitted to. More would only narrow the interval a little."""
CELLS_FOR_THREADS = 500_000
MOST_CATEGORIES = 254
"""The trees take no more labels, so the rarer ones count as one."""
LEAST_PROPENSITY = 0.002
"""The lower bound on an estimated propensity."""
Values = Float[np.ndarray, " N"]
Indices = Int[np.ndarray, " N"]


class Predictors:
    """Takes each array of the context, with whether it holds labels."""

    def __init__(self, context: Sequence[tuple[np.ndarray, bool]], arms: Indices, units: Indices) -> None:
        self._trees = import_extra("sklearn.ensemble", "tables")
        self._threads = import_extra("threadpoolctl", "tables")
        self._arms = arms
        columns = [(np.zeros(len(arms)), False)]
        columns += [(each, is_label) for array, is_label in context for each in array.reshape(len(arms), -1).T]
        ranked = [_by_frequency(each)[each - each.min()] if is_label else each for each, is_label in columns]
        self._features = np.stack(ranked, 1, dtype=np.float32)
        self._is_label = [is_label for _, is_label in columns]
        self._order = np.random.default_rng(0).permutation(len(arms))
        self._parts = parts_of(units, FOLDS, seed=0)

    def _folds(self) -> Iterator[tuple[Indices, Bool[np.ndarray, " N"]]]:
        most = min(MOST_FITTED, MOST_CELLS // self._features.shape[1])
        # On a small table, threads mostly wait for each other, and on a busy machine that takes several times as long.
        with self._threads.threadpool_limits(1 if self._features.size < CELLS_FOR_THREADS else None, "openmp"):
            for fold in range(FOLDS):
                yield self._order[self._parts[self._order] != fold][:most], self._parts == fold

    def propensities(self) -> Values:
        arms = self._arms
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

    def rewards(self, rewards: Values, rows: Indices, arms: Indices) -> tuple[Values, Float[np.ndarray, " M"]]:
        """Returns the predicted rewards of the logged actions, and of these actions in these rows."""
        count = len(rewards)
        rows, arms = np.concatenate([np.arange(count), rows]), np.concatenate([self._arms, arms])
        arms = _by_frequency(np.append(self._arms + 1, [0, arms.max() + 1]))[arms + 1]
        unit = rewards.std() or 1.0  # The trees' tolerances are absolute.
        found, base = np.zeros(len(rows)), np.zeros(len(rows))
        for fitted, held_out in self._folds():
            leaves = 8 if len(fitted) < 10_000 else 31
            model = self._trees.HistGradientBoostingRegressor(
                learning_rate=0.2,
                max_iter=5 * leaves,
                max_leaf_nodes=leaves,
                min_samples_leaf=5,  # Leaves are small, since an action that was seldom taken matters most.
                categorical_features=[*self._is_label, True],
                random_state=0,
            ).fit(np.column_stack([self._features[fitted], arms[fitted]]), rewards[fitted] / unit)
            base[held_out[rows]] = rewards[fitted].mean()
            pieces = len(rows) * self._features.shape[1] // MOST_CELLS + 1
            for asked in np.array_split(np.flatnonzero(held_out[rows]), pieces):
                found[asked] = unit * model.predict(np.column_stack([self._features[rows[asked]], arms[asked]]))
        # Trees fit noise too, above all for rare rewards, so they count only as far as they predict other rows.
        claimed = (found - base)[:count]
        trust = np.clip(claimed @ (rewards - base[:count]) / max(claimed @ claimed, 1e-300), 0, 1)
        found = base + trust * (found - base)
        return found[:count], found[count:]


def _by_frequency(labels: Indices) -> Indices:
    """Returns each label's place among the commonest, where labels are counted from the lowest."""
    places: np.ndarray = np.argsort(np.argsort(-np.bincount(labels - labels.min()), kind="stable"))
    return np.minimum(places, MOST_CATEGORIES)
