"""A setting that came after version 1 gets the value with which such a run behaves as it did."""

from typing import Any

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
"""By settings that tell a family of agents. A user's subclass has another name, and the same settings."""
LATER_OF_ENV = {
    "truncation_is_terminal": "none",
    "reset_options": {},
    "sets": {},
    "choices": {},
    "opponent": "<none>",
    "seats": [],
    "discount_key": "none",
}
LATER_OF_REPLAY = {"hindsight": False, "hindsight_goals": 4}
LATER_OF_EVALUATE = {
    "opponent": "<none>",
    "name": "eval",
    "sampled": False,
    "score": "return",
    "minimize": False,
    "stop_at": "none",
    "patience": "none",
}


def agent(table: dict[str, Any]) -> dict[str, Any]:
    for marks, settings in LATER_SETTINGS.items():
        if all(name in table for name in marks):
            table = settings | table
    return table | {"network": network(table["network"])} if isinstance(table.get("network"), dict) else table


def network(table: dict[str, Any]) -> dict[str, Any]:
    return {"set_width": 32, "set_rounds": 2, **table}


def configuration(table: dict[str, Any]) -> dict[str, Any]:
    table = agent(_with_env(table))
    if isinstance(table.get("agent"), dict):
        table["agent"] = agent(table["agent"])
    if isinstance(table.get("evaluate"), dict):
        table["evaluate"] = LATER_OF_EVALUATE | _with_env(table["evaluate"])
    if isinstance(table.get("replay"), dict):
        table["replay"] = LATER_OF_REPLAY | table["replay"]
    if isinstance(table.get("export"), dict):
        table["export"] = {"sampled": False, **table["export"]}
    return table


def _with_env(owner: dict[str, Any]) -> dict[str, Any]:
    env = owner.get("env")
    if not isinstance(env, dict):
        return dict(owner)
    return owner | {"env": LATER_OF_ENV | env}
