"""A batch of games written in JAX. `transition` is pure, so it can sit inside a compiled loop."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from bellmax.compute.programs import Reusing
from bellmax.data import spaces
from bellmax.data.naming import stored_as
from bellmax.envs.adapters.pgx import Pgx
from bellmax.envs.base import Envs
from bellmax.envs.compiled.batch import BatchState, CompiledEnvs
from bellmax.envs.compiled.protocol import CompiledEnv
from bellmax.envs.doubts import Doubts
from bellmax.envs.games import Games
from bellmax.envs.scores import Move
from bellmax.envs.source import Env
from bellmax.storage.names import fill, named_arrays


def compiled_batch(source: Env, doubts: Doubts, env: CompiledEnv, num_envs: int) -> Envs:
    boards = CompiledEnvs(source, doubts, env, num_envs)
    return CompiledGames(boards, env.players) if isinstance(env, Pgx) and env.players > 1 else boards


@stored_as("gathered", "playing")
class Seats(NamedTuple):
    gathered: Float[Array | np.ndarray, "S G"]
    """The rewards since each seat's last turn."""
    playing: Bool[Array | np.ndarray, "S G"]


class GamesState(NamedTuple):
    boards: BatchState
    seats: Seats


class CompiledGames(Games):
    """Deals the steps of the boards, which show whoever is to move, out to the seats."""

    def __init__(self, boards: CompiledEnvs, players: int) -> None:
        super().__init__(boards.source, boards.num_envs, boards.doubts)
        self.boards = boards
        self.mask_source = boards.mask_source
        self._seat([f"player_{seat}" for seat in range(players)], [boards.spec] * players)
        shape = (players, self.num_envs)
        self._seats = Seats(np.zeros(shape, np.float32), np.zeros(shape, bool))
        self._move = Reusing(self._checked_transition)

    @property
    def state(self) -> GamesState:
        return GamesState(self.boards.state, self._seats)

    def transition(self, state: GamesState, actions: Sequence[Any]) -> tuple[GamesState, Move]:
        before = state.boards
        action = jnp.stack(actions)[before.members.current_player, jnp.arange(self.num_envs)]
        boards, step = self.boards.transition(before, action)
        is_active = ~(before.needs_reset & (before.episodes_left == 0))
        is_mover = jnp.arange(len(self.seats))[:, None] == boards.members.current_player
        has_turn = is_active & (is_mover | step.last)
        gathered = jnp.where(step.first, 0, state.seats.gathered + boards.members.rewards.T)
        playing = state.seats.playing & ~step.first
        # A game's last board is not each seat's own view, so no value may be read from it.
        ends = {"terminated": step.last, "truncated": jnp.zeros_like(step.last)}
        steps = [
            dataclasses.replace(step, reward=reward.astype(jnp.float32), first=~was_playing, **ends)
            for reward, was_playing in zip(gathered, playing, strict=True)
        ]
        seats = Seats(jnp.where(has_turn, 0, gathered).astype(jnp.float32), playing | has_turn)
        return GamesState(boards, seats), Move(steps, has_turn, is_active & step.first, step.last)

    def _checked_transition(self, state: GamesState, actions: Sequence[Any]) -> tuple[GamesState, Move, Array]:
        state, move = self.transition(state, actions)
        return state, move, self.boards.find_fault(move.steps[0][None])

    def move(self, actions: Sequence[Any]) -> Move:
        stored = [spaces.to_storage(self.spec.action, action, (self.num_envs,)) for action in actions]
        state, move, fault = self._move(self.state, stored)
        self.advance(state, fault, 1)
        on_host: Move = jax.tree.map(np.array, move)
        return on_host

    def advance(self, state: GamesState, fault: Any, steps: int) -> None:
        self.boards.advance(state.boards, fault, steps)
        self._seats = state.seats

    def restart(self, seed: int | None = None, players: int | None = None) -> None:
        self.boards.restart(seed, players)

    def _set_attr(self, name: str, value: Any) -> None:
        self.boards.set_attr(name, value)

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return self.boards.call(name, *args, **kwargs)

    def snapshot(self) -> Any:
        return {"boards": self.boards.snapshot(), "seats": named_arrays(self._seats)}

    def restore(self, snapshot: Any) -> None:
        self.boards.restore(snapshot["boards"])
        self._seats = fill(self._seats, snapshot["seats"])
