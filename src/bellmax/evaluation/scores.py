"""Scores a policy on whole episodes, without favouring short ones."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from bellmax.acting.collectors import MAX_EPISODE_STEPS, collector_for
from bellmax.acting.episodes import EpisodeTracker, arrivals_of, over_episodes
from bellmax.data.experience import Rollout
from bellmax.envs.base import Envs
from bellmax.envs.make import opened
from bellmax.envs.source import NO_GAME, Env, storable_opponent
from bellmax.errors import BellmaxError, warn
from bellmax.games import outcomes
from bellmax.games.batch import POOL, Games
from bellmax.games.match import Played
from bellmax.games.scoring import scored_games
from bellmax.policies.engine import PolicyEngine
from bellmax.policies.policy import Policy, engine_of
from bellmax.policies.ranges import warn_of
from bellmax.settings import Count, Natural, checked
from bellmax.settings.schema import Repeats

DEFAULT_EPISODES = 10
DEFAULT_NUM_ENVS = 4
DEFAULT_SEED = 1_000_000
"""It is far from the seeds that people train with, so that evaluation does not repeat their first episodes."""
INFO_FIELDS = {"info": "info", "info_sum": "info_sums", "info_mean": "info_means"}
"""Maps the prefix of a metric, such as `info_sum` in `info_sum/cost`, to the `Evaluation` field that holds it."""


@dataclass(frozen=True)
class Evaluation:
    returns: np.ndarray
    """The undiscounted return of each episode."""
    lengths: np.ndarray
    info: dict[str, np.ndarray] = field(default_factory=dict)
    """For each key that `Env(info=)` keeps, its value at the end of each episode; NaN where that step gave none."""
    outcomes: dict[str, dict[str, float]] = field(default_factory=dict)
    """In a game against an opponent: for each seat that the policy took, its shares of "wins", "draws" and "losses"."""
    opponent_returns: np.ndarray | None = None
    """In such a game, the mean return of the other seats in each episode."""
    info_sums: dict[str, np.ndarray] = field(default_factory=dict)
    """Maps each key in `Env(info=)` to an array that holds the sum of `info[key]` over each episode."""
    info_means: dict[str, np.ndarray] = field(default_factory=dict)
    """Maps each key in `Env(info=)` to an array that holds the mean of `info[key]` over each episode. Steps without
    that key are left out, and the mean is NaN for an episode that never had it."""


def evaluate(
    policy: Policy,
    env: Any,
    *,
    episodes: int = DEFAULT_EPISODES,
    num_envs: int | None = None,
    workers: int | Literal["auto"] = 0,
    seed: int = DEFAULT_SEED,
    max_episode_steps: int | None = None,
    opponent: Any = None,
) -> Evaluation:
    """Plays exactly `episodes` whole episodes. Every one that starts counts, however long it takes.

    Args:
        policy: The policy to score. It is not changed.
        env: Anything that `make_envs` takes, or its result.
        episodes: The number of episodes.
        num_envs: How many episodes are played at once. The default is up to four.
        workers: The processes that step the environments, as for `make_envs`.
        seed: The seed of the environments, and of the random draws of a sampled or exploring policy.
        max_episode_steps: Cuts longer episodes. Without it they are cut at 100,000 steps, with a warning.
        opponent: In a game, whatever `Env(opponent=)` takes, or "self". The policy takes each seat in turn.
            None is the game's own fixed opponent, or else "random" in a zero-sum game and "self" in any other.
            An episode is then a game, whose return is the mean over the policy's seats.
    """
    engine = engine_of(policy)
    episodes = checked(episodes, Repeats, "episodes")
    max_episode_steps = checked(max_episode_steps, Count | None, "max_episode_steps")
    seed = checked(seed, Natural, "seed")
    opponent = storable_opponent(opponent)
    far: dict[str, str] = {}

    def note_far_inputs(piece: Rollout) -> None:
        for name, sentence in engine.ranges.far_inputs(piece.steps[:-1].observation, piece.valid).items():
            far.setdefault(name, sentence)

    with opened(against(env, opponent), num_envs, workers, default_count=min(episodes, DEFAULT_NUM_ENVS)) as envs:
        require_opponent(envs, opponent)
        result = played(engine, envs, episodes, seed, max_episode_steps, opponent, note_far_inputs)
    warn_of(far, stacklevel=3)
    return result


def played(
    policy: PolicyEngine,
    envs: Envs,
    episodes: int,
    seed: int,
    max_episode_steps: int | None = None,
    opponent: Any = None,
    observer: Callable[[Rollout], None] = lambda piece: None,
) -> Evaluation:
    """Does the work of `evaluate`, given checked arguments and open environments."""
    limit = max_episode_steps or MAX_EPISODE_STEPS
    if isinstance(envs, Games):
        envs.check_repeatability()
        match = scored_games(envs, policy, opponent, episodes, limit, seed, observer)
        result, was_cut = _summed_up(match.ended, envs), match.was_cut
    else:
        result = _episodes(collector_for(envs, seed).play(policy, episodes, limit), envs, observer)
        was_cut = bool((result.lengths == limit).any())
    if max_episode_steps is None and was_cut:
        warn(f"An episode had not ended after {limit:,} steps, and was cut. Set max_episode_steps to choose the limit.")
    return result


def against(env: Any, opponent: Any) -> Any:
    """Returns the environment with this opponent. A game with seats that the policy does not play needs one."""
    return env if opponent is None or isinstance(env, Envs) else dataclasses.replace(Env.of(env), opponent=opponent)


def _episodes(pieces: Iterable[Rollout], envs: Envs, observer: Callable[[Rollout], None]) -> Evaluation:
    tracker = EpisodeTracker(envs.num_envs, envs.spec.info)
    ended = []
    for piece in pieces:
        observer(piece)
        ended.append(tracker.add(arrivals_of(piece.steps)))
    metrics = {name: np.concatenate([part[name] for part in ended]) for name in ended[0]}
    return Evaluation(metrics["return"], metrics["length"].astype(np.int64), **_info_fields(metrics, envs.spec.info))


def _info_fields(metrics: Mapping[str, np.ndarray], keys: Sequence[str]) -> dict[str, Any]:
    return {name: {key: metrics[f"{prefix}/{key}"] for key in keys} for prefix, name in INFO_FIELDS.items()}


def info_of(result: Evaluation) -> dict[str, np.ndarray]:
    """Returns the evaluation's arrays of info under their metric names, such as `info_sum/cost`."""
    tables = {prefix: getattr(result, name) for prefix, name in INFO_FIELDS.items()}
    return {f"{prefix}/{key}": values for prefix, table in tables.items() for key, values in table.items()}


def finite_means(by_episode: dict[str, np.ndarray]) -> dict[str, float]:
    """Returns the mean of each array over the episodes in which it is finite."""
    given = {key: values[np.isfinite(values)] for key, values in by_episode.items()}
    return {key: float(values.mean(dtype=np.float64)) for key, values in given.items() if len(values)}


def _summed_up(played: list[Played], games: Games) -> Evaluation:
    returns = np.array([result.returns[own].mean() for result, own in played])
    lengths = np.array([result.decisions[own].max() for result, own in played])
    metrics: dict[str, np.ndarray] = {}
    for key in games.spec.info:
        last, total, count = np.transpose([result.info[key][:, own].mean(1) for result, own in played])
        metrics |= {f"info/{key}": last, **over_episodes(key, total, count)}
    info = _info_fields(metrics, games.spec.info)
    if played[0].seats.all():
        return Evaluation(returns, lengths, **info)
    others = np.array([result.returns[~own].mean() for result, own in played])
    return Evaluation(returns, lengths, outcomes=outcomes.shares(played, games.seats), opponent_returns=others, **info)


def require_opponent(envs: Envs, opponent: Any) -> None:
    """Refuses an opponent that no policy can be scored against in these environments."""
    if opponent is None:
        return
    if not isinstance(envs, Games):
        raise BellmaxError(NO_GAME)
    if POOL in envs.seating(opponent).opponents.values():
        raise BellmaxError("A pool exists only within a run. Evaluate against stored policies, such as its exports.")
