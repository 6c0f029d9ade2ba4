"""From version 1 to 2, which states what version 1 left to the code."""

from typing import Any

import numpy as np

from bellmax.storage.migrations import version_1_names as names
from bellmax.storage.migrations import version_1_rules as rules
from bellmax.storage.migrations import version_1_settings as settings

Content = dict[str, Any]


def policy(content: Content) -> Content:
    spec = content["spec"]
    normalized = content["model"].get("support") and content["model"]["support"][:2] == [-10, 10]  # by an unknown unit
    kept = {key: content[key] for key in ("spec", "model", "exploration", "score")}
    return kept | {
        "network": settings.network(content["network"]),
        "sampled": False,
        "rules": rules.model_rules(spec, content["network"]["frames"]),
        "normalizers": rules.observation_normalizers(spec, content["normalized"]),
        "weights": names.policy(content["weights"]) | ({"reward_unit": np.zeros((), np.float32)} if normalized else {}),
    }


def checkpoint(parts: Content) -> Content:
    return {name: _part(part) for name, part in parts.items()}


def _part(part: Content) -> Content:
    """Version 1 does not say what a part is, but each kind has a key of its own."""
    if "state" in part:
        return {"kind": "learner", **_learner(part)}
    if "ring" in part:
        return {"kind": "replay", **_replay(part)}
    if "queue" in part:
        return {"kind": "table", **_table(part)}
    if "posts" in part:
        posts = [post | {"actor": post["actor"] and _actor(post["actor"])} for post in part["posts"]]
        return {"kind": "actors", "posts": posts, "attributes": []}
    if "envs" in part:
        return {"kind": "actor", **_actor(part)}
    return {"kind": "meter", "extremes": {}, **part}


def _learner(part: Content) -> Content:
    agent = settings.agent(part["description"])
    return {
        "agent": agent,
        "warm": False,
        "spec": part["spec"],
        "rules": rules.model_rules(part["spec"], agent["network"]["frames"]),
        "normalizers": rules.normalizers(part["spec"], agent),
        "state": names.learner(part["state"], has_own_optimizer=agent.get("optimizer") == "<python>"),
        "replay": part["replay"] and _replay(part["replay"]),
    }


def _replay(part: Content) -> Content:
    stated = settings.LATER_OF_REPLAY | part["description"] | {"capacity": len(part["ring"]["links"]), "whole": True}
    kept = {key: part[key] for key in ("spec", "tails", "key")}
    return kept | {"settings": stated, "ring": names.ring(part["ring"])}


def _actor(part: Content) -> Content:
    history, carry, noise = part["policy"]
    envs = part["envs"]
    envs = [runner | {"attributes": []} for runner in envs] if isinstance(envs, list) else envs | {"attributes": []}
    return part | {"envs": envs, "policy": {"history": history, "carry": carry, "noise": noise}}


def _table(part: Content) -> Content:
    agent = _agent_of_table(part) if part["intake"] else None
    inserted, sampled = part["counts"]
    return {
        "spec": part["spec"],
        "agent": agent,
        "normalizers": agent and rules.normalizers(part["spec"], agent),
        "statistics": names.statistics(part["intake"]),
        "replay": part["replay"] and _replay(part["replay"]),
        "queue": part["queue"],
        "inserted": inserted,
        "sampled": sampled,
    }


def _agent_of_table(part: Content) -> Content:
    """A table did not state its agent. These are the settings that its arrays betray."""
    agent: Content = {"normalize_rewards": part["intake"]["accrued"].size > 0, "fit_gamma": False}
    if rules.has_floats(part["spec"]):
        agent["normalize_observations"] = any(name.startswith("senses.") for name in part["intake"])
    has_memory = any(name.startswith("rows.arrival.4.") for name in part["replay"]["ring"])
    if not has_memory:
        window = part["replay"]["description"]
        agent["n_step"] = window["length"] - window["context"]
        agent["network"] = {"memory": "none", "frames": window["context"] + 1}
    return agent


def study(record: Content) -> Content:
    """A study keeps its seeds and its number of episodes, so that new scores can be compared with the old ones.

    Version 1 counted a killed job as a failure, and kept no reason for a failed repeat. Both are run again.
    """
    trials = [trial for trial in record["trials"] if not (trial["error"] or "").startswith("Its process died")]
    for trial in trials:
        trial["repeats"] = {index: score for index, score in trial["repeats"].items() if score is not None}
    return record | {"trials": trials, "seed_offset": 0, "episodes": 20}
