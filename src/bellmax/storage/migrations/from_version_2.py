"""From version 2 to 3. Each setting or rule that version 3 added gets the value that version 2 ran with."""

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
    return part


def _normalizer(table: Content | str) -> Content | str:
    """Version 2 read an input beyond its `horizon` as the mean. That was a fault, so such an input now saturates."""
    if not isinstance(table, dict):
        return table
    return {name: value for name, value in table.items() if name != "horizon"} | {"scales": True}


def configuration(table: Content) -> Content:
    return table
