"""`bellmax estimate` says what a policy would have earned on a table of past decisions."""

import json
from collections.abc import Sequence
from pathlib import Path

from bellmax.cli import stored
from bellmax.cli.flags import Parser
from bellmax.cli.plans import add_columns
from bellmax.errors import BellmaxError
from bellmax.settings.schema import from_table
from bellmax.tables.decisions import LogSource
from bellmax.tables.estimation import estimate
from bellmax.tables.log import Log

ABOUT = "Estimates what a policy would have earned in a table of past decisions. Its columns default to the run's."


def main(arguments: Sequence[str]) -> None:
    parser = Parser("estimate", ABOUT, usage="%(prog)s RUN TABLE [flags]")
    parser.add_argument("run", metavar="RUN", type=Path, help="a run folder, or a policy file")
    parser.add_argument("log.table", metavar="TABLE", help="a file of rows that it has not learned from")
    parser.add_argument("--json", action="store_true", help="print the result as one line of JSON")
    stored.add_sampling(parser)
    add_columns(parser)
    flags = parser.read(arguments)
    policy = stored.policy(flags["run"], flags["sampled"])
    named = stored.settings(flags["run"]).get("dataset")
    named = named if isinstance(named, dict) else {}
    if not {"action", "reward"} <= (columns := named | flags["log"]).keys():
        raise BellmaxError(f"{flags['run']} names no columns. Give --action, --reward and any --propensity.")
    if not policy.spec.is_logged and named.get("table") == columns["table"]:  # Its file has no record of its rows.
        raise BellmaxError("The policy has learned from this file, which would flatter it. Estimate on other rows.")
    columns["types"] = flags["log"].get("types", {})  # The policy has the run's.
    log = Log(**vars(from_table(LogSource, columns)))
    result = estimate(policy, log)
    if flags["json"]:
        print(json.dumps(result._asdict()))
        return
    print(
        f"The policy would have earned {result.value:,.4g} a row (95% interval {result.low:,.4g} to "
        f"{result.high:,.4g}), where the log earned {result.logged:,.4g}. Its {len(log):,} rows are worth "
        f"{result.effective_rows:,.0f} of the policy's own."
    )
