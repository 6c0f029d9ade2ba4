"""`bellmax eval` scores one policy, a folder of seeds, or several policies in a tournament."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bellmax.cli import stored
from bellmax.cli.flags import Parser
from bellmax.cli.streams import stdout_reserved
from bellmax.cli.tournament import report_tournament
from bellmax.evaluation.scores import (
    DEFAULT_EPISODES,
    DEFAULT_NUM_ENVS,
    DEFAULT_SEED,
    INFO_FIELDS,
    evaluate,
    finite_means,
)
from bellmax.games import outcomes
from bellmax.games.batch import POOL, RANDOM, SELF
from bellmax.maths.intervals import interval
from bellmax.storage.folder import RunFolder

INFO_WORDS = {"info_means": "per step", "info_sums": "summed over an episode", "info": "on an episode's last step"}


def main(arguments: Sequence[str]) -> None:
    parser = Parser("eval", "Plays whole episodes with a policy.", usage="%(prog)s RUN [RUN ...] [flags]")
    words = "a run folder, a folder of seeds, or a policy file; in a game, several play a tournament"
    parser.add_argument("runs", metavar="RUN", type=Path, nargs="+", help=words)
    parser.add_number("--episodes", default=DEFAULT_EPISODES)
    parser.add_number("--num-envs", f"episodes played at once (default: {DEFAULT_NUM_ENVS})")
    parser.add_number("--workers", default="auto")
    parser.add_number("--seed", default=DEFAULT_SEED)
    parser.add_number("--max-episode-steps", "cuts longer episodes")
    parser.add_argument("--json", action="store_true", help="print the result as one line of JSON")
    stored.add_sampling(parser)
    stored.add_environment(parser)
    flags = parser.read(arguments)
    paths = flags.pop("runs")
    folder = RunFolder(paths[0])
    env_flags = stored.env_flags(flags)
    if len(paths) > 1:
        report_tournament(paths, env_flags, flags)
    elif flags.pop("json"):
        with stdout_reserved():
            summaries = {run: _score(run.path, env_flags, flags)[0] for run in folder.runs()}
        print(json.dumps(summaries.get(folder) or _over_seeds(summaries)), flush=True)
    elif (runs := folder.runs()) == [folder]:
        print(_score(folder.path, env_flags, flags)[1])
    else:
        report_seeds(runs, env_flags, flags)


def report_seeds(runs: Sequence[RunFolder], env_flags: dict[str, Any], options: dict[str, Any]) -> None:
    summaries = {}
    for run in runs:
        summaries[run], words = _score(run.path, env_flags, options)
        print(f"{run.path.name}: {words}", flush=True)
    overall = _over_seeds(summaries)
    if overall["interval"] is None:
        print("One seed gives no interval.")
    else:
        low, high = overall["interval"]
        print(f"Mean over {len(runs)} seeds: {overall['mean_return']:,.5g} (95% interval {low:,.5g} to {high:,.5g})")


def _score(path: Path, env_flags: dict[str, Any], options: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """Evaluates one policy, and returns the result both as data for JSON and as a sentence."""
    options = dict(options)
    policy = stored.policy(path, options.pop("sampled", False))
    env = stored.environment(path, env_flags)
    result = evaluate(policy, env, **options)
    returns = result.returns
    length = result.lengths.mean()
    summary: dict[str, Any] = {"mean_return": returns.mean(), "std_return": returns.std(), "mean_length": length}
    spread = f"deviation {returns.std():,.4g}, from {returns.min():,.5g} to {returns.max():,.5g}"
    words = f"{env.name}, {len(returns)} episodes of mean length {length:,.0f}: mean return {returns.mean():,.5g}"
    words += f" ({spread})"
    info = {name: finite_means(getattr(result, name)) for name in INFO_FIELDS.values()}
    summary |= {name: means for name, means in info.items() if means}
    for key in info["info_means"]:
        parts = (f"{info[name][key]:,.4g} {meaning}" for name, meaning in INFO_WORDS.items() if key in info[name])
        words += f". On average, {key} is {', '.join(parts)}"
    if result.outcomes:
        summary["outcomes"] = result.outcomes
        opponent = options.get("opponent") or (RANDOM if env.opponent in (None, SELF, POOL) else env.opponent)
        words += f". Against {opponent}, {outcomes.in_words(result.outcomes)}"
    words += _unfinished(RunFolder(path))
    return summary | {"episodes": len(returns), "returns": returns.tolist()}, words


def _unfinished(run: RunFolder) -> str:
    if not run.configuration.exists() or not (rows := run.rows()):
        return ""
    done = rows[-1]["steps"]
    total = run.settings().get("steps", 0)
    return f". The run is unfinished, at {100 * done // total}% of its steps" if done < total else ""


def _over_seeds(summaries: dict[RunFolder, dict[str, Any]]) -> dict[str, Any]:
    means = np.array([summary["mean_return"] for summary in summaries.values()])
    bounds = list(map(float, interval(means))) if len(means) > 1 else None
    seeds = {run.path.name: summary for run, summary in summaries.items()}
    return {"mean_return": means.mean(), "interval": bounds, "seeds": seeds}
