"""The policy, the environment and the baseline that a command takes from a stored run."""

import contextlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bellmax.acting.rules import names_a_function
from bellmax.cli.flags import Parser, form_of_lists
from bellmax.envs.rules import RANDOM
from bellmax.envs.source import Env
from bellmax.errors import BellmaxError, FileError, shell_word
from bellmax.policies.policy import Policy, load_policy
from bellmax.runs.experiment import baseline_in
from bellmax.runs.opponents import KeptOpponents
from bellmax.runs.stored import StoredFile, texts_in
from bellmax.settings.schema import from_table
from bellmax.settings.tables import merged, spelt_out
from bellmax.settings.tags import CODE
from bellmax.storage.folder import RunFolder


def add_environment(parser: Parser, has_opponent: bool = True) -> None:
    words = "in a game: random, self, a stored policy or module:function (default: the run's, or random or self)"
    if has_opponent:
        parser.add_argument("--opponent", metavar="WHO", help=words)
    words = "a Gymnasium id or module:name (default: the run's)"
    parser.add_argument("--env", dest="env.make", metavar="ENV", help=words)
    parser.add_settings(Env, "env", skip=("env.make", "env.opponent"), prefix="env.")
    parser.add_allow(dest="env.allow")


def env_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Removes and returns the environment's flags. An opponent that is given replaces the stored one."""
    return flags.pop("env", {}) | ({"opponent": flags["opponent"]} if "opponent" in flags else {})


def settings(path: Path) -> dict[str, Any]:
    """Returns the configuration of the run that a folder or policy file belongs to, which is empty without one."""
    folder = RunFolder.around(path)
    return folder.settings() if folder.configuration.exists() else {}


def environment(path: Path | None, flags: dict[str, Any]) -> Env:
    """Returns the run's environment, changed by the flags. Another environment takes none of the run's options."""
    allowed, flags = texts_in({"env": flags}), {name: value for name, value in flags.items() if name != "allow"}
    if path is None:
        if "make" not in flags:
            raise BellmaxError("A rule does not name its environment. Give it with --env ID or --env module:name.")
        given: Env = from_table(Env, flags)
        return given
    folder = RunFolder.around(path)
    stored = spelt_out(settings(path)).get("env")
    stored = stored if isinstance(stored, dict) else {}
    keeps_options = stored.get("make") in (CODE, flags.get("make", stored.get("make")))
    table = merged(stored if keeps_options else {}, flags)
    if not table and isinstance(settings(path).get("dataset"), dict):
        raise BellmaxError(f"{path} learned from a table. Score it with: bellmax estimate {shell_word(path)} TABLE")
    if table.get("make", CODE) == CODE:
        raise BellmaxError(f"{path} does not name its environment. Give it with --env ID or --env module:name.")
    env: Env = from_table(Env, table)
    if keeps_options and stored:
        StoredFile(folder.configuration, folder.origin, allowed).check_env(env)
    if "opponent" not in flags:
        with contextlib.suppress(FileError):  # An opponent that cannot be read matters only if it comes to play.
            env = KeptOpponents(folder, is_resumed=True).in_env(env)
    return env


def baseline(path: Path, allowed: Iterable[str]) -> str | None:
    """Returns the name of the run's baseline, unless it had none or that was Python code."""
    if (name := baseline_in(settings(path))) == CODE:
        print(
            f"The baseline of {path} was Python code, which no file holds. Name it as module:function.", file=sys.stderr
        )
    if name is None or name == CODE:
        return None
    folder = RunFolder.around(path)
    StoredFile(folder.configuration, folder.origin, frozenset(allowed)).check_rule(name)
    return name


def add_episodes(parser: Parser, episodes: int, seed: int) -> None:
    parser.add_number("--episodes", default=episodes)
    parser.add_number("--num-envs", "episodes played at once")
    parser.add_number("--workers", default="auto")
    parser.add_number("--seed", default=seed)
    parser.add_number("--max-episode-steps", "cuts longer episodes")


def add_vary(parser: Parser) -> None:
    words = "repeats the comparison with these values of the environment's arguments, as in demand=80,100,130"
    parser.add_argument("--vary", help=words, **form_of_lists())


def add_sampling(parser: Parser) -> None:
    words = "draw actions from the learned distribution, in place of taking the likeliest"
    parser.add_argument("--sampled", action="store_true", help=words)


def policy(path: Path, sampled: bool = False, allowed: Iterable[str] = ()) -> Policy:
    """Loads a policy. One that corrects a rule gets the rule that its run names."""
    table, rule = settings(path), None
    if table.get("max_correction", "none") != "none" and table["start_from"] != CODE:
        folder, rule = RunFolder.around(path), table["start_from"]
        StoredFile(folder.configuration, folder.origin, frozenset(allowed)).check_rule(rule)
    loaded = load_policy(path, rule=rule)
    return loaded.sampled() if sampled else loaded


def is_rule(name: str) -> bool:
    return name == RANDOM or names_a_function(name)


def player(name: str, sampled: bool, env_flags: dict[str, Any]) -> Policy | str:
    """Returns the policy at this path, or the name of a rule as it is."""
    return name if is_rule(name) else policy(Path(name), sampled, env_flags.get("allow", ()))
