"""`bellmax solve` searches for the best actions in one or more episodes."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bellmax.cli import stored
from bellmax.cli.flags import Parser, form_of
from bellmax.cli.streams import stdout_reserved
from bellmax.errors import FileError
from bellmax.runs.best_episode import as_json
from bellmax.runs.solve import DEFAULT_STEPS, solve, solve_all
from bellmax.storage.folder import RunFolder

ABOUT = """Searches for the best actions in the episode that a seed and options start, guided by a policy or a rule.
It prints one line of JSON for each instance. Ctrl-C gives the best so far."""
UNMET_LIMITS = 3


def main(arguments: Sequence[str]) -> int:
    parser = Parser("solve", ABOUT, usage="%(prog)s WHO [flags]")
    parser.add_argument("name", metavar="WHO", help="a run folder, a policy file, a rule as module:function, or random")
    parser.add_argument("--seed", help="the seed of each instance (default: 0)", **form_of(tuple[int, ...]))
    words = "for each instance, a JSON file that holds the options of its reset"
    parser.add_argument("--options", type=Path, nargs="+", metavar="FILE", help=words)
    parser.add_number("--steps", f"simulator steps for each instance (default: {DEFAULT_STEPS:,}, without --seconds)")
    parser.add_number("--seconds", "the time for each instance")
    parser.add_number("--workers", "processes that solve instances side by side (default: one for each core)")
    parser.add_argument("--copy", choices=["replay"], help="replays episodes from the seed, in place of copying them")
    stored.add_environment(parser, has_opponent=False)
    flags = parser.read(arguments)
    name, env_flags, workers = flags.pop("name"), stored.env_flags(flags), flags.pop("workers", "auto")
    options = [_options_in(path) for path in flags.pop("options", ())]
    seeds = flags.pop("seed", None) or [0]
    seeds = seeds if isinstance(seeds, list) else [seeds]
    seeds, options = seeds * (len(options) if len(seeds) == 1 and options else 1), options or [None] * len(seeds)
    with stdout_reserved():
        env = stored.environment(None if stored.is_rule(name) else Path(name), env_flags)
        has_best = RunFolder(Path(name)).best_episode.exists()
        policy = name if has_best else stored.player(name, False, env_flags)
        if len(seeds) == len(options) == 1:
            solutions = [solve(policy, env, seed=seeds[0], options=options[0], **flags)]
        else:
            solutions = solve_all(policy, env, seeds=seeds, options=options, workers=workers, **flags)
    for seed, solution in zip(seeds, solutions, strict=True):
        print(json.dumps({"seed": seed, **as_json(solution)}), flush=True)
    return 0 if all(each.meets_limits for each in solutions) else UNMET_LIMITS


def _options_in(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise FileError(f"{path} cannot be read as JSON: {error}") from None
