"""Converts settings to plain tables, which can be stored, compared and merged."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bellmax.settings.schema import Settings, hints
from bellmax.settings.tags import CODE, ITEMS, NONE, TUPLE, Resolved

SETTINGS_BY_PATH = ("sets", "choices", "constraints")
USERS_KEYS = (
    "args",
    "reset_options",
    "opponent",
    "encoders",
    "encoder_rates",
    "types",
    "reward_weights",
    *SETTINGS_BY_PATH,
)
"""The tables whose keys are chosen by the user, and are not the names of settings."""


def to_table(value: Any) -> Any:
    """Returns settings as plain data that both TOML and JSON can hold."""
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
    """Tags a value of no declared type so that it can be read back from a file. TOML cannot hold arrays."""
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
    """Returns a list for a setting that may hold one table, several or none."""
    return [tables] if isinstance(tables, Mapping) else tables if isinstance(tables, list) else []


def flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the values of a nested table by their dotted paths."""
    values: dict[str, Any] = {}
    for key, value in table.items():
        values |= flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return values


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the nested table for values that are given by their dotted paths."""
    table: dict[str, Any] = {}
    for path, value in values.items():
        for key in reversed(path.split(".")):
            value = {key: value}
        table = merged(table, value)
    return table


def differences(before: Any, after: Any, path: str = "") -> list[str]:
    """Returns one phrase for each value in which two tables differ."""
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
    """If the changes give a schedule's length as `share` or as `steps`, this resets the other of the two."""
    return {"share": 1.0, "steps": None, **changes} if changes.keys() & {"share", "steps"} else changes


def spelt_out(table: Mapping[str, Any]) -> dict[str, Any]:
    """Expands the short forms `env = "CartPole-v1"` and `actors = 4` into tables."""
    result = dict(table)
    for name, key in (("env", "make"), ("actors", "count")):
        value = table.get(name, "none")
        if value != "none" and not isinstance(value, Mapping):
            result[name] = {key: value}
    return result
