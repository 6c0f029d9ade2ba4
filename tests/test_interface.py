"""The public interface, pinned. After an addition, write the file anew:

    PYTHONPATH=docs python tests/test_interface.py

Lines may be added, and a call may gain an argument with a default. Programs rely on all that is there already.
"""

import collections
import importlib
import inspect
import re
from pathlib import Path
from unittest import mock

import interface
import pytest

import bellmax
from bellmax import cli, tf_agents
from bellmax.cli.flags import Parser
from bellmax.runs import presets
from bellmax.settings import schema
from bellmax.settings.tables import to_table

PINNED = Path(__file__).parent / "data/interface.txt"
TF_AGENTS = [f"bellmax.tf_agents.{module}" for module in tf_agents.__all__]
PACKAGES = ["bellmax", "bellmax.agents", "bellmax.envs", *TF_AGENTS]
ONLY_RECEIVED = {
    "Policy",
    "Run",
    "Batch",
    "Trajectories",
    "StepType",
    "Evaluation",
    "Study",
    "Estimate",
    "Envs",
    "Drawn",
}
ONLY_RECEIVED |= {"EnvSpec", "Table", "Column", "ActionLayout", "ArraySpec", "Trainable", "Clock", "QValues"}
ONLY_RECEIVED |= {"ActionDistribution"}


def exported():
    names = {f"{package}.{name}" for package in PACKAGES for name in importlib.import_module(package).__all__}
    return names - {*PACKAGES, "bellmax.tf_agents"}


def call(function):
    arguments = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in arguments if each.name != "self"])


def lines_of(name, thing, members):
    if isinstance(thing, str):
        yield f"{name} = {thing!r}"
    elif schema.is_settings(thing):
        for member in members:
            if member in schema.hints(thing):
                default = schema.default(thing, member)
                yield f"{name}.{member}" + ("" if "MISSING" in repr(default) else f" = {to_table(default)!r}")
                if not thing.__dataclass_fields__[member].kw_only:
                    yield f"{name} takes {member} by position"
    elif inspect.isfunction(thing):
        yield f"{name}{call(thing)}"
    elif thing.__name__ not in ONLY_RECEIVED:
        takes_arguments = inspect.isfunction(thing.__init__) or hasattr(thing, "_fields")
        yield f"{name}{call(thing if hasattr(thing, '_fields') else thing.__init__) if takes_arguments else ''}"
    for member in members:
        if inspect.isfunction(getattr(thing, member, None)):
            yield f"{name}.{member}{call(getattr(thing, member))}"
        elif not schema.is_settings(thing):
            assert hasattr(thing, member) or any(member in getattr(b, "__annotations__", ()) for b in thing.__mro__)
            yield f"{name}.{member}"


def flags_of(command):
    stop = mock.patch.object(Parser, "read", autospec=True, side_effect=InterruptedError)
    with stop as read, pytest.raises(InterruptedError):
        importlib.import_module(f"bellmax.cli.{command}").main(["--help"])
    actions = read.call_args.args[0]._actions
    yield " ".join(["bellmax", command, *(each.metavar for each in actions if not each.option_strings)])
    yield from (f"bellmax {command} {flag}" for each in actions for flag in each.option_strings)


def current():
    lines = [line for entry in interface.entries() for line in lines_of(*entry)]
    lines += [line for command in cli.COMMANDS for line in flags_of(command)]
    return lines + [f"preset {name}" for name in presets.names()]


def test_the_interface_is_the_pinned_one():
    assert current() == PINNED.read_text().splitlines()


def test_every_exported_name_is_in_the_reference():
    assert exported() <= {entry.path for entry in interface.entries()}


def test_every_public_name_has_a_short_path():
    assert {entry.path for entry in interface.entries()} <= exported()


def test_no_class_name_means_two_things():
    """The modules in tf_agents take their names from TF-Agents."""
    sources = (path for path in Path(bellmax.__file__).parent.rglob("*.py") if "tf_agents" not in path.parts)
    names = [name for path in sources for name in re.findall(r"^class (\w+)", path.read_text("utf-8"), re.MULTILINE)]
    assert [name for name, count in collections.Counter(names).items() if count > 1] == []


if __name__ == "__main__":
    PINNED.write_text("\n".join(current()) + "\n")
