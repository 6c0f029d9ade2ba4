"""`bellmax eval`."""

import json
from collections.abc import Sequence
from pathlib import Path

from bellmax.cli.flags import Parser, merged, value
from bellmax.envs.source import Env
from bellmax.errors import BellmaxError
from bellmax.experiment import env_table, read_table
from bellmax.policies.policy import load_policy
from bellmax.runtime.evaluation import evaluate
from bellmax.runtime.folder import CONFIGURATION
from bellmax.settings import CODE, from_table


def main(arguments: Sequence[str]) -> None:
    parser = Parser("eval", "Plays whole episodes with the greedy policy.", usage="%(prog)s RUN [flags]")
    parser.add_argument("run", metavar="RUN", type=Path, help="a run folder, or a policy file")
    parser.add_argument(
        "--env", dest="env.make", metavar="ENV", help="a Gymnasium id or module:name (default: the run's)"
    )
    parser.add_argument("--episodes", type=value, default=20, metavar="N", help="(default: 20)")
    parser.add_argument("--num-envs", type=value, metavar="N", help="episodes played at once (default: 4)")
    parser.add_argument("--workers", type=value, default="auto", metavar="N", help="(default: auto)")
    parser.add_argument("--seed", type=value, default=1, metavar="N", help="(default: 1)")
    parser.add_argument("--max-episode-steps", type=value, metavar="N", help="cuts longer episodes")
    parser.add_argument("--json", action="store_true", help="print the result as one line of JSON")
    parser.add_settings(Env, "env", skip=("env.make",), prefix="env.")
    flags = parser.read(arguments)
    path, as_json = flags.pop("run"), flags.pop("json")
    policy, env = load_policy(path), _environment(path, flags.pop("env", {}))
    result = evaluate(policy, env, **flags)
    returns, length = result.returns, result.lengths.mean()
    if as_json:
        summary = {"mean_return": returns.mean(), "std_return": returns.std(), "mean_length": length}
        print(json.dumps(summary | {"episodes": len(returns), "returns": returns.tolist()}))
    else:
        spread = f"deviation {returns.std():,.4g}, from {returns.min():,.5g} to {returns.max():,.5g}"
        print(f"{env.name}, {len(returns)} episodes: mean return {returns.mean():,.5g} ({spread})")
        print(f"Episodes last {length:,.1f} steps on average.")


def _environment(path: Path, flags: dict[str, object]) -> Env:
    """The run's own environment, changed by the flags. Another one takes none of its options."""
    folder = path if path.is_dir() else path.parent.parent if path.parent.name == "exports" else path.parent
    stored = env_table(read_table(folder / CONFIGURATION).get("env", {})) if (folder / CONFIGURATION).exists() else {}
    keeps_options = stored.get("make") in (CODE, flags.get("make", stored.get("make")))
    table = merged(stored if keeps_options else {}, flags)
    if table.get("make", CODE) == CODE:
        raise BellmaxError(f"{path} does not name its environment. Give it with --env ID or --env module:name.")
    env: Env = from_table(Env, table)
    return env
