"""Collectors, which own the state of collection: the current step, the acting state, and the streams' position."""

import abc
import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from bellmax.acting.episodes import EpisodeTracker
from bellmax.acting.stepper import Stepper
from bellmax.acting.steps import ActingState, CollectorState, collect
from bellmax.agents.base import NO_BUDGET, Collection
from bellmax.compute.keys import seed_key
from bellmax.data import experience
from bellmax.data.experience import Rollout, Span, TimeStep
from bellmax.data.specs import EnvSpec
from bellmax.envs.base import Envs
from bellmax.envs.compiled.batch import CompiledEnvs
from bellmax.errors import BellmaxError
from bellmax.policies.engine import PolicyEngine, Structure
from bellmax.policies.function import PolicyFunction, PolicyState
from bellmax.storage.checkpoints import Snapshot
from bellmax.storage.names import fill, named_arrays

MAX_EPISODE_STEPS = 100_000
"""When whole episodes are requested, a longer one is truncated as if by a time limit."""
EPISODE_CHUNK = 32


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
        self._acting = ActingState(PolicyState(None, {}, None), seed_key(seed, "actor"))
        self._structure: Structure | None = None
        self._stream = experience.new_streams(self.columns)
        self._position = 0
        self._budget = NO_BUDGET
        self._tracker = EpisodeTracker(self.columns, envs.spec.info)

    def span(self, length: int = 0) -> Span:
        """Returns the place of the next `length` rows in the streams."""
        return Span(self._stream, np.full(len(self._stream), self._position), length)

    def episodes_in(self, arrivals: TimeStep) -> dict[str, np.ndarray]:
        """Returns the episodes that end in these steps, which must follow the steps of the previous call."""
        self.envs.watch(arrivals)
        return self._tracker.add(arrivals)

    def run(self, policy: PolicyEngine, collection: Collection) -> Rollout:
        """Collects a rollout. It may be shorter than requested, since stepping stops once the budget is spent."""
        self._budget = collection.budget
        try:
            if collection.episodes is not None:
                return experience.join(list(self.play(policy, collection.episodes, MAX_EPISODE_STEPS)))
            assert collection.length is not None
            return self.collect(policy, collection.length)
        finally:
            self._budget = NO_BUDGET

    def collect(self, policy: PolicyEngine, length: int) -> Rollout:
        span = self.span(length)
        rollout = self._rollout(policy, length)
        self._budget -= int(np.count_nonzero(rollout.valid))
        rollout.action = self.envs.spec.layout.to_env_dtype(rollout.action)
        rollout.stream = span.stream
        rollout.position = span.position
        return rollout

    @abc.abstractmethod
    def _rollout(self, policy: PolicyEngine, length: int) -> Rollout: ...

    def play(self, policy: PolicyEngine, episodes: int, limit: int) -> Iterator[Rollout]:
        """Yields whole episodes in pieces. They are played in rounds of at most one episode for each environment."""
        try:
            while episodes > 0 and self._budget > 0:
                self._restart(players=min(episodes, self.envs.num_envs))
                rows_left = limit + 1
                playing = True
                while playing and self._budget > 0:
                    piece = self.collect(policy, min(EPISODE_CHUNK, rows_left))
                    steps = piece.steps
                    rows_left -= len(piece.valid)
                    if rows_left == 0:
                        steps.truncated[-1] |= ~steps.first[-1] & ~steps.terminated[-1]
                    episodes -= int(steps.last[1:].sum())
                    playing = not (steps.first[-1] | steps.last[-1]).all()
                    yield piece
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

    def _use_policy(self, policy: PolicyEngine) -> bool:
        """Adapts the acting state to a policy, keeping the parts that fit. Returns whether its structure is new."""
        if not self.envs.is_claimed_by(self._claim):
            raise BellmaxError(
                "Another actor, or evaluate, has reset this actor's environments. Give each its own: "
                "pass evaluate the environment itself, its id or its factory."
            )
        if policy.structure is self._structure:
            return False
        policy.function.model.spec.require_playable(self.envs.spec, "the policy", "The environment")
        old = self._acting.policy
        blank = policy.function.blank_state(self.columns)
        carry = {name: _kept_if_fits(old.carry.get(name), zeros) for name, zeros in blank.carry.items()}
        state = PolicyState(_kept_if_fits(old.history, blank.history), carry, _kept_if_fits(old.noise, blank.noise))
        self._acting = self._acting._replace(policy=state)
        self._structure = policy.structure
        return True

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
        self._structure = None
        self._stream = snapshot["stream"]
        self._position = snapshot["position"]
        self._tracker.totals = snapshot["totals"]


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
                if left <= 0:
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


def _kept_if_fits(old: Any, blank: Any) -> Any:
    old_leaves = jax.tree.leaves(old)
    leaves, structure = jax.tree.flatten(blank)
    fits = list(map(np.shape, old_leaves)) == list(map(np.shape, leaves))
    return jax.tree.unflatten(structure, old_leaves) if fits else blank


class CollectorProvider(abc.ABC):
    """A feature's batch of environments that brings its own collector, because it is stepped in its own way."""

    @abc.abstractmethod
    def collector(self, seed: int) -> Collector: ...


def collector_for(envs: Envs, seed: int) -> Collector:
    envs.check_repeatability()
    if isinstance(envs, CollectorProvider):
        return envs.collector(seed)
    return (CompiledCollector if isinstance(envs, CompiledEnvs) else PythonCollector)(envs, seed, envs.reset(seed))
