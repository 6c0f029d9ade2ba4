"""`tune` checks a study's arguments, opens its folder, and reports what it found."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from bellmax.agents.base import Agent
from bellmax.compute import platforms
from bellmax.data.specs import EnvSpec
from bellmax.envs.make import cores, opened
from bellmax.errors import BellmaxError, import_extra, kept_warnings, shell_word
from bellmax.runs.experiment import Experiment
from bellmax.runs.opponents import KeptOpponents
from bellmax.runs.stored import StoredFile, texts_in
from bellmax.settings import Settings, checked
from bellmax.settings.schema import Default, at_most, check_names, hints
from bellmax.settings.tables import differences
from bellmax.settings.tags import untagged
from bellmax.storage.files import PathLike
from bellmax.storage.folder import RunFolder, read_table, write_table
from bellmax.tables.decisions import LogSource
from bellmax.tables.log import Log
from bellmax.tuning import finals
from bellmax.tuning.record import StudyFolder, StudyRecord
from bellmax.tuning.space import SearchSpace, applied, choices_applied, default_space, read_space, require_usable
from bellmax.tuning.study import EPISODES, MAX_TRIALS, StudyEngine, episodes_for, in_words

DEFAULT_TRIALS = Default(30)
DEFAULT_REPEATS = Default(5)


class Budget(Settings):
    trials: Annotated[int, at_most(MAX_TRIALS, least=2)] = int(DEFAULT_TRIALS)
    """The number of settings to try. The first trial has the defaults."""
    repeats: Annotated[int, at_most(1_000, least=2)] = int(DEFAULT_REPEATS)
    """The number of fresh seeds on which the defaults and the best three trials are trained again."""
    processes: Annotated[int, at_most(1_024, least=0)] | Literal["auto"] = "auto"
    """Trials at once; 0 runs them in this process, and auto takes one for each core, or 0 on an accelerator."""


@dataclass(frozen=True)
class Study:
    """The result of `tune`."""

    arguments: dict[str, Any]
    """The arguments for `train` that give the best settings, without a seed or a folder."""
    values: dict[str, Any]
    """The settings that tuning chose. It is empty if nothing beat the defaults."""
    scores: np.ndarray
    """The score of the chosen settings on each fresh seed."""
    stock_scores: np.ndarray
    """The score of the default settings on the same seeds."""
    baseline_scores: np.ndarray | None = None
    """The score of the baseline on the episodes that gave those scores, if there is one."""


def tune(
    agent: Agent,
    env: Any = None,
    *,
    steps: int,
    trials: int = DEFAULT_TRIALS,
    space: Mapping[str, Any] | PathLike | None = None,
    repeats: int = DEFAULT_REPEATS,
    processes: int | Literal["auto"] = "auto",
    run_dir: PathLike | None = None,
    resume: bool = False,
    progress: bool = True,
    **arguments: Any,
) -> Study:
    """Searches for settings that beat the agent's own. It needs the `tune` extra.

    Args:
        agent: The agent of the first trial. The default space leaves alone the settings that you give it.
        env: The environment, as for `train`.
        steps: The steps of each trial.
        trials: How many settings to try.
        space: A table or TOML file of the settings to vary, in place of the agent's default space.
        repeats: The number of fresh seeds on which the defaults and the best three trials are trained again.
        processes: Trials at once; 0 runs them in this process, and "auto" takes one for each core,
            or 0 on an accelerator.
        run_dir: Where the study, `best.toml` and `trials.png` go. Without it nothing is written.
        resume: Continues the study in `run_dir`, or starts one. More `trials` or `repeats` extend it.
        progress: Shows each trial and a summary on standard error.
        arguments: Other arguments of `train`. The first `Evaluate` among the triggers gives a trial's score.
    """
    check_names(arguments, {name: None for name in hints(Experiment) if name not in ("evaluate", "export")}, "tune")
    plan = Experiment.of(agent, env=env, steps=steps, run_dir=run_dir, **arguments)
    budget = Budget(trials=trials, repeats=repeats, processes=processes)
    return run_study(plan, budget, space, resume, texts_in(plan.to_table()), progress)


def run_study(
    plan: Experiment, budget: Budget, space: Any, resume: bool, allowed: frozenset[str], progress: bool = True
) -> Study:
    """Runs a study. `allowed` holds the texts that the user gave, and any other in a stored study is checked first."""
    for module in ("optuna", "matplotlib"):
        import_extra(module, "tune")
    plan.require_runnable(resume)
    if plan.actors:
        raise BellmaxError("Trials run side by side, each in one process. Leave out actors, and set processes.")
    if isinstance(plan.dataset, Log | LogSource):
        raise BellmaxError("Trials are scored in an environment, and a Log has none. Compare settings with estimate.")
    given = None if space is None else read_space(checked(space, Path | dict[str, Any], "space"))
    folder = StudyFolder(plan.run_dir) if plan.run_dir else None
    processes = _processes(budget)
    with folder.opened(resume) if folder else contextlib.nullcontext():
        base, record, stored_space = _set_up(plan, budget, given, folder, allowed)
        engine = StudyEngine(base, record, stored_space, folder, progress)
        baseline = engine.baseline_scores()  # It comes first, so that a fault in it shows at once.
        return _conclude(engine, engine.run(processes), baseline)


def _processes(budget: Budget) -> int:
    """Returns the number of processes. By default, each one that uses JAX reserves most of an accelerator's memory."""
    if budget.processes == "auto":
        return cores() if platforms.current().serves_many_processes else 0
    if budget.processes:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # for this process and the trials'
    return budget.processes


def _set_up(
    plan: Experiment, budget: Budget, space: SearchSpace | None, folder: StudyFolder | None, allowed: frozenset[str]
) -> tuple[Experiment, StudyRecord, StoredFile | None]:
    """Returns the plan that trials vary, the record, and the file that the space came from if the user gave none."""
    spec, episodes = _task_of(plan)
    base = plan.final(spec)
    stored_space = None
    if folder and folder.record.exists() and (record := StudyRecord.read(folder.record)).trials:
        stored = read_table(folder.base)
        base = plan.final(spec, stored)
        origin = RunFolder(folder.path).origin
        StoredFile(folder.base, origin, allowed).check(base)
        _require_same_study(base, stored, space, record, folder)
        stored_space = None if space else StoredFile(folder.record, origin, allowed)
        record.wanted = budget.trials if "trials" in budget.given_names else record.wanted
        record.repeats = budget.repeats if "repeats" in budget.given_names else record.repeats
    else:
        space = default_space(plan.agent) if space is None else space
        seed_offset = base.seed * 2 * MAX_TRIALS % 2**31  # Each study gets a block of seeds for trials and repeats.
        record = StudyRecord(space, budget.trials, budget.repeats, seed_offset, episodes)
    require_usable(record.space, base)
    if stored_space:
        stored_space.check(*choices_applied(record.space, base))
    opponents = KeptOpponents(RunFolder(folder.path) if folder else None, is_resumed=bool(record.trials))
    base = opponents.in_plan(base)
    if folder:
        opponents.save()
        write_table(folder.base, base.to_table())
        record.write(folder.record)
    return base, record, stored_space


def _task_of(plan: Experiment) -> tuple[EnvSpec | None, int]:
    """Returns the environment's spec, and the number of episodes that an evaluation in it needs."""
    if plan.env is None:
        return None, EPISODES
    with kept_warnings(), opened(plan.env, None, workers=0, default_count=1) as envs:  # The trials will warn.
        return envs.spec, episodes_for(envs)


def _require_same_study(
    base: Experiment, stored: dict[str, Any], space: SearchSpace | None, record: StudyRecord, folder: StudyFolder
) -> None:
    """Refuses to resume with other settings. Unlike a run, a study needs the same steps and evaluation throughout."""
    base.require_unchanged(stored, folder.path)
    now = base.to_table()
    found = [change for name in ("steps", "evaluate") for change in differences(stored[name], now[name], f"{name}.")]
    if found := found + differences(record.space, space or record.space, "space."):
        raise BellmaxError(f"The study in {folder.path} cannot go on with other settings: {'; '.join(found):.600}.")


def _conclude(engine: StudyEngine, results: list[finals.Final], baseline: np.ndarray | None) -> Study:
    """Picks the best finalist, reports it, and writes its configuration. The defaults come first, and so win a tie."""
    sign = engine.evaluation.sign
    best = max(results, key=lambda final: np.nan_to_num(sign * final.scores.mean(), nan=-np.inf))
    tuned = applied(engine.base, best.trial.values)
    for final in results:
        engine.say(f"  {final.name:10}{final}")
    engine.say(finals.verdict(best, results[0], sign))
    if baseline is not None:
        engine.say(finals.against_the_baseline(best, baseline, sign))
    if best.trial.values:
        engine.say(f"Its settings: {in_words(best.trial.values)}")
    if folder := engine.folder:
        write_table(folder.best, tuned.to_table())
        finals.draw(engine.record, results, baseline, engine.evaluation.metric, folder.picture)
        engine.say(f"Wrote {folder.picture}. Train with: bellmax train --config {shell_word(folder.best)}")
    named = {"agent", "env", "steps", *tuned.given_names, "triggers"} - {"seed", "run_dir"}
    arguments = {name: value for name, value in tuned.arguments().items() if name in named and value not in (None, [])}
    return Study(arguments, untagged(best.trial.values), best.scores, results[0].scores, baseline)
