"""The trigger that scores a run's policy, keeps the best, and may end the run."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bellmax.agents.base import Agent
from bellmax.envs.base import Envs
from bellmax.envs.make import opened
from bellmax.envs.source import Env, storable_opponent
from bellmax.errors import BellmaxError
from bellmax.evaluation.scores import (
    DEFAULT_EPISODES,
    DEFAULT_NUM_ENVS,
    DEFAULT_SEED,
    against,
    finite_means,
    info_of,
    played,
    require_opponent,
)
from bellmax.games import outcomes
from bellmax.games.batch import Games
from bellmax.games.scoring import default_schedule
from bellmax.learning.updates import model_shapes
from bellmax.models.heads import StochasticModel
from bellmax.policies.engine import PolicyEngine
from bellmax.policies.function import PolicyFunction
from bellmax.policies.policy import engine_of
from bellmax.runs.run import Run
from bellmax.runs.triggers import Action, Context, Trigger
from bellmax.settings import Count, Natural
from bellmax.settings.schema import Repeats, from_table
from bellmax.storage.folder import UNNAMED, Row

DEFAULT_MOVES = 10_000


class Evaluate(Trigger):
    """Scores the policy, logs `eval_return`, `eval_length` and `eval_info/KEY`, and keeps the best as `best.policy`."""

    episodes: Repeats = DEFAULT_EPISODES
    """Episodes in each evaluation."""
    seed: Natural = DEFAULT_SEED
    """The same each time, so that scores differ by the policy alone."""
    max_episode_steps: Count | None = None
    """Cuts longer episodes."""
    env: Any = None
    """Where to evaluate, if not in fresh copies of the training environment."""
    opponent: Any = None
    """In a game, as for `evaluate`. Against one, it also logs `eval_wins/SEAT`, draws, losses and `eval_margin`."""
    name: str = UNNAMED
    """Another name logs NAME_return and so on, and keeps best-NAME.policy."""
    sampled: bool = False
    """Scores and keeps the sampled policy, in place of the greedy one."""
    score: str = "return"
    """What makes a policy the best: the mean "return" or "length", a key of info at the end of episodes as
    "info/KEY", or its sum or mean over an episode as "info_sum/KEY" or "info_mean/KEY"."""
    minimize: bool = False
    """Takes a lower score for a better one."""
    stop_at: float | None = None
    """Ends the run once the score is at least this good."""
    patience: Count | None = None
    """Ends the run after so many evaluations in a row without a new best."""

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
        """A score times this is larger where it is better."""
        return -1 if self.minimize else 1

    @property
    def may_stop(self) -> bool:
        return self.stop_at is not None or self.patience is not None

    def scored_form(self, policy: PolicyFunction) -> PolicyFunction:
        return policy.sampled() if self.sampled else policy.greedy()

    @contextlib.contextmanager
    def opened(self, context: Context) -> Iterator[Action]:
        with self.scoring(context) as scored:

            def act(run: Run) -> Row:
                policy = self.scored_form(engine_of(run.policy).function)
                row = scored(policy)
                score = row[self.metric]
                earlier = [each for each in run.history if self.metric in each]
                comparable = self._comparable(row, earlier)
                if context.writer:
                    if earlier and not comparable:
                        context.writer.folder.best_policy(self.name).unlink(missing_ok=True)
                    context.writer.keep_if_best(self.name, policy, score, self.sign)
                if self.may_stop and (reason := self._reason_to_stop(score, comparable)):
                    run.stop(reason)
                return row

            yield act

    @contextlib.contextmanager
    def scoring(self, context: Context) -> Iterator[Callable[[PolicyFunction], Row]]:
        spec = self.scored_form(context.policy).model.spec
        count = min(self.episodes, DEFAULT_NUM_ENVS)
        workers = min(context.envs.workers, count) if context.envs else 0
        env = against(self._keeping_score(self._env_beside(context.envs)), self.opponent)
        with opened(env, None, workers, count, context.envs) as envs:
            spec.require_playable(envs.spec, "the training one", "The environment to evaluate in")
            require_opponent(envs, self.opponent)
            if self.env is None and isinstance(envs, Games) and isinstance(context.envs, Games):
                envs.payoffs = context.envs.payoffs  # The games of training also show what kind of game it is.
            yield functools.partial(self._row, envs)

    def _row(self, envs: Envs, function: PolicyFunction) -> Row:
        policy = PolicyEngine.of(function)
        result = played(policy, envs, self.episodes, self.seed, self.max_episode_steps, self.opponent)
        info = info_of(result)
        if self._key is not None and (missing := np.count_nonzero(~np.isfinite(info[self.score]))):
            raise BellmaxError(
                f'The score is info["{self._key}"], and {missing} of {self.episodes} episodes ended without a finite '
                "number for it. Give one at the end of every episode, also of one that fails or runs out of time."
            )
        means = {"return": result.returns.mean(), "length": result.lengths.mean()}
        means |= finite_means(info)
        if result.opponent_returns is not None:
            margins = result.returns - result.opponent_returns
            means |= {"margin": margins.mean(), "margin_deviation": margins.std()}
            means |= outcomes.as_metrics(result.outcomes)
        return {f"{self.name}_{name}": float(mean) for name, mean in means.items()}

    def _comparable(self, row: Row, earlier: Sequence[Row]) -> Sequence[Row]:
        """Once a seeming contest has turned out to be none, the scores against random play no longer count."""
        margin = f"{self.name}_margin"
        if self.opponent is not None or margin in row:
            return earlier
        return earlier[max((index + 1 for index, each in enumerate(earlier) if margin in each), default=0) :]

    def _reason_to_stop(self, score: float, history: Sequence[Row]) -> str | None:
        if self.stop_at is not None and self.sign * score >= self.sign * self.stop_at:
            return f"{self.metric} has reached {score:,.5g}."
        scores = [*(row[self.metric] for row in history if self.metric in row), score]
        best = int(np.argmax(self.sign * np.array(scores)))
        if len(scores) - 1 - best >= (self.patience or math.inf):
            return f"{self.metric} has not beaten {scores[best]:,.5g} in {len(scores) - 1 - best} evaluations."
        return None

    @property
    def _key(self) -> str | None:
        return self.score.partition("/")[2] or None

    def _env_beside(self, trained: Envs | None) -> Any:
        if trained and (self.env is None or self.env is trained):
            return trained.source
        if self.env is None:
            raise BellmaxError("Evaluate needs an environment. Name one beside the dataset, or pass Evaluate(env=).")
        return self.env

    def _keeping_score(self, env: Any) -> Any:
        source = env.source if isinstance(env, Envs) else Env.of(env)
        if self._key is None or self._key in source.info:
            return env
        if isinstance(env, Envs):
            raise BellmaxError(f"The score is {self.score}, so make its batch from Env(info=({self._key!r},)).")
        return dataclasses.replace(source, info=(*source.info, self._key))


def default_evaluation(envs: Envs | None, agent: Agent, steps: int) -> Evaluate | tuple[Evaluate, ...] | None:
    """Only some games get one. Where a game needs a mixed strategy, only the sampled policy shows that."""
    if not isinstance(envs, Games) or not (schedule := default_schedule(envs, steps)):
        return None
    greedy = Evaluate(schedule[0], episodes=schedule[1], max_episode_steps=DEFAULT_MOVES)
    if not isinstance(model_shapes(agent, envs.spec), StochasticModel):
        return greedy
    return greedy, dataclasses.replace(greedy, name="sampled", sampled=True)
