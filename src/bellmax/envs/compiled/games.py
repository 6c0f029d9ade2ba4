"""A batch of games written in JAX. `transition` is pure, so it can sit inside a compiled loop."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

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
    return CompiledGames(boards, env) if isinstance(env, Pgx) and env.players > 1 else boards


@stored_as("gathered", "playing", "players")
class Seats(NamedTuple):
    gathered: Float[Array | np.ndarray, "S G"]
    """The rewards since each player's last turn, by pgx's number for the player."""
    playing: Bool[Array | np.ndarray, "S G"]
    """Whether each seat has had a turn in this game."""
    players: Int[Array | np.ndarray, "S G"]
    """pgx's number for the player in each seat. pgx draws these by lot, while seats are in the order of play."""


class GamesState(NamedTuple):
    boards: BatchState
    seats: Seats


class CompiledGames(Games):
    """Deals the steps of the boards, which show whoever is to move, out to the seats."""

    def __init__(self, boards: CompiledEnvs, game: Pgx) -> None:
        super().__init__(boards.source, boards.num_envs, boards.doubts)
        self.boards = boards
        self.mask_source = boards.mask_source
        spec = dataclasses.replace(boards.spec, is_symmetric=game.is_symmetric)
        self._seat([f"player_{seat}" for seat in range(game.players)], [spec] * game.players)
        shape = (game.players, self.num_envs)
        self._seats = Seats(np.zeros(shape, np.float32), np.zeros(shape, bool), np.indices(shape, np.int32)[0])
        self._move = Reusing(self._checked_transition)

    @property
    def state(self) -> GamesState:
        return GamesState(self.boards.state, self._seats)

    def transition(self, state: GamesState, actions: Sequence[Any]) -> tuple[GamesState, Move]:
        before = state.boards
        seat = (state.seats.players == before.members.current_player).argmax(0)
        action = jnp.stack(actions)[seat, jnp.arange(self.num_envs)]
        boards, step = self.boards.transition(before, action)
        is_active = ~(before.needs_reset & (before.episodes_left == 0))
        mover = boards.members.current_player
        playing = state.seats.playing & ~step.first
        numbers = jnp.arange(len(self.seats), dtype=jnp.int32)[:, None]
        players = _with_mover_seated(jnp.where(step.first, numbers, state.seats.players), playing, mover)
        has_turn = is_active & ((players == mover) | step.last)
        gathered = jnp.where(step.first, 0, state.seats.gathered + boards.members.rewards.T)
        # A game's last board is not each seat's own view, so no value may be read from it.
        ends = {"terminated": step.last, "truncated": jnp.zeros_like(step.last)}
        steps = [
            dataclasses.replace(step, reward=reward.astype(jnp.float32), first=~was_playing, **ends)
            for reward, was_playing in zip(jnp.take_along_axis(gathered, players, 0), playing, strict=True)
        ]
        is_paid = is_active & ((numbers == mover) | step.last)
        seats = Seats(jnp.where(is_paid, 0, gathered).astype(jnp.float32), playing | has_turn, players)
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


def _with_mover_seated(players: Array, playing: Array, mover: Array) -> Array:
    """Gives a player who is about to make a first move the first seat that has not played, by swapping the two."""
    is_free = ~playing & (jnp.cumsum(~playing, axis=0) == 1)
    is_mover = players == mover
    swapped = jnp.where(is_free, mover, jnp.where(is_mover, (players * is_free).sum(0), players))
    return jnp.where((is_mover & ~playing).any(0), swapped, players).astype(jnp.int32)
