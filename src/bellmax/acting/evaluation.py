"""Scoring a policy without favouring short episodes."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from bellmax.acting.collectors import MAX_EPISODE_STEPS, collector_for
from bellmax.acting.episodes import EpisodeTracker, arrivals_of
from bellmax.envs.make import opened
from bellmax.errors import warn
from bellmax.policies.policy import Policy, engine_of
from bellmax.settings import Count, Natural, checked
from bellmax.settings.limits import Repeats

DEFAULT_EPISODES = 10
DEFAULT_NUM_ENVS = 4
DEFAULT_SEED = 1_000_000
"""Far from the seeds that people train with, whose first episodes it would repeat."""


@dataclass(frozen=True)
class Evaluation:
    returns: np.ndarray
    """The undiscounted return of each episode."""
    lengths: np.ndarray
    info: dict[str, np.ndarray] = field(default_factory=dict)
    """For each key that `Env(info=)` keeps, its value at the end of each episode; NaN where that step gave none."""


def evaluate(
    policy: Policy,
    env: Any,
    *,
    episodes: int = DEFAULT_EPISODES,
    num_envs: int | None = None,
    workers: int | Literal["auto"] = 0,
    seed: int = DEFAULT_SEED,
    max_episode_steps: int | None = None,
) -> Evaluation:
    """Plays exactly `episodes` whole episodes. Every one that starts counts, however long it takes.

    Args:
        policy: It is not changed.
        env: Anything that `make_envs` takes, or its result.
        episodes: How many.
        num_envs: How many are played at once; by default up to four.
        workers: As for `make_envs`.
        seed: Fixes the environments, and the chance in a sampled or exploring policy.
        max_episode_steps: Cuts longer episodes. Without it they are cut at 100,000 steps, with a warning.
    """
    episodes = checked(episodes, Repeats, "episodes")
    limit = checked(max_episode_steps, Count | None, "max_episode_steps") or MAX_EPISODE_STEPS
    with opened(env, num_envs, workers, default_count=min(episodes, DEFAULT_NUM_ENVS)) as envs:
        collector = collector_for(envs, checked(seed, Natural, "seed"))
        pieces = collector.play(engine_of(policy), episodes, limit)
        tracker = EpisodeTracker(envs.num_envs)
        ended = [tracker.add(arrivals_of(piece.steps)) for piece in pieces]

    def joined(name: str) -> np.ndarray:
        return np.concatenate([part[name] for part in ended])

    lengths = joined("length").astype(np.int64)
    if max_episode_steps is None and (lengths == limit).any():
        warn(f"An episode had not ended after {limit:,} steps, and was cut. Set max_episode_steps to choose the limit.")
    return Evaluation(joined("return"), lengths, {key: joined(f"info/{key}") for key in envs.spec.info})


def mean_info(result: Evaluation) -> dict[str, float]:
    """Over the episodes that gave a number."""
    given = {key: values[np.isfinite(values)] for key, values in result.info.items()}
    return {key: float(values.mean(dtype=np.float64)) for key, values in given.items() if len(values)}
