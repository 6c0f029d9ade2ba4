"""pgx's games, as a batch whose `transition` is pure and so can sit inside a compiled loop."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from jaxtyping import Array, Bool, Float, Int

from bellmax.acting.collectors import Collector, PureCollector
from bellmax.acting.steps import CollectorState
from bellmax.compute.programs import Reusing
from bellmax.data import spaces
from bellmax.data.declarations import MASK_KEY
from bellmax.data.experience import Rollout, TimeStep
from bellmax.data.naming import stored_as
from bellmax.envs.base import Envs
from bellmax.envs.compiled.batch import BatchState, CompiledEnvs
from bellmax.envs.compiled_env import CompiledEnv
from bellmax.games.backlog import QueuedTurn
from bellmax.games.batch import Games
from bellmax.games.collector import GameCollector, flagged, history_after, unflagged
from bellmax.games.match import by_place, columns_of
from bellmax.games.opponents import take_turns
from bellmax.games.scores import ROUNDING, Move
from bellmax.policies.engine import PolicyEngine
from bellmax.policies.function import PolicyFunction
from bellmax.storage.names import fill, named_arrays


class Pgx(CompiledEnv):
    """Adapts a pgx game, and shows the view of the player to move. Observations are laid out as in PettingZoo's classic
    games, so that a policy can move between the two.
    """

    def __init__(self, game: Any) -> None:
        self.game = game
        self.players: int = game.num_players
        self.is_symmetric = type(game).__module__.startswith("pgx.")
        """Whether this is one of pgx's own games, in which one policy plays every seat from the observation alone."""
        shapes = jax.eval_shape(game.init, jax.random.key(0))
        shape = shapes.observation.shape
        is_flags = shapes.observation.dtype == bool
        board = Box(0, 1, shape, np.int8) if is_flags else Box(-np.inf, np.inf, shape)
        mask = Box(0, 1, shapes.legal_action_mask.shape, np.int8)
        self.observation_space = Dict({"observation": board, MASK_KEY: mask})
        self.action_space = Discrete(shapes.legal_action_mask.size)

    def reset(self, key: Any) -> tuple[Any, Any]:
        state = self.game.init(key)
        return state, _shown(state)

    def step(self, state: Any, action: Any, key: Any) -> tuple[Any, Any, Any, Any, Any]:
        after = self.game.step(state, action.astype(jnp.int32), key)
        after = jax.tree.map(lambda old, new: jnp.asarray(new, jnp.result_type(old)), state, after)
        return after, _shown(after), after.rewards[state.current_player], after.terminated, after.truncated

    def _batch(self, copies: CompiledEnvs) -> Envs:
        return CompiledGames(copies, self) if self.players > 1 else copies


def _shown(state: Any) -> dict[str, Any]:
    return {"observation": state.observation, MASK_KEY: state.legal_action_mask}


@stored_as("gathered", "playing", "players")
class Seats(NamedTuple):
    gathered: Float[Array | np.ndarray, "S G"]
    """The rewards since each player's last turn, by pgx's number for the player."""
    playing: Bool[Array | np.ndarray, "S G"]
    """Whether each seat has had a turn in this game."""
    players: Int[Array | np.ndarray, "S G"]
    """pgx's number for the player in each seat. pgx assigns these at random, while seats are in the order of play."""


class GamesState(NamedTuple):
    boards: BatchState
    seats: Seats


class CompiledGames(Games):
    """Distributes the steps of the boards, which show the view of the player to move, among the seats."""

    def __init__(self, boards: CompiledEnvs, game: Pgx) -> None:
        super().__init__(boards.source, boards.num_envs, boards.warn_once)
        self.boards = boards
        self.mask_source = boards.mask_source
        self._set_seats(
            [f"player_{seat}" for seat in range(game.players)], [boards.spec] * game.players, game.is_symmetric
        )
        shape = (game.players, self.num_envs)
        self._seats = Seats(np.zeros(shape, np.float32), np.zeros(shape, bool), np.indices(shape, np.int32)[0])
        self._move = Reusing(self._checked_transition)

    def collector(self, seed: int) -> Collector:
        opponent = self.source.opponent
        return (GameCollector if self.seating(opponent).opponents else CompiledGameCollector)(self, seed, opponent)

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

    def begin(self, seeds: Sequence[int]) -> list[int]:
        return self.boards.begin(seeds)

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


class CompiledGameCollector(GameCollector, PureCollector):
    """Collects from games without opponents, which it can do inside a compiled program."""

    envs: CompiledGames

    def episodes_in(self, arrivals: TimeStep, entries: Any) -> dict[str, np.ndarray]:
        if self.envs.payoffs.is_mixed:  # The compiled loop keeps no results of whole games, so the steps are checked.
            paid = (arrivals.first & (arrivals.reward != 0)).any(0)
            self.envs.report_unlearned(paid.reshape(len(self.envs.seats), -1).any(1))
        return super().episodes_in(arrivals, entries)

    def state_for(self, policy: PolicyEngine) -> CollectorState:
        backlog = self._prepare(policy)  # It may restart the games, so it comes first.
        return CollectorState(self.envs.state, self._step, self._acting, backlog)

    def collect_purely(
        self, function: PolicyFunction, length: int, start: CollectorState
    ) -> tuple[CollectorState, Rollout, Any]:
        games = self.envs
        seats = tuple(range(len(games.seats)))

        def move(state: CollectorState) -> CollectorState:
            step, has_turn = unflagged(state.step)
            rewards = state.envs.boards.members.rewards
            is_general_sum = jnp.abs(rewards.sum(-1)) > ROUNDING * jnp.abs(rewards).max(-1)
            step = self._seated(step, is_general_sum.any(), jnp)
            decision, acting = take_turns(function, step, has_turn, state.acting)
            backlog = state.own.added(QueuedTurn(step, state.acting.policy.carry, decision), has_turn, length, jnp)
            boards, shown = games.transition(state.envs, by_place(decision.action, len(seats)))
            return CollectorState(boards, flagged(*columns_of(shown, seats, jnp)), acting, backlog, state.budget)

        start = start._replace(own=start.own.with_room_for(length, jnp))
        end = jax.lax.while_loop(lambda state: ~state.own.is_ready(length, state.budget, jnp), move, start)
        rollout, backlog = end.own.taken(length, jnp)
        backlog = backlog._replace(history=history_after(function, rollout))
        end = end._replace(own=backlog, budget=end.budget - rollout.valid.sum(dtype=jnp.int32))
        return end, rollout, games.boards.find_fault(rollout.steps[1:])

    def advance(self, state: CollectorState, fault: Any, rows: int) -> None:
        self.envs.advance(state.envs, fault, rows)
        self._adopt(state, rows)
        if state.budget <= 0:
            self._start_new_games(rows=0)  # Idle rows have padded the episodes under way, so they cannot continue.
