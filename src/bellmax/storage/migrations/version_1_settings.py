"""A setting that came after version 1 gets the value with which such a run behaves as it did."""

from typing import Any

LATER_SETTINGS: dict[tuple[str, ...], dict[str, Any]] = {
    ("gae_lambda", "initial_kl_weight", "squash"): {"state_dependent_std": False},
    ("episodes", "baseline", "squash"): {"state_dependent_std": False},
    ("learn_temperature", "entropy_per_amount", "entropy_share"): {"squash": True, "state_dependent_std": True},
    ("gamma", "normalize_rewards"): {"fit_gamma": False},
    ("exploration_scale", "ridge", "rollout_steps"): {"standardize": False},
}
"""By settings that tell a family of agents. A user's subclass has another name, and the same settings."""


def agent(table: dict[str, Any]) -> dict[str, Any]:
    for marks, settings in LATER_SETTINGS.items():
        if all(name in table for name in marks):
            table = settings | table
    return table


def configuration(table: dict[str, Any]) -> dict[str, Any]:
    table = agent(_with_env(table))
    if isinstance(table.get("agent"), dict):
        table["agent"] = agent(table["agent"])
    if isinstance(table.get("evaluate"), dict):
        table["evaluate"] = _with_env(table["evaluate"])
    return table


def _with_env(owner: dict[str, Any]) -> dict[str, Any]:
    env = owner.get("env")
    if not isinstance(env, dict):
        return dict(owner)
    return owner | {"env": {"truncation_is_terminal": "none", **env}}
