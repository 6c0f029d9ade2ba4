"""A setting that came after version 1 gets the value with which such a run behaves as it did."""

from typing import Any


def configuration(table: dict[str, Any]) -> dict[str, Any]:
    table = _with_env(table)
    if isinstance(table.get("evaluate"), dict):
        table["evaluate"] = _with_env(table["evaluate"])
    return table


def _with_env(owner: dict[str, Any]) -> dict[str, Any]:
    env = owner.get("env")
    if not isinstance(env, dict):
        return dict(owner)
    return owner | {"env": {"truncation_is_terminal": "none", **env}}
