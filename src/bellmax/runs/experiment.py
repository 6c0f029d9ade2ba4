"""Everything that defines a run."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from bellmax.acting.rules import names_a_function
from bellmax.agents import catalog
from bellmax.agents.base import Agent
from bellmax.compute.devices import DeviceCount
from bellmax.data.specs import EnvSpec
from bellmax.distributed.config import Actors
from bellmax.envs import names
from bellmax.envs.base import Envs
from bellmax.envs.make import NumEnvs, Workers
from bellmax.envs.source import Env
from bellmax.errors import BellmaxError, warn
from bellmax.imitation.defaults import imitation_steps, near_the_rule
from bellmax.learning.setup import final_agent, replay_for
from bellmax.replay.config import Replay
from bellmax.runs.evaluate import Evaluate
from bellmax.runs.triggers import Export, Trigger
from bellmax.settings import Count, Natural, NonNegative, Settings, checked
from bellmax.settings.resolution import given_only, resolved, with_defaults
from bellmax.settings.schema import Default, check_names, from_table, hints
from bellmax.settings.tables import differences, flattened, merged, spelt_out, to_table
from bellmax.settings.tags import CODE
from bellmax.tables.data import reads_each_row_once
from bellmax.tables.decisions import LogSource
from bellmax.tables.log import Log, decisions_of

FREE_TO_CHANGE = (
    "steps",
    "workers",
    "run_dir",
    "checkpoint_every",
    "log_every",
    "evaluate",
    "export",
    "triggers",
    "start_from",
    "baseline",
    "verdict",
    "dataset.folds",
    "dataset.reward_range",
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
"""The settings that a resumed run may change."""
RUN_BASELINE = "run_baseline"
"""The key of the run's baseline in a file, where the agent has a setting of that name too, as REINFORCE does."""


class LoadedDataset(NamedTuple):
    """Wraps a dataset object, whose class comes from an optional dependency and so cannot be a setting's type."""

    data: Any


class Experiment(Settings):
    """A run's arguments, from `train` or the command line.

    In a file and on the command line, the agent's settings are at the same level as these, and `agent` is its name.
    """

    agent: Agent
    env: Env | Envs | None = None
    dataset: str | LogSource | Log | LoadedDataset | None = None
    """A Minari dataset's folder or id, or a log, to learn from in place of acting. A step is then one update."""
    steps: Count = 100_000
    """The number of real transitions to train for, over all environments."""
    num_envs: NumEnvs | None = None
    """The number of environments. None is 8 for an on-policy agent, and 1 for an off-policy one."""
    workers: Workers = "auto"
    """The processes that step the environments. 0 uses this one, and auto measures. It never changes the result."""
    seed: Natural = 0
    """The seed of the initial weights, the environments and all random draws."""
    devices: DeviceCount = 1
    """How many local devices share each batch, or "all"."""
    replay: Replay | None = None
    actors: Actors | None = None
    run_dir: Path | None = None
    """The folder that the run writes to. None is a new folder under runs/."""
    start_from: str | Path | Any | None = None
    """A rule as module:function that the run imitates first, or a policy file or run folder to take weights from."""
    imitation_steps: Count | None = None
    """The steps in which that rule acts. None is a tenth of the run, more in a short one, and at most 20,000."""
    max_correction: NonNegative | tuple[NonNegative, ...] | None = None
    """Makes the policy that rule plus a correction of at most this size, in the units of each number in the action."""
    baseline: str | Path | Any | None = None
    """What the policy should beat: a rule as module:function, a policy file or run folder, or random."""
    verdict: bool = True
    """Whether the run ends by scoring its policy on new episodes, beside the baseline or simpler rivals."""
    checkpoint_every: Count | None = None
    """Steps between checkpoints. None is about once a minute."""
    log_every: Count | None = None
    """Steps between rows of metrics. None is a hundredth of the run, and at most 10,000."""
    evaluate: Evaluate | tuple[Evaluate, ...] | None = None
    export: Export | None = None
    triggers: tuple[Trigger, ...] = ()
    """Further triggers, which only Python can give. They fire in order, after `evaluate` and `export`."""

    @classmethod
    def of(cls, agent: Agent, **arguments: Any) -> "Experiment":
        """Returns the experiment that the arguments of `train` describe."""
        given = {name: value for name, value in arguments.items() if value is not None}
        if "steps" not in given and not (reads_each_row_once(agent) and "dataset" in given):
            raise BellmaxError("train needs steps. Only a linear bandit that learns from a Log goes without.")
        if "env" in given and not isinstance(given["env"], Envs):
            given["env"] = Env.of(given["env"])
        if not isinstance(dataset := given.get("dataset"), Log | LoadedDataset | None):
            given["dataset"] = os.fspath(dataset) if isinstance(dataset, str | os.PathLike) else LoadedDataset(dataset)
        if actors := given.pop("actors", None):
            given["actors"] = actors if isinstance(actors, Actors) else Actors(actors)
        if isinstance(given.get("triggers"), Iterable):
            given["triggers"] = list(given["triggers"])
        return cls(agent=checked(agent, Agent, "agent"), **given)

    @classmethod
    def from_table(
        cls, table: Mapping[str, Any], preset: Mapping[str, Any] | None = None, *, needs_task: bool = True
    ) -> "Experiment":
        """Returns the experiment for the user's `table`, laid over a preset whose values count as defaults."""
        given = with_baselines_apart(spelt_out(table))
        table = merged(spelt_out(preset or {}), given)
        if table.get("triggers") == CODE:
            del table["triggers"]
            warn("The run had triggers that only its Python program can give. This one goes without them.")
        if (baseline := table.pop(RUN_BASELINE, None)) == CODE:
            baseline = None
            warn("The run had a baseline that only its Python program can give. This one goes without it.")
        for name, example in (("agent", "ppo"), ("env", "CartPole-v1")):
            if name not in table and not (name == "env" and ("dataset" in table or not needs_task)):
                known = {key: None for each in (cls, *catalog.AGENTS.values()) for key in hints(each)}
                check_names(table, known, "A run")
                raise BellmaxError(f'No {name} is named. Give one on the command line, or as {name} = "{example}".')
        kind = catalog.named(table.pop("agent"))
        check_names(table, hints(cls) | hints(kind), f"A run of {kind.__name__}")
        agent = kind(**{key: table.pop(key) for key in hints(kind) if key in table})
        experiment: Experiment = from_table(cls, {"agent": agent, "baseline": baseline, **table})
        return given_only(experiment, {**given, "agent": given} | ({"baseline": baseline} if baseline else {}))

    def to_table(self) -> dict[str, Any]:
        """Returns the configuration that the run folder stores."""
        evaluations = self.evaluations
        evaluate = evaluations[0] if len(evaluations) == 1 else evaluations or None
        export = next((trigger for trigger in self.all_triggers if isinstance(trigger, Export)), None)
        sources: dict[str, Any] = {"env": self.source, "dataset": self._stored_dataset, "baseline": None}
        sources |= {} if self.rule is None else {"start_from": names.name_of(self.rule)}
        table = to_table(dataclasses.replace(self, **sources, triggers=(), evaluate=evaluate, export=export))
        del table["run_dir"]  # A run folder can be moved, and its configuration can start another run.
        del table["triggers"]
        if any(trigger not in (*evaluations, export) for trigger in self.all_triggers):
            table["triggers"] = CODE
        if self.source:
            table["env"] |= {"make": self.source.name, "wrappers": list(map(names.name_of, self.source.wrappers))}
        agent = table.pop("agent")
        del table["baseline"]
        table[self.baseline_key] = self.baseline_name or "none"
        if not catalog.is_built_in(self.agent):  # Kept apart, so that its settings may have any name.
            return {**table, "agent": {CODE: type(self.agent).__name__, **agent}}
        return {"agent": type(self.agent).__name__.lower(), **table, **agent}

    def arguments(self) -> dict[str, Any]:
        """Returns the arguments for `train`. An integer that the user did not give is marked as a `Default`."""
        options = {name: getattr(self, name) for name in hints(Experiment) if name not in ("evaluate", "export")}
        for name in options.keys() - self.given_names:
            options[name] = Default(options[name]) if type(options[name]) is int else options[name]
        return options | {"triggers": list(self.all_triggers)}

    @property
    def source(self) -> Env | None:
        return self.env.source if isinstance(self.env, Envs) else self.env

    @property
    def rule(self) -> Any:
        """The rule in `start_from`, as the user gave it, or None if that holds none."""
        start = self.start_from
        return start if callable(start) or (isinstance(start, str) and names_a_function(start)) else None

    @property
    def is_from_rule(self) -> bool:
        """Whether the run began with a rule. A resumed run may have been given none, and so this needs `final`."""
        return self.imitation_steps is not None or self.max_correction is not None

    @property
    def baseline_name(self) -> str | None:
        baseline = self.baseline
        return None if baseline is None else names.name_of(str(baseline) if isinstance(baseline, Path) else baseline)

    @property
    def baseline_key(self) -> str:
        return RUN_BASELINE if catalog.is_built_in(self.agent) and "baseline" in hints(type(self.agent)) else "baseline"

    @property
    def _stored_dataset(self) -> str | LogSource | LoadedDataset | None:
        return decisions_of(self.dataset).source if isinstance(self.dataset, Log) else self.dataset

    @property
    def task_name(self) -> str:
        if (dataset := self._stored_dataset) is not None:
            name = dataset.table if isinstance(dataset, LogSource) else dataset
            return name if isinstance(name, str) else CODE
        return self.source.name if self.source else CODE

    @property
    def all_triggers(self) -> tuple[Trigger, ...]:
        evaluations = self.evaluate if isinstance(self.evaluate, tuple) else (self.evaluate,)
        return (*filter(None, (*evaluations, self.export)), *self.triggers)

    @property
    def evaluations(self) -> tuple[Evaluate, ...]:
        return tuple(trigger for trigger in self.all_triggers if isinstance(trigger, Evaluate))

    def require_runnable(self, resume: bool) -> None:
        if self.run_dir is None and (resume or self.checkpoint_every):
            raise BellmaxError(f"{'resume' if resume else 'checkpoint_every'} needs a run_dir.")
        if len({trigger.name.lower() for trigger in self.evaluations}) < len(self.evaluations):
            raise BellmaxError("Two of Evaluate would log under one name. Give each its own, as in name='validation'.")
        if self.dataset is None and self.agent.offline:
            raise BellmaxError(f"{type(self.agent).__name__} learns from logged data. Give it a dataset.")
        if self.dataset is None and self.env is None:
            raise BellmaxError("train needs an environment, or a dataset.")
        if self.baseline is not None and self.env is None:
            raise BellmaxError("The baseline is played in an environment. Name one beside the dataset.")
        if self.rule is not None and self.dataset is not None:
            raise BellmaxError("Nothing acts while learning from a dataset, so give the rule as the baseline instead.")
        if self.imitation_steps and self.max_correction is not None:
            raise BellmaxError("A run with max_correction imitates nothing. Leave out imitation_steps.")
        if (self.imitation_steps or 0) > 0.9 * self.steps:
            raise BellmaxError(f"imitation_steps must leave a tenth of the run's {self.steps:,} steps for learning.")
        if isinstance(self.dataset, Log | LogSource) and self.source and self.source.constraints:
            raise BellmaxError("A Log holds no costs, so constraints cannot be learned from it. Leave them out.")
        if self.actors and self.dataset is not None:
            raise BellmaxError("Nothing acts while learning from a dataset. Leave out actors.")
        if self.replay and (self.actors or self.dataset is not None):
            self.replay.without_hindsight("actors" if self.actors else "a dataset")
        if self.actors and not (isinstance(self.env, Env) and self.env.is_factory):
            raise BellmaxError("Each actor makes environments of its own. Pass an id, a class or a function.")

    def with_log_read(self) -> "Experiment":
        """Returns the plan with its log loaded. A linear bandit reads each row once, which limits its steps."""
        plan = self
        if isinstance(self.dataset, LogSource):
            plan = with_defaults(self, dataset=Log(**vars(self.dataset)))
        if not isinstance(plan.dataset, Log) or not reads_each_row_once(plan.agent):
            return plan
        steps = min(plan.steps, len(plan.dataset)) if "steps" in plan.given_names else len(plan.dataset)
        return dataclasses.replace(plan, steps=steps)

    def final(self, spec: EnvSpec | None = None, stored: Mapping[str, Any] = {}) -> "Experiment":
        """Resolves the run's settings. Without a spec, the result is only good for opening the environments."""
        plan = self._with_defaults_for_rule(spec, stored)
        agent = final_agent(plan.agent, spec, stored["agent"] if isinstance(stored.get("agent"), Mapping) else stored)
        plan = with_defaults(plan, agent=agent, replay=replay_for(agent, self.replay))
        # A stored file never chooses where experience comes from, and an environment object cannot be changed.
        own = {"agent", "dataset"}
        own |= {"env"} if not (isinstance(self.env, Env) and self.env.is_factory) else set()
        own |= {"actors"} if self.actors is None else set()
        kept = {**stored, "baseline": baseline_in(stored) or "none"} if stored else {}
        return resolved(plan, kept, free=own | set(FREE_TO_CHANGE) - {"steps", "baseline"})

    def _with_defaults_for_rule(self, spec: EnvSpec | None, stored: Mapping[str, Any]) -> "Experiment":
        plan = self
        if self.start_from is None and stored.get("max_correction", "none") != "none":
            if stored["start_from"] == CODE:
                raise BellmaxError("The run corrects a rule that was Python code. Give it that start_from again.")
            plan = with_defaults(plan, start_from=stored["start_from"])
        if plan.rule is None:
            if self.is_from_rule and not stored:
                raise BellmaxError("imitation_steps and max_correction need a rule as start_from.")
            return plan
        plan = with_defaults(plan, baseline=plan.rule) if plan.baseline is None and plan.verdict else plan
        if stored:
            return plan
        is_bounded = self.max_correction is not None
        steps = None if is_bounded else self.imitation_steps or imitation_steps(self.steps)
        return with_defaults(plan, agent=near_the_rule(self.agent, spec, is_bounded), imitation_steps=steps)

    def require_unchanged(self, stored: Mapping[str, Any], place: Path) -> None:
        keys = (self.baseline_key if name == "baseline" else name for name in FREE_TO_CHANGE)
        keys = (key for key in keys if key != "start_from" or self.max_correction is None)
        free = tuple(f"{key}{end}" for key in keys for end in " .")
        if found := [change for change in differences(stored, self.to_table()) if not change.startswith(free)]:
            raise BellmaxError(
                f"The run in {place} cannot go on with another configuration: {'; '.join(found):.600}. "
                "Change it back, or start a new run from its policy with start_from."
            )

    def taken_from(self, continued: "Experiment") -> list[str]:
        """Lists the settings that a stored run changed, other than those that it only filled in."""
        before, after = (flattened(plan.to_table()) for plan in (self, continued))
        changed = {name: value for name, value in after.items() if value != before.get(name)}
        return [f"{name} = {value}" for name, value in changed.items() if name != "num_envs" or self.num_envs]


def with_baselines_apart(table: Mapping[str, Any]) -> dict[str, Any]:
    """Sorts the values of the key `baseline`: true and false are REINFORCE's setting, and any other is the run's."""
    rest = dict(table)
    values = [rest.pop(key) for key in (RUN_BASELINE, "baseline") if key in table]
    return rest | {"baseline" if isinstance(value, bool) else RUN_BASELINE: value for value in values}


def baseline_in(table: Mapping[str, Any]) -> str | None:
    """Returns the name of the baseline in a stored configuration, if it has one."""
    name = with_baselines_apart(table).get(RUN_BASELINE)
    return name if isinstance(name, str) and name != "none" else None
