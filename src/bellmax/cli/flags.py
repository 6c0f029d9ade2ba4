"""Derives command-line flags from settings. They give the same table as a TOML file, so both get the same checks."""

import argparse
import ast
import dataclasses
import functools
import inspect
import re
import typing
from collections.abc import Callable, Container, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

from bellmax.errors import BellmaxError, suggest
from bellmax.settings import schema, toml
from bellmax.settings.tables import nested
from bellmax.settings.tags import NONE

FOREIGN_FLAGS = {
    "--lr": "--learning-rate",
    "--total-timesteps": "--steps",
    "--n-timesteps": "--steps",
    "--n-steps": "--rollout-steps",
    "--num-steps": "--rollout-steps",
    "--ent-coef": "--entropy-weight",
    "--vf-coef": "--value-weight",
    "--buffer-size": "--replay.capacity",
    "--learning-starts": "--warmup-steps",
    "--tau": "--target-rate",
}
"""Maps other libraries' flags to ours, where the nearest spelling would be the wrong advice."""
PYTHON_WORDS = {"True": True, "False": False, "None": NONE}
QUOTED = "\"[^\"]*\"|'[^']*'"
BRACKETED = r"\[[^][]*\]|\([^()]*\)"


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, shows_defaults: bool = True, **options: Any) -> None:
        self.shows_defaults = shows_defaults
        form = argparse.RawDescriptionHelpFormatter
        super().__init__(
            f"bellmax {command}", description=description, allow_abbrev=False, formatter_class=form, **options
        )
        self._negative_number_matcher = re.compile(r"-\.?\d")  # Python 3.11 takes -1e-3 for a flag.

    def error(self, message: str) -> NoReturn:
        raise BellmaxError(f"{message}. See `{self.prog} --help`.")

    def read(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Parses the arguments, and returns the values that were given as a nested table."""
        spelt = [re.sub(r"^--[^=]+", lambda flag: flag[0].replace("_", "-"), word) for word in arguments]
        values, unknown = self.parse_known_args(spelt)
        for word in sorted(unknown, key=lambda word: not word.startswith("--")):
            flag = word.partition("=")[0]
            known = self._option_string_actions.keys() - {"--help"}
            near = suggest(FOREIGN_FLAGS[flag] if FOREIGN_FLAGS.get(flag) in known else flag, sorted(known))
            if flag.startswith("--") and near.startswith("Did"):
                raise BellmaxError(f"Unknown argument {flag!r:.80}. {near}")
            self.error(f"Unknown argument {flag!r:.80}")
        return nested({name: given for name, given in vars(values).items() if given is not None})

    def add_number(self, flag: str, words: str = "", default: int | str | None = None) -> None:
        words = words if default is None else f"{words} (default: {default})"
        self.add_argument(flag, type=value, default=default, metavar="N", help=words.strip())

    def add_allow(self, dest: str = "allow") -> None:
        words = "code or files that a stored run names and that you trust, as its refusal spells them"
        self.add_argument("--allow", dest=dest, action="extend", nargs="+", metavar="TEXT", help=words)

    def add_settings(
        self, cls: Any, title: str | None, skip: Container[str] = (), prefix: str = "", example: Any = None
    ) -> None:
        """Adds a flag for each field. Without a title they are left out of the help. `example` gives the defaults."""
        group = self.add_argument_group(title) if title else self
        inner = []
        for name, hint in schema.hints(cls).items():
            options = [option for option in schema.alternatives(hint) if not _is_code(option)]
            if prefix + name in skip:
                continue
            tables = [option for option in options if schema.is_settings(option)]
            plain = [option for option in options if option not in (*tables, type(None))]
            default = getattr(example, name, schema.default(cls, name))
            inner += [(table, None if plain else title and name, f"{prefix}{name}.", default) for table in tables]
            if plain:
                flag = "--" + (prefix + name).replace("_", "-")
                shown = default if self.shows_defaults else dataclasses.MISSING
                words = _help(cls, name, flag if tables else None, shown) if title else argparse.SUPPRESS
                group.add_argument(flag, dest=prefix + name, help=words, **form_of(plain[0]))
        for table, inner_title, inner_prefix, default in inner:
            self.add_settings(table, inner_title, skip, inner_prefix, default)


def value(text: str) -> Any:
    """Parses the text as a TOML value, or else returns it as it is."""
    if text in PYTHON_WORDS:
        return PYTHON_WORDS[text]
    try:
        return toml.value_or_text(text)
    except toml.LimitError as error:
        raise argparse.ArgumentTypeError(f"the value {error}") from None


class _Words(argparse.Action):
    """A flag whose words together give one setting. `const` is the function that parses them."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, words: Any, flag: str | None = None) -> None:
        try:
            setting = self.const(words)
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentError(self, str(error)) from None
        earlier = getattr(namespace, self.dest)  # A flag of pairs may be repeated, and then adds to them.
        setattr(namespace, self.dest, earlier | setting if isinstance(earlier, dict) else setting)


def _items(words: list[str]) -> Any:
    """Parses `64 64`, `64,64` or `[64, 64]`."""
    values = [value(item) for item in re.split(r"[\s,]+", " ".join(words).strip("[]()")) if item]
    is_keyword = len(values) == 1 and isinstance(values[0], str)  # A lone word such as none stands for the whole list.
    return values[0] if is_keyword else values


def _keys(words: list[str]) -> list[str]:
    """Parses `a b`, `a,b` or `[a, b]`. A key may hold spaces and brackets, and commas inside brackets or quotes."""
    text = "\0".join(words)  # No word can hold that character.
    inside = re.sub(f"{QUOTED}|{BRACKETED}", "", text[1:-1])
    if text[:1] + text[-1:] in ("[]", "()") and not re.search(r"[][()]", inside):
        text = text[1:-1]
    pattern = rf"\s*(?:{QUOTED})\s*(?![^,])|(?:{BRACKETED}|[^,])+"
    keys = [key.strip() for word in text.split("\0") for key in re.findall(pattern, word)]
    return [value(key) if re.fullmatch(QUOTED, key) else key for key in keys if key]


def _pairs(words: list[str]) -> dict[str, Any]:
    if wrong := [word for word in words if "=" not in word]:
        raise argparse.ArgumentTypeError(f"takes KEY=VALUE, not {wrong[0]!r:.80}")
    return {key: value(text) for key, _, text in (word.partition("=") for word in words)}


def _lists(words: list[str]) -> dict[str, Any]:
    """Parses `name=1,2,3` or `name=[1, 2, 3]`. The values may also be words without quotes."""
    lists = {}
    for name, _, text in (word.partition("=") for word in words):
        if not text:
            raise argparse.ArgumentTypeError(f"takes NAME=VALUE,VALUE, not {name!r:.80}")
        parsed = value(text if text.startswith("[") else f"[{text}]")
        lists[name] = (
            parsed if isinstance(parsed, list) else [value(item.strip()) for item in text.strip("[]").split(",")]
        )
    return lists


def form_of_lists() -> dict[str, Any]:
    return {"action": _Words, "const": _lists, "nargs": "+", "metavar": "NAME=X,Y"}


def form_of(hint: Any) -> dict[str, Any]:
    origin = typing.get_origin(hint) or hint
    if origin is bool or (origin is typing.Annotated and typing.get_args(hint)[0] is bool):
        return {"action": argparse.BooleanOptionalAction}
    if origin is tuple and "Callable" in str(hint):  # Calls, whose arguments have commas of their own.
        return {"action": "extend", "nargs": "+", "metavar": "TEXT"}
    if origin is tuple:
        parse = _keys if typing.get_args(hint)[0] is str else _items
        return {"action": _Words, "const": parse, "nargs": "*", "metavar": "X"}
    if origin is dict:
        return {"action": _Words, "const": _pairs, "nargs": "+", "metavar": "KEY=VALUE"}
    if origin is typing.Literal:
        return {"metavar": "|".join(typing.get_args(hint))}
    return {"type": value, "metavar": "N"} if origin in (typing.Annotated, int, float) else {"metavar": "TEXT"}


def _is_code(hint: Any) -> bool:
    """Whether only a Python program or a file can give such a value."""
    if origin := typing.get_origin(hint):
        return origin is Callable or schema.is_settings(typing.get_args(hint)[0])
    return hint not in (Any, type(None), bool, int, float, str, Path) and not schema.is_settings(hint)


def _help(cls: Any, name: str, schedule_flag: str | None, default: Any) -> str:
    words = next((docs[name] for base in cls.__mro__ if name in (docs := _field_docs(base))), "")
    if schedule_flag:
        words += f" For a schedule: {schedule_flag}.start, .end, and .share, .steps or .shape."
    if schema.is_settings(type(default)):
        span = f"{default.steps:,} steps" if default.steps else "the run"
        default = f"from {default.start:g} to {default.end:g} over {span}"
    return (words if default in (dataclasses.MISSING, (), {}) else f"{words} (default: {default})").replace("%", "%%")


@functools.cache
def _field_docs(cls: Any) -> dict[str, str]:
    """Returns the docstring under each field of a settings class."""
    if not schema.is_settings(cls):
        return {}
    body = typing.cast(ast.ClassDef, ast.parse(inspect.getsource(cls)).body[0]).body
    return {
        ast.unparse(field.target): ast.literal_eval(text.value)
        for field, text in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }
