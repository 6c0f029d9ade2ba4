"""Finds the wrappers and simulators inside an environment, and the running statistics that they keep."""

from collections.abc import Iterable
from typing import Any

import gymnasium
from gymnasium.vector import SyncVectorEnv

from bellmax.data.masks import Warn
from bellmax.errors import BellmaxError

RUNNING_STATISTICS = {
    "obs_rms": ("observations", "normalize_observations"),
    "return_rms": ("rewards", "normalize_rewards"),
    "ret_rms": ("rewards", "normalize_rewards"),
}
"""The attributes in which wrappers keep running statistics. Each is mapped to what the wrapper normalizes, and to the
agent's setting that does the same."""
SWITCH = "update_running_mean"
FROZEN = "frozen_by_bellmax"
"""Marks a wrapper whose statistics would run if Bellmax had not stopped them."""


def layers(env: Any) -> list[Any]:
    """Returns the environment and all simulators inside it, whichever attributes a library keeps them in."""
    found = {id(env): env}
    waiting = [env]
    while waiting:
        layer = waiting.pop()
        for part in layer.envs if isinstance(layer, SyncVectorEnv) else _attributes(layer).values():
            if id(part) not in found and is_simulator(part):
                found[id(part)] = part
                waiting.append(part)
    return list(found.values())


def is_simulator(value: Any) -> bool:
    return hasattr(type(value), "step") and hasattr(type(value), "reset")


def running_statistics(env: Any) -> list[str]:
    """Returns the keys of `RUNNING_STATISTICS` that some layer has and still updates."""
    kept = [(layer, name) for layer in layers(env) for name in RUNNING_STATISTICS if name in _attributes(layer)]
    return [name for layer, name in kept if getattr(layer, SWITCH, True)]


def freeze_statistics(env: Any) -> None:
    """Stops running statistics, which no policy keeps. A fresh wrapper then passes its values on unchanged."""
    found = layers(env)
    for layer in found:
        for name in _attributes(layer).keys() & RUNNING_STATISTICS.keys() if getattr(layer, SWITCH, True) else ():
            what, setting = RUNNING_STATISTICS[name]
            outer = [each for each in found if each is not layer and any(inner is layer for inner in layers(each))]
            if not hasattr(type(layer), SWITCH) or any(_may_change(each, what) for each in outer):
                raise BellmaxError(
                    f"The wrapper {type(layer).__name__} normalizes {what} by running statistics. No policy or "
                    "checkpoint keeps them, so evaluation and serving would not match training. Remove it, with any "
                    f"wrapper that clips its results, and give the agent {setting}=True. To keep it anyway, "
                    "pass Env(running_statistics=True)."
                )
            setattr(layer, SWITCH, False)
            setattr(layer, FROZEN, name)


def _may_change(wrapper: Any, what: str) -> bool:
    """Returns whether a wrapper may rely on normalized values, as one that clips them does."""
    vector = gymnasium.vector
    kinds = {
        "observations": (gymnasium.ObservationWrapper, vector.VectorObservationWrapper),
        "rewards": (gymnasium.RewardWrapper, vector.VectorRewardWrapper),
    }
    return isinstance(wrapper, kinds[what]) or not type(wrapper).__module__.startswith(("gymnasium.", "bellmax."))


def warn_of_frozen_statistics(env: Any, warn_once: Warn) -> None:
    for name in (_attributes(layer)[FROZEN] for layer in layers(env) if FROZEN in _attributes(layer)):
        what, setting = RUNNING_STATISTICS[name]
        warn_once(
            f"A wrapper normalizes {what} by running statistics, which no policy keeps. Bellmax has stopped them, so "
            f"a fresh wrapper passes {what} on unchanged. Remove it, also where the policy is used, and give the "
            f"agent {setting}=True. A policy that was trained with the statistics needs Env(running_statistics=True)."
        )


def warn_of_statistics(names: Iterable[str], warn_once: Warn) -> None:
    for name in names:
        what, setting = RUNNING_STATISTICS[name]
        warn_once(
            f"A wrapper normalizes {what} by running statistics. Each copy of the environment has its own, and no "
            f"policy or checkpoint keeps them, so evaluation will not match training. Remove the wrapper, and give "
            f"the agent {setting}=True."
        )


def _attributes(layer: Any) -> dict[str, Any]:
    return getattr(layer, "__dict__", {})
