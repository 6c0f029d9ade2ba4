"""Ids of well-known suites, which need an import or a standard preparation before Gymnasium can serve them."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

from bellmax.envs.adapters.ids import registered
from bellmax.errors import BellmaxError, import_extra, suggest


def atari(name: str, **args: Any) -> gymnasium.Env:
    """Single grey 84 x 84 frames of whole games, with the game's own rewards (Machado et al. 2018)."""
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
    """Without the text of the mission. The view holds codes up to 10, yet declares pixels up to 255."""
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


def is_pgx(thing: Any) -> bool:
    """Of a game or its class."""
    kind = thing if isinstance(thing, type) else type(thing)
    return "pgx" in sys.modules and issubclass(kind, sys.modules["pgx"].Env)


def pettingzoo(name: str, **args: Any) -> Any:
    """An id of PettingZoo's registry. Where a game has both interfaces, the parallel one needs fewer calls."""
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
