"""The owner of a study: its trials, then its finals, and the record of both."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

from bellmax.envs.doubts import Doubts
from bellmax.errors import BellmaxError, DivergenceError
from bellmax.runs.evaluate import Evaluate
from bellmax.runs.experiment import Experiment
from bellmax.runs.triggers import Export
from bellmax.settings.given import with_given
from bellmax.settings.tags import untagged
from bellmax.tuning import finals
from bellmax.tuning.jobs import Crew, Job
from bellmax.tuning.record import STOCK, Record, Trial
from bellmax.tuning.search import Search
from bellmax.tuning.space import Values, applied
from bellmax.tuning.trial import Outcome

EVALUATIONS = 5
EPISODES = 20
MAX_TRIALS = 10_000
"""Seeds from this far beyond the study's own are fresh."""


class StudyEngine:
    """`keep` is called whenever the record has changed."""

    def __init__(self, stock: Experiment, record: Record, keep: Callable[[], None], say: Callable[[str], None]) -> None:
        self._stock = stock
        self._record = record
        self._keep = keep
        self._say = say
        self._doubts = Doubts()
        self.evaluation = evaluation_of(stock)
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
            seed = self._stock.seed + number
            trial = Trial(number, {} if number == STOCK else self._search.suggest(seed))
            try:
                plan = self._plan(trial.values, seed, self.evaluation)
            except BellmaxError as error:  # Values that each work alone may contradict each other.
                self._end_trial(trial, Outcome(error, []))
                continue
            yield Job(plan, functools.partial(self._report, trial), functools.partial(self._end_trial, trial))

    def _report(self, trial: Trial, number: int, score: float) -> bool:
        trial.evaluations.append((number, score))
        is_last = number >= self._stock.steps // self.evaluation.every
        if trial.number != STOCK and not is_last and self._search.is_hopeless(trial):
            trial.state = "pruned"
        return trial.state != "pruned"

    def _end_trial(self, trial: Trial, outcome: Outcome) -> None:
        if trial.number == STOCK and outcome.error and not isinstance(outcome.error, DivergenceError):
            raise outcome.error  # The fault is in what all trials share.
        if (error := self._error_in(outcome, trial)) is not None:
            trial.state, trial.error = "failed", error
        self._record.trials.append(trial)
        self._keep()
        result = f"failed. {error.splitlines()[0]}" if error else f"{trial.score:,.5g}"
        result += ", pruned" if trial.state == "pruned" else ""
        self._say(f"Trial {trial.number} ({in_words(trial.values)}): {result}")

    def _error_in(self, outcome: Outcome, trial: Trial) -> str | None:
        for message in outcome.warnings:
            self._doubts(message)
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
            evaluation = dataclasses.replace(self.evaluation, seed=self.evaluation.seed + 1 + index)
            again = Trial(STOCK, trial.values)  # which is never pruned
            plan = self._plan(trial.values, self._stock.seed + MAX_TRIALS + index, evaluation)
            finish = functools.partial(self._end_repeat, trial, index, again)
            yield Job(plan, functools.partial(self._report, again), finish)

    def _end_repeat(self, trial: Trial, index: int, again: Trial, outcome: Outcome) -> None:
        if error := self._error_in(outcome, again):
            self._say(f"Trial {trial.number} failed on a fresh seed. {error.splitlines()[0]}")
        trial.repeats[str(index)] = None if error else again.score
        self._keep()

    def _plan(self, values: Values, seed: int, evaluation: Evaluate) -> Experiment:
        """Trials write nothing, and are themselves the parallelism."""
        stock = self._stock
        others = [each for each in stock.all_triggers if each is not self.evaluation and not isinstance(each, Export)]
        workers = (
            0 if stock.workers == "auto" and not (stock.source and stock.source.has_own_timeout) else stock.workers
        )
        unwritten = {"run_dir": None, "checkpoint_every": None, "export": None}
        plan = with_given(stock, seed=seed, workers=workers, evaluate=evaluation, triggers=others, **unwritten)
        return applied(plan, values)


def evaluation_of(stock: Experiment) -> Evaluate:
    """The one that scores trials."""
    evaluation = next(iter(stock.evaluations), Evaluate(max(stock.steps // EVALUATIONS, 1), episodes=EPISODES))
    if evaluation.every > stock.steps:
        raise BellmaxError(
            f"Evaluate's every is {evaluation.every:,}, so no trial of {stock.steps:,} steps has a score."
        )
    return evaluation


def in_words(values: Values) -> str:
    return ", ".join(f"{path} = {value}" for path, value in untagged(values).items()) or "stock"
