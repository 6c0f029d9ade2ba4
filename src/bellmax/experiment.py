"""Everything that defines a run, and its form as a TOML file."""

import codecs
import dataclasses
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from bellmax import files
from bellmax.agents import catalog
from bellmax.agents.base import Agent
from bellmax.distributed.config import Actors
from bellmax.envs import names
from bellmax.envs.make import Workers
from bellmax.envs.source import Env
from bellmax.errors import BellmaxError, FileError, NewerFileError
from bellmax.replay.config import Replay
from bellmax.runtime.triggers import Evaluate, Export
from bellmax.settings import Count, Natural, Settings, check_names, differences, from_table, hints, to_table
from bellmax.sharding import DeviceCount

VERSION = 1
MAX_BYTES = 2**20
FREE_TO_CHANGE = (
    "version",
    "steps",
    "workers",
    "run_dir",
    "checkpoint_every",
    "log_every",
    "evaluate",
    "export",
    "start_from",
    "env.timeout",
    "env.restarts",
    "devices",
    "replay.host",
    "actors.count",
    "actors.address",
    "actors.cpus",
    "actors.lead",
    "actors.epsilons",
    "actors.restarts",
)
"""What a resumed run may set anew."""


class Experiment(Settings):
    """In a file and on the command line, the agent's settings stand beside these, and `agent` is its name."""

    agent: Agent
    env: Env | None = None
    dataset: str | None = None
    """A Minari dataset's folder or id, to learn from in place of acting. A step is then one update."""
    steps: Count = 100_000
    """Real transitions over all environments."""
    num_envs: Count | None = None
    """None is 8 for an on-policy agent, and 1 for an off-policy one."""
    workers: Workers = "auto"
    """Processes that step the environments; 0 is this one. It never changes the result."""
    seed: Natural = 0
    """Fixes the weights, the environments and all that is drawn."""
    devices: DeviceCount = 1
    """How many local devices share each batch, or "all"."""
    replay: Replay | None = None
    actors: Actors | None = None
    run_dir: Path | None = None
    """None is a new folder under runs/."""
    start_from: Path | None = None
    """A policy file or run folder whose weights the run starts with."""
    checkpoint_every: Count | None = None
    """Steps between checkpoints. None is about once a minute."""
    log_every: Count | None = None
    """Steps between rows of metrics. None is a hundredth of the run, and at most 10,000."""
    evaluate: Evaluate | None = None
    export: Export | None = None

    @classmethod
    def from_table(cls, table: Mapping[str, Any]) -> "Experiment":
        table = {key: value for key, value in table.items() if key != "version"}
        for name, example in (("agent", "ppo"), ("env", "CartPole-v1")):
            if name not in table and not (name == "env" and "dataset" in table):
                check_names(
                    table, {key: None for known in (cls, *catalog.AGENTS.values()) for key in hints(known)}, "A run"
                )
                raise BellmaxError(f'No {name} is named. Give one on the command line, or as {name} = "{example}".')
        kind = catalog.named(table.pop("agent"))
        check_names(table, hints(cls) | hints(kind), f"A run of {kind.__name__}")
        agent = kind(**{key: table.pop(key) for key in hints(kind) if key in table})
        experiment: Experiment = from_table(cls, {"agent": agent, **spelt_out(table)})
        return experiment

    def arguments(self) -> dict[str, Any]:
        """Those of `train`."""
        options = {name: getattr(self, name) for name in hints(Experiment)}
        triggers = [trigger for name in ("evaluate", "export") if (trigger := options.pop(name))]
        return options | {"triggers": triggers}

    def to_table(self) -> dict[str, Any]:
        table = to_table(dataclasses.replace(self, run_dir=None))
        del table["run_dir"]  # A run folder can be moved, and its configuration can start another run.
        agent = table.pop("agent")
        if self.env:
            table["env"] |= {"make": self.env.name, "wrappers": list(map(names.name_of, self.env.wrappers))}
        if shared := sorted(agent.keys() & {*hints(Experiment), "version"}):
            raise BellmaxError(f"The agent's setting {shared[0]!r} has the name of one of the run's. Rename it.")
        return {"version": VERSION, "agent": type(self.agent).__name__.lower(), **table, **agent}


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both_tables else value
        if both_tables and "share" in value and "steps" not in value and key != "args":
            result[key].pop("steps", None)  # A schedule has one length, and `steps` would win.
    return result


def spelt_out(table: Mapping[str, Any]) -> dict[str, Any]:
    """`env = "CartPole-v1"` and `actors = 4` as the tables that they stand for."""
    short = {name: key for name, key in (("env", "make"), ("actors", "count")) if table.get(name, "none") != "none"}
    return {
        name: {short[name]: value} if name in short and not isinstance(value, Mapping) else value
        for name, value in table.items()
    }


def write_table(path: Path, table: Mapping[str, Any]) -> None:
    with files.replacing(path) as partial:
        partial.write_text(tomli_w.dumps(table), encoding="utf-8")


def read_table(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise FileError(f"{path} is larger than {MAX_BYTES:,} bytes, so it is not a configuration.")
        text = _decode(data).replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
        table = tomllib.loads(text)
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from None
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1 if number else -1]
        hint = " Put a Windows path in 'single quotes'." if "\\" in line else ""
        raise FileError(f"{path} is not valid TOML: {error}, in {line!a:.120}.{hint}") from None
    if "\ufffd" in str(table):  # Such bytes do no harm in comments.
        raise FileError(f"{path} has a value that is neither UTF-8 nor UTF-16. Save it as UTF-8.")
    if table.get("version", VERSION) != VERSION:
        raise NewerFileError(
            f"{path} has version {table['version']!r}, and this release reads {VERSION}. Upgrade Bellmax."
        )
    return _with_underscores(table)


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    else:
        encoding = {0: "utf-16-be", 1: "utf-16-le"}.get(data[:2].find(0), "utf-8")
    return data.decode(encoding, errors="replace").lstrip("\ufeff")


def _with_underscores(table: dict[str, Any]) -> dict[str, Any]:
    """Keys may be spelt like their flags, except the user's own."""
    result = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) in result:
            raise BellmaxError(f"{name} is set twice, with dashes and with underscores.")
        result[name] = (
            _with_underscores(value) if isinstance(value, dict) and key not in ("args", "encoders") else value
        )
    return result


def require_unchanged(path: Path, table: dict[str, Any]) -> None:
    changes = differences(read_table(path), table)
    free = tuple(f"{name}{end}" for name in FREE_TO_CHANGE for end in " .")
    if found := [change for change in changes if not change.startswith(free)]:
        raise BellmaxError(
            f"The run in {path.parent} cannot go on with another configuration: {'; '.join(found):.600}. "
            "Change it back, or start a new run from its policy with start_from."
        )
