"""Finds out whether rows share one decision, as the visits of a customer who keeps an offer do, or copies of a row."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Int

from bellmax.tables.overlap import MIXER

FEWEST_UNITS = 30
Groups = Int[np.ndarray, " N"]


def units_of(columns: Iterable[Groups], arms: Groups, rewards: np.ndarray, same_action: float) -> Groups:
    """Numbers the units that were each given one action. In most logs each row is one.

    A column marks the units if rows that agree in it almost always agree in the action too, where separate decisions
    would do so only with the probability `same_action`. So do whole rows, if rewards are too varied to agree by chance.
    """
    units, most_pairs = np.arange(len(arms)), 0
    together = np.unique(rewards, return_inverse=True)[1].astype(np.uint64)
    are_varied = together.max() > len(rewards) / 20

    def consider(groups: Groups) -> None:
        nonlocal units, most_pairs
        pairs = _pairs(groups)
        expected = pairs * (1 - same_action)
        can_tell = pairs > most_pairs and expected >= 20 and groups.max() >= max(FEWEST_UNITS, 5 * (arms.max() + 1))
        if can_tell and pairs - _pairs(groups * (arms.max() + 1) + arms) < expected / 20:
            units, most_pairs = groups, pairs

    for groups in columns:
        consider(groups)
        together = together * MIXER + groups.astype(np.uint64)
    if are_varied:
        consider(np.unique(together, return_inverse=True)[1])
    return units


def parts_of(units: Groups, count: int, seed: int) -> Groups:
    """Deals the rows into `count` parts at random, with each unit's rows in one part."""
    parts: np.ndarray = (np.random.default_rng(seed).permutation(units.max() + 1) % count)[units]
    return parts


def _pairs(groups: Groups) -> int:
    sizes = np.unique(groups, return_counts=True)[1]
    return int(sizes @ (sizes - 1)) // 2
