"""`bellmax train` trains an agent, on one seed or on several."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bellmax.cli import plans
from bellmax.cli.eval import report_seeds
from bellmax.cli.flags import Parser, value
from bellmax.envs.stored_names import StoredNames
from bellmax.errors import BellmaxError, shell_word
from bellmax.runs import presets
from bellmax.runs.experiment import Experiment
from bellmax.runs.stored import as_flag, texts_in
from bellmax.runs.train import run_experiment
from bellmax.storage.files import require_inside
from bellmax.storage.folder import RunFolder
from bellmax.tables.decisions import LogSource

ABOUT = "Trains an agent, into a run folder that holds its configuration, metrics, checkpoints and policy."


def main(arguments: Sequence[str]) -> None:
    request = plans.read("train", ABOUT, _add_flags, arguments)
    flags, resume = request.flags, request.resume
    chosen_seeds = flags.pop("seeds", None)
    if chosen_seeds and ("seed" in flags or len(set(chosen_seeds)) < len(chosen_seeds)):
        raise BellmaxError("--seeds takes different numbers, and the place of --seed.")
    is_plain = request.file is None and request.preset is None and "dataset" not in flags
    plan = request.plan(_matching_preset(flags["agent"], flags.get("env", {}).get("make", "")) if is_plain else None)
    folder = plan.run_dir or plans.new_folder(plan)
    if not chosen_seeds:
        return run(dataclasses.replace(plan, run_dir=folder), resume)
    each_seed = [
        dataclasses.replace(plan, seed=seed, run_dir=RunFolder(folder).of_seed(seed).path) for seed in chosen_seeds
    ]
    try:
        run_seeds(each_seed, resume)
    except (KeyboardInterrupt, SystemExit):
        flags_to_add = f"--resume --run-dir {shell_word(folder)}"
        print(f"To go on with all seeds, repeat the command with {flags_to_add}", file=sys.stderr)
        raise


def _add_flags(parser: Parser) -> None:
    words = "trains each into a folder under --run-dir, and reports their mean score"
    parser.add_argument("--seeds", nargs="+", type=value, metavar="N", help=words)
    plans.add_actor_count(parser)


def _matching_preset(agent: str, env: str) -> dict[str, Any]:
    if (name := presets.matching(agent, env)) is None:
        return {}
    print(f"Using the preset {name}. Flags override it, and --preset none leaves it out.", file=sys.stderr)
    return presets.table(name)


def run(plan: Experiment, resume: bool) -> None:
    run_experiment(plan, resume)
    folder = shell_word(plan.run_dir)
    if isinstance(plan.dataset, LogSource) and not plan.env:
        print(f"See what it would earn on other rows with: bellmax estimate {folder} TABLE")
    else:
        names = StoredNames(RunFolder(plan.run_dir or Path()).origin, allowed=())
        refusals = list(names.of_env(plan.source)) if plan.source else []
        allow = f" {as_flag(refusals)}" if refusals else ""  # A later command needs it to make the run's environment.
        for purpose, command in ("Score it on other episodes", "eval"), ("Write a report on it", "report"):
            print(f"{purpose} with: bellmax {command} {folder}{'' if plan.env else ' --env ENV'}{allow}")


def run_seeds(each_seed: Sequence[Experiment], resume: bool) -> None:
    folder = Path(each_seed[0].run_dir or "").parent
    for plan in each_seed:
        require_inside(Path(plan.run_dir or ""), folder)
    for plan in each_seed:
        run_experiment(plan, resume)
    if plan.env:
        allowed = [text for each in each_seed for text in texts_in(each.to_table())]
        report_seeds(RunFolder(folder).seeds(), {"allow": allowed}, {"workers": "auto"})
    print(f"See the curves with: bellmax plot {shell_word(folder)}")
