"""Resolves environment ids, including those of well-known suites that need an import or standard preprocessing."""

import functools
import pkgutil
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

from bellmax.errors import BellmaxError, import_extra, suggest

OLD_ATARI = re.compile(r"([A-Z]\w+?)(?:-ram)?(?:NoFrameskip|Deterministic)?-v[045]")


def registered(name: str) -> Callable[..., Any]:
    """Returns a factory for an id of Gymnasium or the old Gym. It also works in a process that lacks the id."""
    if name not in gymnasium.registry and (old := _in_old_gym(name)):
        return lambda **args: old.make(**args)
    try:
        spec = gymnasium.spec(name)
    except gymnasium.error.Error as error:
        raise BellmaxError(f"There is no environment {name!r}. {_advice(name, error)}") from None
    return lambda **args: gymnasium.make(spec, **{"disable_env_checker": True, **args})  # Bellmax checks every step.


def is_id(name: str) -> bool:
    """Returns whether the name is a registered id, or would be one with a version added."""
    return name in gymnasium.registry or _in_old_gym(name) is not None or _newest_version(name) is not None


def _newest_version(name: str) -> str | None:
    versions = [spec for known, spec in gymnasium.registry.items() if known.rpartition("-v")[0] == name]
    return max(versions, key=lambda spec: spec.version or 0).id if versions else None


def _in_old_gym(name: str) -> Any:
    """Returns the old Gym's spec for an id. Nothing can be registered there unless Gym is already imported."""
    try:
        return sys.modules["gym"].spec(name)
    except Exception:  # Its errors differ from version to version.
        return None


def _advice(name: str, error: Exception) -> str:
    if newest := _newest_version(name):  # A stored run must not change its task when a newer version comes.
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
    candidates = (word, f"{word}_env", f"{word}_gym", f"gym_{word}", f"gymnasium_{word}")
    return next((package for package in candidates if package in installed), "its_module")


def atari(name: str, **args: Any) -> gymnasium.Env:
    """Makes an Atari game with single grey 84 x 84 frames, all lives and unclipped rewards (Machado et al. 2018)."""
    ale = import_extra("ale_py", "atari")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    import_extra("cv2", "atari")
    env = registered(name)(**{"frameskip": 1, **args})
    can_idle = env.get_wrapper_attr("get_action_meanings")()[0] == "NOOP"  # Backgammon and a few others cannot.
    return wrappers.AtariPreprocessing(env, noop_max=30 if can_idle else 0, frame_skip=4)


def dm_control(name: str, **args: Any) -> gymnasium.Env:
    import_extra("dm_control", "dm-control")
    import_extra("shimmy", "dm-control")
    return registered(name)(**args)


def minatar(name: str, **args: Any) -> gymnasium.Env:
    module = import_extra("minatar.gym", "minatar")
    if "MinAtar/Breakout-v1" not in gymnasium.registry:
        module.register_envs()
    return registered(name)(**args)


def popgym(name: str, **args: Any) -> gymnasium.Env:
    import_extra("popgym", "popgym")
    return registered(name)(**args)


class WithoutMission(wrappers.FilterObservation):
    """Drops the text of MiniGrid's mission. `warning` is what the user must be told where that text varies."""

    def __init__(self, env: Any, name: str) -> None:
        super().__init__(env, ["image", "direction"])
        varies = any(len(words) > 1 for words in env.observation_space["mission"].ordered_placeholders or ())
        self.warning = varies and (
            f"The mission of {name} changes from one episode to the next, and the policy does not see it. If the view "
            f'does not tell what to do, use Env("minigrid:{name}", '
            'wrappers=["minigrid.wrappers:DictObservationSpaceWrapper"]), which turns the mission into numbers.'
        )


def minigrid(name: str, **args: Any) -> gymnasium.Env:
    """Makes a MiniGrid task without its mission text. The view declares values up to 255, but holds codes up to 10."""
    import_extra("minigrid", "minigrid")
    env = WithoutMission(registered(name)(**args), name)
    parts: Any = env.observation_space
    parts["image"] = gymnasium.spaces.Box(0, 10, parts["image"].shape, np.uint8)
    return env


def gymnax(name: str, **args: Any) -> Any:
    import_extra("gymnax", "gymnax")
    from bellmax.envs.adapters.gymnax import Gymnax  # only this one needs JAX

    return Gymnax(name.removeprefix("gymnax/"), **args)


def pgx(name: str, **args: Any) -> Any:
    module = import_extra("pgx", "games")
    game = name.removeprefix("pgx/")
    if game not in module.available_envs():
        raise BellmaxError(f"pgx has no game {game!r}. {suggest(game, module.available_envs())}")
    return module.make(game, **args)


def is_pgx(value: Any) -> bool:
    """Returns whether a value is a game of pgx, or the class of one."""
    kind = value if isinstance(value, type) else type(value)
    return "pgx" in sys.modules and issubclass(kind, sys.modules["pgx"].Env)


def pettingzoo(name: str, **args: Any) -> Any:
    """Makes a game from PettingZoo's registry. It prefers the parallel interface, which needs fewer calls."""
    module = import_extra("pettingzoo", "games")
    game = name.removeprefix("pettingzoo/")
    if game.startswith("mpe/"):
        import_extra("mpe2", "games")  # It registers its games on import.
    for kind, registry in (("parallel", module.parallel_registry), ("aec", module.aec_registry)):
        if game in registry:
            return module.make(kind, game, **args)
    raise BellmaxError(f"PettingZoo has no game {game!r}. {suggest(game, module.aec_registry)}")


def pybullet(name: str, **args: Any) -> Any:
    import_extra("pybullet_envs", "pybullet")
    return import_extra("gym", "pybullet").make(name, **args)


SUITES = {
    "ALE/": atari,
    "dm_control/": dm_control,
    "MinAtar/": minatar,
    "popgym-": popgym,
    "MiniGrid-": minigrid,
    "gymnax/": gymnax,
    "pgx/": pgx,
    "pettingzoo/": pettingzoo,
}


def factory_for(name: str) -> Callable[..., Any] | None:
    suite = next((suite for prefix, suite in SUITES.items() if name.startswith(prefix)), None)
    suite = pybullet if "BulletEnv-v" in name and name not in gymnasium.registry else suite
    return suite and functools.partial(suite, name)
