"""The simulator for environments and games that are written in JAX."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from bellmax.compute.keys import is_key
from bellmax.compute.programs import Reusing
from bellmax.data import spaces
from bellmax.data.experience import TimeStep
from bellmax.envs.compiled.batch import CompiledEnvs
from bellmax.errors import BellmaxError
from bellmax.search.rows import Rows
from bellmax.search.simulators import Arrival, Position, Simulator


class Board(NamedTuple):
    """The state of one compiled environment, with all else that its next steps depend on."""

    state: Any
    first_player: Any
    """pgx's number for the player in the first seat."""
    key: Any
    """The data of a random key."""


def looks_like_a_key(leaf: Any) -> bool:
    return is_key(leaf) or (leaf.dtype == np.uint32 and leaf.shape == (2,))


def key_data(seed: int) -> np.ndarray:
    return np.array(divmod(seed % 2**64, 2**32), np.uint32)


class CompiledSimulator(Simulator):
    """`transition` and `reseeded` are pure, so that a whole search can be compiled around them."""

    def __init__(
        self, rows: Rows, seats: tuple[str, ...], redraw: Callable[..., Any] | None, envs: CompiledEnvs
    ) -> None:
        super().__init__(rows, seats, redraw)
        self._envs = envs
        self._first_step = Reusing(envs.first_step)
        self._transition, self._reseeded = Reusing(self.transition), Reusing(self.reseeded)
        key = jax.random.key(0)
        state = jax.eval_shape(envs.first_step, key)[0]
        step = jax.make_jaxpr(envs.next_step)(state, spaces.zeros(envs.spec.action, ()), key).jaxpr
        uses_key = dce_jaxpr(step, [True] * len(step.outvars))[1][-1]
        self.has_drawn = uses_key or any(map(looks_like_a_key, jax.tree.leaves(state)))

    def seat_at(self, board: Board) -> Any:
        return (board.state.current_player - board.first_player) % len(self.seats) if self.seats else jnp.int32(0)

    def transition(self, board: Board, action: Any) -> tuple[Board, TimeStep, Any, Any]:
        """Returns the next board and step, each seat's reward, and the seat that moves next."""
        kept, key = jax.random.split(jax.random.wrap_key_data(board.key))
        state, step = self._envs.next_step(board.state, action, key)
        board = Board(state, board.first_player, jax.random.key_data(kept))
        rewards = jnp.roll(state.rewards, -board.first_player) if self.seats else step.reward[None]
        return board, step, rewards, self.seat_at(board)

    def reseeded(self, board: Board, key: Any) -> Board:
        """Replaces the board's key and any keys within its state, and draws the hidden part anew."""
        source, numbers = jax.random.wrap_key_data(key), itertools.count(1)

        def replaced(leaf: Any) -> Any:
            if not looks_like_a_key(leaf):
                return leaf
            old = jax.random.key_data(leaf) if is_key(leaf) else leaf
            data = jax.random.bits(jax.random.fold_in(source, next(numbers)), old.shape, old.dtype)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf)) if is_key(leaf) else data

        state = jax.tree.map(replaced, board.state)
        if self.redraw and (state := self.redraw(state, jax.random.fold_in(source, next(numbers)))) is None:
            raise BellmaxError("For a compiled environment, the function for redraw= must return the new state.")
        return Board(state, board.first_player, key)

    def start(self, env: Any, seed: int) -> Position:
        state, step = self._first_step(jax.random.key(seed))
        return self.position_of(state, *self._seen(step), seat=0)

    def position_of(self, state: Any, observation: Any, info: Any, seat: int) -> Position:
        first_player = (int(state.current_player) - seat) % len(self.seats) if self.seats else 0
        return self.position(Board(state, np.int32(first_player), key_data(0)), observation, info, seat)

    def _seen(self, step: TimeStep) -> tuple[Any, Any]:
        return self._envs.view(jax.tree.map(lambda leaf: np.asarray(leaf)[None], step), 0)[:2]

    def _advance(self, position: Position, action: Any) -> Arrival:
        stored = spaces.to_storage(self._envs.spec.action, action, ())
        position.env, step, rewards, seat = self._transition(position.env, stored)
        if not np.isfinite(rewards := np.asarray(rewards)).all():
            raise BellmaxError(f"The reward must be finite, but is {rewards}.")
        return Arrival(*self._seen(step), rewards.tolist(), bool(step.terminated) or bool(step.truncated), int(seat))

    def _saved(self, position: Position) -> Any:
        return position.env

    def _restore(self, position: Position, seed: int | None) -> None:
        if seed is not None and (self.has_drawn or self.redraw):
            position.env = self._reseeded(position.env, key_data(seed))
