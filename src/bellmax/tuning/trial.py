"""One training run of a study."""

import dataclasses

from bellmax.errors import UnmetLimitError
from bellmax.policies.policy import engine_of
from bellmax.runs.experiment import Experiment
from bellmax.runs.jobs import Reporter
from bellmax.runs.run import Run
from bellmax.runs.train import run_experiment
from bellmax.runs.triggers import Every


def run_trial(plan: Experiment, report: Reporter) -> None:
    """Trains one trial, and reports each score of the plan's first `Evaluate`.

    A trial that chooses among its policies has one score, which is that of the policy that it delivers. An earlier
    score could owe its height to a broken limit, and so is no reason to prune another trial.
    """
    evaluation = plan.evaluations[0]

    def ask(run: Run) -> None:
        if not report(run.steps // evaluation.every, run.metrics[evaluation.metric]):
            run.stop()

    def run_and_score() -> None:
        run = run_experiment(plan, resume=False, progress=False)
        if not run.meets_limits:
            raise UnmetLimitError(run.findings[0])
        policy = run.policy.sampled() if evaluation.sampled else run.policy
        report(run.steps // evaluation.every, evaluation.score_of(engine_of(policy), plan.env))

    chooses_policy = plan.rule is not None or bool(plan.source and plan.source.constraints)
    watched = dataclasses.replace(plan, triggers=(*plan.triggers, Every(evaluation.every, ask)))
    if chooses_policy:
        run_and_score()
    else:
        run_experiment(watched, resume=False, progress=False)
