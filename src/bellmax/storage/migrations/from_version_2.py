"""From version 2 to 3. Each setting or rule that version 3 added gets the value that version 2 ran with."""

import math
from typing import Any

import numpy as np

Content = dict[str, Any]


def policy(content: Content) -> Content:
    content = content | {"rules": content["rules"] | {"seats": []}, "seat": None}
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
    if "rules" in part:
        part = part | {"rules": part["rules"] | {"seats": []}}
    if "posts" in part:
        part = part | {"posts": [post | {"actor": post["actor"] and _game(post["actor"])} for post in part["posts"]]}
    return _game(part)


def _game(actor: Content) -> Content:
    """Version 2 seated the players of pgx by their numbers, and kept no record of payoffs or of opponents."""
    if "game" not in actor:
        return actor
    game, envs = actor["game"], actor["envs"]
    if isinstance(envs, dict):
        seats = envs["seats"]
        envs = envs | {"seats": seats | {"players": np.indices(seats["playing"].shape, np.int32)[0]}}
    return actor | {"envs": envs, "game": game | {"match": game["match"] | {"payoffs": None, "opponents": {}}}}


def _normalizer(table: Content | str) -> Content | str:
    """Version 2 read an input beyond its `horizon` as the mean. That was a fault, so such an input now saturates."""
    if not isinstance(table, dict):
        return table
    return {name: value for name, value in table.items() if name != "horizon"} | {"scales": True}


def configuration(table: Content) -> Content:
    table = _environments(table)
    if isinstance(evaluate := table.get("evaluate"), list):
        return table | {"evaluate": [_evaluation(each, table) for each in evaluate]}
    return table | {"evaluate": _evaluation(evaluate, table)} if isinstance(evaluate, dict) else table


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


def _evaluation(evaluate: Content, table: Content) -> Content:
    """Version 2 wrote its guess that a game is zero-sum into the default evaluation, where nothing could revise it."""
    is_self_play = isinstance(table.get("env"), dict) and table["env"].get("opponent") in ("<none>", "self", "pool")
    is_default = (evaluate.get("opponent"), evaluate.get("max_episode_steps")) == ("random", 10_000)
    return evaluate | {"opponent": "<none>"} if is_self_play and is_default else evaluate
