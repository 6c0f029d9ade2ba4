"""The `bellmax` command. This module imports little, so that `--help` answers at once."""

import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from bellmax.cli import import_path
from bellmax.errors import BellmaxError, BellmaxWarning, suggest, with_traceback
from bellmax.storage import cache

COMMANDS = {
    "train": "train an agent, into a new run folder",
    "tune": "search for settings that beat the defaults",
    "resume": "continue or extend a run or a study",
    "eval": "score a policy or a rule",
    "compare": "say whether a policy beats a rule or another policy, on the same episodes",
    "solve": "search for the best actions in one episode, guided by a policy or a rule",
    "report": "write one HTML file about a run, to hand over",
    "estimate": "say what a policy would have earned on a table of past decisions",
    "diagnose": "say why a run did not learn",
    "plot": "draw learning curves, and compare runs",
    "record": "film a policy or a rule playing, or save its episode as CSV",
    "export": "write a policy as StableHLO, ONNX or LiteRT",
    "check": "try an environment or a table, and report what Bellmax finds",
}
HELP = """usage: bellmax COMMAND ...

Reinforcement learning on JAX, for people who bring their own environment.

commands:
{commands}

examples:
  bellmax train ppo CartPole-v1 --steps 1e5 --run-dir runs/cartpole
  bellmax eval runs/cartpole
  bellmax compare runs/cartpole my_module:my_rule
  bellmax check my_module:MyEnv
  bellmax train dqn --help"""


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "help"):
        print(HELP.format(commands="\n".join(f"  {name:10}{purpose}" for name, purpose in COMMANDS.items())))
        return 0
    if command == "--version":
        print(importlib.import_module("importlib.metadata").version("bellmax"))
        return 0
    try:
        if command not in COMMANDS:
            raise BellmaxError(f"There is no command {command!r}. {suggest(command, COMMANDS)}")
        _prepare_process()
        with import_path.prepared(command, rest):
            return int(importlib.import_module(f"bellmax.cli.{command}").main(rest) or 0)
    except BellmaxError as error:
        print(f"error: {with_traceback(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `bellmax train --help | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _prepare_process() -> None:
    cache.set_up()
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # A path that its encoding lacks must not stop a command.
    usual = warnings.formatwarning

    def plain(message: Any, category: Any, *place: Any, **more: Any) -> str:
        return f"warning: {message}\n" if category is BellmaxWarning else usual(message, category, *place, **more)

    warnings.formatwarning = plain
