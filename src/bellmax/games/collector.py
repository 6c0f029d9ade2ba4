"""Python games as a batch, and collecting from games. A column is one game's seat, and a row is that seat's turn."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellmax.acting.collectors import EPISODE_CHUNK, NO_MEMORY, Collector
from bellmax.acting.rules import Player, RuleActor
from bellmax.acting.steps import ActingState, CollectorState
from bellmax.agents.base import Collection
from bellmax.compute import trees
from bellmax.data import spaces
from bellmax.data.experience import Rollout, TimeStep, with_fields, without_fields
from bellmax.envs.python.batch import PythonBatch
from bellmax.envs.python.runner import Description
from bellmax.envs.rules import Rule
from bellmax.errors import BellmaxError
from bellmax.games import outcomes
from bellmax.games.backlog import MAX_LEAD, Backlog, QueuedTurn
from bellmax.games.batch import Games
from bellmax.games.match import Match
from bellmax.games.opponents import seat_numbers, take_turns
from bellmax.games.runner import FLAGS
from bellmax.games.scores import Move
from bellmax.games.seat_input import with_seats
from bellmax.policies.engine import PolicyEngine
from bellmax.policies.function import Decision, PolicyFunction
from bellmax.storage.checkpoints import Snapshot
from bellmax.storage.names import fill, named_arrays


class GameCollector(Collector):
    """Collects from games. Its current step is the policy's columns of the last move, with the field `has_turn`."""

    envs: Games

    def __init__(self, games: Games, seed: int, opponent: Any) -> None:
        self.match = Match(games, opponent, seed)
        super().__init__(games, seed, flagged(*self.match.shown()))
        self._backlog: Backlog | None = None
        self._restored: Snapshot | None = None
        """A snapshot that is restored once a policy is given, since the policy supplies its structure."""
        self._moves_left = np.inf
        self._seat_numbers: np.ndarray | None = None
        """The numbers by which the policy knows its seats, if its networks take the seat as an input."""

    def run(self, policy: Player, collection: Collection) -> Rollout:
        self.match.ended.clear()
        return super().run(policy, collection)

    def episodes_in(self, arrivals: TimeStep, entries: Any) -> dict[str, np.ndarray]:
        samples = super().episodes_in(arrivals, entries)
        return samples | outcomes.samples(self.match.ended, self.envs.seats) if self.match.has_opponents else samples

    def play(self, policy: Player, episodes: int, limit: int) -> Iterator[Rollout]:
        """Yields whole games in pieces. `episodes` counts games, and `limit` is the most moves in a game."""
        self._prepare(policy)
        with self.restarting_afterwards():
            wanted = len(self.match.ended) + episodes
            while len(self.match.ended) < wanted and self._budget > 0:
                self._restart(players=min(wanted - len(self.match.ended), self.envs.num_envs))
                yield from self.pieces(policy, limit)

    def at_once(self, policy: Player) -> int:
        return min(super().at_once(policy), self.envs.num_envs if self.match.plays_side_by_side else 1)

    def _begin(self, episodes: Mapping[int, int]) -> list[int]:
        self.match.ended.clear()
        return self.match.begin(episodes)

    def pieces(self, policy: Player, limit: int) -> Iterator[Rollout]:
        self._prepare(policy)
        self._moves_left, self.was_cut = limit + 1, np.zeros(self.envs.num_envs, bool)
        try:
            while (not self.match.is_idle or self._queued()) and self._budget > 0:
                yield self.collect(policy, EPISODE_CHUNK)
        finally:
            self._moves_left = np.inf

    def _actor_for(self, rule: Rule) -> RuleActor:
        return self.match.actor_for(rule)

    def _restart(self, players: int | None = None) -> None:
        self.match.restart(players=players)

    def _queued(self) -> bool:
        assert self._backlog is not None
        return bool(self._step.fields["has_turn"].any() or self._backlog.filled.max() > 1)

    def _rollout(self, policy: PolicyEngine, length: int) -> Rollout:
        policy = policy.for_python_environments()
        return self._queue_turns(policy, functools.partial(policy.program(take_turns), policy.arrays), length)

    def _rollout_by_rule(self, rule: Rule, length: int) -> Rollout:
        actor = self._acting_by(rule)

        def choose(step: TimeStep, has_turn: Any, acting: ActingState) -> tuple[Decision, ActingState]:
            return _decision_of_a_rule(self.match.actions_of(actor)), acting

        return self._queue_turns(rule, choose, length)

    def _queue_turns(self, policy: Player, choose: Callable[..., Any], length: int) -> Rollout:
        backlog = self._prepare(policy).with_room_for(length, np)
        step, has_turn = unflagged(self._step)
        acting = self._acting
        with self._recovering():
            while not backlog.is_ready(length, self._budget, np) and (has_turn.any() or not self.match.is_idle):
                step = self._seated(step, self.match.is_general_sum, np)
                decision, after = choose(step, has_turn, acting)
                row = jax.tree.map(np.asarray, QueuedTurn(step, acting.policy.carry, decision))
                backlog = backlog.added(row, has_turn, length, np)
                acting = after
                step, has_turn = self._move(row.decision.action)
        was_cut_short = not backlog.holds(length) and not self.match.is_idle
        rollout, backlog = backlog.taken(length, np)
        if isinstance(policy, PolicyEngine) and backlog.history is not None:
            backlog = backlog._replace(history=jax.device_get(policy.program(history_after)(policy.arrays, rollout)))
        self.match.count(int(rollout.valid.sum()))
        self._adopt(CollectorState(None, flagged(step, has_turn), acting, backlog), length)
        if was_cut_short:  # The budget is spent, and idle rows have padded the episodes under way.
            self._start_new_games(rows=0)
        return rollout

    def _start_new_games(self, rows: int) -> None:
        self._restart()
        self._move_to(flagged(*self.match.shown()), self._acting, rows)

    def _seated(self, step: TimeStep, is_general_sum: Any, xp: Any) -> TimeStep:
        if self._seat_numbers is None:
            return step
        return with_seats(step, self._seat_numbers[self.match.candidate_in_each_column()], is_general_sum, xp)

    def _move(self, action: Any) -> tuple[TimeStep, np.ndarray]:
        start = time.perf_counter()
        if self._moves_left:
            self._moves_left -= 1
            self.match.step(self.envs.spec.layout.to_env_dtype(action))
        else:
            self.was_cut |= self.match.break_off()
        self.env_seconds += time.perf_counter() - start
        return self.match.shown()

    def _adopt(self, state: CollectorState, rows: int) -> None:
        self._move_to(state.step, state.acting, rows)
        self._backlog = state.own
        remembers = jax.tree.leaves((state.acting.policy.history, state.acting.policy.carry))
        if remembers and np.ptp(state.own.filled) >= MAX_LEAD:
            self.envs.warn_once(
                f"One seat has had {MAX_LEAD} turns more than another. The slower one keeps its memory in play, but "
                "learning restarts it there, and so cannot teach it to remember. Train such seats in separate runs."
            )

    def _acting_by(self, rule: Rule) -> RuleActor:
        self._prepare(rule)
        return super()._acting_by(rule)

    def _prepare(self, policy: Player) -> Backlog:
        is_new = self._use_policy(policy)
        self.match.use_policy(policy)
        if self._restored is not None:
            self.match.restore(self._restored["match"])
        if is_new:
            self._seat_numbers = None if isinstance(policy, Rule) else seat_numbers(policy, self.match.candidates)
            queued = self._restored["backlog"] if self._restored else named_arrays(self._backlog)
            self._backlog = self._fitted(policy, queued)
        self._restored = None
        assert self._backlog is not None
        return self._backlog

    def _fitted(self, policy: Player, arrays: dict[str, np.ndarray]) -> Backlog:
        """Returns a backlog for this policy. Turns that a different structure queued are dropped, with their games."""
        spec, batch = self.envs.spec, (self.columns,)
        if isinstance(policy, Rule):
            decision, state = _decision_of_a_rule(None), NO_MEMORY
        else:
            decision, _ = policy.program(take_turns).eval_shape(policy.arrays, *unflagged(self._step), self._acting)
            state = policy.function.blank_state(self.columns)
        idle = dataclasses.replace(spec.blank_step(batch), observation=spaces.nearest_to_zero(spec.observation, batch))
        decision = trees.zeros_like(decision)._replace(action=spaces.nearest_to_zero(spec.action, batch))
        blank = Backlog.starting_at(QueuedTurn(self._seated(idle, False, np), state.carry, decision), state.history)
        try:
            return fill(blank, arrays) if arrays else blank
        except BellmaxError:
            self._start_new_games(rows=1)
            return blank

    def snapshot(self) -> Snapshot:
        game = self._restored or {"match": self.match.snapshot(), "backlog": named_arrays(self._backlog)}
        return super().snapshot() | {"game": game}

    def restore(self, snapshot: Snapshot) -> None:
        super().restore(snapshot)
        self._backlog = None
        self._restored = snapshot["game"] if snapshot["game"]["backlog"] else None


class PythonGames(PythonBatch, Games):
    """A batch of games written in Python."""

    def _set_spec(self, description: Description) -> None:
        specs = [dataclasses.replace(spec, fields=spec.fields[: -len(FLAGS)]) for spec in description.specs]
        self._set_seats(description.seats, specs)

    def collector(self, seed: int) -> GameCollector:
        return GameCollector(self, seed, self.source.opponent)

    def move(self, actions: Sequence[Any]) -> Move:
        steps = self._exchange(actions)
        flags = np.array([[step.fields.pop(flag.name) for flag in FLAGS] for step in steps])
        return Move(steps, has_turn=flags[:, 0], began=flags[0, 1], over=flags[0, 2])


def _decision_of_a_rule(action: Any) -> Decision:
    return Decision(action, None, None, None)  # type: ignore[arg-type]


def history_after(function: PolicyFunction, rollout: Rollout) -> Any:
    steps = function.model.spec.joins.in_steps(rollout.steps[:-1], jnp)
    return function.preprocessor.stacked(steps.observation, steps.first, rollout.history)[1]


def flagged(step: TimeStep, has_turn: Any) -> TimeStep:
    return with_fields(step, {"has_turn": has_turn})


def unflagged(step: TimeStep) -> tuple[TimeStep, Any]:
    return without_fields(step, ["has_turn"]), step.fields["has_turn"]
