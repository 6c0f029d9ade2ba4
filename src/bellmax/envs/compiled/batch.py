"""A batch of environments written in JAX. `transition` is pure, so it can sit inside a compiled loop."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from bellmax.compute import trees
from bellmax.compute.keys import KeyData, as_key, branch, keys_by_episode, next_key, seed_key, split
from bellmax.compute.programs import Reusing
from bellmax.data import checks, masks, readers, spaces
from bellmax.data.experience import TimeStep
from bellmax.data.fields import INFO, filled_fields
from bellmax.data.naming import stored_as
from bellmax.data.specs import EnvSpec
from bellmax.envs import attributes
from bellmax.envs.base import Envs, require_fixed_sets
from bellmax.envs.compiled_env import CompiledEnv
from bellmax.envs.failures import FAILURES, what_it_did
from bellmax.envs.source import Env
from bellmax.errors import BellmaxError, EnvError, WarnOnce, suggest
from bellmax.storage.names import fill, named_arrays

STEP = "state, observation, reward, terminated, truncated, info"
TRIAL_STEPS = 100


@stored_as("members", "needs_reset", "episodes_left", "key")
class BatchState(NamedTuple):
    members: Any
    needs_reset: Bool[Array | np.ndarray, " B"]
    episodes_left: Int[Array | np.ndarray, " B"]
    """The number of episodes that each environment may still start, or a negative number if there is no limit."""
    key: KeyData
    """One key for the batch, or after `begin` one for each environment."""


class CompiledEnvs(Envs):
    def __init__(self, source: Env, warn_once: WarnOnce, env: CompiledEnv, num_envs: int) -> None:
        super().__init__(source, num_envs, warn_once)
        self.env = env
        self.spec = EnvSpec.of(env.observation_space, env.action_space, declared=source.declarations)
        require_fixed_sets(self.spec, "A compiled environment")
        self.mask_source = readers.mask_source(self.spec, source.mask_key, has_method=False)
        self.steps = 0
        self._generator: str | None = None
        try:
            try:
                self._trace()
            except NotImplementedError:  # Parts of jax.random, such as poisson, take only JAX's own, slower keys.
                self._generator = "threefry2x32"
                self._trace()
        except BellmaxError as error:
            raise EnvError(f"In the compiled environment, {error}") from None
        except FAILURES as error:
            raise EnvError(f"Tracing the compiled environment {what_it_did(error):.300}.") from error
        if self.spec.masked:
            self._check_masks()
        self._transition = Reusing(self.transition)
        self._find_fault = Reusing(self.find_fault)

    def _trace(self) -> None:
        key = seed_key(0, "environments")
        keys = jax.eval_shape(lambda: branch(as_key(key), np.arange(self.num_envs)))
        members, _ = jax.eval_shape(jax.vmap(self.first_step), keys)
        self.state = BatchState(trees.zeros_like(members), np.ones(self.num_envs, bool), self._limits(None), key)
        jax.eval_shape(self.transition, self.state, spaces.zeros(self.spec.action, (self.num_envs,)))

    def _users_key(self, key: Array) -> Array:
        return jax.random.wrap_key_data(jax.random.key_data(key), impl=self._generator) if self._generator else key

    def _check_masks(self) -> None:
        """Checks the mask's shape, and its padding in a short trial, because compiled code cannot warn later."""
        spec, rng = self.spec, np.random.default_rng(0)
        key = as_key(self.state.key)
        shapes = spec.mask_in(jax.eval_shape(self._reset_member, key)[1])
        spec.legal(spaces.zeros(spec.observation, ()), trees.zeros_like(shapes), (), warn_once=self.warn_once)
        if spec.choices or sum(leaf.size for leaf in jax.tree.leaves(shapes)) == spec.layout.choices:
            return
        reset, step = jax.jit(self._reset_member), jax.jit(self._step_member)
        ended = True
        for index in range(TRIAL_STEPS):
            if ended:
                state, observation = reset(branch(key, 2 * index))
            mask = jax.tree.map(lambda leaf: np.asarray(leaf, bool), spec.mask_in(observation))
            legal = masks.read(spec.action, mask, warn_once=self.warn_once)
            action = spaces.to_storage(spec.action, trees.rows(spec.layout.random(rng, 1, legal), 0))
            state, observation, _, *flags, _ = step(state, action, branch(key, 2 * index + 1))
            ended = any(flags)

    def _limits(self, players: int | None) -> np.ndarray:
        limits = np.full(self.num_envs, -1) if players is None else np.arange(self.num_envs) < players
        return limits.astype(np.int32)

    def _reset_member(self, key: Array) -> Any:
        return readers.unpack(self.env.reset(self._users_key(key)), "reset", "state, observation")

    def _step_member(self, state: Any, action: Any, key: Array) -> tuple[Any, ...]:
        result: Any = self.env.step(state, action, self._users_key(key))
        if isinstance(result, tuple | list) and len(result) == 5:  # Info is optional.
            result = (*result, {})
        after, observation, reward, terminated, truncated, info = readers.unpack(result, "step", STEP)
        before, now = (jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", s) for s in (state, after))
        if before != now:
            raise BellmaxError(f"reset gives the state {before}, but step gives {now}.")
        reward, parts = readers.weigh_reward(self.spec, reward, jnp) if self.spec.reward_weights else (reward, {})
        reward = readers.one_number(reward, "the reward", xp=jnp)
        terminated = readers.one_number(terminated, "terminated", "True or False", jnp)
        truncated = readers.one_number(truncated, "truncated", "True or False", jnp)
        info = {**readers.read_info(info, self.spec.info, self.warn_once), **parts}
        if missing := [name for name in self.spec.info if name not in info]:
            advice = suggest(missing[0], info)
            raise BellmaxError(f"step must return info as a sixth value, with {missing[0]!r}. {advice}")
        return after, observation, reward, terminated, truncated, self._fields(info, terminated == 0)

    def _fields(self, info: Any, is_discounted: Any) -> dict[str, Any]:
        values = {field.name: readers.read_field(field, info, is_discounted, xp=jnp) for field in self.spec.fields}
        return filled_fields(self.spec.fields, (), values, jnp)

    def first_step(self, key: Array) -> tuple[Any, TimeStep]:
        """Resets a single environment, and returns its state and step."""
        state, observation = self._reset_member(key)
        return state, self._time_step(True, observation, 0.0, False, False, self._fields({}, False))

    def next_step(self, state: Any, action: Any, key: Array) -> tuple[Any, TimeStep]:
        after, *results = self._step_member(state, action, key)
        return after, self._time_step(False, *results)

    def _time_step(
        self, first: bool, observation: Any, reward: Any, terminated: Any, truncated: Any, fields: Any
    ) -> TimeStep:
        spec = self.spec
        values = [jnp.asarray(value, leaf.storage) for leaf, value in spaces.pairs(spec.observation, observation)]
        for leaf, value in zip(spec.observation.leaves, values, strict=True):
            if value.shape != leaf.shape:
                raise BellmaxError(f"{leaf.name} must have shape {leaf.shape}, but has {value.shape}.")
        flags = map(jnp.bool, (first, terminated, truncated))
        step = TimeStep(spec.observation.unflatten(values), jnp.asarray(reward, jnp.float32), *flags, fields=fields)
        if self.source.truncation_is_terminal:
            checks.make_terminal(step)
        if spec.mask_bytes:
            legal = spec.legal(step.observation, spec.mask_in(observation) if spec.masked else None, (), jnp)
            step.mask = jnp.packbits(legal | (step.last & checks.is_stuck(checks.mask_faults(spec, legal, jnp))))
        return step

    def transition(self, state: BatchState, action: Any) -> tuple[BatchState, TimeStep]:
        if state.key.ndim == 1:
            kept, key = next_key(state.key)
            reset_keys, step_keys = branch(key, np.arange(2 * self.num_envs).reshape(2, -1))
        else:
            kept, keys = jax.vmap(next_key)(state.key)
            reset_keys, step_keys = split(keys)
        stepped = jax.vmap(self.next_step)(state.members, action, step_keys)
        members, step = trees.where(jnp.asarray(state.needs_reset), jax.vmap(self.first_step)(reset_keys), stepped)
        idle = state.needs_reset & (state.episodes_left == 0)
        left = state.episodes_left - (state.needs_reset & (state.episodes_left > 0))
        return BatchState(members, step.last | idle, left, kept), step

    def transition_if(self, going: Bool[Array, ""], state: BatchState, action: Any) -> tuple[BatchState, TimeStep]:
        """Runs `transition` if `going`, and otherwise resets all environments, so that a fixed-length loop can idle."""
        return self.transition(state._replace(needs_reset=state.needs_reset | ~going), action)

    def find_fault(self, steps: TimeStep) -> Int[Array, "3"]:
        """Returns the first fault in `[T, B]` steps as (row, environment, rule), or all -1."""
        faults = jnp.stack(list(self._faults(steps).values()), -1)
        place = jnp.stack(jnp.unravel_index(faults.argmax(), faults.shape)).astype(jnp.int32)
        return jnp.where(faults.any(), place, -1)

    def _faults(self, steps: TimeStep) -> checks.Faults:
        return checks.step_faults(self.spec, steps, jnp) | {
            f'info["{key}"] has a limit, and so must be finite': ~steps.first & ~jnp.isfinite(steps.fields[INFO + key])
            for key, _ in self.spec.constraints
        }

    def advance(self, state: BatchState, fault: Any, steps: int) -> None:
        """Adopts the state after `steps` calls of `transition`, or raises the fault that was found in them."""
        row, index, rule = np.asarray(fault).tolist()
        if row >= 0:
            description = list(self._faults(self.spec.blank_step((1, 1))))[rule]
            raise EnvError(f"Environment {index}, step {self.steps + row}: {description}.")
        self.state = state
        self.steps += steps

    def step(self, action: Any) -> TimeStep:
        state, step = self._transition(self.state, spaces.to_storage(self.spec.action, action, (self.num_envs,)))
        step = jax.tree.map(np.array, step)
        self.advance(state, self._find_fault(step[None]), 1)
        return step

    def restart(self, seed: int | None = None, players: int | None = None) -> None:
        key = self.state.key if seed is None else seed_key(seed, "environments")
        self.state = BatchState(self.state.members, np.ones(self.num_envs, bool), self._limits(players), key)

    def begin(self, seeds: Sequence[int]) -> list[int]:
        self.restart(players=len(seeds))
        self.state = self.state._replace(key=keys_by_episode(seeds, "environments", self.num_envs))
        return list(seeds)

    def awaits_action(self) -> np.ndarray:
        return ~np.asarray(self.state.needs_reset)

    def _set_attr(self, name: str, value: Any) -> None:
        raise BellmaxError(
            f"A compiled environment's attributes are constants of its program, so {name} cannot change. "
            "Keep it in the state, or train a new run with start_from."
        )

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return [attributes.call_on(self.env, name, args, kwargs)] * self.num_envs

    def snapshot(self) -> Any:
        return {"state": named_arrays(self.state), "steps": self.steps}

    def restore(self, snapshot: Any) -> None:
        self.state, self.steps = fill(self.state, snapshot["state"]), snapshot["steps"]
