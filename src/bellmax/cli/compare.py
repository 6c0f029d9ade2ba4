"""`bellmax compare` plays runs, policies and rules on the same episodes."""

import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bellmax.cli import stored
from bellmax.cli.flags import Parser
from bellmax.cli.streams import stdout_reserved
from bellmax.envs.rules import RANDOM
from bellmax.evaluation.comparisons import COMPARED_EPISODES, COMPARISON_SEED, Comparison, compare
from bellmax.evaluation.costs import costs_to_json
from bellmax.maths.intervals import Interval
from bellmax.storage.folder import RunFolder

ABOUT = """Plays runs, policies and rules on the same episodes, and compares the first with each other one.
A run that stands alone is compared with its baseline, or else with random play."""


def main(arguments: Sequence[str]) -> None:
    parser = Parser("compare", ABOUT, usage="%(prog)s WHO [WHO ...] [flags]")
    words = "a run folder, a folder of seeds, a policy file, a rule as module:function, or random"
    parser.add_argument("names", metavar="WHO", nargs="+", help=words)
    stored.add_episodes(parser, COMPARED_EPISODES, COMPARISON_SEED)
    stored.add_vary(parser)
    parser.add_argument("--json", action="store_true", help="print the result as one line of JSON")
    stored.add_sampling(parser)
    stored.add_environment(parser)
    flags = parser.read(arguments)
    given, as_json, sampled = flags.pop("names"), flags.pop("json"), flags.pop("sampled")
    env_flags, groups = stored.env_flags(flags), [[name] if stored.is_rule(name) else _runs_in(name) for name in given]
    runs = [Path(name) for group in groups for name in group if not stored.is_rule(name)]
    run = runs[0] if runs else None
    with stdout_reserved():
        if len(groups) == 1:
            groups.append([(run and stored.baseline(run, env_flags.get("allow", ()))) or RANDOM])
        if len(groups[0]) > 1:  # Each seed should meet the rival, and only the first is compared with all.
            groups.insert(0, groups.pop(1))
        for other in runs[1:]:
            if stored.settings(other).get("env") != stored.settings(runs[0]).get("env"):
                print(f"{other} was trained in another environment. All play in that of {run}.", file=sys.stderr)
        players = {name: stored.player(name, sampled, env_flags) for group in groups for name in group}
        result = compare(players, stored.environment(run, env_flags), **flags)
    print(json.dumps(_as_json(result)) if as_json else result, flush=True)


def _runs_in(name: str) -> list[str]:
    return [str(run.path) for run in RunFolder(Path(name)).runs()]


def _interval_as_json(interval: Interval) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in interval._asdict().items()}


def _as_json(result: Comparison) -> dict[str, Any]:
    first, *others = names = list(result.evaluations)
    metrics = ["return", "length", *result.info_metrics]
    means = {name: {each: _interval_as_json(result.mean(name, each)) for each in metrics} for name in names}
    gaps = {
        name: {each: _interval_as_json(result.difference(first, name, each)) for each in metrics} for name in others
    }
    return {
        "seeds": result.seeds.tolist(),
        "returns": {name: values.tolist() for name, values in result.returns.items()},
        "means": means,
        "differences": gaps,
        "costs": {name: costs_to_json(each) for name, each in result.evaluations.items() if each.constraints},
        "variations": [{"args": each.args, **_as_json(each.comparison)} for each in result.variations],
    }
