"""From version 2 to 3. Each setting or rule that version 3 added gets the value that version 2 ran with."""

import math
import re
from typing import Any

import numpy as np

Content = dict[str, Any]

LATER_SETTINGS: dict[tuple[str, ...], Content] = {
    ("gae_lambda", "kl_target"): {"min_ratio": "none", "min_advantage_scale": 0.0},
    ("double", "dueling", "epsilon"): {"weight_averaging": 0.0},
    ("entropy_per_amount", "entropy_share"): {"atoms": "none"},
}
"""The new settings, keyed by settings that identify a family of agents, since a user's subclass has another name."""
NEVER_EXPLORES = (("exploration_scale", "ridge"), ("action_samples", "penalty"), ("expectile", "sharpness"))
"""The settings that identify the bandits, CQL and IQL. Those have no `novelty_bonus`, and neither has BC."""
STEP_FIELD = re.compile(r"^(|rows\.|steps\.|rows\.step\.|move\.steps\.\d+\.)(info|extras)\.")
RULES = {"task_labels": [], "ordered": [], "linear_shortcuts": True, "quantities": False}
WARM_START = {"hold": 1, "ramp": 4, "longest": "none", "earliest": 0, "epsilon": 0, "pace": 0.25, "averaging": 0}


def policy(content: Content) -> Content:
    normalizers = list(map(_normalizer, content["normalizers"]))
    content = with_fields(content)
    return content | {"normalizers": normalizers, "rules": RULES | content["rules"], "seat": None, "critic": None}


def checkpoint(parts: Content) -> Content:
    if parts.get("meter", {}).get("kind") == "meter":  # The checkpoint belongs to a run.
        parts = parts | {"start": {"kind": "start", "checksum": None, "policy": None, "evaluation_steps": 0}}
        parts |= {"best episode": {"kind": "best episode", "episodes": None, "return": None, "actions": None}}
    return {name: with_fields(_part(part)) for name, part in parts.items()}


def configuration(table: Content) -> Content:
    table = _with_env(table)
    table |= {"imitation_steps": "none", "max_correction": "none"} if "start_from" in table else {}
    if isinstance(log := table.get("dataset"), dict):
        table["dataset"] = {"types": {}, "reward_range": "none", "folds": "none"} | log
    if isinstance(evaluate := table.get("evaluate"), dict | list):
        several = [_evaluation(each, table) for each in ([evaluate] if isinstance(evaluate, dict) else evaluate)]
        table["evaluate"] = several[0] if isinstance(evaluate, dict) else several
    return table | {"agent": _agent(table["agent"])} if isinstance(table.get("agent"), dict) else _agent(table)


def with_fields(node: Any) -> Any:
    """Turns info and the step's discount, which version 2 kept apart, into fields, in specs and in arrays' names."""
    if isinstance(node, list):
        return list(map(with_fields, node))
    if not isinstance(node, dict):
        return node
    if {"observation", "masked", "info"} <= node.keys():
        fields = [{"name": f"info/{key}", "info_key": key} for key in node["info"]]
        fields += [{"name": "discount", "info_key": "TimeStep.discount", "default": [1.0]}] * ("extras" in node)
        kept = {key: part for key, part in node.items() if key not in ("info", "extras")}
        kept |= {"table": _table(node["table"])} if "table" in node else {}
        return kept | {"fields": [field | {"producer": "environment"} for field in fields]}
    return {STEP_FIELD.sub(_field_name, key, count=1): with_fields(part) for key, part in node.items()}


def _table(table: Content) -> Content:
    """Version 2 knew labels and plain numbers, and no propensities."""
    numbers: Content = {"type": "number", "codes": [], "decimal": None, "thousands": "", "gap_words": []}
    labels: Content = {"type": "label", "had_gaps": True}
    columns = [(numbers if each["labels"] is None else labels) | each for each in table["columns"]]
    return table | {"columns": columns, "propensities": []}


def _field_name(match: re.Match[str]) -> str:
    return f"{match[1]}fields.{'info/' * (match[2] == 'info')}"


def _part(part: Content) -> Content:
    if normalizers := part.get("normalizers"):
        observation = list(map(_normalizer, normalizers["observation"]))
        normalizers = normalizers | {"observation": observation, "reward": _normalizer(normalizers["reward"])}
        part = part | {"normalizers": normalizers}
    if isinstance(part.get("agent"), dict):
        part = part | {"agent": _agent(part["agent"])}
    match part["kind"]:
        case "learner":
            warm_start = WARM_START if part["warm"] else "none"
            return part | {"warm_start": warm_start, "phase": None, "rules": RULES | part["rules"]}
        case "actor":
            return _actor(part)
        case "actors":
            posts = [post | {"actor": post["actor"] and _actor(post["actor"])} for post in part["posts"]]
            return part | {"posts": posts}
        case "hindsight":  # It has seen no episode that shows whether the goal ends one.
            return part | {"shortfalls": [math.inf, -math.inf, -math.inf]}
    return part


def _actor(part: Content) -> Content:
    """The sum and count of each kept key of info are not known for the episodes under way."""
    unknown = np.full((len(part["totals"]), 2 * len(part["spec"]["info"])), np.nan)
    part = part | {"totals": np.concatenate([part["totals"], unknown], axis=1), "journal": None}
    return _game(part) if "game" in part else part


def _game(actor: Content) -> Content:
    """Version 2 seated the players of pgx by their numbers, and kept no record of payoffs or of opponents."""
    game, envs = actor["game"], actor["envs"]
    if isinstance(envs, dict):
        seats = envs["seats"]
        envs = envs | {"seats": seats | {"players": np.indices(seats["playing"].shape, np.int32)[0]}}
    arrays = game["match"]["arrays"]
    unknown = np.full((2 * len(actor["spec"]["info"]), *arrays["scores"].shape[1:]), np.nan)
    arrays = arrays | {"scores": np.concatenate([arrays["scores"], unknown])}
    match = game["match"] | {"arrays": arrays, "payoffs": None, "opponents": {}}
    return actor | {"envs": envs, "game": game | {"match": match}}


def _normalizer(table: Content | str) -> Content | str:
    """Version 2 read an input beyond its `horizon` as the mean. That was a fault, so such an input now saturates."""
    if not isinstance(table, dict):
        return table
    return {name: value for name, value in table.items() if name != "horizon"} | {"scales": True}


def _evaluation(evaluate: Content, table: Content) -> Content:
    """Version 2 wrote its guess that a game is zero-sum into the default evaluation, where nothing could revise it."""
    is_self_play = isinstance(table.get("env"), dict) and table["env"].get("opponent") in ("<none>", "self", "pool")
    is_default = (evaluate.get("opponent"), evaluate.get("max_episode_steps")) == ("random", 10_000)
    return _with_env(evaluate) | ({"opponent": "<none>"} if is_self_play and is_default else {})


def _with_env(owner: Content) -> Content:
    """Wrappers kept their running statistics. Whether a set has an order is a rule of the model, and not said here."""
    env = owner.get("env")
    if not isinstance(env, dict) or "truncation_is_terminal" not in env:
        return dict(owner)
    sets = {path: {"ordered": "none"} | each for path, each in env.get("sets", {}).items()}
    return owner | {
        "env": {"running_statistics": True, "constraints": {}, "reward_weights": "none"} | env | {"sets": sets}
    }


def _agent(table: Content) -> Content:
    for marks, settings in LATER_SETTINGS.items():
        if all(name in table for name in marks):
            table = settings | table
    is_other = any(table.keys() >= set(marks) for marks in NEVER_EXPLORES)
    may_explore = table.keys() & {"gamma", "warmup_steps", "rollout_steps"} and not is_other
    return {"novelty_bonus": 0.0} | table if may_explore else table
