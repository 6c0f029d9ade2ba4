"""`bellmax resume` continues or extends a run or a study."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bellmax.cli.flags import Parser
from bellmax.cli.plans import add_actor_count, add_baseline
from bellmax.cli.train import run, run_seeds
from bellmax.cli.tune import budget_in
from bellmax.distributed.config import Actors
from bellmax.envs.source import Env
from bellmax.errors import BellmaxError
from bellmax.replay.config import Replay
from bellmax.runs.experiment import FREE_TO_CHANGE, Experiment, with_baselines_apart
from bellmax.runs.stored import StoredFile, texts_in
from bellmax.settings.schema import hints
from bellmax.settings.tables import merged
from bellmax.settings.tags import CODE
from bellmax.storage.folder import RunFolder, read_table
from bellmax.tuning.record import StudyFolder
from bellmax.tuning.tune import Budget, run_study


def main(arguments: Sequence[str]) -> None:
    about = "Continues a run from its last checkpoint. Settings stay as they were; --steps is the new total."
    parser = Parser("resume", about, usage="%(prog)s RUN [flags]", shows_defaults=False)
    parser.add_argument("run_dir", metavar="RUN", help="a run folder, a folder of seeds, or a study")
    nested = {"env": Env, "replay": Replay, "actors": Actors}
    names = [name for name in hints(Experiment) if name not in nested]
    names += [f"{name}.{inner}" for name, settings in nested.items() for inner in hints(settings)]
    fixed = [name for name in names if name not in FREE_TO_CHANGE]
    words = "the run's own environment, named to show that you trust it"
    parser.add_argument("--env", dest="env.make", metavar="ENV", help=words)
    parser.add_allow()
    add_actor_count(parser)
    add_baseline(parser)
    parser.add_settings(
        Experiment,
        "run",
        skip=(*fixed, "run_dir", "start_from", "baseline", "triggers", "actors.count", "evaluate.env"),
    )
    parser.add_settings(Budget, "study")
    flags = parser.read(arguments)
    allowed = texts_in(flags)
    flags.pop("allow", None)
    budget = budget_in(flags)
    path = Path(flags["run_dir"]).expanduser()
    if (study := StudyFolder(path)).record.exists():
        base = Experiment.from_table(merged(with_baselines_apart(read_table(study.base)), flags))
        StoredFile(study.base, RunFolder(path).origin, allowed).check(base)
        run_study(base, budget, space=None, resume=True, allowed=allowed)
        return
    if budget.given_names:
        raise BellmaxError(f"--{min(budget.given_names)} is for a study, and {path} holds none.")
    plans = [_plan(folder, flags, allowed) for folder in RunFolder(path).runs()]
    if plans[0].run_dir == path:
        run(plans[0], resume=True)
    else:
        run_seeds(plans, resume=True)


def _plan(folder: RunFolder, flags: dict[str, Any], allowed: frozenset[str]) -> Experiment:
    if not folder.configuration.exists():
        raise BellmaxError(f"{folder.path} is not a run folder: it has no {folder.configuration.name}.")
    table = with_baselines_apart(folder.settings())
    if folder.saved_checkpoints() and table.get("start_from") == CODE:  # The checkpoint holds the weights.
        del table["start_from"]
    plan = Experiment.from_table(merged(table, flags | {"run_dir": folder.path}))
    StoredFile(folder.configuration, folder.origin, allowed).check(plan)
    return plan
