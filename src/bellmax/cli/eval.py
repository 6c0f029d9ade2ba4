"""`bellmax eval` scores one policy or rule, a folder of seeds, or several policies in a tournament."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bellmax.cli import stored
from bellmax.cli.flags import Parser
from bellmax.cli.streams import stdout_reserved
from bellmax.cli.tournament import report_tournament
from bellmax.envs.rules import RANDOM
from bellmax.evaluation.comparisons import INFO_WORDS
from bellmax.evaluation.costs import cost_in_words, costs_to_json
from bellmax.evaluation.scores import DEFAULT_EPISODES, DEFAULT_SEED, INFO_FIELDS, evaluate, finite_means
from bellmax.games import outcomes
from bellmax.games.batch import POOL, SELF
from bellmax.maths.intervals import in_digits, interval
from bellmax.storage.folder import RunFolder


def main(arguments: Sequence[str]) -> None:
    parser = Parser("eval", "Plays whole episodes with a policy or a rule.", usage="%(prog)s RUN [RUN ...] [flags]")
    words = "a run, a folder of seeds, a policy file, module:function or random; in a game, several play a tournament"
    parser.add_argument("runs", metavar="RUN", type=Path, nargs="+", help=words)
    stored.add_episodes(parser, DEFAULT_EPISODES, DEFAULT_SEED)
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
    policy = stored.player(str(path), options.pop("sampled", False), env_flags)
    env = stored.environment(None if isinstance(policy, str) else path, env_flags)
    result = evaluate(policy, env, **options)
    returns = result.returns
    length = result.lengths.mean()
    summary: dict[str, Any] = {"mean_return": returns.mean(), "std_return": returns.std(), "mean_length": length}
    summary["interval"] = list(result.interval[1:]) if len(returns) > 1 else None
    words = f"{env.name}, {len(returns)} episodes of mean length {length:,.0f}: mean return {result.interval}"
    low, high, deviation = map(in_digits, (returns.min(), returns.max(), returns.std()))
    words += f". Episodes run from {low} to {high}, with a deviation of {deviation}"
    info = {name: finite_means(getattr(result, name)) for name in INFO_FIELDS.values()}
    summary |= {name: means for name, means in info.items() if means}
    summary |= {"costs": costs_to_json(result)} if result.constraints else {}
    words += "".join(f". {cost_in_words(result, key)}" for key in result.constraints)
    for key in (key for key in info["info_means"] if key not in result.constraints):
        means = {meaning: info[INFO_FIELDS[prefix]] for prefix, meaning in INFO_WORDS.items()}
        parts = (f"{each[key]:,.4g} {meaning}" for meaning, each in means.items() if key in each)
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
