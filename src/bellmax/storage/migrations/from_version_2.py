"""From version 2 to 3. Each setting or rule that version 3 added gets the value that version 2 ran with."""

import math
from typing import Any

Content = dict[str, Any]


def policy(content: Content) -> Content:
    return content | {"normalizers": list(map(_normalizer, content["normalizers"]))}


def checkpoint(parts: Content) -> Content:
    return {name: _part(part) for name, part in parts.items()}


def _part(part: Content) -> Content:
    if normalizers := part.get("normalizers"):
        observation = list(map(_normalizer, normalizers["observation"]))
        normalizers = normalizers | {"observation": observation, "reward": _normalizer(normalizers["reward"])}
        part = part | {"normalizers": normalizers}
    if part["kind"] == "hindsight":  # It has seen no episode that shows whether the goal ends one.
        part = part | {"shortfalls": [math.inf, -math.inf, -math.inf]}
    return part


def _normalizer(table: Content | str) -> Content | str:
    """Version 2 read an input beyond its `horizon` as the mean. That was a fault, so such an input now saturates."""
    if not isinstance(table, dict):
        return table
    return {name: value for name, value in table.items() if name != "horizon"} | {"scales": True}


def configuration(table: Content) -> Content:
    return _environments(table)


def _environments(table: Content) -> Content:
    """Version 2 let wrappers keep running statistics, in training and in each evaluation's own environment."""
    table = dict(table)
    if isinstance(table.get("env"), dict) and "truncation_is_terminal" in table["env"]:
        table["env"] = {"running_statistics": True} | table["env"]
    if isinstance(table.get("evaluate"), dict):
        table["evaluate"] = _environments(table["evaluate"])
    elif isinstance(table.get("evaluate"), list):
        table["evaluate"] = list(map(_environments, table["evaluate"]))
    return table
