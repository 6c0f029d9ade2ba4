"""Tests of how a column relates to the actions and rewards: whether it gives them away, and whether it holds codes."""

from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

ENOUGH_ROWS = 30
MOST_ROWS = 200_000
BINS = 32
NEARLY_ALL, ALL = 0.99, 0.9999
"""The shares of a variance that count as giving it away: unless the action explains the rest, and in any case."""
SIGNIFICANT = 1e-3
IMBALANCE = 4.5
"""The standard errors by which a column must differ between actions, which no column does by chance."""
Values = Float[np.ndarray, " N"]
Groups = Int[np.ndarray, " N"]


class Outcomes:
    """The actions, rewards and propensities of a log, against which its other columns are tested."""

    def __init__(self, arms: Groups, rewards: Values, propensities: Values | None, units: Groups) -> None:
        firsts = np.unique(units, return_index=True)[1]  # The tests need independent rows.
        self._rows = np.random.default_rng(0).permutation(firsts)[:MOST_ROWS]
        self._arms = np.unique(arms[self._rows], return_inverse=True)[1]
        self._every_arm = arms
        self._rewards = rewards[self._rows]
        self._propensities = None if propensities is None else propensities[self._rows]

    @cached_property
    def _ranks(self) -> Values:
        return _ranks(self._rewards)

    def are_codes(self, numbers: Values) -> bool:
        """Whether the rewards depend on each value of the numbers in a way that no line for each action follows."""
        ranks = _ranks(numbers[self._rows])
        x, y = (each - _means(each, self._arms) for each in (ranks, self._ranks))
        slopes = np.bincount(self._arms, x * y) / np.maximum(np.bincount(self._arms, x * x), 1e-300)
        cells = np.unique(ranks, return_inverse=True)[1] * len(slopes) + self._arms
        return _explained(y - slopes[self._arms] * x, cells)[1] < SIGNIFICANT

    def leak(self, values: Values, are_labels: bool) -> str | None:
        """Says how a column betrays that it was filled in after the decision, if it does. A gap is NaN."""
        if (
            self._propensities is not None
            and self._propensities.mean() < 0.95
            and self._shows_action(values, are_labels)
        ):
            return "gives away the action"
        values = values[self._rows]
        ranks = _ranks(values)
        if len(values) < ENOUGH_ROWS or not ranks.any():
            return None
        groups = _groups(values, are_labels)
        if self._shows_reward(values, groups, are_labels):
            return "gives away the reward"
        if self._is_unbalanced(1.0 * (groups == np.bincount(groups).argmax()) if are_labels else ranks):
            return "depends on the action more than the propensities allow, if they are right"
        return None

    def decides_action(self, values: Values, are_labels: bool) -> bool:
        """Whether a log without propensities has the same action wherever the column has the same value."""
        return self._propensities is None and self._shows_action(values, are_labels)

    def _shows_reward(self, values: Values, groups: Groups, are_labels: bool) -> bool:
        usual, count = max(zip(*np.unique(self._rewards, return_counts=True), strict=True), key=lambda pair: pair[1])
        is_paid = self._rewards != usual
        if count > len(values) / 5 and is_paid.sum() >= 5:
            if _explained(1.0 * is_paid, groups)[0] > NEARLY_ALL:
                return True
            # Each purchase follows a visit, so a flag for visits is set wherever there is a reward.
            is_flag = len(sizes := np.unique(groups, return_counts=True)[1]) == 2
            if is_flag and is_paid.sum() >= 30 and not is_paid[groups == np.bincount(groups).argmax()].any():
                return bool(sizes.max() > 2 * sizes.min())
        if are_labels:
            return _explained(self._ranks, groups)[0] > ALL
        shares, p_values = [0.0], [1.0]
        for x, y in ((_ranks(values), self._ranks), (np.nan_to_num(values), self._rewards)):
            if x.std() and y.std():
                x, y = (x - x.mean()) / x.std(), (y - y.mean()) / y.std()
                rest = x - y * (x @ y) / len(y)
                shares.append(1 - rest.var())
                if shares[-1] > NEARLY_ALL:
                    p_values += [_explained(each, self._arms)[1] for each in (rest, rest * y)]
        # A column that was known beforehand may predict the reward well too, but the action then explains the rest.
        return bool(max(shares) > ALL or (max(shares) > NEARLY_ALL and min(p_values) > SIGNIFICANT))

    def _shows_action(self, values: Values, are_labels: bool) -> bool:
        rows = slice(None, None, len(values) // MOST_ROWS + 1)
        arms, groups = self._every_arm[rows], _groups(values[rows], are_labels)
        counts = np.bincount(arms)
        common = [arm for arm in np.argsort(-counts)[:8] if 15 <= counts[arm] <= len(arms) - 15]
        return any(_explained(1.0 * (arms == arm), groups)[0] > NEARLY_ALL for arm in common)

    def _is_unbalanced(self, values: Values) -> bool:
        """Weighted by inverse propensities, each action's rows must look like all rows in what was known before."""
        if self._propensities is None:
            return False
        weights, values = 1 / self._propensities, values - values.mean()
        totals, squares = (np.bincount(self._arms, weights**power) for power in (1, 2))
        sums = np.bincount(self._arms, weights * values)
        variances = np.maximum(np.bincount(self._arms, (weights * values) ** 2), squares * values.var())
        # An action that some rows could not get differs from all rows too. Its weights then add up to less, which
        # bounds the difference, and the other actions do not differ.
        lacking, error = len(values) - totals, 3 * np.sqrt(np.maximum(squares - len(values), 1))
        if (np.abs(sums) - (np.abs(lacking) + error) * np.abs(values).max() > IMBALANCE * np.sqrt(variances)).any():
            return True
        sums, variances = sums[np.abs(lacking) < error], variances[np.abs(lacking) < error]
        if len(sums) < 2:
            return False
        own, others = sums / np.sqrt(variances), (sums.sum() - sums) / np.sqrt(variances.sum() - variances)
        return bool(((np.abs(own) > IMBALANCE) & (others * np.sign(own) < 1 - IMBALANCE)).any())


def _ranks(values: Values) -> Values:
    """Returns ranks from -1/2 to 1/2. Equal values share theirs, and gaps come last."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: np.ndarray = (counts.cumsum() - counts / 2)[places] / len(values) - 0.5
    return ranks


def _groups(values: Values, are_labels: bool) -> Groups:
    """Groups the rows by their value, or by its rank where there are many different numbers."""
    distinct, groups = np.unique(values, return_inverse=True)
    return groups if are_labels or len(distinct) <= 4 * BINS else ((_ranks(values) + 0.5) * BINS).astype(int)


def _means(values: Values, groups: Groups) -> Values:
    means: np.ndarray = (np.bincount(groups, values) / np.maximum(np.bincount(groups), 1))[groups]
    return means


def _explained(values: Values, groups: Groups) -> tuple[float, float]:
    """An analysis of variance. Returns the adjusted share that the groups explain, and the p-value of none."""
    from scipy.special import fdtrc  # slow to import

    sizes, groups = np.unique(groups, return_inverse=True)
    between, within = len(sizes) - 1, len(values) - len(sizes)
    if not between or within < len(values) / 2 or not values.var():
        return 0.0, 1.0
    means = _means(values, groups)
    noise = max((values - means).var() / within, 1e-300)
    share = 1 - noise * (len(values) - 1) / values.var()
    return float(share), float(fdtrc(between, within, means.var() / between / noise))
