"""The migrations from version 1 to 2, which states what version 1 left to the code.

A setting that came later gets the value with which an old run behaves as it did. Tensors are renamed, since version 1
named each by its path through the classes of the time, and of Optax. The rules by which version 1 read an observation
and scaled an action are written out here, and must never change.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

Content = dict[str, Any]
Arrays = dict[str, np.ndarray]

LATER_SETTINGS: dict[tuple[str, ...], dict[str, Any]] = {
    ("gae_lambda", "initial_kl_weight", "squash"): {"state_dependent_std": False, "share_encoder": False},
    ("gae_lambda", "kl_target"): {"magnet_weight": 0.0, "magnet_rate": 0.1},
    ("episodes", "baseline", "squash"): {"state_dependent_std": False, "share_encoder": False},
    ("learn_temperature", "entropy_per_amount", "initial_temperature"): {"share_encoder": False},
    ("policy_period", "target_noise", "noise_damping"): {"share_encoder": False},
    ("optimizer", "max_grad_norm"): {"encoder_rates": {}},
    ("learn_temperature", "entropy_per_amount", "entropy_share"): {"squash": True, "state_dependent_std": True},
    ("gamma", "normalize_rewards"): {"fit_gamma": False},
    ("exploration_scale", "ridge", "rollout_steps"): {"standardize": False, "window": "none"},
}
"""The new settings, keyed by settings that identify a family of agents, since a user's subclass has another name."""
LATER_IN_ENV = {
    "truncation_is_terminal": "none",
    "reset_options": {},
    "sets": {},
    "choices": {},
    "opponent": "<none>",
    "seats": [],
    "discount_key": "none",
}
LATER_IN_REPLAY = {"hindsight": False, "hindsight_goals": 4}
LATER_IN_EVALUATE = {
    "opponent": "<none>",
    "name": "eval",
    "sampled": False,
    "score": "return",
    "minimize": False,
    "stop_at": "none",
    "patience": "none",
}

LAYERS = {
    r"encoder\.parts\.(\d+)\.arrays": r"encoders.\1.own",
    r"encoder\.parts\.(\d+)\.(projection|embedding|kernels|biases)": r"encoders.\1.\2",
    r"cell\.cell\.arrays": r"memory.own",
    r"trunk\.cell\.project": r"trunk.memory.input",
    r"trunk\.cell\.recurrent": r"trunk.memory.recurrent",
    r"(head|heads\.\d+)\.torso\.layers": r"\1.torso",
    r"(head|heads\.\d+)\.(torso|output)\.arrays": r"\1.\2.own",
}
STATISTICS = {
    r"senses\.moments\.(\d+)\.rows": r"observation.\1.count",
    r"senses\.moments": r"observation",
    r"return_moments\.rows": r"returns.count",
    r"return_moments": r"returns",
    r"accrued": r"running_returns",
}
ROWS = {
    rf"rows\.arrival\.{index}": f"rows.{name}"
    for index, name in enumerate(["observation", "reward", "mask", "info", "carry"])
}
NO_TALLY = {f"tally.{name}": np.zeros((), np.float32) for name in ("steps", "changes", "truncations")} | {
    "tally.ruled_out": np.ones((), bool)
}
"""Empty statistics for fitting gamma, which version 1 never did."""
FLAT_MOMENT = re.compile(r"(.*)\.optimizer_state\.1\.0\.(mu|nu)")

NATURE = [{"channels": 32, "side": 8, "stride": 4}, {"channels": 64, "side": 4, "stride": 2}]
NATURE += [{"channels": 64, "side": 3, "stride": 1}]
MINATAR = [{"channels": 16, "side": 3, "stride": 1}]


def policy(content: Content) -> Content:
    spec = content["spec"]
    normalized = content["model"].get("support") and content["model"]["support"][:2] == [-10, 10]  # by an unknown unit
    weights = {
        _renamed(name, LAYERS if name.startswith("model.") else STATISTICS): array
        for name, array in content["weights"].items()
    }
    kept = {key: content[key] for key in ("spec", "model", "exploration", "score")}
    return kept | {
        "network": _network(content["network"]),
        "sampled": False,
        "rules": _model_rules(spec, content["network"]["frames"]),
        "normalizers": _observation_normalizers(spec, content["normalized"]),
        "weights": weights | ({"reward_unit": np.zeros((), np.float32)} if normalized else {}),
    }


def checkpoint(parts: Content) -> Content:
    return {name: _part(part) for name, part in parts.items()}


def configuration(table: Content) -> Content:
    table = _agent(_with_env(table))
    if isinstance(table.get("agent"), dict):
        table["agent"] = _agent(table["agent"])
    if isinstance(table.get("evaluate"), dict):
        table["evaluate"] = LATER_IN_EVALUATE | _with_env(table["evaluate"])
    if isinstance(table.get("replay"), dict):
        table["replay"] = LATER_IN_REPLAY | table["replay"]
    if isinstance(table.get("export"), dict):
        table["export"] = {"sampled": False, **table["export"]}
    return table


def study(record: Content) -> Content:
    """A study keeps its seeds and its number of episodes, so that new scores can be compared with the old ones.

    Version 1 counted a killed job as a failure, and kept no reason for a failed repeat. Both are run again.
    """
    trials = [trial for trial in record["trials"] if not (trial["error"] or "").startswith("Its process died")]
    for trial in trials:
        trial["repeats"] = {index: score for index, score in trial["repeats"].items() if score is not None}
    return record | {"trials": trials, "seed_offset": 0, "episodes": 20}


def _part(part: Content) -> Content:
    """Migrates one part. Version 1 does not state its kind, but each kind has a key that no other has."""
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
    agent = _agent(part["description"])
    return {
        "agent": agent,
        "warm": False,
        "spec": part["spec"],
        "rules": _model_rules(part["spec"], agent["network"]["frames"]),
        "normalizers": _normalizers(part["spec"], agent),
        "state": _learner_arrays(part["state"], has_own_optimizer=agent.get("optimizer") == "<python>"),
        "replay": part["replay"] and _replay(part["replay"]),
    }


def _replay(part: Content) -> Content:
    stated = LATER_IN_REPLAY | part["description"] | {"capacity": len(part["ring"]["links"]), "whole": True}
    kept = {key: part[key] for key in ("spec", "tails", "key")}
    return kept | {"settings": stated, "ring": {_renamed(name, ROWS): array for name, array in part["ring"].items()}}


def _actor(part: Content) -> Content:
    history, carry, noise = part["policy"]
    envs = part["envs"]
    envs = [runner | {"attributes": []} for runner in envs] if isinstance(envs, list) else envs | {"attributes": []}
    return part | {"envs": envs, "policy": {"history": history, "carry": carry, "noise": noise}}


def _table(part: Content) -> Content:
    agent = _agent_of_table(part) if part["intake"] else None
    statistics = {_renamed(name, STATISTICS): array for name, array in part["intake"].items()}
    inserted, sampled = part["counts"]
    return {
        "spec": part["spec"],
        "agent": agent,
        "normalizers": agent and _normalizers(part["spec"], agent),
        "statistics": statistics | (NO_TALLY if statistics else {}),
        "replay": part["replay"] and _replay(part["replay"]),
        "queue": part["queue"],
        "inserted": inserted,
        "sampled": sampled,
    }


def _agent_of_table(part: Content) -> Content:
    """Infers the agent's settings from a table's arrays, since a table did not state them."""
    agent: Content = {"normalize_rewards": part["intake"]["accrued"].size > 0, "fit_gamma": False}
    if any(map(_is_float, _arrays(part["spec"]["observation"]))):
        agent["normalize_observations"] = any(name.startswith("senses.") for name in part["intake"])
    has_memory = any(name.startswith("rows.arrival.4.") for name in part["replay"]["ring"])
    if not has_memory:
        window = part["replay"]["description"]
        agent["n_step"] = window["length"] - window["context"]
        agent["network"] = {"memory": "none", "frames": window["context"] + 1}
    return agent


def _agent(table: Content) -> Content:
    for marks, settings in LATER_SETTINGS.items():
        if all(name in table for name in marks):
            table = settings | table
    return table | {"network": _network(table["network"])} if isinstance(table.get("network"), dict) else table


def _network(table: Content) -> Content:
    return {"set_width": 32, "set_rounds": 2, **table}


def _with_env(owner: Content) -> Content:
    env = owner.get("env")
    return owner | {"env": LATER_IN_ENV | env} if isinstance(env, dict) else dict(owner)


def _learner_arrays(arrays: Arrays, has_own_optimizer: bool) -> Arrays:
    renamed = {f"statistics.{name}": array for name, array in NO_TALLY.items()}
    for name, array in (arrays if has_own_optimizer else _with_moments_by_weight(arrays)).items():
        if name.startswith("agent."):
            name = _renamed(name.replace(".optimizer_state.1", ".optimizer", 1), LAYERS)
        elif name.startswith("intake."):
            name = "statistics." + _renamed(name.removeprefix("intake."), STATISTICS)
        elif name == "clock.words":
            name = "clock.steps"
        renamed[name] = array
    return renamed


def _with_moments_by_weight(arrays: Arrays) -> Arrays:
    """Splits Adam's moments by weight. Each was one vector over a model's float arrays, in the file's order."""
    result = {}
    for name, array in arrays.items():
        if not (moment := FLAT_MOMENT.fullmatch(name)):
            result[re.sub(r"\.optimizer_state\.1\.0\.count$", ".optimizer.count", name)] = array
            continue
        model = f"{moment[1]}.model"
        target = f"{moment[1]}.optimizer.{'first' if moment[2] == 'mu' else 'second'}_moment"
        start = 0
        for path, weight in arrays.items():
            if f"{path}.".startswith(f"{model}.") and weight.dtype.kind not in "biu":
                result[target + path.removeprefix(model)] = array[start : start + weight.size].reshape(weight.shape)
                start += weight.size
    return result


def _renamed(name: str, patterns: Mapping[str, str]) -> str:
    """Renames only the earliest match, since all that follows it may be the user's own names."""
    matches = [(re.search(rf"(?<![^.]){old}(?![^.])", name), new) for old, new in patterns.items()]
    found = [(match, new) for match, new in matches if match]
    if not found:
        return name
    match, new = min(found, key=lambda pair: pair[0].start())
    return name[: match.start()] + match.expand(new) + name[match.end() :]


def _model_rules(spec: Content, frames: int) -> Content:
    arrays = list(_arrays(spec["observation"]))
    encodings = [_encoding(array, frames, alone=len(arrays) == 1) for array in arrays]
    learning = {"critic_amounts": "raw", "module_mode": "inference"}
    return {"encodings": encodings, "widest_range": 1e9, "dueling_centre": "legal", **learning}


def _normalizers(spec: Content, agent: Content) -> Content:
    return {
        "observation": _observation_normalizers(spec, agent.get("normalize_observations", False)),
        "reward": {"epsilon": 1e-12, "limit": "none"} if agent.get("normalize_rewards") else "none",
        "horizon": {},
    }


def _observation_normalizers(spec: Content, normalized: bool) -> list[Any]:
    normalizer = {"epsilon": 1e-8, "limit": 10.0} if normalized else "none"
    return [normalizer if _is_float(array) else "none" for array in _arrays(spec["observation"])]


def _arrays(space: Content) -> Iterator[Content]:
    if "parts" in space:
        for part in space["parts"]:
            yield from _arrays(part)
    else:
        yield space


def _bounds(array: Content) -> tuple[list[float], list[float]]:
    low = [-math.inf if value is None else value for value in array["low"]]
    high = [math.inf if value is None else value for value in array["high"]]
    return low, high


def _is_float(array: Content) -> bool:
    """Whether an array is held as floats, which integers beyond 32 bits are too."""
    low, high = _bounds(array)
    return np.dtype(array["dtype"]).kind == "f" or min(low) < -(2**31) or max(high) >= 2**31


def _encoding(array: Content, frames: int, alone: bool) -> Content:
    low, high = _bounds(array)
    plain = {"scaling": "none", "width": "none", "height_axis": 0, "convolutions": []}
    if array["categorical"] and (min(low), max(high)) != (0, 1):
        values = np.max(np.subtract(high, low)) + 1
        return plain | {"encoder": "labels", "width": 32 if values > 512 else "none"}
    if not _is_float(array):
        plain["scaling"] = "log" if max(high) - min(low) >= 2**16 else "bounds"
    if image := _image(array, varies=max(high) > min(low)):
        return plain | image
    wide = not alone and frames * math.prod(array["shape"]) > 64
    return plain | {"encoder": "numbers", "width": 64 if wide else "none"}


def _image(array: Content, varies: bool) -> Content | None:
    shape = array["shape"]
    if len(shape) == 2 and array["dtype"] == "uint8" and min(shape) >= 16:
        first, size = False, shape
    elif len(shape) == 3 and varies and min(shape) > 0:
        first = (shape[0] < shape[2] and shape[0] <= 4 < shape[1]) or shape[1] == shape[2] != shape[0]
        size = shape[1:] if first else shape[:2]
    else:
        return None
    if min(size) < 5:
        return None
    convolutions, width = (NATURE, 512) if min(size) >= 36 else (MINATAR, 128)
    convolutions = [layer | {"padded": False} for layer in convolutions]
    return {"encoder": "image", "width": width, "height_axis": int(first), "convolutions": convolutions}
