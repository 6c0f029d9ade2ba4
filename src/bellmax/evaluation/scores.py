"""Scores a policy or a rule on whole episodes, without favouring short ones."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from bellmax.acting.collectors import MAX_EPISODE_STEPS
from bellmax.acting.rules import Player, playable, player_of
from bellmax.data.declarations import Constraint
from bellmax.data.experience import Rollout, map_arrays
from bellmax.envs.base import Envs
from bellmax.envs.make import NumEnvs, Workers, opened
from bellmax.envs.source import NO_GAME, Env, storable_opponent
from bellmax.errors import BellmaxError, suggest, warn
from bellmax.evaluation.episodes import Episode, Observer, Scorer
from bellmax.games import outcomes
from bellmax.games.batch import POOL, Games
from bellmax.games.scoring import against_the_default
from bellmax.maths.intervals import Interval, are_mostly_equal, episode_interval
from bellmax.policies.engine import PolicyEngine
from bellmax.policies.ranges import warn_of
from bellmax.settings import Count, Natural, checked
from bellmax.settings.schema import Repeats, hints
from bellmax.settings.tables import to_table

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
    seeds: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """The seed that each episode's `reset` got. A compiled environment gets keys that are derived from it."""
    is_deterministic: bool = False
    """Whether all episodes had the same observations and the same return, so that more would show nothing new."""
    constraints: dict[str, Constraint] = field(default_factory=dict)
    """The limits from `Env(constraints=)`, by key."""
    decisions: np.ndarray | None = None
    """In a game, the mean number of decisions of the policy's seats in each episode. `lengths` has the largest."""

    @property
    def costs(self) -> dict[str, np.ndarray]:
        """Maps each key in `Env(constraints=)` to an array that holds the sum of `info[key]` over each episode."""
        return {key: self.info_sums[key] for key in self.constraints}

    def cost(self, key: str) -> Interval:
        """Returns a cost's mean per step or per episode, whichever its limit is on, with a 95% interval."""
        if key not in self.constraints:
            raise BellmaxError(f"The environment has no limit on {key!r}. {suggest(key, self.constraints)}")
        return episode_interval(cost_scores(self, key), is_deterministic=self.is_deterministic)

    @property
    def exceeded(self) -> list[str]:
        """The keys of the costs whose mean in these episodes lies beyond its limit."""
        return [key for key, each in self.constraints.items() if each.is_exceeded_by(cost_scores(self, key).mean())]

    @property
    def unseen_returns(self) -> tuple[float, ...]:
        """Where most returns are equal, an interval allows for a rare episode that pays nothing."""
        return (0.0,) if are_mostly_equal(self.returns) and not self.is_deterministic else ()

    @property
    def interval(self) -> Interval:
        """The mean return as `value`, and from `low` to `high` its 95% interval."""
        return episode_interval(self.returns, self.unseen_returns, self.is_deterministic)


def cost_scores(result: Evaluation, key: str) -> np.ndarray:
    """Returns a score for each episode, whose mean is the cost in the terms of its limit.

    A mean per step is a ratio of two sums, in which long episodes count more. Its scores are that ratio's
    linearization (the delta method), so that their spread gives its error.
    """
    sums = result.costs[key]
    if result.constraints[key].per_step is None:
        return sums
    steps = result.lengths if result.decisions is None else result.decisions
    mean_steps = steps.mean() or 1.0
    rate = sums.mean() / mean_steps
    return rate + (sums - rate * steps) / mean_steps


def costs_never_given(result: Evaluation) -> list[str]:
    return [key for key in result.constraints if np.isnan(result.info_means[key]).all()]


def evaluation_to_json(result: Evaluation) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        is_array = isinstance(value, np.ndarray)
        return [each if math.isfinite(each) else None for each in value.tolist()] if is_array else value

    fields: dict[str, Any] = map_arrays(plain, vars(result) | {"constraints": {}})
    return fields | {"constraints": to_table(result.constraints)}


def evaluation_from_json(data: Mapping[str, Any]) -> Evaluation:
    def array(value: Any) -> Any:
        return np.array([math.nan if each is None else each for each in value]) if isinstance(value, list) else value

    constraints = {key: Constraint(**table) for key, table in data["constraints"].items()}
    return dataclasses.replace(Evaluation(**map_arrays(array, dict(data))), constraints=constraints)


class Scored(NamedTuple):
    evaluation: Evaluation
    far_inputs: dict[str, str]
    """A sentence for each input that lay far outside the policy's training range."""
    opponent: Any
    """In a game, the opponent that it was played against."""
    steps: int


@dataclass(frozen=True)
class Playing:
    """The arguments that `evaluate` and `compare` share."""

    episodes: Repeats = DEFAULT_EPISODES
    seed: Natural = DEFAULT_SEED
    num_envs: NumEnvs | None = None
    workers: Workers = 0
    max_episode_steps: Count | None = None
    opponent: Any = None
    is_paired: bool = False
    """Whether others play the same episodes. An environment may choose an episode by the number of those before it,
    so all then play in a single copy, or else alike: the first episode alone, as a rule must."""

    def __post_init__(self) -> None:
        for name, hint in hints(Playing).items():
            object.__setattr__(self, name, checked(getattr(self, name), hint, name))
        object.__setattr__(self, "opponent", storable_opponent(self.opponent))

    @contextlib.contextmanager
    def opened(self, env: Any, beside: Envs | None = None) -> Iterator[Envs]:
        count = min(self.episodes, DEFAULT_NUM_ENVS)
        if self.is_paired and not (isinstance(env, Envs) or Env.of(env).is_known_batch):
            count = 1 if self.workers == "auto" else max(min(self.episodes, self.workers), 1)
        with opened(against(env, self.opponent), self.num_envs, self.workers, count, beside) as envs:
            require_opponent(envs, self.opponent)
            yield envs

    def played(self, player: Player, envs: Envs, observer: Observer = lambda piece: None) -> Scored:
        limit, scorers = self.max_episode_steps or MAX_EPISODE_STEPS, []
        player, far = playable(player), dict[str, str]()

        def watch(piece: Rollout) -> None:
            observer(piece)
            if isinstance(player, PolicyEngine):
                for name, sentence in player.ranges.far_inputs(piece.steps[:-1].observation, piece.valid).items():
                    far.setdefault(name, sentence)

        def play(opponent: Any, count: int) -> list[Episode]:
            scorers.append(Scorer(player, envs, self.seed, opponent))
            alone = int(self.is_paired and not envs.steps_idle_members)
            return [
                each for part in (range(alone), range(alone, count)) for each in scorers[-1].play(part, limit, watch)
            ]

        envs.check_repeatability()
        if isinstance(envs, Games) and self.opponent is None:
            episodes, opponent = against_the_default(envs, play, self.episodes)
        else:
            episodes, opponent = play(self.opponent, self.episodes), self.opponent
        if self.max_episode_steps is None and any(each.is_cut for each in episodes):
            warn(f"An episode had not ended after {limit:,} steps, and was cut. Set max_episode_steps for the limit.")
        result = summed_up(episodes, envs)
        envs.report_missing(costs_never_given(result))
        return Scored(result, far, opponent, sum(each.steps for each in scorers))


def evaluate(
    policy: Any,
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
        policy: What to score: a policy, its file or run, a rule, "module:function" or "random".
        env: Anything that `make_envs` takes, or its result.
        episodes: The number of episodes.
        num_envs: How many episodes are played at once. The default is up to four.
        workers: The processes that step the environments, as for `make_envs`.
        seed: The seed of the episodes, and of the random draws in them. Neither `num_envs` nor `workers` changes them.
        max_episode_steps: Cuts longer episodes. Without it they are cut at 100,000 steps, with a warning.
        opponent: In a game, whatever `Env(opponent=)` takes, or "self". The policy takes each seat in turn.
            None is the game's own fixed opponent, or else "random" in a zero-sum game and "self" in any other.
            An episode is then a game, whose return is the mean over the policy's seats.
    """
    player = player_of(policy, "The policy to evaluate")
    playing = Playing(episodes, seed, num_envs, workers, max_episode_steps, opponent)
    with playing.opened(env) as envs:
        scored = playing.played(player, envs)
    warn_of(scored.far_inputs, stacklevel=3)
    return scored.evaluation


def summed_up(episodes: Sequence[Episode], envs: Envs) -> Evaluation:
    metrics = {name: np.array([each.metrics[name] for each in episodes]) for name in episodes[0].metrics}
    distinct = {(each.observed, each.metrics["return"], each.steps) for each in episodes}
    # Episodes of one step may look alike by luck, and a game's opponent is not observed.
    is_deterministic = len(episodes) > 1 == len(distinct) and episodes[0].steps > 1 and episodes[0].game is None
    result = Evaluation(
        metrics["return"],
        metrics["length"].astype(np.int64),
        seeds=np.array([each.seed for each in episodes]),
        is_deterministic=is_deterministic,
        constraints=dict(envs.spec.constraints),
        decisions=metrics.get("decisions"),
    )
    for prefix, name in INFO_FIELDS.items():
        getattr(result, name).update({key: metrics[f"{prefix}/{key}"] for key in envs.spec.info})
    games = [each.game for each in episodes if each.game and not each.game.seats.all()]
    if not games:
        return result
    others = np.array([game.result.returns[~game.seats].mean() for game in games])
    return dataclasses.replace(result, outcomes=outcomes.shares(games, envs.seats), opponent_returns=others)


def metrics_of(result: Evaluation) -> dict[str, np.ndarray]:
    """Returns the evaluation's arrays under their metric names, such as `return` and `info_sum/cost`."""
    tables = {prefix: getattr(result, name) for prefix, name in INFO_FIELDS.items()}
    info = {f"{prefix}/{key}": values for prefix, table in tables.items() for key, values in table.items()}
    return {"return": result.returns, "length": result.lengths, **info}


def against(env: Any, opponent: Any) -> Any:
    """Returns the environment with this opponent. A game with seats that the policy does not play needs one."""
    return env if opponent is None or isinstance(env, Envs) else dataclasses.replace(Env.of(env), opponent=opponent)


def finite_means(by_episode: dict[str, np.ndarray]) -> dict[str, float]:
    """Returns the mean of each array over the episodes in which it is finite."""
    given = {key: values[np.isfinite(values)] for key, values in by_episode.items()}
    return {key: float(values.mean(dtype=np.float64)) for key, values in given.items() if len(values)}


def require_opponent(envs: Envs, opponent: Any) -> None:
    """Refuses an opponent that no policy can be scored against in these environments."""
    if opponent is None:
        return
    if not isinstance(envs, Games):
        raise BellmaxError(NO_GAME)
    if POOL in envs.seating(opponent).opponents.values():
        raise BellmaxError("A pool exists only within a run. Evaluate against stored policies, such as its exports.")
