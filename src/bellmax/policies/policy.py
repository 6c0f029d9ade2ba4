"""The public `Policy`, which takes raw observations and returns members of the action space."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bellmax import features
from bellmax.compute import trees
from bellmax.compute.keys import as_key, seed_key
from bellmax.data import readers, spaces
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.networks.config import Network
from bellmax.policies import questions, storage
from bellmax.policies.engine import PolicyEngine
from bellmax.policies.function import PolicyFunction, PolicyState
from bellmax.settings import Natural, checked
from bellmax.storage.files import PathLike


def _act(function: PolicyFunction, observation: Any, legal: Any, first: Any, state: PolicyState, key: Any) -> Any:
    decision, state = function(observation, legal, first, state, None if key is None else as_key(key))
    return decision.action, state


class Policy:
    """A snapshot of weights and normalizers. It comes from `train`, a `Learner` or `load_policy`."""

    def __init__(self, engine: PolicyEngine) -> None:
        self._engine = engine

    @property
    def spec(self) -> EnvSpec:
        """The spaces of the environment that it was made for."""
        return self._engine.function.model.spec.env

    def act(self, observation: Any, state: Any = None, *, mask: Any = None, seed: int | None = None) -> tuple[Any, Any]:
        """Returns `action, state` for one raw observation.

        Args:
            observation: The observation as the environment gave it. For a policy from a `Log`, it is a row as a dict.
            state: None on an episode's first step, and after that the state that the last call returned.
            mask: The action mask, unless the observation holds it.
            seed: Fixes the random draw of a sampled or exploring policy, which otherwise differs on each call.
        """
        spec, seen = self._read(observation, mask, ())
        action, state = self._decide(spec, trees.rows(seen, None), np.array([state is None]), state, seed)
        members = [leaf.member(value[0, ...]) for leaf, value in spaces.pairs(spec.action, action)]
        return spec.task.action_from(spec.action.unflatten(members), is_batch=False), state

    def act_batch(
        self, observations: Any, state: Any = None, *, first: Any = None, mask: Any = None, seed: int | None = None
    ) -> tuple[Any, Any]:
        """Like `act`, with a leading batch axis on every array. `first` marks the rows that start a new episode.

        A `Sequence` or `Graph` comes in its padded form, as in a rollout.
        """
        task = self.spec.task
        observations = self._engine.read(observations, True)
        arrays = self.spec.observation.flatten(observations) or jax.tree.leaves(observations)  # It may be only a mask.
        count = len(np.atleast_1d(arrays[0]))
        first = np.zeros(count, bool) if first is None else np.asarray(first, bool)
        if first.shape != (count,):
            raise BellmaxError(f"first must have shape ({count},), like the batch, but has {first.shape}.")
        actions, state = self._decide(*self._read(observations, mask, (count,)), first | (state is None), state, seed)
        return task.action_from(actions, is_batch=True), state

    def sampled(self) -> "Policy":
        """Returns a policy that samples each action from the learned distribution, instead of taking the likeliest."""
        return policy_of(PolicyEngine.of(self._engine.function.sampled()))

    def seat(self, name: str) -> "Policy":
        """Returns the policy that plays this seat of the game that it was trained in.

        Where seats see the same observation and have learned to act differently, only such a policy can act, answer
        questions or be exported. Any other policy from a game does all that with or without a seat.
        """
        return Policy(PolicyEngine.of(self.spec.task.seated(self._engine.function, str(name))))

    def probabilities(self, observation: Any, state: Any = None, *, mask: Any = None) -> Any:
        """Returns the sampled policy's probability of each option, or 0 if it is illegal. Arguments are as for `act`.

        The result is nested like the action. Each array gains a last axis of options, and continuous actions are None.
        For a policy from a `Log` it is a dict by label. An exploring policy includes its exploration.
        """
        return self._ask(questions.probabilities, observation, state, mask)

    def values(self, observation: Any, state: Any = None, *, mask: Any = None) -> Any:
        """Returns each option's discounted return in the environment's units, and -inf for an illegal one.

        The result is nested as for `probabilities`. With several choices, the others are taken to be the best.
        """
        values = self._ask(questions.values, observation, state, mask)
        unit = questions.unit_of_values(self._engine.function)
        return jax.tree.map(lambda array: array * unit, values)

    def state_value(self, observation: Any, state: Any = None, *, mask: Any = None) -> float:
        """Returns the discounted return that the policy expects from here on, in the environment's units.

        It is the critic's estimate, or for an agent such as DQN the highest of `values`. Arguments are as for `act`.
        """
        _, seen = self._read(observation, mask, ())
        value = self._run(questions.state_value, trees.rows(seen, None), np.array([state is None]), state)
        return float(np.asarray(value)[0]) * questions.unit_of_values(self._engine.function)

    def out_of_range(self, observation: Any) -> list[str]:
        """Names the inputs of one raw observation that lie far outside the range that they had in training.

        Where it names any, the policy's action is a guess, and a service should fall back on something safe.
        """
        _, accepted = self._accepted(observation, ())
        return list(self._engine.ranges.far_inputs(trees.rows(accepted, None), np.ones(1, bool)))

    def save(self, path: PathLike) -> None:
        """Writes a policy file, whole or not at all."""
        storage.save(self._engine.function, path)

    def export(self, path: PathLike) -> None:
        """Writes a program that runs without Bellmax: `*.stablehlo`, `*.onnx` or `*.tflite`. Greedy unless sampled."""
        self._engine.require_ready()
        features.load(features.EXPORT)(self._engine.function, path)

    def __repr__(self) -> str:
        function = self._engine.function
        kind = "sampled" if function.is_sampled else "greedy" if function.exploration is None else "exploring"
        kind += "" if function.seat is None else f", in seat {function.seat!r}"
        return f"Policy({kind}, with {sum(leaf.size for leaf in jax.tree.leaves(function.model)):,} weights)"

    def _accepted(self, observation: Any, batch: tuple[int, ...]) -> tuple[EnvSpec, Any]:
        """Returns the spec with the sizes of this observation's sets, and the observation as the policy takes it."""
        if not batch:
            observation = self._engine.read(observation, False)
        observation = self.spec.padded(observation, is_limited=False)
        spec = self.spec.fitted_to(observation, len(batch))
        accepted = spaces.to_storage(spec.observation, observation, batch)
        readers.require_links(spec, accepted, len(batch))
        return spec, accepted

    def _read(self, observation: Any, mask: Any, batch: tuple[int, ...]) -> tuple[EnvSpec, tuple[Any, Any]]:
        """Like `_accepted`, but pairs the observation with its action mask."""
        spec, accepted = self._accepted(observation, batch)
        if mask is None and spec.mask_key:
            mask = spec.mask_in(observation)
        if mask is None and spec.masked:
            raise BellmaxError("This policy was trained with action masks. Pass mask=, or it could act illegally.")
        is_free = mask is None and not spec.mask_bytes
        return spec, (accepted, None if is_free else readers.read_legal(spec, accepted, mask, batch=batch))

    def _ask(self, question: Callable[..., Any], observation: Any, state: Any, mask: Any) -> Any:
        spec, seen = self._read(observation, mask, ())
        table = np.array(self._run(question, trees.rows(seen, None), np.array([state is None]), state))[0]
        return spec.task.answer_from(spec.layout.nested(table, spec.loose_counts(spec.present(seen[0], 0))))

    def _decide(
        self, spec: EnvSpec, seen: tuple[Any, Any], first: np.ndarray, state: Any, seed: int | None
    ) -> tuple[Any, Any]:
        exploring = self._engine.function.exploration is not None
        key = seed_key(checked(seed, Natural | None, "seed"), "act") if exploring else None
        action, state = self._run(_act, seen, first, state, key)
        return spec.layout.to_env_dtype(jax.tree.map(np.array, action)), state

    def _run(self, work: Callable[..., Any], seen: tuple[Any, Any], first: np.ndarray, state: Any, *more: Any) -> Any:
        """Calls the compiled `work` on a batch of observations and masks from `_read`."""
        engine, count = self._engine, len(first)
        engine.require_ready()
        if state is None:
            state = engine.function.blank_state(count)
        elif not isinstance(state, PolicyState) or any(len(leaf) != count for leaf in jax.tree.leaves(state)):
            raise BellmaxError(f"state must be None, or what the last call returned for {count} observations.")
        observations = engine.function.model.spec.joins(seen[0], np, np.ones(count, bool))
        engine.warn_if_out_of_range(observations, count)
        return engine.program(work)(engine.arrays, observations, seen[1], first, state, *more)


def policy_of(engine: PolicyEngine) -> Policy:
    policy: Policy = (engine.function.model.spec.task.policy_class or Policy)(engine)
    return policy


def engine_of(policy: Policy) -> PolicyEngine:
    if not isinstance(policy, Policy):
        raise BellmaxError(f"Expected a Policy, such as run.policy or learner.collect_policy, not {policy!r:.80}.")
    return policy._engine  # noqa: SLF001 (the facade hands over its engine)


def load_policy(
    path: PathLike, *, network: Network | None = None, model: type | None = None, rule: Any = None
) -> Policy:
    """Reads a policy file. Nothing in it is imported or run.

    Args:
        path: A file that `Policy.save` wrote, or a run folder, which stands for the policy that the run delivers.
        network: The `Network` that it was trained with, if that had your own modules. Other settings may be left out.
        model: The class of its model, if that is a subclass that you wrote.
        rule: The rule that it corrects, if it was trained with `max_correction`.
    """
    network, model = checked(network, Network | None, "network"), checked(model, type | None, "model")
    function = storage.load(path, network, lambda spec: model)
    return policy_of(PolicyEngine.of(function.model.spec.task.with_rule(function, rule)))
