"""Which settings the user gave. Defaults and presets may improve, so only those bind a stored run."""

from collections.abc import Container, Mapping
from typing import Any

from bellmax.errors import BellmaxError
from bellmax.settings.schema import Settings, SomeSettings, check_names, default, hints, with_given_names
from bellmax.settings.tables import to_table, with_one_length
from bellmax.settings.tags import is_code


def _replaced(settings: SomeSettings, values: Mapping[str, Any]) -> SomeSettings:
    return type(settings)(**{name: getattr(settings, name) for name in hints(type(settings))} | dict(values))


def with_given(settings: SomeSettings, **values: Any) -> SomeSettings:
    """A copy with values of the user's."""
    return with_given_names(_replaced(settings, values), {*settings.given_names, *values})


def with_changes(settings: SomeSettings, table: Mapping[str, Any]) -> SomeSettings:
    """`with_given`, where a table changes only a part of the settings or the dict that it stands for."""
    check_names(table, hints(type(settings)), type(settings).__name__)

    def changed(old: Any, change: Any) -> Any:
        if isinstance(change, Mapping) and isinstance(old, Settings):
            return with_changes(old, with_one_length(change) if "share" in hints(type(old)) else change)
        return {**old, **change} if isinstance(change, Mapping) and isinstance(old, dict) else change

    return with_given(settings, **{name: changed(getattr(settings, name), part) for name, part in table.items()})


def with_defaults(settings: SomeSettings, **values: Any) -> SomeSettings:
    """A copy with values that Bellmax chose. Nested settings know for themselves what was given."""
    chosen = {name for name, value in values.items() if not isinstance(value, Settings)}
    return with_given_names(_replaced(settings, values), settings.given_names - chosen)


def with_other_defaults(settings: SomeSettings, **values: Any) -> SomeSettings:
    """`with_defaults`, for the settings that neither the user nor a preset has touched."""
    untouched = (name for name in values if name not in settings.given_names)
    usual = (name for name in untouched if getattr(settings, name) == default(type(settings), name))
    return with_defaults(settings, **{name: values[name] for name in usual})


def given_only(settings: SomeSettings, table: Mapping[str, Any]) -> SomeSettings:
    """A copy in which nothing counts as given but what the table names."""
    nested = {
        name: given_only(getattr(settings, name), part)
        for name, part in table.items()
        if isinstance(part, Mapping) and isinstance(getattr(settings, name, None), Settings)
    }
    return with_given_names(_replaced(settings, nested), table)


def continuing(settings: SomeSettings, stored: Mapping[str, Any], free: Container[str] = ()) -> SomeSettings:
    """The settings with the stored value wherever the user gave none, except at the dotted paths in `free`.

    What still differs afterwards is the user's doing, and is for the caller to refuse.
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

    return adopt(settings, stored, settings.given_names, "")
