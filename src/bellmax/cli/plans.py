"""Builds an experiment from a command's arguments, configuration file and preset."""

import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bellmax.agents import catalog
from bellmax.cli.flags import Parser, form_of, value
from bellmax.errors import BellmaxError, shell_word
from bellmax.runs import presets
from bellmax.runs.experiment import RUN_BASELINE, Experiment, with_baselines_apart
from bellmax.runs.stored import StoredFile, texts_in
from bellmax.settings.resolution import resolved
from bellmax.settings.schema import hints
from bellmax.settings.tables import merged, spelt_out
from bellmax.settings.toml import read_toml
from bellmax.storage.folder import RunFolder, up_to_date

AGENTS = """{about}

agents:
{agents}

`bellmax {command} AGENT --help` adds that agent's settings. Each setting is also a key of the TOML file."""


class Request(NamedTuple):
    """What the user typed. The command takes its own flags out of `flags`."""

    flags: dict[str, Any]
    file: dict[str, Any] | None
    preset: dict[str, Any] | None
    resume: bool
    stored: StoredFile | None
    """The configuration file, if it is stored data and not the user's own."""
    allowed: frozenset[str]

    def plan(self, usual_preset: dict[str, Any] | None = None) -> Experiment:
        flags = dict(self.flags)
        if columns := flags.pop("log", None):
            flags["dataset"] = columns | ({"table": flags["dataset"]} if "dataset" in flags else {})
        plan = Experiment.from_table(
            merged(with_baselines_apart(self.file or {}), with_baselines_apart(flags)), self.preset or usual_preset
        )
        if self.stored:
            self.stored.check(plan)
            is_elsewhere = plan.run_dir and (self.stored.folder or Path.cwd() not in plan.run_dir.resolve().parents)
            if is_elsewhere and "run_dir" not in flags:
                raise BellmaxError(
                    f"{self.stored.path} is stored data, and may not choose where a run is written. "
                    f"If that is the place, add to the command: --run-dir {shell_word(plan.run_dir)}"
                )
        if self.resume and plan.run_dir is None:
            raise BellmaxError("--resume needs --run-dir.")
        return plan


def _stored(path: Path, has_version: bool, allowed: frozenset[str]) -> StoredFile | None:
    """Returns the file if it counts as stored: it has a version, as all that Bellmax writes does, or is in a run."""
    if (folder := RunFolder.around(path)).is_stored:
        return StoredFile(path, folder.origin, allowed)
    return StoredFile(path, None, allowed) if has_version else None


def read(command: str, about: str, add_own: Callable[[Parser], None], arguments: Sequence[str]) -> Request:
    # The flags depend on the agent, which is the first word or is named in the file.
    early = Parser(command, "", add_help=False)
    early.add_argument("--config", type=Path)
    early.add_argument("--preset")
    given = early.parse_known_args(arguments)[0]
    preset = None if given.preset is None else {} if given.preset == "none" else presets.table(given.preset)
    raw = read_toml(given.config) if given.config else {}
    file = spelt_out(up_to_date(raw, given.config)) if given.config else None
    words = list(itertools.takewhile(lambda word: not word.startswith("-"), arguments))
    name = words[0] if words else ((preset or {}) | (file or {})).get("agent")
    if name is None and not given.config and not {"-h", "--help"} & set(arguments):
        raise BellmaxError(f"Name the agent and the environment first, as in `bellmax {command} ppo CartPole-v1`.")
    flags = _parser(command, about, add_own, name and catalog.named(name)).read(arguments)
    resume = flags.pop("resume")
    allowed = texts_in(flags)
    settings = {key: flags[key] for key in flags if key not in ("config", "preset", "allow")}
    stored = _stored(given.config, "version" in raw, allowed) if given.config else None
    return Request(settings, file, preset, resume, stored, allowed)


def _parser(command: str, about: str, add_own: Callable[[Parser], None], agent: Any) -> Parser:
    agents = "\n".join(f"  {key:16}{(each.__doc__ or '').splitlines()[0]}" for key, each in catalog.AGENTS.items())
    usage = "%(prog)s AGENT ENV [flags]\n       %(prog)s --config FILE [flags]"
    parser = Parser(command, AGENTS.format(about=about, agents=agents, command=command), usage=usage)
    parser.add_argument("agent", nargs="?", metavar="AGENT", help="one of the above")
    parser.add_argument("env.make", nargs="?", metavar="ENV", help="a Gymnasium id, or module:name")
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings; flags override it")
    parser.add_argument("--preset", metavar="NAME", help=f"named settings: none, {', '.join(presets.names())}")
    parser.add_argument("--resume", action="store_true", help="continue what is in --run-dir, if anything")
    parser.add_allow()
    add_own(parser)
    if agent:
        parser.add_settings(agent, agent.__name__, skip=("baseline",), example=resolved(agent()))
    add_baseline(parser, is_agents_too=bool(agent) and "baseline" in hints(agent))
    own = ("agent", "baseline", "dataset", "triggers", "env.make", "actors.count", "evaluate.env")
    is_one_run = command == "train"  # A study takes neither actors nor a table.
    parser.add_settings(Experiment, "run", skip=own if is_one_run else (*own, "actors"))
    table = ", or a CSV, .xlsx or Parquet file," if is_one_run else ""
    words = f"a Minari dataset's folder or id{table} to learn from in place of acting"
    parser.add_argument("--dataset", metavar="DATA", help=words)
    if is_one_run:
        add_columns(parser)
        words = "times that a run on a table learns again, to estimate its worth; 0 skips that (default: 3 or 5)"
        parser.add_argument("--folds", dest="log.folds", type=value, metavar="N", help=words)
    return parser


def add_columns(parser: Parser) -> None:
    group = parser.add_argument_group("the columns of a table")
    group.add_argument("--action", dest="log.action", metavar="NAME", help="the action that was taken")
    group.add_argument("--reward", dest="log.reward", metavar="NAME", help="the reward that followed")
    group.add_argument("--propensity", dest="log.propensity", metavar="NAME", help="the probability of that action")
    words = "what was known beforehand (default: all the others)"
    group.add_argument("--context", dest="log.context", nargs="+", metavar="NAME", help=words)
    words = "number, label or date, for each column whose type should not be inferred"
    group.add_argument("--types", dest="log.types", help=words, **form_of(dict))
    words = "the lowest and the highest possible reward; none leaves an end open"
    group.add_argument("--reward-range", dest="log.reward_range", nargs=2, type=value, metavar="N", help=words)


def add_baseline(parser: Parser, is_agents_too: bool = False) -> None:
    """Adds the run's baseline. REINFORCE has a setting of that name, which the flag turns on if it has no value."""
    words = "what the policy should beat: a rule as module:function, a policy file or run folder, or random"
    optional: dict[str, Any] = {"nargs": "?", "const": True} if is_agents_too else {}
    parser.add_argument("--baseline", dest=RUN_BASELINE, metavar="RULE", help=words, **optional)
    if is_agents_too:
        words = "subtract no learned value from the returns; this has no bearing on --baseline RULE"
        parser.add_argument("--no-baseline", dest="baseline", action="store_const", const=False, help=words)


def add_actor_count(parser: Parser) -> None:
    words = "actors that collect on Ray, each from --num-envs environments"
    parser.add_argument("--actors", dest="actors.count", type=value, metavar="N", help=words)


def new_folder(plan: Experiment, prefix: str = "") -> Path:
    task = plan.source.name if plan.source else Path(plan.task_name).name
    stem = re.sub(r"[^\w.-]+", "-", f"{prefix}{type(plan.agent).__name__.lower()}-{task}")
    return next(path for number in itertools.count(1) if not (path := Path("runs", f"{stem}-{number}")).exists())
