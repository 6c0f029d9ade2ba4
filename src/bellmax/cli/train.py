"""`bellmax train`."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from bellmax.agents import catalog
from bellmax.cli.flags import Parser, merged
from bellmax.errors import BellmaxError
from bellmax.experiment import Experiment, env_table, read_table
from bellmax.settings import hints
from bellmax.training import train

DESCRIPTION = """Trains an agent, into a run folder that holds its configuration, metrics, checkpoints and policy.

agents:
{agents}

`bellmax train AGENT --help` adds that agent's settings. Every flag is also a key of the TOML file."""


def main(arguments: Sequence[str]) -> None:
    # The flags depend on the agent, which is the first word or stands in the file.
    early = Parser("train", "", add_help=False)
    early.add_argument("--config", type=Path)
    path = early.parse_known_args(arguments)[0].config
    table = read_table(path) if path else {}
    words = list(itertools.takewhile(lambda word: not word.startswith("-"), arguments))
    name = words[0] if words else table.get("agent")
    if name is None and not path and not {"-h", "--help"} & set(arguments):
        raise BellmaxError("Name the agent and the environment first, as in `bellmax train ppo CartPole-v1`.")

    agents = "\n".join(f"  {key:11}{(agent.__doc__ or '').splitlines()[0]}" for key, agent in catalog.AGENTS.items())
    parser = Parser(
        "train",
        DESCRIPTION.format(agents=agents),
        usage="%(prog)s AGENT ENV [flags]\n       %(prog)s --config FILE [flags]",
    )
    parser.add_argument("agent", nargs="?", metavar="AGENT", help="one of the above")
    parser.add_argument("env.make", nargs="?", metavar="ENV", help="a Gymnasium id, or module:name")
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings; flags override it")
    parser.add_argument("--resume", action="store_true", help="continue the run in --run-dir if there is one")
    kind = name and catalog.named(name)
    parser.add_settings(Experiment, "run", skip=("agent", "env.make", "evaluate.env"))
    if kind:
        parser.add_settings(kind, kind.__name__, example=kind().resolved())
    flags = parser.read(arguments)
    flags.pop("config", None)
    resume = flags.pop("resume")
    if "env" in table:
        table["env"] = env_table(table["env"])
    run(Experiment.from_table(merged(table, flags)), resume)


def run(plan: Experiment, resume: bool) -> None:
    if resume and plan.run_dir is None:
        raise BellmaxError("--resume needs --run-dir.")
    options = {name: getattr(plan, name) for name in hints(Experiment)}
    options["run_dir"] = plan.run_dir or _new_folder(plan)
    triggers = [trigger for name in ("evaluate", "export") if (trigger := options.pop(name))]
    finished = train(**options, triggers=triggers, resume=resume)
    print(f"See how well it does with: bellmax eval {finished.run_dir}")


def _new_folder(plan: Experiment) -> Path:
    stem = re.sub(r"[^\w.-]+", "-", f"{type(plan.agent).__name__.lower()}-{plan.env.name}")
    return next(path for number in itertools.count(1) if not (path := Path("runs", f"{stem}-{number}")).exists())
