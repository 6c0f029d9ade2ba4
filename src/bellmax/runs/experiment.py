"""Everything that defines a run."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bellmax.agents import catalog
from bellmax.agents.base import Agent
from bellmax.compute.devices import DeviceCount
from bellmax.distributed.config import Actors
from bellmax.envs import names
from bellmax.envs.make import Workers
from bellmax.envs.source import Env
from bellmax.errors import BellmaxError, warn
from bellmax.replay.config import Replay
from bellmax.runs.triggers import Evaluate, Export
from bellmax.settings import Count, Natural, Settings
from bellmax.settings.schema import CODE, check_names, differences, from_table, hints, to_table
from bellmax.storage.configurations import VERSION, read_table, spelt_out

FREE_TO_CHANGE = (
    "version",
    "steps",
    "workers",
    "run_dir",
    "checkpoint_every",
    "log_every",
    "evaluate",
    "export",
    "triggers",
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
    """Processes that step the environments; 0 is this one, and auto measures. It never changes the result."""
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
        if table.get("triggers") == CODE:
            del table["triggers"]
            warn("The run had triggers that only its Python program can give. This one goes without them.")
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
        if type(self.agent) not in catalog.AGENTS.values():  # Kept apart, so that its settings may have any name.
            return {"version": VERSION, **table, "agent": {CODE: type(self.agent).__name__, **agent}}
        return {"version": VERSION, "agent": type(self.agent).__name__.lower(), **table, **agent}


def require_unchanged(path: Path, table: dict[str, Any]) -> None:
    changes = differences(read_table(path), table)
    free = tuple(f"{name}{end}" for name in FREE_TO_CHANGE for end in " .")
    if found := [change for change in changes if not change.startswith(free)]:
        raise BellmaxError(
            f"The run in {path.parent} cannot go on with another configuration: {'; '.join(found):.600}. "
            "Change it back, or start a new run from its policy with start_from."
        )
