"""`bellmax train`."""

import itertools
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bellmax.agents import catalog
from bellmax.cli.eval import report_seeds
from bellmax.cli.flags import Parser, value
from bellmax.errors import BellmaxError, shell_word
from bellmax.runs import presets
from bellmax.runs.experiment import Experiment
from bellmax.runs.folder import RunFolder
from bellmax.runs.train import run_experiment
from bellmax.settings.given import with_given
from bellmax.settings.tables import merged, spelt_out
from bellmax.storage.configurations import read_table

DESCRIPTION = """Trains an agent, into a run folder that holds its configuration, metrics, checkpoints and policy.

agents:
{agents}

`bellmax train AGENT --help` adds that agent's settings. Each setting is also a key of the TOML file."""


def main(arguments: Sequence[str]) -> None:
    # The flags depend on the agent, which is the first word or stands in the file.
    early = Parser("train", "", add_help=False)
    early.add_argument("--config", type=Path)
    early.add_argument("--preset")
    given = early.parse_known_args(arguments)[0]
    preset = presets.table(given.preset) if given.preset not in (None, "none") else {}
    table = spelt_out(read_table(given.config)) if given.config else {}
    words = list(itertools.takewhile(lambda word: not word.startswith("-"), arguments))
    name = words[0] if words else (preset | table).get("agent")
    if name is None and not given.config and not {"-h", "--help"} & set(arguments):
        raise BellmaxError("Name the agent and the environment first, as in `bellmax train ppo CartPole-v1`.")

    flags = _parser(name and catalog.named(name)).read(arguments)
    resume = flags.pop("resume")
    chosen_seeds = flags.pop("seeds", None)
    if chosen_seeds and ("seed" in flags or len(set(chosen_seeds)) < len(chosen_seeds)):
        raise BellmaxError("--seeds takes different numbers, and the place of --seed.")
    if not flags.pop("config", None) and not flags.pop("preset", None) and "dataset" not in flags:
        preset = _matching_preset(str(name), flags.get("env", {}).get("make", ""))
    flags.pop("preset", None)
    plan = Experiment.from_table(merged(table, flags), preset)
    if resume and plan.run_dir is None:
        raise BellmaxError("--resume needs --run-dir.")
    folder = plan.run_dir or _new_folder(plan)
    if not chosen_seeds:
        return run(with_given(plan, run_dir=folder), resume)
    plans = [with_given(plan, seed=seed) for seed in chosen_seeds]
    try:
        run_seeds([with_given(each, run_dir=RunFolder(folder).of_seed(each.seed).path) for each in plans], resume)
    except (KeyboardInterrupt, SystemExit):
        print(
            f"To go on with all seeds, repeat the command with --resume --run-dir {shell_word(folder)}", file=sys.stderr
        )
        raise


def _parser(agent: Any) -> Parser:
    agents = "\n".join(f"  {key:16}{(each.__doc__ or '').splitlines()[0]}" for key, each in catalog.AGENTS.items())
    parser = Parser(
        "train",
        DESCRIPTION.format(agents=agents),
        usage="%(prog)s AGENT ENV [flags]\n       %(prog)s --config FILE [flags]",
    )
    parser.add_argument("agent", nargs="?", metavar="AGENT", help="one of the above")
    parser.add_argument("env.make", nargs="?", metavar="ENV", help="a Gymnasium id, or module:name")
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings; flags override it")
    words = f"tuned settings, in place of those that match AGENT and ENV: none, {', '.join(presets.names())}"
    parser.add_argument("--preset", metavar="NAME", help=words)
    parser.add_argument("--resume", action="store_true", help="continue the run in --run-dir if there is one")
    words = "trains each into a folder under --run-dir, and reports their mean score"
    parser.add_argument("--seeds", nargs="+", type=value, metavar="N", help=words)
    add_actor_count(parser)
    if agent:
        parser.add_settings(agent, agent.__name__, example=agent().resolved())
    parser.add_settings(Experiment, "run", skip=("agent", "triggers", "env.make", "actors.count", "evaluate.env"))
    return parser


def add_actor_count(parser: Parser) -> None:
    words = "actors that collect on Ray, each from --num-envs environments"
    parser.add_argument("--actors", dest="actors.count", type=value, metavar="N", help=words)


def _matching_preset(agent: str, env: str) -> dict[str, Any]:
    if (name := presets.matching(agent, env)) is None:
        return {}
    print(f"Using the preset {name}. Flags override it, and --preset none leaves it out.", file=sys.stderr)
    return presets.table(name)


def run(plan: Experiment, resume: bool) -> None:
    run_experiment(plan, resume)
    print(f"See how well it does with: bellmax eval {shell_word(plan.run_dir)}{'' if plan.env else ' --env ENV'}")


def run_seeds(plans: Sequence[Experiment], resume: bool) -> None:
    for plan in plans:
        run_experiment(plan, resume)
    folder = Path(plan.run_dir or "").parent
    if plan.env:
        report_seeds(RunFolder(folder).seeds(), {}, {"workers": "auto"})
    print(f"See the curves with: bellmax plot {shell_word(folder)}")


def _new_folder(plan: Experiment) -> Path:
    task = plan.source.name if plan.source else Path(plan.task_name).name
    stem = re.sub(r"[^\w.-]+", "-", f"{type(plan.agent).__name__.lower()}-{task}")
    return next(path for number in itertools.count(1) if not (path := Path("runs", f"{stem}-{number}")).exists())
