"""Settings as plain tables, which can be stored, compared, and laid over each other."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bellmax.settings.schema import Settings, hints
from bellmax.settings.tags import CODE, ITEMS, NONE, TUPLE, Resolved

SHORT_FORMS = {"env": "make", "actors": "count"}
SETTINGS_BY_PATH = ("sets", "choices")
USERS_KEYS = ("args", "reset_options", "opponent", "encoders", "encoder_rates", *SETTINGS_BY_PATH)
"""Tables whose keys are the user's own text, and no settings."""


def to_table(value: Any) -> Any:
    """Settings as plain data that TOML and JSON can both hold."""
    if isinstance(value, Settings):
        untyped = (Any, dict[str, Any])
        return {
            name: (tagged if hint in untyped else to_table)(getattr(value, name))
            for name, hint in hints(type(value)).items()
        }
    if type(value) is tuple:
        return [to_table(part) for part in value]
    if isinstance(value, Path):
        return str(value)
    return "none" if value is None else tagged(value)


def tagged(value: Any, keeps_arrays: bool = False) -> Any:
    """A value of no declared type, in a form that comes back from a file as it was. TOML holds no arrays."""
    inner = functools.partial(tagged, keeps_arrays=keeps_arrays)
    if type(value) in (list, tuple):
        parts = list(map(inner, value))
        return {TUPLE: parts} if type(value) is tuple else parts
    if type(value) is dict:
        if all(type(key) is str for key in value):
            return {key: inner(part) for key, part in value.items()}
        return {ITEMS: [[inner(key), inner(part)] for key, part in value.items()]}
    if isinstance(value, Settings):
        return to_table(value)
    if keeps_arrays and isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return value
    if value is None:
        return NONE
    if isinstance(value, Resolved):
        return str(value)
    return value if type(value) in (bool, int, float, str) else CODE


def listed(tables: Any) -> list[Any]:
    """A setting that holds one table, several or none, as a list."""
    return [tables] if isinstance(tables, Mapping) else tables if isinstance(tables, list) else []


def flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Each value by its dotted path."""
    values: dict[str, Any] = {}
    for key, value in table.items():
        values |= flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return values


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flattened`."""
    table: dict[str, Any] = {}
    for path, value in values.items():
        for key in reversed(path.split(".")):
            value = {key: value}
        table = merged(table, value)
    return table


def differences(before: Any, after: Any, path: str = "") -> list[str]:
    """One phrase for each value in which two tables differ."""
    if isinstance(before, dict) and isinstance(after, dict):
        return [
            phrase
            for key in {**before, **after}
            for phrase in differences(before.get(key, "absent"), after.get(key, "absent"), f"{path}{key}.")
        ]
    return [] if before == after else [f"{path[:-1]} was {before!r} and is now {after!r}"]


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        if isinstance(value, Mapping) and isinstance(result.get(key), Mapping):
            value = {**result[key], **value} if key in USERS_KEYS else merged(result[key], with_one_length(value))
        elif isinstance(value, Mapping) and key == "evaluate" and isinstance(result.get(key), list):
            value = [merged(each, value) for each in result[key]]
        result[key] = value
    return result


def with_one_length(changes: Mapping[str, Any]) -> Mapping[str, Any]:
    """Changes to a schedule that give its length in one way clear the other."""
    return {"share": 1.0, "steps": None, **changes} if changes.keys() & {"share", "steps"} else changes


def spelt_out(table: Mapping[str, Any]) -> dict[str, Any]:
    """`env = "CartPole-v1"` and `actors = 4` as the tables that they stand for."""
    result = dict(table)
    for name, key in SHORT_FORMS.items():
        value = table.get(name, "none")
        if value != "none" and not isinstance(value, Mapping):
            result[name] = {key: value}
    return result
