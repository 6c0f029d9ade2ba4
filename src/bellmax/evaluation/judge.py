"""Reaches a run's verdict, within the steps that Bellmax may spend on evaluation."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from bellmax.acting.rules import Player, player_of
from bellmax.envs.base import Envs
from bellmax.envs.make import opened
from bellmax.envs.python.batch import PythonBatch
from bellmax.envs.python.counters import keeping_shared_state
from bellmax.envs.rules import RANDOM, Rule
from bellmax.errors import BellmaxError, EnvError, warn, with_traceback
from bellmax.evaluation import constants
from bellmax.evaluation.budget import BudgetedPlay, InterruptedPlayError
from bellmax.evaluation.comparisons import COMPARED_EPISODES, COMPARISON_SEED
from bellmax.evaluation.evidence import Evidence
from bellmax.evaluation.scores import DEFAULT_NUM_ENVS, against
from bellmax.evaluation.start import Start
from bellmax.evaluation.verdict import BASELINE, CONSTANT, POLICY, START, Verdict
from bellmax.games.batch import SELF, Games
from bellmax.policies.engine import PolicyEngine
from bellmax.settings.tables import listed

SHARE, SHARE_WITH_A_BASELINE = 0.1, 0.5
"""The most steps that evaluation may take, as a share of the run's."""
PREVIEW_SHARE, PREVIEW_EPISODES = 0.05, 10
SHORT_STEPS, MOST_EPISODES = 5_000, 500
"""Where episodes are short, each rival plays this many steps, but no more episodes than this."""
FEWEST = {START: 2, RANDOM: 3, CONSTANT: 5}
"""The rivals of a policy that has no baseline. Each takes part only if all can then play this many episodes."""
FEWEST_AFTER_A_WARM_START = 10
"""The same number for random and constant actions, where the comparison with step 0 matters most."""


class NoVerdictError(Exception):
    """Says in a sentence why a run cannot tell how good its policy is."""


class EndlessError(NoVerdictError):
    """The reason is an episode that did not end."""


class Judge:
    """Scores a run's last policy in fresh copies of `trained`, or in that batch itself where none can be made."""

    def __init__(self, trained: Envs | None, baseline: Any, name: str | None, seed: int, workers: int) -> None:
        self._trained = trained
        self.baseline = None if baseline is None else player_of(baseline, "The baseline")
        self.seed = seed
        self._workers = workers
        self.preview = Verdict(baseline=name)
        """The baseline's score before training, which the progress display and plots show."""

    @contextlib.contextmanager
    def _copies_of(self, trained: Envs, may_use_trained: bool) -> Iterator[Callable[[], Envs]]:
        """Provides a function that makes a single new environment like the training ones.

        It returns the last one again for a batch or a lone object, or where no further one can be made.
        """
        is_single = trained.source.is_factory and isinstance(trained, PythonBatch)
        count = 1 if is_single else DEFAULT_NUM_ENVS if trained.source.is_factory and not trained.simulators() else None
        env, made = against(trained.source, opponent_in(trained)), list[Envs]()

        def new_envs() -> Envs:
            try:
                if is_single or not made:
                    made.append(stack.enter_context(opened(env, count, self._workers, 1, beside=trained)))
            except EnvError as error:  # A licence or a port may allow only so many.
                if not made and not may_use_trained:
                    raise NoVerdictError(str(error)) from None
            return made[-1] if made else trained

        with contextlib.ExitStack() as stack:
            yield new_envs

    def try_baseline(self, steps: int) -> None:
        """Plays a few episodes of the baseline before training, which also shows a fault in it at once.

        It is left out where it could change training: with a single simulator, and with a game's opponents.
        """
        trained, budget = self._trained, int(PREVIEW_SHARE * steps)
        if self.baseline is None or trained is None or trained.seats or not trained.source.is_factory:
            return
        unchanged = keeping_shared_state(trained.simulators(), trained.source.make)
        with (
            contextlib.suppress(NoVerdictError),
            unchanged,
            self._copies_of(trained, may_use_trained=False) as new_envs,
        ):
            play, comparison = BudgetedPlay(new_envs, budget, self.seed, None, lambda: False), None
            if play.add(BASELINE, self.baseline):
                play.play_on(PREVIEW_EPISODES)
                comparison = play.comparison()
            self.preview = Verdict(comparison, budget - play.left, baseline=self.preview.baseline)

    def __call__(
        self, policy: PolicyEngine, start: Start, spent: int, run: Evidence, is_stopped: Callable[[], bool]
    ) -> Verdict:
        """Returns the verdict. A failure only gives a warning, since the run may be the only holder of the policy.

        `spent` is the steps that the run's other evaluations have taken.
        """
        spent += self.preview.evaluation_steps
        share = SHARE if self.baseline is None and not run.constraints else SHARE_WITH_A_BASELINE
        budget = int(share * run.steps) - spent
        verdict, play = Verdict(baseline=self.preview.baseline), None
        try:
            trained = self._require_a_chance(budget, run)
            with self._copies_of(trained, may_use_trained=True) as new_envs:
                play = BudgetedPlay(new_envs, budget, self.seed, opponent_in(trained), is_stopped)
                policy = PolicyEngine.of(policy.function)
                verdict = self._judged(play, policy, start.first_policy(policy), run, verdict)
        except NoVerdictError as reason:
            is_endless = isinstance(reason, EndlessError)
            verdict = dataclasses.replace(verdict, obstacle=str(reason), has_endless_episodes=is_endless)
        except InterruptedPlayError:
            verdict = dataclasses.replace(verdict, obstacle="Its evaluation was interrupted.")
        except BellmaxError as error:
            warn(f"The policy is trained, but could not be evaluated. {with_traceback(error)}")
            verdict = dataclasses.replace(verdict, obstacle=f"Its evaluation failed. {str(error).splitlines()[0]}")
        return dataclasses.replace(verdict, evaluation_steps=spent + (budget - play.left if play else 0))

    def _require_a_chance(self, budget: int, run: Evidence) -> Envs:
        if self._trained is None:
            raise NoVerdictError("It has no environment to play in.")
        if self._trained.has_running_statistics:
            raise NoVerdictError("A wrapper normalizes by running statistics, which a fresh environment lacks.")
        lengths = run.values("length")
        if not len(lengths) and not run.is_offline and budget < 2 * run.steps / self._trained.columns:
            raise EndlessError("No training episode has ended.")
        if budget < 2 * (lengths[-1] if len(lengths) else 1):
            raise NoVerdictError(f"The {max(budget, 0):,} steps that it may spend on evaluation are too few.")
        return self._trained

    def _judged(
        self, play: BudgetedPlay, policy: PolicyEngine, first: PolicyEngine | None, run: Evidence, verdict: Verdict
    ) -> Verdict:
        spec, budget = play.envs.spec, play.left
        taken, taken_first = constants.TakenActions(spec), constants.TakenActions(spec)
        if not play.add(POLICY, policy, taken):
            raise EndlessError(f"Its first episode had not ended after {budget - play.left:,} steps.")
        if self.baseline is not None and not play.add(BASELINE, self.baseline):
            raise EndlessError(f"The baseline's first episode had not ended within the {budget:,} steps allowed.")
        length = play.longest(POLICY)
        most = int(np.clip(SHORT_STEPS // length, COMPARED_EPISODES, MOST_EPISODES))
        untrained_length = next(iter(run.values("length")), length)

        def has_room_for(name: str) -> bool:
            is_minor = run.started_from_a_policy and name != START
            is_wanted = self.baseline is None or (run.started_from_a_policy and name == START)
            is_wanted &= not run.started_from_a_rule  # Its plant has been spared random actions so far.
            is_wanted &= name != CONSTANT or not run.constraints  # The search for the best one knows no limits.
            return is_wanted and play.affords(FEWEST_AFTER_A_WARM_START if is_minor else FEWEST[name], untrained_length)

        if first and has_room_for(START):
            play.add(START, first, taken_first, is_optional=True)
        if has_room_for(RANDOM):
            play.add(RANDOM, player_of(RANDOM), is_optional=True)
        constant = None
        if has_room_for(CONSTANT):
            constant = constants.best_constant(play, taken.typical, max(length, untrained_length), most // 5)
        if constant:
            play.add(CONSTANT, rule := constants.rule_for(spec, constant), is_optional=True)
            verdict = dataclasses.replace(verdict, constant=rule.name)
        play.play_on(most)
        if name := next((name for name in (POLICY, BASELINE) if name in play.endless), None):
            raise EndlessError(f"An episode of the {name} had not ended after {play.endless[name]:,} steps.")
        comparison = play.comparison()
        usual = {CONSTANT: constant, START: taken_first.typical if START in comparison.evaluations else None}
        acts_like = tuple(name for name, action in usual.items() if action and taken.stay_near(action))
        uses = uses_of(self.baseline)
        return dataclasses.replace(verdict, comparison=comparison, acts_like=acts_like, baseline_uses=uses)


def unused_seed(settings: Mapping[str, Any]) -> int:
    """Returns a seed whose episodes have neither trained the policy of the run with these settings, nor chosen it."""
    used = {each.get("seed") for each in (settings, *listed(settings.get("evaluate")))}
    return next(seed for seed in itertools.count(COMPARISON_SEED) if seed not in used)


def opponent_in(trained: Envs) -> Any:
    return (trained.default_opponent or SELF) if isinstance(trained, Games) else None


def uses_of(baseline: Player | None) -> tuple[str, ...]:
    if not isinstance(baseline, Rule):
        return ()
    return tuple(name for name in baseline.extras if name != "mask") + ("state",) * baseline.has_reset
