"""The search for the best constant action, and whether a policy's actions hardly differ from one."""

import itertools
import math
from typing import Any

import numpy as np

from bellmax.data import experience, spaces
from bellmax.data.experience import Rollout, Sample
from bellmax.data.specs import EnvSpec
from bellmax.envs.rules import Rule
from bellmax.errors import EnvError
from bellmax.evaluation.budget import BudgetedPlay

MOST_CANDIDATES = 16
SEARCH_SHARE = 0.3
"""The share of the steps left that the search may take."""
FIRST_NUMBER = 1_000_000
"""The number of the search's first episode. The episodes that choose a constant must not also score it."""
NEAR, FAR = 0.1, 0.5
"""These are distances between continuous actions, as shares of half their range."""
MOSTLY = 0.9


class TakenActions:
    """An observer that keeps the actions of some episodes, in their flat form."""

    def __init__(self, spec: EnvSpec) -> None:
        self._layout = spec.layout
        self._pieces: list[Sample] = []

    def __call__(self, piece: Rollout) -> None:
        flat = self._layout.encode(piece.action, piece.valid.shape, np)
        self._pieces.append(experience.map_arrays(lambda values: values[piece.valid], flat))

    @property
    def typical(self) -> Sample:
        """The most frequent option of each discrete action, and the mean of each continuous one."""
        discrete, continuous = experience.concatenated(self._pieces)
        return Sample(np.array([np.bincount(column).argmax() for column in discrete.T], np.int32), continuous.mean(0))

    def stay_near(self, action: Sample) -> bool:
        """Whether most actions are near this one. None may be far, since a few steps can earn a whole score."""
        discrete, continuous = experience.concatenated(self._pieces)
        distances = np.abs(continuous - action.continuous).max(-1, initial=0)
        return bool(
            (discrete == action.discrete).all() and distances.max() < FAR and np.mean(distances < NEAR) >= MOSTLY
        )


def candidates(spec: EnvSpec, typical: Sample) -> list[Sample]:
    """Returns the policy's typical action, and a grid over the whole action where that is small."""
    sizes, continuous = spec.layout.sizes, spec.layout.amounts
    options: list[Any] = [
        range(size) if size <= MOST_CANDIDATES else np.linspace(0, size - 1, 9).round() for size in sizes
    ]
    levels = [np.linspace(-1, 1, 5 if continuous == 1 else 3)] * continuous
    if math.prod(map(len, options + levels)) > MOST_CANDIDATES:
        options, levels = [[each] for each in typical.discrete], [np.zeros(1)] * continuous
    grid = dict.fromkeys([*itertools.product(*options, *levels), (*typical.discrete, *typical.continuous)])
    return [Sample(np.array(row[: len(sizes)], np.int32), np.array(row[len(sizes) :], np.float32)) for row in grid]


def rule_for(spec: EnvSpec, action: Sample) -> Rule:
    member = spec.layout.decode(action, np)

    def constant(observation: Any) -> Any:
        return member

    values = [
        np.array2string(value, separator=", ", formatter={"float": "{:.4g}".format})
        for _, value in spaces.pairs(spec.action, member)
    ]
    names = [f"{path} {value}".strip() for path, value in zip(spaces.paths(spec.action), values, strict=True)]
    return Rule(constant, f"{', '.join(names):.100}")


def best_constant(play: BudgetedPlay, typical: Sample, length: float, most: int) -> Sample | None:
    """Returns the best candidate, or None if trying them is not cheap. Under masks no action is always legal."""
    spec = play.envs.spec
    if spec.mask_bytes or spec.choices:
        return None
    actions = candidates(spec, typical)
    steps = int(SEARCH_SHARE * play.left / len(actions))
    if not (count := min(int(steps // length), most)):
        return None

    envs, numbers = play.new_envs(), range(FIRST_NUMBER, FIRST_NUMBER + count)

    def score(action: Sample) -> float:
        try:
            episodes = play.played(play.scorer(rule_for(spec, action), envs), numbers, steps)
        except EnvError:  # An extreme action that is held for good can drive a simulator out of its range.
            return -math.inf
        return sum(each.metrics["return"] for each in episodes) / count if len(episodes) == count else -math.inf

    scores = list(map(score, actions))
    return actions[int(np.argmax(scores))] if max(scores) > -math.inf else None
