"""Flags from settings. They give the same table as a TOML file does, so both meet the same checks."""

import abc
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

ELSEWHERE = {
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
"""Other libraries' names, for which the nearest spelling would be the wrong advice."""
PYTHON_WORDS = {"True": True, "False": False, "None": NONE}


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
        """The given values as a nested table."""
        spelt = [re.sub(r"^--[^=]+", lambda flag: flag[0].replace("_", "-"), word) for word in arguments]
        values, unknown = self.parse_known_args(spelt)
        for word in sorted(unknown, key=lambda word: not word.startswith("--")):
            flag = word.partition("=")[0]
            known = self._option_string_actions.keys() - {"--help"}
            near = suggest(ELSEWHERE[flag] if ELSEWHERE.get(flag) in known else flag, sorted(known))
            if flag.startswith("--") and near.startswith("Did"):
                raise BellmaxError(f"Unknown argument {flag!r:.80}. {near}")
            self.error(f"Unknown argument {flag!r:.80}")
        return nested({name: given for name, given in vars(values).items() if given is not None})

    def add_allow(self, dest: str = "allow") -> None:
        words = "code or files that a stored run names and that you trust, as its refusal spells them"
        self.add_argument("--allow", dest=dest, action="extend", nargs="+", metavar="TEXT", help=words)

    def add_settings(
        self, cls: Any, title: str | None, skip: Container[str] = (), prefix: str = "", example: Any = None
    ) -> None:
        """A flag for each field. Without a title they are left out of the help; `example` gives its defaults."""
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
                group.add_argument(flag, dest=prefix + name, help=words, **_form(plain[0]))
        for table, inner_title, inner_prefix, default in inner:
            self.add_settings(table, inner_title, skip, inner_prefix, default)


def value(text: str) -> Any:
    """A TOML value, or else the text itself."""
    if text in PYTHON_WORDS:
        return PYTHON_WORDS[text]
    try:
        return toml.value_or_text(text)
    except toml.LimitError as error:
        raise argparse.ArgumentTypeError(f"the value {error}") from None


class _Words(argparse.Action, abc.ABC):
    """A flag whose words together give one setting."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, words: Any, flag: str | None = None) -> None:
        try:
            setattr(namespace, self.dest, self.setting(words, getattr(namespace, self.dest)))
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentError(self, str(error)) from None

    @abc.abstractmethod
    def setting(self, words: list[str], earlier: Any) -> Any:
        """`earlier` is what the same flag gave before, or None."""


class _Items(_Words):
    """`64 64`, `64,64` or `[64, 64]`."""

    def setting(self, words: list[str], earlier: Any) -> Any:
        items = [item for item in re.split(r"[\s,]+", " ".join(words).strip("[]()")) if item]
        values = [value(item) for item in items]  # A lone word may be one that stands for the whole, such as none.
        return values[0] if len(values) == 1 and isinstance(values[0], str) else values


class _Keys(_Words):
    """`a b`, `a,b` or `[a, b]`. Spaces and brackets belong to a key, and so do commas inside brackets or quotes."""

    QUOTED = "\"[^\"]*\"|'[^']*'"
    BRACKETED = r"\[[^][]*\]|\([^()]*\)"

    def setting(self, words: list[str], earlier: Any) -> Any:
        text = "\0".join(words)  # No word holds that.
        inside = re.sub(f"{self.QUOTED}|{self.BRACKETED}", "", text[1:-1])
        if text[:1] + text[-1:] in ("[]", "()") and not re.search(r"[][()]", inside):
            text = text[1:-1]
        pattern = rf"\s*(?:{self.QUOTED})\s*(?![^,])|(?:{self.BRACKETED}|[^,])+"
        keys = [key.strip() for word in text.split("\0") for key in re.findall(pattern, word)]
        return [value(key) if re.fullmatch(self.QUOTED, key) else key for key in keys if key]


class _Pairs(_Words):
    def setting(self, words: list[str], earlier: Any) -> Any:
        if wrong := [word for word in words if "=" not in word]:
            raise argparse.ArgumentTypeError(f"takes KEY=VALUE, not {wrong[0]!r:.80}")
        pairs = {key: value(text) for key, _, text in (word.partition("=") for word in words)}
        return (earlier or {}) | pairs


def _form(hint: Any) -> dict[str, Any]:
    origin = typing.get_origin(hint) or hint
    if origin is bool:
        return {"action": argparse.BooleanOptionalAction}
    if origin is tuple and "Callable" in str(hint):  # Calls, whose arguments have commas of their own.
        return {"action": "extend", "nargs": "+", "metavar": "TEXT"}
    if origin is tuple:
        return {"action": _Keys if typing.get_args(hint)[0] is str else _Items, "nargs": "*", "metavar": "X"}
    if origin is dict:
        return {"action": _Pairs, "nargs": "+", "metavar": "KEY=VALUE"}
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
    """The string that stands under each field."""
    if not schema.is_settings(cls):
        return {}
    body = typing.cast(ast.ClassDef, ast.parse(inspect.getsource(cls)).body[0]).body
    return {
        ast.unparse(field.target): ast.literal_eval(text.value)
        for field, text in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }
