"""The score in a best policy's file holds only for the `Evaluate` that gave it, which a resume may change."""

from collections.abc import Mapping
from typing import Any

from bellmax.errors import FileError
from bellmax.policies import storage
from bellmax.runs.evaluate import Evaluate
from bellmax.runs.experiment import Experiment
from bellmax.runs.triggers import Context
from bellmax.runs.writer import Rescored
from bellmax.settings.tables import differences, listed, to_table
from bellmax.settings.tags import is_code

WITHOUT_EFFECT = ("every", "stop_at", "patience", "minimize")


def scored_anew(plan: Experiment, stored: Mapping[str, Any], context: Context) -> list[Rescored]:
    """The best policies whose scores no longer hold."""
    before = {table["name"]: table for table in listed(stored.get("evaluate"))}
    found = (_rescored(plan, trigger, before.get(trigger.name), context) for trigger in plan.evaluations)
    return list(filter(None, found))


def _rescored(plan: Experiment, trigger: Evaluate, before: dict[str, Any] | None, context: Context) -> Rescored | None:
    assert context.writer is not None
    now = to_table(trigger)
    changes = differences(before | {name: now[name] for name in WITHOUT_EFFECT}, now) if before else []
    if before and not changes and not is_code(now):  # A change in code shows only in the score.
        return None
    path = context.writer.folder.best_policy(trigger.name)
    try:
        old_score = storage.score_in(path)
        policy = trigger.scored_form(storage.load(path, plan.agent.network, lambda spec: type(context.policy.model)))
    except FileError:  # There is none to beat.
        return None
    with trigger.scoring(context) as scored:
        score = scored(policy)[trigger.metric]
    if old_score is None or (score == old_score and not changes):
        return None
    return Rescored(path, policy, old_score, score, changes)
