"""Which settings a study varies, and over which values."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from bellmax.agents.base import Agent
from bellmax.errors import BellmaxError
from bellmax.runs.experiment import FREE_TO_CHANGE, Experiment
from bellmax.settings import Settings
from bellmax.settings.resolution import with_changes
from bellmax.settings.schema import check_names, from_table, hints
from bellmax.settings.tables import nested, tagged, to_table
from bellmax.settings.tags import is_code
from bellmax.settings.toml import read_toml

DEFAULTS = Path(__file__).with_name("spaces.toml")
FIXED = ("agent", "seed", "actors", *FREE_TO_CHANGE)

SearchSpace = dict[str, Any]
"""Maps each setting's dotted path to a list of choices, or to the table of an `SearchRange`."""
TrialValues = dict[str, Any]


class SearchRange(Settings):
    low: float
    high: float
    log: bool = False
    whole: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low >= self.high or (self.log and self.low <= 0):
            raise BellmaxError("low must be below high, and with log above 0.")

    def probes(self) -> tuple[float, ...]:
        """Returns both ends and, unless values are whole, a fraction between them."""
        inside = () if self.whole else (self.low + (self.high - self.low) / 2**0.5,)
        return self.low, self.high, *inside


def default_space(agent: Agent) -> SearchSpace:
    """Returns the agent's default search space, without the settings that the user gave."""
    tables = read_toml(DEFAULTS)
    table = next(tables[name] for kind in type(agent).__mro__ if (name := kind.__name__.lower()) in tables)
    free = hints(type(agent)).keys() - agent.given_names

    def is_free(path: str) -> bool:
        name, _, inner = path.partition(".")
        return name in free or (name == "network" and inner not in agent.network.given_names)

    return {path: each for path, each in _entries(table) if is_free(path)}


def read_space(source: Mapping[str, Any] | Path) -> SearchSpace:
    return dict(_entries(read_toml(source) if isinstance(source, Path) else source))


def _entries(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, entry in table.items():
        path = f"{prefix}{name}"
        if isinstance(entry, list | tuple) and entry:
            choices = tagged([list(each) if isinstance(each, tuple) else each for each in entry])
            if is_code(choices):
                raise BellmaxError(f"The choices of {path} must be plain values, since the study's file holds them.")
            yield path, choices
        elif isinstance(entry, Mapping) and entry.keys() & {"low", "high"}:
            try:
                yield path, to_table(from_table(SearchRange, entry))
            except BellmaxError as error:
                raise BellmaxError(f"In the search space, {path}: {error}") from None
        elif isinstance(entry, Mapping):
            yield from _entries(entry, f"{path}.")
        else:
            raise BellmaxError(
                f"In the search space, {path} must be a list of choices, or a table of low and high, "
                f"but is {entry!r:.80}. Give a fixed value as an ordinary setting."
            )


def contains(entry: Any, value: Any) -> bool:
    """Whether a value is one of the choices, or inside the interval, of one entry of a space."""
    return bool(value in entry if isinstance(entry, list) else float(entry["low"]) <= value <= float(entry["high"]))


def choices_applied(space: SearchSpace, plan: Experiment) -> list[Experiment]:
    """Returns a copy of the plan for each listed choice, with only that choice applied."""
    return [applied(plan, {path: value}) for path, entry in space.items() if isinstance(entry, list) for value in entry]


def require_usable(space: SearchSpace, plan: Experiment) -> None:
    """Applies each choice and each end of an interval alone, so that a mistake shows before the first trial."""
    if not space:
        raise BellmaxError("There is nothing to tune: you gave every setting of the default space, or an empty one.")
    for path, entry in space.items():
        if any(name in FIXED for name in itertools.accumulate(path.split("."), "{}.{}".format)):
            raise BellmaxError(f"{path} is the same in every trial. Leave it out of the search space.")
        for value in entry if isinstance(entry, list) else SearchRange(**entry).probes():
            try:
                applied(plan, {path: value})
            except BellmaxError as error:
                hint = " For whole numbers, add whole = true." if "whole number" in str(error) else ""
                raise BellmaxError(f"In the search space, {path}: {error}{hint}") from None


def applied(plan: Experiment, values: TrialValues) -> Experiment:
    table = nested(values)
    own = hints(type(plan.agent))
    check_names(table, hints(Experiment) | own, f"A run of {type(plan.agent).__name__}")
    changes = {name: table.pop(name) for name in own if name in table}
    if "gamma" in changes and "fit_gamma" in own:  # A tuned gamma is kept as it is, like one that the user gives.
        changes = {"fit_gamma": False, **changes}
    return with_changes(plan, table | {"agent": changes})
