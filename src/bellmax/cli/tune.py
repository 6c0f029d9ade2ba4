"""`bellmax tune` searches for settings that beat the defaults."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bellmax.cli import plans
from bellmax.cli.flags import Parser
from bellmax.runs.stored import texts_in
from bellmax.settings.schema import hints
from bellmax.tuning.tune import Budget, run_study

ABOUT = """Searches for settings that beat the defaults, and checks the best on fresh seeds.
--steps applies to each trial, and a setting that you give stays as it is."""


def main(arguments: Sequence[str]) -> None:
    request = plans.read("tune", ABOUT, _add_flags, arguments)
    budget = budget_in(request.flags)
    space = request.flags.pop("space", None)
    plan = request.plan()
    plan = dataclasses.replace(plan, run_dir=plan.run_dir or plans.new_folder(plan, "tune-"))
    run_study(plan, budget, space, request.resume, allowed=request.allowed | texts_in(plan.to_table()))


def _add_flags(parser: Parser) -> None:
    words = "a TOML file of the settings to vary, in place of the agent's default space"
    parser.add_argument("--space", type=Path, metavar="FILE", help=words)
    parser.add_settings(Budget, "study")


def budget_in(flags: dict[str, Any]) -> Budget:
    """Removes the budget's flags from `flags`, and returns the budget."""
    return Budget(**{name: flags.pop(name) for name in hints(Budget) if name in flags})
