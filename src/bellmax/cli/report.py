"""`bellmax report` writes one HTML file about a run."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bellmax.cli import stored
from bellmax.cli.flags import Parser
from bellmax.errors import BellmaxError, shell_word
from bellmax.evaluation.comparisons import COMPARED_EPISODES
from bellmax.evaluation.records import stored_evidence
from bellmax.evaluation.report.page import Subject, write_report
from bellmax.policies.policy import engine_of
from bellmax.settings.schema import from_table
from bellmax.settings.tags import CODE
from bellmax.storage.folder import RunFolder
from bellmax.tables.decisions import LogSource
from bellmax.tables.log import Log

ABOUT = """Writes one HTML file that needs no network: the verdict, the learning curve, the comparison with the
baseline, one episode, and what the policy's actions depend on."""


def main(arguments: Sequence[str]) -> None:
    parser = Parser("report", ABOUT, usage="%(prog)s RUN [flags]")
    parser.add_argument("run", metavar="RUN", type=Path, help="a run folder")
    parser.add_argument("--out", type=Path, default="report.html", metavar="FILE", help="(default: report.html)")
    words = "a rule as module:function, a policy file or run folder (default: the run's, or else random play)"
    parser.add_argument("--baseline", metavar="RULE", help=words)
    words = (
        f"0 plays none, and shows what the run stored (default: {COMPARED_EPISODES}, or as many as the run's verdict)"
    )
    parser.add_number("--episodes", words)
    parser.add_number("--workers", default="auto")
    parser.add_number("--max-episode-steps", "cuts longer episodes")
    stored.add_vary(parser)
    stored.add_environment(parser)
    flags = parser.read(arguments)
    folder, *other_seeds = RunFolder(flags.pop("run").expanduser()).runs()
    if other_seeds:
        raise BellmaxError(f"A report is about one run. Name one of the seeds, such as {shell_word(folder.path)}.")
    run, out, env_flags = stored_evidence(folder), flags.pop("out"), stored.env_flags(flags)
    baseline = flags.pop("baseline", None) or stored.baseline(folder.path, env_flags.get("allow", ()))
    subject = _subject(folder, run.settings, env_flags)._replace(baseline=baseline)
    headline = write_report(out, subject, run, flags.pop("episodes", None), flags.pop("vary", {}), **flags)
    print(f"{headline} Wrote {out}")


def _subject(folder: RunFolder, settings: Any, env_flags: dict[str, Any]) -> Subject:
    """Loads what it can. A run whose policy or environment only its own program can make still gets a report."""
    agent, env, table = settings["agent"], settings.get("env"), settings.get("dataset")
    task = env["make"] if isinstance(env, dict) else table["table"] if isinstance(table, dict) else table
    agent = agent[CODE] if isinstance(agent, dict) else agent.upper()
    subject = Subject(f"{folder.path.resolve().name}: {agent}{'' if task == CODE else f' on {task}'}")
    try:
        subject = subject._replace(policy=engine_of(stored.policy(folder.path, allowed=env_flags.get("allow", ()))))
        if isinstance(table, dict) and not isinstance(env, dict) and not env_flags:
            return subject._replace(log=Log(**vars(from_table(LogSource, table))))
        return subject._replace(env=stored.environment(folder.path, env_flags))
    except BellmaxError as error:
        if env_flags:
            raise
        print(f"The policy was not played, so parts of the report are left out. {error}", file=sys.stderr)
        return subject._replace(obstacle=str(error))
