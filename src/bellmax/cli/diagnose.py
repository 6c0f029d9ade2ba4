"""`bellmax diagnose` says what went wrong in a run."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bellmax.cli import stored
from bellmax.cli.flags import Parser
from bellmax.envs.rules import RANDOM
from bellmax.errors import BellmaxError
from bellmax.evaluation.comparisons import compare
from bellmax.evaluation.findings import findings, remarks, what_was_checked
from bellmax.evaluation.records import stored_evidence
from bellmax.evaluation.scores import DEFAULT_EPISODES
from bellmax.evaluation.verdict import POLICY, Verdict
from bellmax.settings import Natural, checked
from bellmax.storage.folder import RunFolder


def main(arguments: Sequence[str]) -> None:
    about = "Says what went wrong in a run, with the evidence and one thing to try. It changes nothing."
    parser = Parser("diagnose", about, usage="%(prog)s RUN [flags]")
    parser.add_argument("run", metavar="RUN", type=Path, help="a run folder, or a folder of seeds")
    words = "greedy episodes to play where the run has no verdict; 0 reads only its files"
    parser.add_number("--episodes", words, DEFAULT_EPISODES)
    stored.add_environment(parser)
    flags = parser.read(arguments)
    episodes = checked(flags["episodes"], Natural, "--episodes")
    env_flags = stored.env_flags(flags)
    for folder in RunFolder(flags["run"].expanduser()).runs():
        _report(folder, env_flags, episodes)


def _report(folder: RunFolder, env_flags: dict[str, Any], episodes: int) -> None:
    evidence = stored_evidence(folder)
    verdict, rows = evidence.verdict, evidence.rows
    if not verdict.comparison and episodes and rows[-1]["episodes"] and folder.last_policy.exists():
        evidence = dataclasses.replace(evidence, verdict=_played(folder, env_flags, episodes))
    found = findings(evidence)
    print(f"{folder.path}, after {rows[-1]['steps']:,} steps: {len(found) or 'no'} finding{'s' * (len(found) != 1)}.")
    for sentence in evidence.delivery.in_words(evidence.steps) if evidence.delivery else ():
        print(sentence)
    for sentence in evidence.verdict.for_its_user(folder.path, evidence.settings):
        print(sentence)
    for sentence in evidence.estimate.in_words() if evidence.estimate else ():
        print(sentence)
    for finding in found:
        print(f"- {finding}")
    for remark in remarks(evidence):
        print(remark)
    if not found:
        print(what_was_checked(evidence))


def _played(folder: RunFolder, env_flags: dict[str, Any], episodes: int) -> Verdict:
    """Scores the greedy policy if it can. The log is worth reading even if only the run's program can rebuild it."""
    try:
        env = stored.environment(folder.path, env_flags)
        players = {POLICY: stored.player(str(folder.path), False, env_flags), RANDOM: RANDOM}
        return Verdict(compare(players, env, episodes=episodes, workers="auto"))
    except BellmaxError as error:
        print(f"The greedy policy was not played. {error}", file=sys.stderr)
        return Verdict()
