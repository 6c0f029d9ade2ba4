"""Runs a policy in environments and hands out rollouts."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from bellmax.acting.episodes import EpisodeTracker
from bellmax.acting.stepper import Stepper
from bellmax.acting.steps import ActingState, CollectorState, collect
from bellmax.compute.keys import seed_key
from bellmax.data import experience
from bellmax.data.experience import Rollout, Span
from bellmax.data.specs import EnvSpec
from bellmax.envs.base import Envs
from bellmax.envs.compiled.batch import CompiledEnvs
from bellmax.errors import BellmaxError
from bellmax.policies.function import PolicyState
from bellmax.policies.policy import Policy
from bellmax.settings import Count, Natural, checked
from bellmax.storage.names import fill, named_arrays

MAX_EPISODE_STEPS = 100_000
"""Where whole episodes are asked for, a longer one is cut as if by a time limit."""
EPISODE_CHUNK = 32


class Actor:
    """Collects from a batch of environments. Each run goes on where the last one stopped.

    Args:
        envs: From `make_envs`. The actor seeds and resets them.
        seed: Fixes the environments and the exploration.
        observers: Functions to call with each `Rollout`.
    """

    def __init__(self, envs: Envs, *, seed: int = 0, observers: Iterable[Callable[[Rollout], object]] = ()) -> None:
        if not isinstance(envs, Envs):
            raise BellmaxError(f"An Actor takes the result of bellmax.make_envs(...), not {envs!r:.80}.")
        seed = checked(seed, Natural, "seed")
        self._envs, self._observers = envs, list(observers)
        self._step = envs.reset(seed)
        self._token = envs._actor = object()
        self._mind = ActingState(PolicyState(None, {}, None), seed_key(seed, "actor"))
        self._structure: Any = None
        self._stream, self._position = experience.new_streams(envs.num_envs), 0
        self._env_seconds, self._tracker = 0.0, EpisodeTracker(envs.num_envs)

    def run(self, policy: Policy, *, length: int | None = None, episodes: int | None = None) -> Rollout:
        """Collects `length` steps in each environment, or that many whole `episodes` over all of them.

        Whole episodes start anew and are shared out beforehand, so short ones are not favoured. An
        environment that has done its part waits, and its rows are not `valid`.
        """
        if (length is None) == (episodes is None):
            raise BellmaxError("Actor.run takes either length= or episodes=.")
        if length is not None:
            rollout = self._collect(policy, checked(length, Count, "length"))
        else:
            rollout = experience.join(list(self._play(policy, checked(episodes, Count, "episodes"), MAX_EPISODE_STEPS)))
        for observer in self._observers:
            observer(rollout)
        return rollout

    def _play(self, policy: Policy, episodes: int, limit: int) -> Iterator[Rollout]:
        """Whole episodes in pieces. They are played in rounds of at most one for each environment."""
        try:
            while episodes > 0:
                self._envs.restart(players=min(episodes, self._envs.num_envs))
                rows_left, playing = limit + 1, True
                while playing:
                    piece = self._collect(policy, min(EPISODE_CHUNK, rows_left))
                    rows_left, steps = rows_left - len(piece.valid), piece.steps
                    if rows_left == 0:
                        steps.truncated[-1] |= ~steps.first[-1] & ~steps.terminated[-1]
                    episodes -= int(steps.last[1:].sum())
                    playing = not (steps.first[-1] | steps.last[-1]).all()
                    yield piece
        finally:
            self._start_anew()

    def _start_anew(self) -> None:
        with contextlib.suppress(BellmaxError):  # Failed environments must not hide the error that says why.
            self._envs.restart()

    def _collect(self, policy: Policy, length: int) -> Rollout:
        if isinstance(self._envs, CompiledEnvs):
            self._meet(policy)
            place, rollout, fault = policy._program(collect, self._envs, length)(policy._arrays, self._place)
            self._envs.account(fault, length)
            self._place, rollout = place, jax.tree.map(np.array, rollout)
            rollout.action = self._envs.spec.layout.to_env_dtype(rollout.action)
        else:
            with self._stepping(policy) as stepper:
                for _ in range(length):
                    stepper.step(policy._arrays)
            rollout = stepper.rollout()
        rollout.stream, rollout.position, _ = self._span(length)
        self._position += length
        return rollout

    def _span(self, length: int) -> Span:
        return Span(self._stream, np.full(len(self._stream), self._position), length)

    @contextlib.contextmanager
    def _stepping(self, policy: Policy) -> Iterator[Stepper]:
        self._meet(policy)
        self._stepper.begin(self._step, self._mind)
        try:
            yield self._stepper
        except BaseException:
            # The rows so far are lost. Replay must see a gap, and no transition may lead across it.
            self._position += 1
            self._start_anew()
            raise
        self._step, self._mind = self._stepper.end()
        self._env_seconds += self._stepper.env_seconds

    def _meet(self, policy: Policy) -> None:
        """Fits the acting state to a policy, keeping the parts that it shares with the one before."""
        if not isinstance(policy, Policy):
            raise BellmaxError(f"Expected a Policy, such as learner.collect_policy, not {policy!r:.80}.")
        if self._envs._actor is not self._token:
            raise BellmaxError(
                "Another actor, or evaluate, has reset this actor's environments. Give each its own: "
                "pass evaluate the environment's id or factory."
            )
        if policy._rebuild is self._structure:
            return
        policy.spec.require_same(self._envs.spec, "the policy", "The environment")

        def kept(old: Any, blank: Any) -> Any:
            old, (leaves, structure) = jax.tree.leaves(old), jax.tree.flatten(blank)
            fits = list(map(np.shape, old)) == list(map(np.shape, leaves))
            return jax.tree.unflatten(structure, old) if fits else blank

        old, blank = self._mind.policy, policy._blank_state(self._envs.num_envs)
        carry = {name: kept(old.carry.get(name), zeros) for name, zeros in blank.carry.items()}
        state = PolicyState(kept(old.history, blank.history), carry, kept(old.noise, blank.noise))
        self._mind, self._structure = ActingState(state, self._mind.key), policy._rebuild
        if not isinstance(self._envs, CompiledEnvs):
            self._stepper = Stepper(self._envs, policy, self._step, self._mind)

    @property
    def _place(self) -> CollectorState:
        assert isinstance(self._envs, CompiledEnvs)
        return CollectorState(self._envs.state, self._step, self._mind)

    @_place.setter
    def _place(self, place: CollectorState) -> None:
        assert isinstance(self._envs, CompiledEnvs)
        self._envs.state, self._step, self._mind = place

    def _snapshot(self) -> dict[str, Any]:
        def arrays(tree: Any) -> list[np.ndarray]:
            return [np.asarray(leaf) for leaf in jax.tree.leaves(tree)]

        history, carry, noise = self._mind.policy
        return {
            "spec": self._envs.spec.to_json(),
            "envs": self._envs.snapshot(),
            "step": named_arrays(self._step),
            # Bare leaves: their structure comes from the next policy.
            "policy": [arrays(history), {name: arrays(part) for name, part in carry.items()}, arrays(noise)],
            "key": np.asarray(self._mind.key),
            "stream": self._stream,
            "position": self._position,
            "totals": self._tracker.totals,
        }

    def _restore(self, snapshot: dict[str, Any]) -> None:
        EnvSpec.from_json(snapshot["spec"]).require_same(self._envs.spec, "the saved one", "The environment")
        if len(snapshot["stream"]) != self._envs.num_envs:
            raise BellmaxError(f"num_envs was {len(snapshot['stream'])} and is now {self._envs.num_envs}.")
        self._step = fill(self._step, snapshot["step"])
        self._envs.restore(snapshot["envs"])
        self._envs._actor = self._token
        self._mind, self._structure = ActingState(PolicyState(*snapshot["policy"]), snapshot["key"]), None
        self._stream, self._position = snapshot["stream"], snapshot["position"]
        self._tracker.totals = snapshot["totals"]
