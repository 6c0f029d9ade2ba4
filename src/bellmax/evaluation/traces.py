"""Episodes step by step, for pictures and for CSV files."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from bellmax.acting.rules import Player
from bellmax.compute import trees
from bellmax.data import experience, spaces
from bellmax.data.experience import Rollout, TimeStep
from bellmax.data.spaces import ArraySpec, Space
from bellmax.data.specs import EnvSpec
from bellmax.envs.base import Envs
from bellmax.evaluation.episodes import Scorer
from bellmax.storage import files

MOST_BYTES = 2**28
"""A trace ends early once it holds this much."""
WIDEST_ARRAY = 1_000
"""A larger array, such as an image, is left out of a CSV file."""


class Trace(NamedTuple):
    """The `[N]` decisions of one episode. In a game, each seat that the policy took has its own."""

    steps: TimeStep
    """What each decision was based on."""
    action: Any
    reward: np.ndarray
    info: dict[str, np.ndarray]
    """The kept info that came with each reward."""


def traces_of(player: Player, envs: Envs, seed: int, number: int, limit: int, opponent: Any) -> list[Trace]:
    """Plays the episode of this number, and returns a trace for each seat that acted in it."""
    pieces: list[Rollout] = []

    def keep(piece: Rollout) -> None:
        if len(pieces) * sum(leaf.nbytes for leaf in jax.tree.leaves(piece.steps)) < MOST_BYTES:
            pieces.append(Rollout(piece.steps, piece.action))

    Scorer(player, envs, seed, opponent).play([number], limit, keep)
    rollout = experience.join(pieces)
    traces = []
    for column in np.flatnonzero(rollout.valid.any(0)):
        rows = np.flatnonzero(rollout.valid[:, column])
        action, arrivals = trees.rows(rollout.action, (rows, column)), rollout.steps[rows + 1, column]
        traces.append(Trace(rollout.steps[rows, column], action, arrivals.reward, arrivals.info or {}))
    return traces


def name_of(leaf: ArraySpec, index: tuple[int, ...]) -> str:
    return leaf.name + (str(list(index)) if leaf.size > 1 else "")


def series_of(space: Space, value: Any, widest: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each number of the arrays that have at most `widest`, by name, with its value in each row."""
    for leaf, values in spaces.pairs(space, value):
        for index in np.ndindex(leaf.shape) if leaf.size <= widest else ():
            yield name_of(leaf, index), values[:, *index]


def write_csv(path: Path, spec: EnvSpec, episodes: Sequence[Sequence[Trace]], seats: Sequence[str]) -> None:
    """Writes a row for each decision. Where an episode has a trace for each of the `seats`, a column names them."""
    rows: list[dict[str, Any]] = []
    for number, traces in enumerate(episodes):
        for place, trace in enumerate(traces):
            columns = dict(series_of(spec.observation, trace.steps.observation, WIDEST_ARRAY))
            columns |= dict(series_of(spec.action, trace.action, WIDEST_ARRAY)) | {"reward": trace.reward}
            columns |= {f'info["{key}"]': values for key, values in trace.info.items()}
            start = {"episode": number} | ({"seat": seats[place]} if len(traces) == len(seats) else {})
            steps = enumerate(zip(*columns.values(), strict=True))
            rows += [start | {"step": step} | dict(zip(columns, values, strict=True)) for step, values in steps]
    with files.replacing(path) as partial, partial.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, dict.fromkeys(name for row in rows for name in row))
        writer.writeheader()
        writer.writerows(rows)
