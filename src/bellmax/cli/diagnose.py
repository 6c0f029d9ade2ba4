"""`bellmax diagnose` says what went wrong in a run."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bellmax.cli import stored
from bellmax.cli.flags import Parser
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.evaluation.evidence import Evidence, ScoreSummary
from bellmax.evaluation.findings import findings, remarks
from bellmax.evaluation.records import stored_estimate
from bellmax.evaluation.scores import DEFAULT_EPISODES, evaluate
from bellmax.networks.rules import ModelSpec, Rules
from bellmax.policies.policy import load_policy
from bellmax.policies.storage import POLICY
from bellmax.settings import Natural, checked
from bellmax.settings.schema import from_table
from bellmax.storage.folder import RunFolder


def main(arguments: Sequence[str]) -> None:
    about = "Says what went wrong in a run, with the evidence and one thing to try. It changes nothing."
    parser = Parser("diagnose", about, usage="%(prog)s RUN [flags]")
    parser.add_argument("run", metavar="RUN", type=Path, help="a run folder, or a folder of seeds")
    parser.add_number("--episodes", "greedy episodes to compare with training; 0 reads only the log", DEFAULT_EPISODES)
    stored.add_environment(parser)
    flags = parser.read(arguments)
    episodes = checked(flags["episodes"], Natural, "--episodes")
    env_flags = stored.env_flags(flags)
    for folder in RunFolder(flags["run"].expanduser()).runs():
        _report(folder, env_flags, episodes)


def _report(folder: RunFolder, env_flags: dict[str, Any], episodes: int) -> None:
    if not folder.configuration.exists() or not (rows := folder.rows()):
        raise BellmaxError(f"{folder.path} is not the folder of a run that has logged anything.")
    spec = arrays = played = None
    if folder.last_policy.exists():
        content = POLICY.read(folder.last_policy)
        spec = ModelSpec.ruled_by(from_table(Rules, content["rules"]), EnvSpec.from_json(content["spec"])).inputs
        arrays = content["weights"]
        played = _played(folder, env_flags, episodes) if episodes and rows[-1]["episodes"] else None
    evidence = Evidence(
        rows, folder.settings(), spec, arrays, folder, played, stored_estimate(folder, rows[-1]["steps"])
    )
    found = findings(evidence)
    greedy = ""
    if played:
        spread = f"{episodes} episodes, with a deviation of {played.deviation:,.4g}"
        greedy = f" The greedy policy scores {played.mean:,.5g} over {spread}."
    count = f"{len(found) or 'no'} finding{'s' * (len(found) != 1)}"
    print(f"{folder.path}, after {rows[-1]['steps']:,} steps: {count}.{greedy}")
    for sentence in evidence.estimate.in_words() if evidence.estimate else ():
        print(sentence)
    for finding in found:
        print(f"- {finding}")
    for remark in remarks(evidence):
        print(remark)


def _played(folder: RunFolder, env_flags: dict[str, Any], episodes: int) -> ScoreSummary | None:
    """Scores the greedy policy if it can. The log is worth reading even if only the run's program can rebuild it."""
    try:
        env = stored.environment(folder.path, env_flags)
        returns = evaluate(load_policy(folder.path), env, episodes=episodes, workers="auto").returns
    except BellmaxError as error:
        print(f"The greedy policy was not played. {error}", file=sys.stderr)
        return None
    return ScoreSummary(returns.mean(), returns.std(), len(returns))
