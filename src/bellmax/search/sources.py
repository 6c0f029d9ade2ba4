"""Makes the sandbox for any form of the environment argument, without ever stepping an object that the user holds."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from bellmax.acting.rules import Player
from bellmax.data.declarations import Set
from bellmax.data.masks import Warn
from bellmax.data.specs import EnvSpec
from bellmax.envs.adapters.interfaces import is_batch
from bellmax.envs.base import Envs
from bellmax.envs.compiled.batch import CompiledEnvs
from bellmax.envs.failures import FAILURES
from bellmax.envs.make import make_envs
from bellmax.envs.python.batch import PythonBatch
from bellmax.envs.rules import Rule
from bellmax.envs.source import Env
from bellmax.errors import BellmaxError
from bellmax.games.batch import Games
from bellmax.games.compiled import CompiledGames
from bellmax.search.compiled import CompiledSimulator
from bellmax.search.guides import as_seen_by, guide_for
from bellmax.search.images import EnvImage
from bellmax.search.python import Copy, GymSimulator, TurnSimulator
from bellmax.search.rows import Rows
from bellmax.search.sandbox import Sandbox
from bellmax.search.simulators import Simulator

NO_BATCHES = "A search copies single environments, and this is a batch. Pass a function that makes one of them."


def copier_of(env: Any, copy: Copy) -> Callable[[], Any]:
    """Returns a function that makes environments like this one, for new episodes."""
    if is_batch(env):
        raise BellmaxError(NO_BATCHES)
    try:
        image = EnvImage(env, copy if callable(copy) else None, is_for_new_episodes=True)
    except BellmaxError:
        raise
    except FAILURES as error:
        raise BellmaxError(
            f"The environment cannot be copied ({error}), and a search never steps the object that it was given. Give "
            "copy= a function that returns a copy of it. solve and evaluate can also take its class, and then replay."
        ) from None
    return lambda: image.copy()[0]


def private_source(env: Any, player: Player, copy: Copy) -> Env:
    """Returns the environment as a factory. What it does not declare is taken from the policy's training."""
    source = env.source if isinstance(env, Envs) else Env.of(env)
    if not isinstance(player, Rule):
        declared = _declared_by(player.function.model.spec.env)
        source = dataclasses.replace(
            source, **{name: each for name, each in declared.items() if each and not getattr(source, name)}
        )
    return source if source.is_factory else dataclasses.replace(source, make=copier_of(source.make, copy))


def _declared_by(spec: EnvSpec) -> dict[str, Any]:
    sets = {
        each.path: Set(present=each.present, links=each.links, link_features=next(iter(each.link_features), None))
        if each.form == "arrays"
        else Set(limit=spec.rows[each.path], edge_limit=spec.counts.get(each.links or ""))
        for each in spec.sets
    }
    plain = {name: dict(getattr(spec, name)) for name in ("choices", "constraints", "reward_weights")}
    return plain | {"sets": sets}


class Simulation(NamedTuple):
    """What a search must know about a kind of environment. For one in Python, it can be sent to a worker."""

    spec: EnvSpec
    seats: tuple[str, ...]
    mask_key: str
    compiled: CompiledEnvs | None

    @classmethod
    def of(cls, envs: Envs) -> "Simulation":
        compiled = envs.boards if isinstance(envs, CompiledGames) else envs if isinstance(envs, CompiledEnvs) else None
        if compiled is None and not isinstance(envs, PythonBatch):
            raise BellmaxError(NO_BATCHES)
        if isinstance(envs, Games) and len(set(envs.specs)) > 1:
            raise BellmaxError("Search lets one policy or rule play every seat, and these seats have different spaces.")
        return cls(envs.spec, envs.seats, envs.source.mask_key, compiled)

    @classmethod
    def probed(cls, source: Env) -> "Simulation":
        with make_envs(source) as envs:
            return cls.of(envs)

    def sandbox(self, player: Player, copy: Copy, redraw: Callable[..., Any] | None, warn_once: Warn) -> Sandbox:
        rows = Rows(as_seen_by(player, self.spec), self.mask_key, warn_once)
        simulator: Simulator
        if self.compiled is None:
            simulator = (TurnSimulator if self.seats else GymSimulator)(rows, self.seats, redraw, copy)
        elif copy is None:
            simulator = CompiledSimulator(rows, self.seats, redraw, self.compiled)
        else:
            raise BellmaxError("The state of a compiled environment needs no copying. Leave copy= out.")
        return Sandbox(simulator, guide_for(player, rows, self.seats))
