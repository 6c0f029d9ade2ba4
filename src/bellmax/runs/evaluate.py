"""The trigger that scores a run's policy, keeps the best, and may end the run."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bellmax.acting.episodes import COST
from bellmax.acting.rules import Player
from bellmax.agents.base import Agent
from bellmax.envs.base import Envs
from bellmax.envs.source import Env, storable_opponent
from bellmax.errors import BellmaxError, FileError
from bellmax.evaluation.scores import (
    DEFAULT_EPISODES,
    DEFAULT_SEED,
    Playing,
    Scored,
    finite_means,
    metrics_of,
)
from bellmax.games import outcomes
from bellmax.games.batch import Games
from bellmax.games.scoring import default_schedule
from bellmax.learning.updates import model_shapes
from bellmax.models.heads import StochasticModel
from bellmax.policies import storage
from bellmax.policies.engine import PolicyEngine
from bellmax.policies.function import PolicyFunction
from bellmax.policies.policy import engine_of
from bellmax.runs.run import Run
from bellmax.runs.triggers import Action, Context, Trigger
from bellmax.runs.writer import Rescored
from bellmax.settings import Count, Natural
from bellmax.settings.schema import Repeats, from_table
from bellmax.settings.tables import differences, listed, to_table
from bellmax.settings.tags import is_code
from bellmax.storage.folder import UNNAMED, Row

DEFAULT_MOVES = 10_000
WITHOUT_EFFECT_ON_SCORE = ("every", "stop_at", "patience", "minimize")


class Evaluate(Trigger):
    """Scores the policy, logs `eval_return`, `eval_length` and `eval_info/KEY`, and keeps the best as `best.policy`."""

    episodes: Repeats = DEFAULT_EPISODES
    """The number of episodes in each evaluation."""
    seed: Natural = DEFAULT_SEED
    """The seed of the episodes. Every evaluation uses the same one, so that scores differ only by the policy."""
    max_episode_steps: Count | None = None
    """The number of steps after which an episode is cut off."""
    env: Any = None
    """The environment to evaluate in. The default is fresh copies of the training environment."""
    opponent: Any = None
    """The opponent in a game, as for `evaluate`. It adds `eval_wins/SEAT`, draws, losses and `eval_margin`."""
    name: str = UNNAMED
    """The prefix of the metrics. With another name, the run logs NAME_return and so on, and keeps best-NAME.policy."""
    sampled: bool = False
    """Whether to score and keep the sampled policy, in place of the greedy one."""
    score: str = "return"
    """What makes a policy the best: the mean "return" or "length", a key of info at the end of episodes as
    "info/KEY", or its sum or mean over an episode as "info_sum/KEY" or "info_mean/KEY"."""
    minimize: bool = False
    """Whether a lower score is better."""
    stop_at: float | None = None
    """Ends the run once the score is at least this good."""
    patience: Count | None = None
    """Ends the run after this many evaluations in a row without a new best."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "opponent", storable_opponent(self.opponent))
        if isinstance(self.env, Mapping):
            object.__setattr__(self, "env", from_table(Env, self.env))
        if not re.fullmatch(r"[\w-]{1,100}", self.name):
            raise BellmaxError(f"Evaluate's name must be letters, digits, - and _, but is {self.name!r:.80}.")
        if not re.fullmatch(r"return|length|info(_sum|_mean)?/.+", self.score):
            scores = "'return', 'length', 'info/KEY', 'info_sum/KEY' or 'info_mean/KEY'"
            raise BellmaxError(f"Evaluate's score must be {scores}, but is {self.score!r}.")

    @property
    def metric(self) -> str:
        """The score's name in the log."""
        return f"{self.name}_{self.score}"

    @property
    def sign(self) -> int:
        """The factor, 1 or -1, that makes better scores larger."""
        return -1 if self.minimize else 1

    @property
    def may_stop(self) -> bool:
        return self.stop_at is not None or self.patience is not None

    def is_within_limits(self, row: Row) -> bool:
        """Whether this row's evaluation met the limits on average, as it must to be the best or to end a run."""
        return not row.get(f"{self.name}_exceeded_limits")

    def scored_form(self, policy: PolicyFunction) -> PolicyFunction:
        return policy.sampled() if self.sampled else policy.greedy()

    @contextlib.contextmanager
    def opened(self, context: Context) -> Iterator[Action]:
        with self.scoring(context) as scored:

            def act(run: Run) -> Row:
                policy = self.scored_form(engine_of(run.policy).function)
                row = scored(policy)
                score = row[self.metric]
                if not self.is_within_limits(row):
                    return row
                earlier = [each for each in run.history if self.metric in each and self.is_within_limits(each)]
                comparable = self._comparable(row, earlier)
                if context.writer:
                    if earlier and not comparable:
                        context.writer.folder.best_policy(self.name).unlink(missing_ok=True)
                    context.writer.keep_if_best(self.name, policy, score, self.sign)
                if reason := self._reason_to_stop(score, comparable):
                    run.stop(reason)
                return row

            yield act

    @contextlib.contextmanager
    def scoring(self, context: Context) -> Iterator[Callable[[PolicyFunction], Row]]:
        """Opens the environments, and yields a function that returns a policy's metrics."""
        spec = self.scored_form(context.policy).model.spec
        playing = self._playing(context.envs.workers if context.envs else 0)
        with playing.opened(self._env_to_score_in(context.envs), beside=context.envs) as envs:
            if context.policy.rule is None:  # A correction has spaces of its own.
                spec.require_playable(envs.spec, "the training one", "The environment to evaluate in")
            if self.env is None and isinstance(envs, Games) and isinstance(context.envs, Games):
                envs.payoffs = context.envs.payoffs  # The games of training also show what kind of game it is.
            yield lambda function: self._row(playing.played(PolicyEngine.of(function), envs), context.count_steps)

    def score_of(self, player: Player, trained: Env | Envs | None) -> float:
        """Returns the score of a policy or rule outside a run, whose environment would be `trained`."""
        with self._playing(workers=0).opened(self._env_to_score_in(trained)) as envs:
            return self._row(self._playing(workers=0).played(player, envs), lambda steps: None)[self.metric]

    def _playing(self, workers: int) -> Playing:
        return Playing(self.episodes, self.seed, None, workers, self.max_episode_steps, self.opponent)

    def _row(self, scored: Scored, count_steps: Callable[[int], None]) -> Row:
        count_steps(scored.steps)
        result = scored.evaluation
        metrics = metrics_of(result)
        if self._info_key is not None and (missing := np.count_nonzero(~np.isfinite(metrics[self.score]))):
            raise BellmaxError(
                f'The score is info["{self._info_key}"], and {missing} of {self.episodes} episodes ended without a '
                "finite number for it. Give one at the end of every episode, even one that fails or runs out of time."
            )
        means = finite_means(metrics)
        means |= {COST + key: result.cost(key).value for key in result.constraints}
        means |= {"exceeded_limits": len(result.exceeded)} if result.constraints else {}
        if result.opponent_returns is not None:
            margins = result.returns - result.opponent_returns
            means |= {"margin": margins.mean(), "margin_deviation": margins.std()}
            means |= outcomes.as_metrics(result.outcomes)
        return {f"{self.name}_{name}": float(mean) for name, mean in means.items()}

    def _comparable(self, row: Row, earlier: Sequence[Row]) -> Sequence[Row]:
        """Returns the earlier rows that still count. Scores against random play do not, unless the game is zero-sum."""
        margin = f"{self.name}_margin"
        if self.opponent is not None or margin in row:
            return earlier
        return earlier[max((index + 1 for index, each in enumerate(earlier) if margin in each), default=0) :]

    def _reason_to_stop(self, score: float, history: Sequence[Row]) -> str | None:
        if self.stop_at is not None and self.sign * score >= self.sign * self.stop_at:
            return f"{self.metric} has reached {score:,.5g}."
        scores = [*(row[self.metric] for row in history), score]
        best = int(np.argmax(self.sign * np.array(scores)))
        if len(scores) - 1 - best >= (self.patience or math.inf):
            return f"{self.metric} has not beaten {scores[best]:,.5g} in {len(scores) - 1 - best} evaluations."
        return None

    @property
    def _info_key(self) -> str | None:
        return self.score.partition("/")[2] or None

    def _env_to_score_in(self, trained: Env | Envs | None) -> Any:
        """Returns the environment to evaluate in, set up to keep the key of info that the score needs."""
        own = trained.source if isinstance(trained, Envs) else trained
        env = own if self.env is None or self.env is trained else self.env
        if env is None:
            raise BellmaxError("Evaluate needs an environment. Name one beside the dataset, or pass Evaluate(env=).")
        source = env.source if isinstance(env, Envs) else Env.of(env)
        if self._info_key is None or self._info_key in source.declarations.info:
            return env
        if isinstance(env, Envs):
            raise BellmaxError(f"The score is {self.score}, so make its batch from Env(info=({self._info_key!r},)).")
        return dataclasses.replace(source, info=(*source.info, self._info_key))


def rescored(
    trigger: Evaluate, stored: Mapping[str, Any], agent: Agent, context: Context, is_default: bool
) -> Rescored | None:
    """Scores a resumed run's best policy again. Returns None if the score in its file still holds.

    That score holds only for the `Evaluate` that gave it, and the resumed run may have other settings than `stored`.
    A default evaluation plays more episodes when the run is extended.
    """
    assert context.writer is not None
    before = next((table for table in listed(stored.get("evaluate")) if table["name"] == trigger.name), None)
    now = to_table(trigger)
    before = before and before | {name: now[name] for name in WITHOUT_EFFECT_ON_SCORE}
    changes = differences(before, now) if before else []
    if before and not changes and not is_code(now):  # A change in code shows only in the score.
        return None
    path = context.writer.folder.best_policy(trigger.name)
    try:
        old_score = storage.score_in(path)
        policy = trigger.scored_form(storage.load(path, agent.network, lambda spec: type(context.policy.model)))
    except FileError:  # There is no best policy to beat.
        return None
    with trigger.scoring(context) as scored:
        score = scored(dataclasses.replace(policy, rule=context.policy.rule))[trigger.metric]
    if old_score is None or (score == old_score and not changes):
        return None
    is_expected = is_default and bool(before and changes and before | {"episodes": now["episodes"]} == now)
    return Rescored(path, policy, old_score, score, changes, is_expected)


def default_evaluation(envs: Envs | None, agent: Agent, steps: int) -> tuple[Evaluate, ...]:
    """Returns the evaluations for a run that was given none. Only some games get any.

    A stochastic policy is also scored when sampled, since only that shows whether the game needs a mixed strategy.
    """
    if not isinstance(envs, Games):
        return ()
    is_stochastic = isinstance(model_shapes(agent, envs.spec), StochasticModel)
    if not (schedule := default_schedule(envs, steps, evaluations_at_once=1 + is_stochastic)):
        return ()
    greedy = Evaluate(schedule[0], episodes=schedule[1], max_episode_steps=DEFAULT_MOVES)
    return (greedy, dataclasses.replace(greedy, name="sampled", sampled=True)) if is_stochastic else (greedy,)
