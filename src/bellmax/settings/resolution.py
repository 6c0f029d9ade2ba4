"""Turning the settings that a user gave into the final ones.

A setting takes the first value that it finds among those of the user, a stored run, a preset, the task and its class.
Defaults and presets may improve between releases, so only what the user gave can contradict a stored run.
"""

import dataclasses
from collections.abc import Callable, Container, Mapping
from typing import Any

from bellmax.errors import BellmaxError
from bellmax.settings.schema import Settings, SomeSettings, check_names, default, hints, with_given_names
from bellmax.settings.tables import to_table, with_one_length
from bellmax.settings.tags import is_code

replace: Callable[..., Any] = dataclasses.replace


def resolved(
    settings: SomeSettings, stored: Mapping[str, Any] = {}, for_task: Mapping[str, Any] = {}, free: Container[str] = ()
) -> SomeSettings:
    """Returns the final settings. A preset's values are already in `settings`, but do not count as given."""
    derived = settings.derived_defaults().items()
    values = {name: value for name, value in derived if isinstance(value, Settings) or getattr(settings, name) is None}
    for name in for_task.keys() - settings.given_names:
        if getattr(settings, name) == default(type(settings), name):
            values[name] = for_task[name]
    return with_stored(with_defaults(settings, **values), stored, free)


def with_stored(settings: SomeSettings, stored: Mapping[str, Any], free: Container[str] = ()) -> SomeSettings:
    """Takes the stored value wherever the user gave none, except at the dotted paths in `free`.

    Any difference that remains comes from the user, and the caller decides whether to refuse it.
    """

    def adopt(current: SomeSettings, stored: Mapping[str, Any], given: Container[str], prefix: str) -> SomeSettings:
        table = to_table(current)
        changes = {}
        for name in hints(type(current)):
            if name not in stored or stored[name] == table[name] or prefix + name in free:
                continue
            value = getattr(current, name)
            if isinstance(value, Settings) and isinstance(stored[name], Mapping):
                given_inside = value.given_names if name in given else ()
                changes[name] = adopt(value, stored[name], given_inside, f"{prefix}{name}.")  # type: ignore[arg-type]
            elif name not in given and not is_code(stored[name]):
                changes[name] = stored[name]
        try:
            return with_defaults(current, **changes)
        except BellmaxError:  # The stored values contradict the given ones, which the caller will name.
            return current

    return adopt(settings, stored, settings.given_names, "") if stored else settings


def with_defaults(settings: SomeSettings, **values: Any) -> SomeSettings:
    """Returns a copy with values that Bellmax chose. Nested settings keep their own record of what was given."""
    chosen = {name for name, value in values.items() if not isinstance(value, Settings)}
    return with_given_names(replace(settings, **values), settings.given_names - chosen)


def with_changes(settings: SomeSettings, table: Mapping[str, Any]) -> SomeSettings:
    """Works like `dataclasses.replace`, except that a table changes only a part of nested settings or of a dict."""
    check_names(table, hints(type(settings)), type(settings).__name__)

    def changed(old: Any, change: Any) -> Any:
        if isinstance(change, Mapping) and isinstance(old, Settings):
            return with_changes(old, with_one_length(change) if "share" in hints(type(old)) else change)
        return {**old, **change} if isinstance(change, Mapping) and isinstance(old, dict) else change

    return replace(settings, **{name: changed(getattr(settings, name), part) for name, part in table.items()})


def given_only(settings: SomeSettings, table: Mapping[str, Any]) -> SomeSettings:
    """Returns a copy in which only the settings that the table names count as given."""
    nested = {
        name: given_only(getattr(settings, name), part)
        for name, part in table.items()
        if isinstance(part, Mapping) and isinstance(getattr(settings, name, None), Settings)
    }
    return with_given_names(replace(settings, **nested), table.keys() & hints(type(settings)))
