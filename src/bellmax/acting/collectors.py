"""Collectors, which own the state of collection: the current step, the acting state, and the streams' position."""

import abc
import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from bellmax.acting.episodes import EpisodeTracker, arrivals_of
from bellmax.acting.journal import ActionJournal, Entries, entries_of
from bellmax.acting.rules import Player, RuleActor
from bellmax.acting.stepper import Stepper
from bellmax.acting.steps import ActingState, CollectorState, adapted_state, collect
from bellmax.agents.base import NO_BUDGET, Collection
from bellmax.compute.keys import keys_by_episode, seed_key
from bellmax.data import experience, spaces
from bellmax.data.experience import Rollout, Span, TimeStep
from bellmax.data.specs import EnvSpec
from bellmax.envs.base import Envs
from bellmax.envs.compiled.batch import CompiledEnvs
from bellmax.envs.python.batch import PythonBatch
from bellmax.envs.rules import Rule
from bellmax.errors import BellmaxError
from bellmax.policies.engine import PolicyEngine, Structure
from bellmax.policies.function import PolicyFunction, PolicyState
from bellmax.storage.checkpoints import Snapshot
from bellmax.storage.names import fill, named_arrays

MAX_EPISODE_STEPS = 100_000
"""When whole episodes are requested, a longer one is truncated as if by a time limit."""
EPISODE_CHUNK = 32
NO_MEMORY = PolicyState(None, {}, None)


class Collector(abc.ABC):
    """Collects rollouts, each continuing the last. `step` is the first step of the freshly seeded environments."""

    kind = "actor"

    def __init__(self, envs: Envs, seed: int, step: TimeStep) -> None:
        self.envs = envs
        self.columns = len(step.first)
        self._step = step
        self.env_seconds = 0.0
        """The time spent in environments so far, where that can be measured apart from acting."""
        self._claim = envs.claim()
        self._acting = ActingState(NO_MEMORY, seed_key(seed, "actor"))
        self._seed = seed
        self._rule_actor: RuleActor | None = None
        self._has_own_seeds = False
        self.was_cut = np.zeros(envs.num_envs, bool)
        self._structure: Structure | None = None
        self._stream = experience.new_streams(self.columns)
        self._position = 0
        self._budget = NO_BUDGET
        self._tracker = EpisodeTracker(self.columns, envs.spec.info, envs.spec.constraints)
        self.journal = ActionJournal(envs.spec.action, step, is_on=not envs.seats)

    def span(self, length: int = 0) -> Span:
        """Returns the place of the next `length` rows in the streams."""
        return Span(self._stream, np.full(len(self._stream), self._position), length)

    def episodes_in(self, arrivals: TimeStep, entries: Entries | None) -> dict[str, np.ndarray]:
        """Returns the episodes that end in these steps, which must follow the steps of the previous call."""
        self.envs.watch(arrivals)
        return self._tracker.add(arrivals) | self.journal.add(arrivals, entries)

    def episodes_of(self, rollout: Rollout) -> dict[str, np.ndarray]:
        return self.episodes_in(arrivals_of(rollout.steps), entries_of(rollout, np) if self.journal.is_on else None)

    def run(self, policy: Player, collection: Collection) -> Rollout:
        """Collects a rollout. It may be shorter than requested, since stepping stops once the budget is spent."""
        self._budget = collection.budget
        try:
            if collection.episodes is not None:
                return experience.join(list(self.play(policy, collection.episodes, MAX_EPISODE_STEPS)))
            assert collection.length is not None
            return self.collect(policy, collection.length)
        finally:
            self._budget = NO_BUDGET

    def collect(self, policy: Player, length: int) -> Rollout:
        span = self.span(length)
        rollout = self._rollout_by_rule(policy, length) if isinstance(policy, Rule) else self._rollout(policy, length)
        self._budget -= int(np.count_nonzero(rollout.valid))
        rollout.action = self.envs.spec.layout.to_env_dtype(rollout.action)
        rollout.stream = span.stream
        rollout.position = span.position
        return rollout

    @abc.abstractmethod
    def _rollout(self, policy: PolicyEngine, length: int) -> Rollout: ...

    def _rollout_by_rule(self, rule: Rule, length: int) -> Rollout:
        actor = self._acting_by(rule)
        steps, actions = [self._step], list[Any]()
        with self._recovering():
            while len(actions) < length and not (actions and self._has_finished(steps[-1])):
                due = self.envs.awaits_action() & ~steps[-1].last
                actions.append(actor.act(steps[-1], due, self.envs.spec))
                steps.append(self.envs.step(actions[-1]))
        self._move_to(steps[-1], self._acting, len(actions))
        return Rollout(experience.stack(steps), experience.map_arrays(lambda *rows: np.stack(rows), *actions))

    def _has_finished(self, step: TimeStep) -> bool:
        """Whether the last of the episodes from `begin` ends with this step. Other rollouts keep their length."""
        return self._has_own_seeds and bool(step.last.any() and (step.last | step.first).all())

    def play(self, policy: Player, episodes: int, limit: int) -> Iterator[Rollout]:
        """Yields whole episodes in pieces. They are played in rounds of at most one episode for each environment."""
        with self.restarting_afterwards():
            while episodes > 0 and self._budget > 0:
                self._restart(players=min(episodes, self.envs.num_envs))
                for piece in self.pieces(policy, limit):
                    episodes -= int(piece.steps.last[1:].sum())
                    yield piece

    def at_once(self, policy: Player) -> int:
        """Returns the number of episodes that the policy or rule may be given in the next `begin`."""
        if isinstance(policy, PolicyEngine):
            return self.envs.num_envs
        self._claim = self.envs.claim()
        # In one process a rule gains nothing from a batch, and alone it is safe even from state that nothing can see.
        is_in_process = policy.function and isinstance(self.envs, PythonBatch) and not self.envs.workers
        return self.envs.num_envs if self._acting_by(policy).plays_side_by_side and not is_in_process else 1

    def begin(self, policy: Player, episodes: Mapping[int, int]) -> list[int]:
        """Starts episodes that depend only on their numbers and seeds. Returns the seeds that the simulators get."""
        seeds, self._has_own_seeds, self._claim = list(episodes.values()), True, self.envs.claim()
        if isinstance(policy, Rule):
            self._acting_by(policy).begin(seeds)
        elif policy.function.exploration is not None:
            keys = [keys_by_episode(seeds, f"actor {place}", self.envs.num_envs) for place in range(self._places)]
            self._acting = self._acting._replace(key=np.concatenate(keys))
        return self._begin(episodes)

    def _begin(self, episodes: Mapping[int, int]) -> list[int]:
        return self.envs.begin(list(episodes.values()))

    @property
    def _places(self) -> int:
        return self.columns // self.envs.num_envs

    def pieces(self, policy: Player, limit: int) -> Iterator[Rollout]:
        """Yields the episodes that were just started, in pieces. Afterwards `was_cut` says which reached the limit."""
        rows_left, playing = limit + 1, True
        self.was_cut = np.zeros(self.envs.num_envs, bool)
        while playing and self._budget > 0:
            piece = self.collect(policy, min(EPISODE_CHUNK, rows_left))
            steps = piece.steps
            rows_left -= len(piece.valid)
            if rows_left == 0:
                self.was_cut = ~steps.first[-1] & ~steps.last[-1]
                steps.truncated[-1] |= self.was_cut
            playing = not (steps.first[-1] | steps.last[-1]).all()
            yield piece

    @contextlib.contextmanager
    def restarting_afterwards(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._try_restart()

    @contextlib.contextmanager
    def _recovering(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            # The rows so far are lost. Replay must see a gap, and no transition may lead across it.
            self._move_to(self._step, self._acting, rows=1)
            self._try_restart()
            raise

    def _try_restart(self) -> None:
        with contextlib.suppress(BellmaxError):  # A failed restart must not hide the original error.
            self._restart()

    def _restart(self, players: int | None = None) -> None:
        self.envs.restart(players=players)

    def _move_to(self, step: TimeStep, acting: ActingState, rows: int) -> None:
        self._step = step
        self._acting = acting
        self._position += rows

    def _use_policy(self, policy: Player) -> bool:
        """Adapts the acting state to a policy, keeping the parts that fit. Returns whether its structure is new."""
        if not self.envs.is_claimed_by(self._claim):
            raise BellmaxError(
                "Another actor, or evaluate, has reset this actor's environments. Give each its own: "
                "pass evaluate the environment itself, its id or its factory."
            )
        if isinstance(policy, Rule):
            if is_new := self._rule_actor is None or self._rule_actor.rule is not policy:
                self._rule_actor = self._actor_for(policy)
                self._acting, self._structure = self._acting._replace(policy=NO_MEMORY), None
            return is_new
        self._rule_actor = None
        if policy.structure is self._structure:
            return False
        policy.function.model.spec.require_playable(self.envs.spec, "the policy", "The environment")
        state = adapted_state(self._acting.policy, policy.function.blank_state(self.columns))
        self._acting = self._acting._replace(policy=state)
        self._structure = policy.structure
        return True

    def _acting_by(self, rule: Rule) -> RuleActor:
        self._use_policy(rule)
        assert self._rule_actor is not None
        return self._rule_actor

    def _actor_for(self, rule: Rule) -> RuleActor:
        return RuleActor(rule, self.envs, self._seed)

    def snapshot(self) -> Snapshot:
        history, carry, noise = self._acting.policy
        carry = {name: _leaves(part) for name, part in carry.items()}
        return {
            "spec": self.envs.spec.to_json(),
            "envs": self.envs.snapshot(),
            "step": named_arrays(self._step),
            "policy": {"history": _leaves(history), "carry": carry, "noise": _leaves(noise)},
            "key": np.asarray(self._acting.key),
            "stream": self._stream,
            "position": self._position,
            "totals": self._tracker.totals,
            "journal": self.journal.snapshot(),
        }

    def restore(self, snapshot: Snapshot) -> None:
        EnvSpec.from_json(snapshot["spec"]).require_same(self.envs.spec, "the saved one", "The environment")
        if len(snapshot["stream"]) != self.columns:
            saved = len(snapshot["stream"]) * self.envs.num_envs // self.columns
            raise BellmaxError(f"num_envs was {saved} and is now {self.envs.num_envs}.")
        self._step = fill(self._step, named_arrays({"fields": self._step.fields}) | snapshot["step"])
        self.envs.restore(snapshot["envs"])
        self._claim = self.envs.claim()
        policy = snapshot["policy"]
        self._acting = ActingState(PolicyState(policy["history"], policy["carry"], policy["noise"]), snapshot["key"])
        self._structure = self._rule_actor = None
        self._stream = snapshot["stream"]
        self._position = snapshot["position"]
        self._tracker.totals = snapshot["totals"]
        self.journal.restore(snapshot["journal"])


class PureCollector(Collector):
    """A collector whose work can be part of a larger compiled program."""

    @abc.abstractmethod
    def state_for(self, policy: PolicyEngine) -> CollectorState:
        """Returns the state from which `collect_purely` starts."""

    @abc.abstractmethod
    def collect_purely(
        self, function: PolicyFunction, length: int, start: CollectorState
    ) -> tuple[CollectorState, Rollout, Any]:
        """Returns the new state, the rollout, and the environments' first fault in it."""

    @abc.abstractmethod
    def advance(self, state: CollectorState, fault: Any, rows: int) -> None:
        """Adopts the state that `collect_purely` reached after `rows` rows, and raises any fault."""


class PythonCollector(Collector):
    _stepper: Stepper

    @contextlib.contextmanager
    def stepping(self, policy: PolicyEngine) -> Iterator[Stepper]:
        """Yields a stepper that takes single steps with the weights of any policy of this structure."""
        if self._use_policy(policy):
            self._stepper = Stepper(self.envs, policy, self._step, self._acting)
        self._stepper.begin(self._step, self._acting)
        with self._recovering():
            yield self._stepper
        self._move_to(*self._stepper.end(), rows=len(self._stepper.steps) - 1)
        self.env_seconds += self._stepper.env_seconds

    def _rollout(self, policy: PolicyEngine, length: int) -> Rollout:
        policy = policy.for_python_environments()
        with self.stepping(policy) as stepper:
            left = self._budget
            for _ in range(length):
                stepper.step(policy.arrays)
                left -= self.columns - int(np.count_nonzero(stepper.steps[-1].first))
                if left <= 0 or self._has_finished(stepper.steps[-1]):
                    break
        return stepper.rollout()


class CompiledCollector(PureCollector):
    envs: CompiledEnvs

    def state_for(self, policy: PolicyEngine) -> CollectorState:
        self._use_policy(policy)
        return CollectorState(self.envs.state, self._step, self._acting)

    def collect_purely(
        self, function: PolicyFunction, length: int, start: CollectorState
    ) -> tuple[CollectorState, Rollout, Any]:
        return collect(function, self.envs, length, start)

    def advance(self, state: CollectorState, fault: Any, rows: int) -> None:
        self.envs.advance(state.envs, fault, rows)
        self._move_to(state.step, state.acting, rows)

    def _rollout(self, policy: PolicyEngine, length: int) -> Rollout:
        program = policy.program(collect, self.envs, length, has_users_code=True)
        state, rollout, fault = program(policy.arrays, self.state_for(policy)._replace(budget=np.int32(self._budget)))
        self.advance(state, fault, length)
        on_host: Rollout = jax.tree.map(np.array, rollout)
        return on_host


def _leaves(tree: Any) -> list[np.ndarray]:
    """Returns the leaves of a tree. The next policy supplies their structure."""
    return [np.asarray(leaf) for leaf in jax.tree.leaves(tree)]


class CollectorProvider(abc.ABC):
    """A feature's batch of environments that brings its own collector, because it is stepped in its own way."""

    @abc.abstractmethod
    def collector(self, seed: int) -> Collector: ...


def collector_for(envs: Envs, seed: int, resets: bool = True) -> Collector:
    """Returns a collector that starts from a seeded reset. Without `resets`, `begin` must come first."""
    if isinstance(envs, CollectorProvider):
        envs.check_repeatability()
        return envs.collector(seed)
    kind = CompiledCollector if isinstance(envs, CompiledEnvs) else PythonCollector
    if resets:
        envs.check_repeatability()
        return kind(envs, seed, envs.reset(seed))
    batch = (envs.num_envs,)
    placeholder = spaces.nearest_to_zero(envs.spec.observation, batch)
    return kind(envs, seed, dataclasses.replace(envs.spec.blank_step(batch), observation=placeholder))
