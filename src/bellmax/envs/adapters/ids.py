"""Registered ids, and what to type in place of one that is not."""

import pkgutil
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium

from bellmax.errors import BellmaxError

OLD_ATARI = re.compile(r"([A-Z]\w+?)(?:-ram)?(?:NoFrameskip|Deterministic)?-v[045]")


def registered(name: str) -> Callable[..., Any]:
    """Makes what Gymnasium or the old Gym knows by this id, also in a process where it is not registered."""
    if name not in gymnasium.registry and (old := _in_old_gym(name)):
        return lambda **args: old.make(**args)
    try:
        spec = gymnasium.spec(name)
    except gymnasium.error.Error as error:
        raise BellmaxError(f"There is no environment {name!r}. {_advice(name, error)}") from None
    return lambda **args: gymnasium.make(spec, **{"disable_env_checker": True, **args})  # Bellmax checks every step.


def is_registered(name: str) -> bool:
    return name in gymnasium.registry or _in_old_gym(name) is not None


def versioned(name: str) -> str | None:
    """The newest id that adds a version to this name."""
    versions = [spec for known, spec in gymnasium.registry.items() if known.rpartition("-v")[0] == name]
    return max(versions, key=lambda spec: spec.version or 0).id if versions else None


def _in_old_gym(name: str) -> Any:
    """Only a program or module that imported Gym can have registered anything there."""
    try:
        return sys.modules["gym"].spec(name)
    except Exception:  # Its errors differ from version to version.
        return None


def _advice(name: str, error: Exception) -> str:
    if newest := versioned(name):  # A stored run must not change its task when a newer version comes.
        return f"Type it with its version: {newest}."
    if name.endswith(".py"):
        return f"Name the module and the class in it: {Path(name).stem}:MyEnv."
    game = OLD_ATARI.fullmatch(name)
    if game and f"ALE/{game[1]}-v5" in gymnasium.registry:
        return f"For this Atari game, type ALE/{game[1]}-v5."
    if isinstance(error, gymnasium.error.VersionNotFound | gymnasium.error.DeprecatedEnv):
        return str(error)
    if name.startswith("BabyAI-"):
        return (
            f"Type minigrid:{name}, and turn its mission into numbers with the wrapper "
            "minigrid.wrappers:DictObservationSpaceWrapper."
        )
    advice = f"{error} If a package registers it, name that too: {_likely_package(name)}:{name}."
    if game:
        advice += f" If it is an Atari game, type ALE/{game[1]}-v5."
    return advice


def _likely_package(name: str) -> str:
    word = re.split(r"[-/]", name)[0].lower()
    installed = {module.name for module in pkgutil.iter_modules()}
    usual = (word, f"{word}_env", f"{word}_gym", f"gym_{word}", f"gymnasium_{word}")
    return next((package for package in usual if package in installed), "its_module")
