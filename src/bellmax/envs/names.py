"""Resolves the names in files and flags to the objects that they refer to, and finds the names of objects."""

import ast
import importlib
import itertools
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from bellmax.envs.failures import FAILURES, what_it_did
from bellmax.errors import BellmaxError, EnvError, suggest
from bellmax.settings.tags import CODE, require_data

FUNCTION = re.compile(r"[\w.]{2,}:\w+")
"""Matches a rule's `module:function`. A single letter before the colon is a Windows drive instead."""


def name_of(value: Any) -> str:
    """Returns the `module:name` that finds a function or class in another program, or `CODE` if there is none."""
    if isinstance(value, str):
        return value
    module, name = getattr(value, "__module__", "__main__"), getattr(value, "__qualname__", "")
    # The outermost package that offers it is the likeliest to keep doing so.
    homes = itertools.accumulate(module.split("."), "{}.{}".format) if module != "__main__" else ()
    return next((f"{home}:{name}" for home in homes if getattr(sys.modules.get(home), name, None) is value), CODE)


def import_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except FAILURES as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            advice = "Leave out .py" if name.endswith(".py") else "Run this from its folder, or add that to PYTHONPATH"
            raise BellmaxError(f"There is no module {name!r} here or among the installed ones. {advice}.") from None
        raise EnvError(f"Importing {name!r} {what_it_did(error)}.") from error


def offered_by(module: Any) -> list[str]:
    return [name for name in dir(module) if not name.startswith("_")]


def member_named(module_name: str, name: str, kind: str) -> Any:
    module = import_module(module_name)
    if not hasattr(module, name):
        raise BellmaxError(f"{module.__name__} has no {kind} {name!r}. {suggest(name, offered_by(module))}")
    return getattr(module, name)


class WrapperCall(NamedTuple):
    """A wrapper with literal arguments: `TimeLimit(100)` for one of Gymnasium's, or `module:Name` for any other."""

    module: str
    name: str
    arguments: list[Any]
    keywords: dict[str, Any]

    @classmethod
    def parse(cls, text: str) -> Self:
        require_data(text, "A wrapper")
        path, bracket, rest = text.partition("(")
        module, _, name = path.strip().rpartition(":")
        try:
            call: Any = ast.parse(f"call({rest if bracket else ')'}", mode="eval").body
            arguments = [ast.literal_eval(argument) for argument in call.args]
            keywords = dict(**{keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords})
        except (SyntaxError, ValueError, AttributeError, TypeError):
            raise BellmaxError(
                f"The wrapper {text!r} must be a name with plain values for arguments, as in TimeLimit(100)."
            ) from None
        return cls(module or "gymnasium.wrappers", name, arguments, keywords)


def wrapper_named(text: str) -> Callable[[Any], Any]:
    call = WrapperCall.parse(text)
    wrapper = member_named(call.module, call.name, kind="wrapper")
    return lambda env: wrapper(env, *call.arguments, **call.keywords)
