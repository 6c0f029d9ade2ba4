"""Keeps the most promising policies of a run, and in the end chooses the best of them that meets the limits."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from bellmax.acting.collectors import MAX_EPISODE_STEPS
from bellmax.data.experience import Rollout
from bellmax.envs.base import Envs
from bellmax.evaluation.budget import ENDLESS, InterruptedPlayError
from bellmax.evaluation.costs import clearly_exceeded
from bellmax.evaluation.delivery import CONFIDENCE, CONFIDENCE_TO_REPLACE, DeliveryRecord, cautious_cost, unmet_in
from bellmax.evaluation.episodes import Episode, Observer, Scorer
from bellmax.evaluation.scores import Evaluation, cost_scores, evaluation_from_json, evaluation_to_json, summed_up
from bellmax.policies.engine import PolicyEngine
from bellmax.storage.checkpoints import Snapshot
from bellmax.storage.names import fill, named_arrays

SELECTION_SEED = 3_000_000
"""The run's seed is added to this, which is far from the seeds of `Evaluate` and of the verdict."""
MOST_ENVS = 16
CHECKS, PLAIN_CHECKS = 40, 10
"""The policy is checked up to this many times in a run with limits. Without limits, the steps go to fewer checks."""
CHECK_STEPS, CHECK_EPISODES = 2_000, 8
TRIAL_STEPS, TRIAL_EPISODES = 40_000, 100
"""A check and a closing trial each play at most so many steps or so many episodes, whichever is more."""
FALLBACKS = (0.9, 0.8, 0.65)
"""The policies at these shares of a run are kept, since training aims further inside the limits until near its end."""
TRIAL_SPACING = 2**26
"""With limits, each trial has its own episodes from a multiple of this number on, until a policy has passed one.
Unlucky episodes would otherwise fail them all."""
LOOKS = 16
"""A trial is looked at about this many times, to see if it can be given up."""
UNKNOWN_LENGTH = 1_000
"""Episodes are cut at this length until one has ended, since they may never end."""


class Candidate(NamedTuple):
    step: int
    arrays: dict[str, np.ndarray]
    check: Evaluation
    suspect: list[str]

    @property
    def score(self) -> float:
        return float(self.check.returns.mean())


class ClosingTrial(NamedTuple):
    candidate: Candidate
    result: Evaluation
    unmet: list[str]


class SelectionBudget(NamedTuple):
    """The simulator steps that the checks and the closing trials may take, as shares of the run's steps."""

    checks: float
    trials: float


BUDGET, BUDGET_BESIDE_A_BASELINE = SelectionBudget(checks=0.12, trials=0.3), SelectionBudget(checks=0.1, trials=0.22)
"""These leave the verdict some of the steps that evaluation may take in all, which are half as many as the run's."""


class Selection:
    """Scores a run's policies in `envs`.

    With limits, every evaluation plays new episodes, so that a policy's luck in one cannot carry over to the trial that
    confirms it. Without limits all play the same ones, which shows small differences in return best.
    """

    kind = "selection"

    def __init__(
        self, envs: Envs, seed: int, opponent: Any, budget: SelectionBudget, total: int, keeps_first: bool
    ) -> None:
        self._envs = envs
        self._seed = seed
        self._opponent = opponent
        self._budget = budget
        self._total = total
        self._keeps_first = keeps_first
        self._constraints = dict(envs.spec.constraints)
        self._candidates: list[Candidate] = []
        self._episodes = 0
        self.training_length = self._played_length = 0.0
        """The recent mean length of an episode in training and in evaluation. Each is 0 while it is not known."""
        self.longest = 0.0
        """The longest episode that has ended, in training or in evaluation."""
        self.spent = 0

    def add_lengths(self, lengths: np.ndarray) -> None:
        """Takes the lengths of some training episodes that have ended."""
        self.training_length, self.longest = float(lengths.mean()), max(self.longest, float(lengths.max()))

    def check(
        self, policy: PolicyEngine, step: int, observer: Observer, is_forced: bool = False, suspect: Iterable[str] = ()
    ) -> Evaluation | None:
        """Scores the policy and keeps it as a candidate, if the steps so far have earned enough episodes for that.

        `suspect` has the keys of the limits that this policy cannot be shown to meet, whatever a trial gives.
        """
        fewest, first = (2, self._episodes) if self._constraints else (1, 0)
        allowed, is_new = (
            self._budget.checks * step - self.spent,
            not self._candidates or self._candidates[-1].step < step,
        )
        if not is_new or (allowed < max(fewest, self._common_episodes) * self._length and not is_forced):
            return None
        episodes = self._play(policy, range(first, first + fewest), observer)  # These show how long the others will be.
        allowed = allowed if self._constraints else self._budget.checks * self._total / PLAIN_CHECKS
        count = self._common_episodes or int(
            min(allowed, max(CHECK_STEPS, CHECK_EPISODES * self._length)) / self._length
        )
        episodes += self._play(policy, range(first + fewest, first + count), observer) if count > fewest else []
        self._episodes += len(episodes)
        result = summed_up(episodes, self._envs)
        self._candidates.append(Candidate(step, named_arrays(policy.function), result, list(suspect)))
        self._candidates = sorted(self._ranked(), key=lambda each: each.step)
        return result

    @property
    def _common_episodes(self) -> int:
        """The number of episodes that every check must play, or 0 if that is still open or may vary."""
        return len(self._candidates[0].check.returns) if self._candidates and not self._constraints else 0

    @property
    def _length(self) -> float:
        """The steps that the next episode is expected to take."""
        return self._played_length or self.training_length or UNKNOWN_LENGTH

    def trial_episodes(self, steps: float | None = None) -> int:
        """Returns the number of episodes in a trial when these steps are left, or by default in the first trial."""
        steps = self._budget.trials * self._total if steps is None else steps
        share = 1 / 2 if self._constraints else 1 / 3
        most = max(TRIAL_STEPS / self._length, TRIAL_EPISODES) / (1 if self._constraints else 5)
        return max(int(min(share * steps / self._length, most)), 2)

    def deliver(
        self, like: PolicyEngine, steps: int, is_stopped: Callable[[], bool]
    ) -> tuple[PolicyEngine, DeliveryRecord]:
        """Tries the candidates in turn. Once one has met the limits, only those that promise more are tried.

        The policy that stands for the rule is always tried, since the run must not deliver a worse one.
        """

        def watch(piece: Rollout) -> None:
            if is_stopped():
                raise InterruptedPlayError

        before, trials, best, first = self.spent, list[ClosingTrial](), None, 0
        for candidate in self._ranked():
            left = before + self._budget.trials * steps - self.spent
            is_rule = self._keeps_first and candidate is self._candidates[0]
            if best and not is_rule and (left < 2 * self._length or candidate.score <= best.candidate.score):
                continue
            first += TRIAL_SPACING * (best is None and bool(self._constraints))
            trials.append(trial := self._trial(candidate, like, first, left, best and best.result, watch))
            if not trial.unmet and (best is None or _lead(trial.result, best.result) > 0):
                best = trial
        chosen, result, unmet = best or min(trials, key=lambda each: self._distance(each.result))
        policy = self._policy(chosen, like)
        if unmet:  # Its trial was given up, and the user should get a better figure for how near it came.
            count = self.trial_episodes(before + self._budget.trials * steps - self.spent)
            if count > len(result.returns):
                result = summed_up(self._play(policy, range(first + TRIAL_SPACING)[-count:], watch), self._envs)
        is_imitation = self._keeps_first and chosen is self._candidates[0]
        spent, self.spent = self.spent - before, before
        return policy, DeliveryRecord(chosen.step, result, tuple(unmet), spent, is_imitation, bool(trials[0].unmet))

    def _trial(
        self,
        candidate: Candidate,
        like: PolicyEngine,
        first: int,
        steps: float,
        rival: Evaluation | None,
        watch: Observer,
    ) -> ClosingTrial:
        """Plays episodes from the number `first` on. It may give up early, but only their lengths can end it well."""
        policy, episodes = self._policy(candidate, like), list[Episode]()
        self._played_length = float(candidate.check.lengths.mean())
        count = len(rival.returns) if rival and not self._constraints else self.trial_episodes(steps)
        while len(episodes) < count:
            at_once = max(self._envs.num_envs, count // LOOKS)
            episodes += self._play(policy, range(first + len(episodes), first + count)[:at_once], watch)
            result = summed_up(episodes, self._envs)
            if self._is_hopeless(result, count) or (rival and len(episodes) > 3 and _lead(result, rival, 2) < 0):
                break
            if sum(each.steps for each in episodes) > steps and len(episodes) > 1:
                break
        # The sum over an episode that was cut says too little about the whole.
        is_cut = any(each.is_cut for each in episodes)
        unknown = [key for key, each in self._constraints.items() if is_cut and each.per_step is None]
        unmet = unmet_in(result, CONFIDENCE_TO_REPLACE if rival else CONFIDENCE)
        return ClosingTrial(candidate, result, list(dict.fromkeys([*unmet, *unknown, *candidate.suspect])))

    def _is_hopeless(self, result: Evaluation, planned: int) -> bool:
        """Whether a trial is bound to fail. Playing on would waste steps, and put the plant through more violations."""
        share, checks = len(result.returns) / planned, [each.check for each in self._candidates]
        for key, constraint in self._constraints.items():
            own, *others = (constraint.excess(cost_scores(each, key)) for each in (result, *checks))
            at_best = share * own.mean() + (1 - share) * np.concatenate([own, *others]).min()
            if at_best > 0 and key in result.exceeded:
                return True
        return bool(result.exceeded if share >= 0.5 else clearly_exceeded(result))

    def _play(self, policy: PolicyEngine, numbers: range, observer: Observer) -> list[Episode]:
        limit = min(max(math.ceil(ENDLESS * self.longest), UNKNOWN_LENGTH), MAX_EPISODE_STEPS)
        scorer = Scorer(policy, self._envs, self._seed, self._opponent)
        episodes = scorer.play(numbers, limit, observer)
        self.spent += scorer.steps
        self._played_length = float(np.mean([max(each.steps, 1) for each in episodes]))
        self.longest = max([self.longest, *(each.steps for each in episodes if not each.is_cut)])
        return episodes

    def _ranked(self) -> list[Candidate]:
        """Returns the candidates that are worth a trial, in the order in which to try them."""

        def ranking() -> Iterator[Candidate]:
            newest = self._candidates[::-1]
            by_score = sorted(newest, key=lambda each: -each.score)
            yield newest[0]
            for share in FALLBACKS if self._constraints else ():
                yield from [each for each in newest if each.step <= share * self._total][:1]
            yield from [each for each in by_score if not each.check.exceeded][:2]
            if self._constraints:
                yield from [each for each in by_score if not unmet_in(each.check)][:1]
                yield min(newest, key=lambda each: self._distance(each.check))
            yield from self._candidates[: self._keeps_first]

        return list({each.step: each for each in ranking()}.values())

    def _distance(self, result: Evaluation) -> float:
        """Returns the largest excess over a limit, each in terms of the excesses that the candidates have."""

        def excess(of: Evaluation, key: str) -> float:
            cost = cautious_cost(of, key)
            return float(self._constraints[key].excess(cost if math.isfinite(cost) else of.cost(key).value))

        units = {key: np.mean([abs(excess(each.check, key)) for each in self._candidates]) for key in self._constraints}
        return max((excess(result, key) / (unit or 1) for key, unit in units.items()), default=0.0)

    @staticmethod
    def _policy(candidate: Candidate, like: PolicyEngine) -> PolicyEngine:
        return PolicyEngine.of(fill(like.function, candidate.arrays))

    def snapshot(self) -> Snapshot:
        kept = [each._asdict() | {"check": evaluation_to_json(each.check)} for each in self._candidates]
        lengths = [self.training_length, self._played_length, self.longest]
        return {"candidates": kept, "episodes": self._episodes, "lengths": lengths, "spent": self.spent}

    def restore(self, snapshot: Snapshot) -> None:
        saved = snapshot["candidates"]
        self._candidates = [Candidate(**each)._replace(check=evaluation_from_json(each["check"])) for each in saved]
        self.training_length, self._played_length, self.longest = snapshot["lengths"]
        self._episodes, self.spent = snapshot["episodes"], snapshot["spent"]


def _lead(result: Evaluation, rival: Evaluation, errors: float = 0) -> float:
    """Returns the mean lead in return on the episodes that both have played, plus so many of its standard errors."""
    count = min(len(result.returns), len(rival.returns))
    gaps = result.returns[:count] - rival.returns[:count]
    return float(gaps.mean() + errors * gaps.std() / math.sqrt(max(count - 1, 1)))
