"""What is public: the entries of reference.md, with their members. MkDocs shows these, and a test pins them.

An entry is `::: NAME`, or `::: NAME MEMBER...` for a class of which only some members are public.
"""

import pkgutil
import re
from pathlib import Path
from typing import Any, NamedTuple

from bellmax.settings import schema

REFERENCE = Path(__file__).with_name("reference.md")
ENTRY = re.compile(r"^::: (\S+)(.*)$", re.MULTILINE)


class Entry(NamedTuple):
    path: str
    thing: Any
    members: list[str]

    @classmethod
    def of(cls, line: re.Match[str]) -> "Entry":
        thing = pkgutil.resolve_name(line[1])
        return cls(line[1], thing, line[2].split() or _members(thing))


def entries() -> list[Entry]:
    return [Entry.of(line) for line in ENTRY.finditer(REFERENCE.read_text(encoding="utf-8"))]


def _members(thing: Any) -> list[str]:
    if schema.is_settings(thing):
        return list(schema.hints(thing))
    own = [base for base in getattr(thing, "__mro__", ()) if base.__module__.startswith("bellmax")]
    names = [name for base in reversed(own) for name in (*base.__annotations__, *vars(base))]
    return [name for name in dict.fromkeys(names) if not name.startswith("_")]


def on_page_markdown(markdown: str, **_: Any) -> str:
    """MkDocs calls this for each page."""

    def spelt_out(line: re.Match[str]) -> str:
        return f"::: {line[1]}\n    options: {{members: {Entry.of(line).members}}}"

    return ENTRY.sub(spelt_out, markdown)
