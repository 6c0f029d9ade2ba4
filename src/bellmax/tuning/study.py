"""Runs a study's trials, repeats the best on fresh seeds, and keeps the record of both."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bellmax.acting.rules import player_of
from bellmax.envs.base import Envs
from bellmax.errors import BellmaxError, DivergenceError, UnmetLimitError, WarnOnce
from bellmax.evaluation.scores import DEFAULT_SEED
from bellmax.games.batch import SELF, Games
from bellmax.runs.evaluate import Evaluate
from bellmax.runs.experiment import Experiment
from bellmax.runs.jobs import ATTEMPTS, Job, JobOutcome, JobRunner
from bellmax.runs.stored import StoredFile
from bellmax.runs.triggers import Export
from bellmax.runs.writer import how_to_resume
from bellmax.settings.tags import untagged
from bellmax.tuning.finals import Final, finalists
from bellmax.tuning.record import BASE, StudyFolder, StudyRecord, Trial
from bellmax.tuning.search import TrialSampler
from bellmax.tuning.space import TrialValues, applied
from bellmax.tuning.trial import run_trial

EVALUATIONS = 5
EPISODES = 20
GAMES = 200
"""A game against an opponent gives little more than a win or a loss, so a score needs many."""
MAX_TRIALS = 10_000
"""The repeats' seeds start this far beyond the study's own, so that no trial has used them."""


class StudyEngine:
    """Owns a study's record. `stored_space` is the file that the search space came from, unless the user gave it."""

    def __init__(
        self,
        base: Experiment,
        record: StudyRecord,
        stored_space: StoredFile | None,
        folder: StudyFolder | None,
        progress: bool,
    ) -> None:
        self._stored_space = stored_space
        self.base = base
        self.record = record
        self.folder = folder
        self._progress = progress
        self._warn_once = WarnOnce()
        self.evaluation = _scoring_evaluation(base, record)
        self._search = TrialSampler(record, self.evaluation.sign)

    def say(self, text: str) -> None:
        if self._progress:
            print(text, file=sys.stderr, flush=True)

    def run(self, processes: int) -> list[Final]:
        """Runs the trials and repeats that are left, and returns the finalists' scores, with the defaults' first."""
        record = self.record
        done = f", of which {len(record.trials)} have ended" if record.trials else ""
        trials = f"{record.wanted} trials of {self.base.steps:,} steps{done}"
        agent = type(self.base.agent).__name__
        self.say(f"Tuning {agent} for {self.evaluation.metric}: {trials}, over {', '.join(record.space)}.")
        try:
            with contextlib.closing(JobRunner(min(processes, record.wanted), "processes")) as runner:
                runner.run(self._trials())
                if not any(trial.state == "complete" for trial in record.trials):
                    raise BellmaxError(f"Every trial failed. The last said: {record.trials[-1].error}")
                runner.run(self._repeats())
        except KeyboardInterrupt:
            self.say("Stopped." + (f" Continue with {how_to_resume(self.folder.path)}." if self.folder else ""))
            raise
        return [
            Final(trial, np.array([trial.repeats[str(index)] for index in range(record.repeats)], float))
            for trial in finalists(record, self.evaluation.sign)
        ]

    def _save(self) -> None:
        if self.folder:
            self.record.write(self.folder.record)

    def _trials(self) -> Iterator[Job]:
        ended = {trial.number for trial in self.record.trials}
        for number in sorted(set(range(self.record.wanted)) - ended):
            seed = self.base.seed + self.record.seed_offset + number
            trial = Trial(number, {} if number == BASE else self._search.suggest(seed))
            try:
                plan = self._plan(trial.values, seed, self.evaluation)
            except BellmaxError as error:  # Values that each work alone may contradict each other.
                self._end_trial(trial, JobOutcome(error, []))
                continue
            yield self._job(plan, trial, f"Trial {number}", functools.partial(self._end_trial, trial))

    def _job(self, plan: Experiment, trial: Trial, name: str, finish: Callable[[JobOutcome], None]) -> Job:
        if self._stored_space:  # Choices that are each harmless alone may not be so together.
            self._stored_space.check(plan)

        def discard(outcome: JobOutcome) -> None:
            trial.state, trial.evaluations = "complete", []
            self.say(f"{name} is run again. {str(outcome.error).splitlines()[0]}")

        return Job(functools.partial(run_trial, plan), functools.partial(self._report, trial), finish, discard)

    def _report(self, trial: Trial, number: int, score: float) -> bool:
        trial.evaluations.append((number, score))
        is_last = number >= self.base.steps // self.evaluation.every
        if trial.number != BASE and not is_last and self._search.is_hopeless(trial):
            trial.state = "pruned"
        return trial.state != "pruned"

    def _end_trial(self, trial: Trial, outcome: JobOutcome) -> None:
        if trial.number == BASE and outcome.error and not isinstance(outcome.error, DivergenceError | UnmetLimitError):
            raise outcome.error  # The fault is in what all trials share.
        if (error := self._error_in(outcome, trial)) is not None:
            trial.state, trial.error = "failed", error
        self.record.trials.append(trial)
        self._save()
        result = f"failed. {error.splitlines()[0]}" if error else f"{trial.score:,.5g}"
        result += ", pruned" if trial.state == "pruned" else ""
        self.say(f"Trial {trial.number} ({in_words(trial.values)}): {result}")

    def _error_in(self, outcome: JobOutcome, trial: Trial) -> str | None:
        for message in outcome.warnings:
            self._warn_once(message)
        if outcome.error is None and not trial.evaluations:
            return "A trigger stopped it before its first evaluation."
        return None if outcome.error is None else str(outcome.error)

    def _repeats(self) -> Iterator[Job]:
        """Yields the finalists' runs on fresh seeds, which are also scored on episodes that no trial was chosen by."""
        chosen = finalists(self.record, self.evaluation.sign)
        due = [(trial, index) for index in range(self.record.repeats) for trial in chosen]
        if due := [(trial, index) for trial, index in due if str(index) not in trial.repeats]:
            self.say(f"Training the defaults and the best {len(chosen) - 1} on {self.record.repeats} fresh seeds.")
        for trial, index in due:
            offset = self.record.seed_offset + index
            again = Trial(BASE, trial.values)  # A trial of that number is never pruned.
            plan = self._plan(trial.values, self.base.seed + MAX_TRIALS + offset, self._repeat_evaluation(index))
            finish = functools.partial(self._end_repeat, trial, index, again)
            yield self._job(plan, again, f"A repeat of trial {trial.number}", finish)

    def _repeat_evaluation(self, index: int) -> Evaluate:
        return dataclasses.replace(self.evaluation, seed=self.evaluation.seed + 1 + self.record.seed_offset + index)

    def baseline_scores(self) -> np.ndarray | None:
        """Returns the baseline's score on the episodes of each fresh seed, if there is a baseline."""
        baseline = self.base.rule if self.base.baseline is None else self.base.baseline
        if baseline is None:
            return None
        player = player_of(baseline, "The baseline")
        evaluations = map(self._repeat_evaluation, range(self.record.repeats))
        scores = np.array([each.score_of(player, self.base.env) for each in evaluations])
        self.say(f"The baseline scores {scores.mean():,.5g}.")
        return scores

    def _end_repeat(self, trial: Trial, index: int, again: Trial, outcome: JobOutcome) -> None:
        if outcome.cut_short:  # A failure would disqualify these settings for good.
            raise BellmaxError(
                f"A repeat of trial {trial.number} was killed or ran out of memory {ATTEMPTS} times, the last time "
                f"with no other beside it. {outcome.error} Free some memory, and resume the study or run it again."
            )
        if error := self._error_in(outcome, again):
            self.say(f"Trial {trial.number} failed on a fresh seed. {error.splitlines()[0]}")
        trial.repeats[str(index)] = None if error else again.score
        self._save()

    def _plan(self, values: TrialValues, seed: int, evaluation: Evaluate) -> Experiment:
        """Returns a trial's plan. Trials write no files, and already run in parallel, so they seldom get workers."""
        base = self.base
        others = [each for each in base.all_triggers if each is not self.evaluation and not isinstance(each, Export)]
        workers = 0 if base.workers == "auto" and not (base.source and base.source.has_own_timeout) else base.workers
        unwritten: dict[str, Any] = {"run_dir": None, "checkpoint_every": None, "export": None}
        unwritten |= {"baseline": None, "verdict": False}  # The study itself scores the trials and the baseline.
        plan = dataclasses.replace(
            base, seed=seed, workers=workers, evaluate=evaluation, triggers=tuple(others), **unwritten
        )
        return applied(plan, values)


def episodes_for(envs: Envs) -> int:
    """Returns the number of episodes in each evaluation. In a game, every seat gets the same number."""
    if not isinstance(envs, Games) or envs.default_opponent == SELF:
        return EPISODES
    return -(-GAMES // len(envs.seats)) * len(envs.seats)


def _scoring_evaluation(base: Experiment, record: StudyRecord) -> Evaluate:
    every = max(base.steps // EVALUATIONS, 1)
    usual = Evaluate(every, episodes=record.episodes, seed=DEFAULT_SEED + record.seed_offset)
    evaluation = next(iter(base.evaluations), usual)
    if evaluation.every > base.steps:
        raise BellmaxError(
            f"Evaluate's every is {evaluation.every:,}, so no trial of {base.steps:,} steps has a score."
        )
    return evaluation


def in_words(values: TrialValues) -> str:
    return ", ".join(f"{path} = {value}" for path, value in untagged(values).items()) or "default"
