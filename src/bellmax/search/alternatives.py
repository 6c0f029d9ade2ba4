"""The actions that a search tries in place of the guide's own, with the most promising first."""

from typing import NamedTuple

import numpy as np

from bellmax.data.experience import Sample
from bellmax.data.options import Options
from bellmax.search.rows import Rows
from bellmax.search.simulators import Position

LEAST_NUDGE = 0.03
"""Random changes to a continuous action have sizes from this share of half its range up to all of it."""


class Alternative(NamedTuple):
    surprise: float
    """How much less likely the guide is to take it than its own action, as a difference of log-probabilities."""
    action: bytes


def alternatives(rows: Rows, position: Position, own: bytes, count: int, rng: np.random.Generator) -> list[Alternative]:
    """Returns up to `count` legal actions other than `own`. Each changes one discrete pick, or the continuous part."""
    layout, base = rows.spec.layout, rows.sample(own)
    surprises, picks = _other_picks(layout.options, rows.legal(position.row), base.discrete[0], position, count, rng)
    continuous = np.repeat(base.continuous, len(picks), 0)
    if layout.amounts:
        sizes = np.exp(rng.uniform(np.log(LEAST_NUDGE), 0.0, (-(-count // 2), 1)))
        nudges = sizes * rng.standard_normal((len(sizes), layout.amounts))
        nudges = np.stack([nudges, -nudges], 1).reshape(-1, layout.amounts)  # One of each pair is likely to help.
        continuous = np.concatenate([continuous, base.continuous + nudges])
        picks = np.concatenate([picks, np.repeat(base.discrete, len(nudges), 0)])
        surprises = np.concatenate([surprises, np.log(2 + np.arange(len(nudges)))])
    order = np.argsort(surprises, kind="stable")
    actions = rows.actions(layout.decode(Sample(picks[order], continuous[order]), np)) if len(order) else []
    found = dict(zip(reversed(actions), reversed(surprises[order].tolist()), strict=True))
    return sorted(Alternative(surprise, action) for action, surprise in found.items() if action != own)[:count]


def _other_picks(
    options: Options, legal: np.ndarray | None, own: np.ndarray, at: Position, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the surprises and the picks, `[N, D]`, of the likeliest actions that differ in one pick."""
    if not options.sizes:
        return np.zeros(0), np.zeros((0, 0), np.int32)
    numbers = np.arange(max(options.sizes))
    scores = at.advice.scores
    if scores is None:  # A rule ranks no other actions. Options with nearby numbers often have similar effects.
        is_ordered = not any(part.among for part in options.parts)
        scores = -np.log1p(np.abs(numbers - own[:, None])) * is_ordered - 1 - 0.1 * rng.random((len(own), len(numbers)))
    else:
        scores = scores - scores.max(-1, keepdims=True)
    allowed = _by_pick(options, options.given(legal, own, np)) & (numbers != own[:, None])
    pick, option = np.nonzero(allowed)
    best = np.argsort(-scores[pick, option], kind="stable")[:count]
    pick, option = pick[best], option[best]
    picks = np.repeat(own[None], len(best), 0)
    picks[np.arange(len(best)), pick] = option
    if options.parents:  # The change may have made a later pick illegal.
        wishes = np.where(numbers == picks[..., None], np.inf, np.maximum(scores, -1e9))
        for _ in range(options.depth):
            picks = np.where(_by_pick(options, options.given(legal, picks, np)), wishes, -np.inf).argmax(-1)
    return -scores[pick, option], picks.astype(np.int32)


def _by_pick(options: Options, legal: np.ndarray | None) -> np.ndarray:
    """Reshapes a flat mask to `[..., D, K]`."""
    exists = np.arange(max(options.sizes)) < np.array(options.sizes)[:, None]
    return exists if legal is None else exists & legal[..., exists.cumsum().reshape(exists.shape) - 1]
