"""The owner of a study: its trials, then its finals, and the record of both."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from bellmax.envs.base import Envs
from bellmax.errors import BellmaxError, DivergenceError, WarnOnce
from bellmax.evaluation.scores import DEFAULT_SEED
from bellmax.games.batch import SELF, Games
from bellmax.runs.evaluate import Evaluate
from bellmax.runs.experiment import Experiment
from bellmax.runs.stored import StoredFile
from bellmax.runs.triggers import Export
from bellmax.settings.tags import untagged
from bellmax.tuning import finals
from bellmax.tuning.jobs import ATTEMPTS, Crew, Job
from bellmax.tuning.record import BASE, StudyRecord, Trial
from bellmax.tuning.search import Search
from bellmax.tuning.space import TrialValues, applied
from bellmax.tuning.trial import TrialOutcome

EVALUATIONS = 5
EPISODES = 20
GAMES = 200
"""A game against an opponent gives little more than a win or a loss, so a score needs many."""
MAX_TRIALS = 10_000
"""Seeds from this far beyond the study's own are fresh."""


class StudyEngine:
    """`keep` is called whenever the record has changed. `stored_space` is the file that its space came from, if any."""

    def __init__(
        self,
        base: Experiment,
        record: StudyRecord,
        stored_space: StoredFile | None,
        keep: Callable[[], None],
        say: Callable[[str], None],
    ) -> None:
        self._stored_space = stored_space
        self._base = base
        self._record = record
        self._keep = keep
        self._say = say
        self._warn_once = WarnOnce()
        self.evaluation = evaluation_of(base, record)
        self._search = Search(record, self.evaluation.sign)

    def run(self, processes: int) -> list[finals.Final]:
        with Crew(processes) as crew:
            crew.run(self._trials())
            if not any(trial.state == "complete" for trial in self._record.trials):
                raise BellmaxError(f"Every trial failed. The last said: {self._record.trials[-1].error}")
            crew.run(self._repeats())
        return finals.finals(self._record, self.evaluation.sign)

    def _trials(self) -> Iterator[Job]:
        ended = {trial.number for trial in self._record.trials}
        for number in sorted(set(range(self._record.wanted)) - ended):
            seed = self._base.seed + self._record.seed_offset + number
            trial = Trial(number, {} if number == BASE else self._search.suggest(seed))
            try:
                plan = self._plan(trial.values, seed, self.evaluation)
            except BellmaxError as error:  # Values that each work alone may contradict each other.
                self._end_trial(trial, TrialOutcome(error, []))
                continue
            yield self._job(plan, trial, f"Trial {number}", functools.partial(self._end_trial, trial))

    def _job(self, plan: Experiment, trial: Trial, name: str, finish: Callable[[TrialOutcome], None]) -> Job:
        if self._stored_space:  # Choices that are each harmless alone may not be so together.
            self._stored_space.check(plan)

        def discard(outcome: TrialOutcome) -> None:
            trial.state, trial.evaluations = "complete", []
            self._say(f"{name} is run again. {str(outcome.error).splitlines()[0]}")

        return Job(plan, functools.partial(self._report, trial), finish, discard)

    def _report(self, trial: Trial, number: int, score: float) -> bool:
        trial.evaluations.append((number, score))
        is_last = number >= self._base.steps // self.evaluation.every
        if trial.number != BASE and not is_last and self._search.is_hopeless(trial):
            trial.state = "pruned"
        return trial.state != "pruned"

    def _end_trial(self, trial: Trial, outcome: TrialOutcome) -> None:
        if trial.number == BASE and outcome.error and not isinstance(outcome.error, DivergenceError):
            raise outcome.error  # The fault is in what all trials share.
        if (error := self._error_in(outcome, trial)) is not None:
            trial.state, trial.error = "failed", error
        self._record.trials.append(trial)
        self._keep()
        result = f"failed. {error.splitlines()[0]}" if error else f"{trial.score:,.5g}"
        result += ", pruned" if trial.state == "pruned" else ""
        self._say(f"Trial {trial.number} ({in_words(trial.values)}): {result}")

    def _error_in(self, outcome: TrialOutcome, trial: Trial) -> str | None:
        for message in outcome.warnings:
            self._warn_once(message)
        if outcome.error is None and not trial.evaluations:
            return "A trigger stopped it before its first evaluation."
        return None if outcome.error is None else str(outcome.error)

    def _repeats(self) -> Iterator[Job]:
        """On episodes that no trial was chosen by, too."""
        chosen = finals.finalists(self._record, self.evaluation.sign)
        due = [(trial, index) for index in range(self._record.repeats) for trial in chosen]
        if due := [(trial, index) for trial, index in due if str(index) not in trial.repeats]:
            self._say(
                f"Training the stock setting and the best {len(chosen) - 1} on {self._record.repeats} fresh seeds."
            )
        for trial, index in due:
            offset = self._record.seed_offset + index
            evaluation = dataclasses.replace(self.evaluation, seed=self.evaluation.seed + 1 + offset)
            again = Trial(BASE, trial.values)  # which is never pruned
            plan = self._plan(trial.values, self._base.seed + MAX_TRIALS + offset, evaluation)
            finish = functools.partial(self._end_repeat, trial, index, again)
            yield self._job(plan, again, f"A repeat of trial {trial.number}", finish)

    def _end_repeat(self, trial: Trial, index: int, again: Trial, outcome: TrialOutcome) -> None:
        if outcome.cut_short:  # A failure would disqualify these settings for good.
            raise BellmaxError(
                f"A repeat of trial {trial.number} was killed or ran out of memory {ATTEMPTS} times, the last time "
                f"with no other beside it. {outcome.error} Free some memory, and resume the study or run it again."
            )
        if error := self._error_in(outcome, again):
            self._say(f"Trial {trial.number} failed on a fresh seed. {error.splitlines()[0]}")
        trial.repeats[str(index)] = None if error else again.score
        self._keep()

    def _plan(self, values: TrialValues, seed: int, evaluation: Evaluate) -> Experiment:
        """Trials write nothing, and are themselves the parallelism."""
        base = self._base
        others = [each for each in base.all_triggers if each is not self.evaluation and not isinstance(each, Export)]
        workers = 0 if base.workers == "auto" and not (base.source and base.source.has_own_timeout) else base.workers
        unwritten: dict[str, Any] = {"run_dir": None, "checkpoint_every": None, "export": None}
        plan = dataclasses.replace(
            base, seed=seed, workers=workers, evaluate=evaluation, triggers=tuple(others), **unwritten
        )
        return applied(plan, values)


def seed_offset(seed: int) -> int:
    """Gives each study a block of seeds that is large enough for its trials and repeats."""
    return seed * 2 * MAX_TRIALS % 2**31


def episodes_for(envs: Envs) -> int:
    """The episodes of each evaluation. In a game, every seat gets as many."""
    if not isinstance(envs, Games) or envs.default_opponent == SELF:
        return EPISODES
    return -(-GAMES // len(envs.seats)) * len(envs.seats)


def evaluation_of(base: Experiment, record: StudyRecord) -> Evaluate:
    """The one that scores trials."""
    usual = Evaluate(
        max(base.steps // EVALUATIONS, 1), episodes=record.episodes, seed=DEFAULT_SEED + record.seed_offset
    )
    evaluation = next(iter(base.evaluations), usual)
    if evaluation.every > base.steps:
        raise BellmaxError(
            f"Evaluate's every is {evaluation.every:,}, so no trial of {base.steps:,} steps has a score."
        )
    return evaluation


def in_words(values: TrialValues) -> str:
    return ", ".join(f"{path} = {value}" for path, value in untagged(values).items()) or "stock"
