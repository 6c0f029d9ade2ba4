"""Asks Optuna what to try next and which trials to prune. It is given the whole record for each question."""

import math
from typing import Any

from bellmax.errors import import_extra
from bellmax.tuning.record import StudyRecord, Trial
from bellmax.tuning.space import TrialValues

RANDOM_TRIALS = 8
UNPRUNED_TRIALS = 4
"""The number of trials that must be complete before their median is used for pruning."""
FIRST_PRUNING = 2
"""The first evaluation at which a trial may be pruned. Earlier, a slow start cannot be told from a bad one."""


class TrialSampler:
    """Suggests and prunes trials. `sign` is the factor, 1 or -1, that makes better scores larger."""

    def __init__(self, record: StudyRecord, sign: int) -> None:
        self._optuna = import_extra("optuna", "tune")
        self._record = record
        self._sign = sign
        self._distributions = {path: self._distribution(entry) for path, entry in record.space.items()}

    def suggest(self, seed: int) -> TrialValues:
        drawn = self._study(seed).ask(self._distributions).params
        return {path: self._value(path, drawn[path]) for path in self._record.space}

    def is_hopeless(self, trial: Trial) -> bool:
        asked = self._study(seed=0).ask()
        for number, score in trial.evaluations:
            asked.report(self._sign * score, number)
        return bool(asked.should_prune())

    def _value(self, path: str, drawn: Any) -> Any:
        entry = self._record.space[path]
        if isinstance(entry, list):
            return entry[drawn]
        return drawn if entry["whole"] else _rounded(drawn, entry["low"], entry["high"])

    def _distribution(self, entry: Any) -> Any:
        kinds = self._optuna.distributions
        if isinstance(entry, list):  # by index, since a choice may be a list or a table
            return kinds.CategoricalDistribution(range(len(entry)))
        if entry["whole"]:
            return kinds.IntDistribution(int(entry["low"]), int(entry["high"]), log=entry["log"])
        return kinds.FloatDistribution(entry["low"], entry["high"], log=entry["log"])

    def _study(self, seed: int) -> Any:
        optuna = self._optuna
        sampler = optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=RANDOM_TRIALS, multivariate=False)
        pruner = optuna.pruners.MedianPruner(UNPRUNED_TRIALS, FIRST_PRUNING)
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
        optuna.logging.set_verbosity(verbosity)
        study.add_trials(map(self._optuna_trial, self._record.trials))
        return study

    def _optuna_trial(self, trial: Trial) -> Any:
        """Converts a trial. A failure counts as pruned, which the sampler avoids, since it ignores failed trials."""
        space, states = self._record.space, self._optuna.trial.TrialState
        is_complete = trial.state == "complete"
        evaluations = [] if trial.state == "failed" else trial.evaluations
        return self._optuna.trial.create_trial(
            state=states.COMPLETE if is_complete else states.PRUNED,
            value=self._sign * trial.score if is_complete else None,
            params={
                path: space[path].index(value) if isinstance(space[path], list) else value
                for path, value in trial.values.items()
            },
            distributions={path: self._distributions[path] for path in trial.values},
            intermediate_values={number: self._sign * score for number, score in evaluations},
        )


def _rounded(value: float, low: float, high: float) -> float:
    """Rounds to three significant digits, plus as many as the ends of the interval have in common."""
    digits = 3 + round(math.log10(max(abs(low), abs(high)) / (high - low)))
    return min(max(float(f"{value:.{digits}g}"), low), high)
