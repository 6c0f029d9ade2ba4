"""Collecting from games. A column is a seat of one game, and a row is that seat's own turn."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellmax.acting import outcomes
from bellmax.acting.backlog import MAX_LEAD, Backlog, Row
from bellmax.acting.collectors import EPISODE_CHUNK, Collector, PureCollector
from bellmax.acting.match import Match, Played, by_place, columns_of
from bellmax.acting.opponents import seat_numbers
from bellmax.acting.steps import CollectorState, take_turns
from bellmax.agents.base import Collection
from bellmax.compute import trees
from bellmax.data import spaces
from bellmax.data.experience import Rollout, TimeStep, with_fields, without_fields
from bellmax.data.seats import with_seats
from bellmax.envs.compiled.games import CompiledGames
from bellmax.envs.games import RANDOM, SELF, Games
from bellmax.envs.scores import ROUNDING
from bellmax.errors import BellmaxError
from bellmax.policies.engine import PolicyEngine
from bellmax.policies.function import PolicyFunction
from bellmax.storage.checkpoints import Snapshot
from bellmax.storage.names import fill, named_arrays

PROBE_GAMES = 10
"""Games of self-play that test whether a game is zero-sum, before a policy is scored against random play."""


class GameCollector(Collector):
    """Its current step is the policy's columns of the last move, with the field `has_turn`."""

    envs: Games

    def __init__(self, games: Games, seed: int, opponent: Any) -> None:
        self._match = Match(games, opponent, seed)
        super().__init__(games, seed, _flagged(*self._match.shown()))
        self._backlog: Backlog | None = None
        self._restored: Snapshot | None = None
        """What waits for a policy, which gives it its structure."""
        self._moves_left = np.inf
        self._seat_numbers: np.ndarray | None = None
        """Those by which the policy knows its seats, if its networks take one."""

    @property
    def pure(self) -> PureCollector | None:
        return self if isinstance(self.envs, CompiledGames) and not self._match.has_opponents else None

    @property
    def ended(self) -> list[Played]:
        """The games that have ended since the last `run` began."""
        return self._match.ended

    @property
    def was_cut(self) -> bool:
        """Whether `play` has broken off a game at its limit."""
        return self._match.was_cut

    def run(self, policy: PolicyEngine, collection: Collection) -> Rollout:
        self.ended.clear()
        return super().run(policy, collection)

    def episodes_in(self, arrivals: TimeStep) -> dict[str, np.ndarray]:
        samples = super().episodes_in(arrivals)
        if self.pure and self.envs.payoffs.is_mixed:  # The compiled loop keeps no results of whole games to go by.
            paid = (arrivals.first & (arrivals.reward != 0)).any(0)
            self.envs.report_unlearned(paid.reshape(len(self.envs.seats), -1).any(1))
        return samples | outcomes.samples(self.ended, self.envs.seats) if self._match.has_opponents else samples

    def play(self, policy: PolicyEngine, episodes: int, limit: int) -> Iterator[Rollout]:
        """Here they are whole games, and the limit is on their moves."""
        self._prepare(policy)
        try:
            wanted = len(self.ended) + episodes
            while len(self.ended) < wanted and self._budget > 0:
                self._restart(players=min(wanted - len(self.ended), self.envs.num_envs))
                self._moves_left = limit + 1
                while (not self._match.is_idle or self._queued()) and self._budget > 0:
                    yield self.collect(policy, EPISODE_CHUNK)
        finally:
            self._moves_left = np.inf
            self._start_anew()

    def _restart(self, players: int | None = None) -> None:
        self._match.restart(players=players)

    def _queued(self) -> bool:
        assert self._backlog is not None
        return bool(self._step.fields["has_turn"].any() or self._backlog.filled.max() > 1)

    def _rollout(self, policy: PolicyEngine, length: int) -> Rollout:
        policy = policy.for_python_environments()
        backlog = self._prepare(policy).with_room_for(length, np)
        choose = policy.program(take_turns)
        step, has_turn = _unflagged(self._step)
        acting = self._acting
        with self._recovering():
            while not backlog.is_ready(length, self._budget, np) and (has_turn.any() or not self._match.is_idle):
                step = self._seated(step, self._match.is_general_sum, np)
                decision, after = choose(policy.arrays, step, has_turn, acting)
                row = jax.tree.map(np.asarray, Row(step, acting.policy.carry, decision))
                backlog = backlog.added(row, has_turn, length, np)
                acting = after
                step, has_turn = self._move(row.decision.action)
        was_cut_short = not backlog.holds(length) and not self._match.is_idle
        rollout, backlog = backlog.taken(length, np)
        if backlog.history is not None:
            backlog = backlog._replace(history=jax.device_get(policy.program(_history_after)(policy.arrays, rollout)))
        self._match.count(int(rollout.valid.sum()))
        self._take(CollectorState(None, _flagged(step, has_turn), acting, backlog), length)
        if was_cut_short:
            self._break_off()
        return rollout

    def _break_off(self) -> None:
        """Once the budget is spent, idle rows have filled up the episodes under way. A longer run starts new games."""
        self._restart()
        self._move_to(_flagged(*self._match.shown()), self._acting, rows=0)

    def _seated(self, step: TimeStep, is_general_sum: Any, xp: Any) -> TimeStep:
        if self._seat_numbers is None:
            return step
        return with_seats(step, self._seat_numbers[self._match.candidate_in_each_column()], is_general_sum, xp)

    def _move(self, action: Any) -> tuple[TimeStep, np.ndarray]:
        start = time.perf_counter()
        if self._moves_left:
            self._moves_left -= 1
            self._match.step(self.envs.spec.layout.to_env_dtype(action))
        else:
            self._match.break_off()
        self._env_seconds += time.perf_counter() - start
        return self._match.shown()

    def _take(self, state: CollectorState, rows: int) -> None:
        self._move_to(state.step, state.acting, rows)
        self._backlog = state.backlog
        remembers = jax.tree.leaves((state.acting.policy.history, state.acting.policy.carry))
        if remembers and np.ptp(state.backlog.filled) >= MAX_LEAD:
            self.envs.doubts(
                f"One seat has had {MAX_LEAD} turns more than another. The slower one keeps its memory in play, but "
                "learning restarts it there, and so cannot teach it to remember. Train such seats in separate runs."
            )

    def _prepare(self, policy: PolicyEngine) -> Backlog:
        is_new = self._meet(policy)
        self._match.meet(policy)
        if self._restored is not None:
            self._match.restore(self._restored["match"])
        if is_new:
            self._seat_numbers = seat_numbers(policy, self._match.candidates)
            queued = self._restored["backlog"] if self._restored else named_arrays(self._backlog)
            self._backlog = self._fitted(policy, queued)
        self._restored = None
        assert self._backlog is not None
        return self._backlog

    def _fitted(self, policy: PolicyEngine, arrays: dict[str, np.ndarray]) -> Backlog:
        """Turns that a policy of another form has queued are dropped, with their games."""
        step, has_turn = _unflagged(self._step)
        decision, _ = policy.program(take_turns).eval_shape(policy.arrays, step, has_turn, self._acting)
        state = policy.function.blank_state(self.columns)
        spec, batch = self.envs.spec, (self.columns,)
        idle = dataclasses.replace(spec.blank_step(batch), observation=spaces.nearest_to_zero(spec.observation, batch))
        decision = trees.zeros_like(decision)._replace(action=spaces.nearest_to_zero(spec.action, batch))
        blank = Backlog.starting_at(Row(self._seated(idle, False, np), state.carry, decision), state.history)
        try:
            return fill(blank, arrays) if arrays else blank
        except BellmaxError:
            self._restart()
            self._move_to(_flagged(*self._match.shown()), self._acting, rows=1)
            return blank

    def state_for(self, policy: PolicyEngine) -> CollectorState:
        assert isinstance(self.envs, CompiledGames)
        backlog = self._prepare(policy)
        return CollectorState(self.envs.state, self._step, self._acting, backlog)

    def collect_purely(
        self, function: PolicyFunction, length: int, start: CollectorState
    ) -> tuple[CollectorState, Rollout, Any]:
        games = self.envs
        assert isinstance(games, CompiledGames)
        seats = tuple(range(len(games.seats)))

        def move(state: CollectorState) -> CollectorState:
            step, has_turn = _unflagged(state.step)
            rewards = state.envs.boards.members.rewards
            is_general_sum = jnp.abs(rewards.sum(-1)) > ROUNDING * jnp.abs(rewards).max(-1)
            step = self._seated(step, is_general_sum.any(), jnp)
            decision, acting = take_turns(function, step, has_turn, state.acting)
            backlog = state.backlog.added(Row(step, state.acting.policy.carry, decision), has_turn, length, jnp)
            boards, shown = games.transition(state.envs, by_place(decision.action, len(seats)))
            return CollectorState(boards, _flagged(*columns_of(shown, seats, None, jnp)), acting, backlog, state.budget)

        start = start._replace(backlog=start.backlog.with_room_for(length, jnp))
        end = jax.lax.while_loop(lambda state: ~state.backlog.is_ready(length, state.budget, jnp), move, start)
        rollout, backlog = end.backlog.taken(length, jnp)
        backlog = backlog._replace(history=_history_after(function, rollout))
        end = end._replace(backlog=backlog, budget=end.budget - rollout.valid.sum(dtype=jnp.int32))
        return end, rollout, games.boards.find_fault(rollout.steps[1:])

    def advance(self, state: CollectorState, fault: Any, rows: int) -> None:
        assert isinstance(self.envs, CompiledGames)
        self.envs.advance(state.envs, fault, rows)
        self._take(state, rows)
        if state.budget <= 0:
            self._break_off()

    def snapshot(self) -> Snapshot:
        game = self._restored or {"match": self._match.snapshot(), "backlog": named_arrays(self._backlog)}
        return super().snapshot() | {"game": game}

    def restore(self, snapshot: Snapshot) -> None:
        super().restore(snapshot)
        self._backlog = None
        self._restored = snapshot["game"] if snapshot["game"]["backlog"] else None


def scored_games(
    games: Games,
    policy: PolicyEngine,
    opponent: Any,
    episodes: int,
    limit: int,
    seed: int,
    observer: Callable[[Rollout], None],
) -> GameCollector:
    """Plays whole games against the opponent, or by default against the one that suits the kind of game."""

    def play(other: Any, count: int) -> GameCollector:
        collector = GameCollector(games, seed, other)
        for piece in collector.play(policy, count, limit):
            observer(piece)
        return collector

    if opponent is not None or games.yardstick_is_final:
        return play(games.yardstick if opponent is None else opponent, episodes)
    # Random play may never reach the rewards that show what kind of game this is, so the policy's own games count too.
    probes = min(episodes, PROBE_GAMES)
    against_itself = play(SELF, probes)
    if games.yardstick != SELF:
        against_random = play(RANDOM, episodes)
        if games.yardstick == RANDOM:
            return against_random
    return against_itself if probes == episodes else play(SELF, episodes)


def _history_after(function: PolicyFunction, rollout: Rollout) -> Any:
    steps = function.model.spec.joins.in_steps(rollout.steps[:-1], jnp)
    return function.preprocessor.stacked(steps.observation, steps.first, rollout.history)[1]


def _flagged(step: TimeStep, has_turn: Any) -> TimeStep:
    return with_fields(step, {"has_turn": has_turn})


def _unflagged(step: TimeStep) -> tuple[TimeStep, Any]:
    return without_fields(step, ["has_turn"]), step.fields["has_turn"]
