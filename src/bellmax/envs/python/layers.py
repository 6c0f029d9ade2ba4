"""The wrappers and simulators inside an environment, and what they betray."""

from collections.abc import Iterable
from typing import Any

from gymnasium.vector import SyncVectorEnv

from bellmax.data.masks import Doubt

RUNNING_STATISTICS = {
    "obs_rms": ("observations", "normalize_observations"),
    "return_rms": ("rewards", "normalize_rewards"),
    "ret_rms": ("rewards", "normalize_rewards"),
}
"""By the attribute in which Gymnasium's wrappers and their many copies keep them: of what, and our setting for it."""


def layers(env: Any) -> list[Any]:
    """The environment and everything in it that steps and resets. Each library has its own name for the inner one."""
    found = {id(env): env}
    waiting = [env]
    while waiting:
        layer = waiting.pop()
        for part in layer.envs if isinstance(layer, SyncVectorEnv) else _attributes(layer).values():
            if id(part) not in found and hasattr(type(part), "step") and hasattr(type(part), "reset"):
                found[id(part)] = part
                waiting.append(part)
    return list(found.values())


def running_statistics(env: Any) -> list[str]:
    """The keys of `RUNNING_STATISTICS` that some layer has, and has not frozen."""
    kept = [(layer, name) for layer in layers(env) for name in RUNNING_STATISTICS if name in _attributes(layer)]
    return [name for layer, name in kept if getattr(layer, "update_running_mean", True)]


def doubt_statistics(names: Iterable[str], doubt: Doubt) -> None:
    for name in names:
        what, setting = RUNNING_STATISTICS[name]
        doubt(
            f"A wrapper normalizes {what} by running statistics. Each copy of the environment has its own, and no "
            f"policy or checkpoint keeps them, so evaluation will not match training. Remove the wrapper, and give "
            f"the agent {setting}=True."
        )


def _attributes(layer: Any) -> dict[str, Any]:
    return getattr(layer, "__dict__", {})
