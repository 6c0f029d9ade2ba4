"""Adapts environments of TF-Agents and dm_env, single or batched, to Gymnasium, and checks the form of their steps."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from bellmax.data import readers
from bellmax.data.declarations import ADAPTED_DISCOUNT_KEY, BEST_REWARD, Declarations
from bellmax.data.experience import map_arrays
from bellmax.envs.adapters.bandits import Arms, OptimalReward, is_bandit
from bellmax.envs.adapters.base import Adapter, box, offer_seed
from bellmax.errors import BellmaxError
from bellmax.tf_agents.array_spec import bounds, map_specs
from bellmax.tf_agents.py_environment import batch_shape
from bellmax.tf_agents.time_step import StepType

STEP_TYPES = frozenset(StepType)


class Outcome(NamedTuple):
    """The result of a step. The observation keeps any batch axis, and the rest are lists with an item per member."""

    observation: Any
    rewards: list[Any]
    terminated: list[bool]
    truncated: list[bool]
    infos: list[dict[str, Any]]


class TimeStepReader:
    """Follows the episodes of the members of a batch. An unbatched environment has a single member."""

    def __init__(self, env: Any, declared: Declarations) -> None:
        self.env = env
        self.batch = batch_shape(env)
        self.size = math.prod(self.batch)
        self.action_spec = env.action_spec()
        self.ended = [False] * self.size
        self._arms = Arms(env, declared)
        self.observation_spec = self._arms.observation_spec
        self._optimal = OptimalReward(env, declared)
        self._weighs_rewards = bool(declared.reward_weights)
        self._is_bandit = is_bandit(env)
        self._gives_info = hasattr(env, "get_info")
        self._mask_key = declared.mask_key if self.batch and hasattr(env, "action_masks") else None
        self._observation: Any = None

    def begin(self, restart: bool) -> Outcome:
        """Starts every member's next episode.

        A bandit's last step has shown the next context. A reset would skip that, and with it every second row of a
        bandit's data, so it takes place only for a `restart`.
        """
        if restart or not (self._is_bandit and all(self.ended)):
            self._observation = _time_step(self.env.reset(), "reset").observation
        self.ended = [False] * self.size
        return self._outcome([0.0] * self.size, [1.0] * self.size, None)

    def advance(self, action: Any) -> Outcome:
        """Takes one step. As in TF-Agents, a member whose episode has ended must begin the next one in this step."""
        action = map_specs(self._own_action, self.action_spec, action, name="action")
        best = self._optimal.before(self._observation)
        step = _time_step(self.env.step(action), "step")
        best = self._optimal.after(best)
        rewards = self._rewards(step.reward)
        kinds = self._by_member(step.step_type, "step_type", may_be_shared=True)
        discounts = self._by_member(step.discount, "The discount", may_be_shared=True)
        self._require_order(kinds)
        self._observation = step.observation
        self.ended = [kind == StepType.LAST for kind in kinds]
        rewards = [0.0 if kind == StepType.FIRST else reward for kind, reward in zip(kinds, rewards, strict=True)]
        return self._outcome(rewards, discounts, best)

    def _own_action(self, name: str, spec: Any, value: Any) -> np.ndarray:
        """Converts an action to the spec's dtype, and adds the axis of a batch of one."""
        action = np.asarray(value, spec.dtype)
        return action[None] if self.batch == (1,) else action

    def _rewards(self, reward: Any) -> list[Any]:
        """Returns each member's reward, which is a number, or a dict of its parts if they have weights."""
        is_dict = isinstance(reward, Mapping)
        if not self._weighs_rewards:
            if not is_dict and np.size(reward) <= self.size:
                return self._by_member(reward, "the reward")
            form = f"the parts {list(reward)}" if is_dict else f"the shape {np.shape(reward)}"
            advice = "" if self.batch else " If they belong to a batch, give the environment batched and batch_size."
            raise BellmaxError(f"The reward has {form}. Weigh its parts with Env(reward_weights=).{advice}")
        parts = reward if is_dict else dict(enumerate(np.reshape(reward, (self.size, -1)).T))
        columns = [self._by_member(part, f"The part {name!r} of the reward") for name, part in parts.items()]
        return [dict(zip(parts, row, strict=True)) for row in zip(*columns, strict=True)]

    def _by_member(self, value: Any, name: str, may_be_shared: bool = False) -> list[Any]:
        if type(value) is np.ndarray and value.size == self.size and value.dtype.kind in "biuf":
            return value.ravel().tolist()
        if self.size == 1 or (may_be_shared and np.ndim(value) == 0):
            return [readers.one_number(value, name).item()] * self.size
        array = np.asarray(value)
        if array.size != self.size or array.dtype.kind not in "biuf":
            raise BellmaxError(f"{name} must have one number for each of {self.size} members, but is {value!r:.80}.")
        return self._by_member(array, name)

    def _require_order(self, kinds: list[Any]) -> None:
        for index, (kind, ended) in enumerate(zip(kinds, self.ended, strict=True)):
            if kind not in STEP_TYPES:
                raise BellmaxError(f"step_type must be a StepType, but is {kind!r:.80}.")
            if kind == StepType.FIRST and not ended:
                raise BellmaxError("step began a new episode before ending the last. Return ts.termination first.")
            if kind != StepType.FIRST and ended:
                raise BellmaxError(
                    f"Member {index} of the batch went on after its last step. While the others continue, "
                    "its next step must reset it, and have the type FIRST."
                )

    def _outcome(self, rewards: list[Any], discounts: list[Any], best: Any) -> Outcome:
        observation, added = self._arms.read(self._observation, self.batch)
        if self.batch:
            spec = self.observation_spec
            observation = map_specs(self._batched, spec, observation, name="observation", plain=True)
        if self._mask_key:
            added[self._mask_key] = self.env.action_masks()
        info = added | self._own_info()
        infos = [self._info_of(info, index) if self.batch else info for index in range(self.size)]
        for row, discount in zip(infos, discounts, strict=True):
            row[ADAPTED_DISCOUNT_KEY] = discount
        if best is not None:
            for row, value in zip(infos, self._by_member(best, "The optimal reward", may_be_shared=True), strict=True):
                row[BEST_REWARD] = value
        terminated = [ended and discount == 0 for ended, discount in zip(self.ended, discounts, strict=True)]
        truncated = [ended and discount != 0 for ended, discount in zip(self.ended, discounts, strict=True)]
        return Outcome(observation, rewards, terminated, truncated, infos)

    def _batched(self, name: str, spec: Any, value: Any) -> np.ndarray:
        array = np.asarray(value)
        if array.shape[:1] != self.batch or array.size != self.size * math.prod(spec.shape):
            shape = (*self.batch, *spec.shape)
            raise BellmaxError(f"In a batch of {self.size}, {name} must have the shape {shape}, but has {array.shape}.")
        return array

    def _own_info(self) -> dict[str, Any]:
        if not self._gives_info:
            return {}
        try:
            info = self.env.get_info()
        except NotImplementedError:
            self._gives_info = False  # Raising on every step would cost as much as a simple environment.
            return {}
        if hasattr(info, "_asdict"):
            return info._asdict()
        return dict(info) if isinstance(info, Mapping) else {}

    def _info_of(self, info: Any, index: int) -> Any:
        """Returns one member's info. A value that lacks a row for each member is shared by all."""
        if isinstance(info, Mapping):
            return {key: self._info_of(part, index) for key, part in info.items()}
        rows = (len(info),) if isinstance(info, list) else tuple(getattr(info, "shape", ()))[:1]
        return info[index] if rows == self.batch else info


def _time_step(result: Any, method: str) -> Any:
    if not hasattr(result, "observation"):
        raise BellmaxError(f"{method} must return a TimeStep, as the module time_step makes them, not {result!r:.80}.")
    return result


class TimeStepEnv(Adapter):
    """Adapts a single environment of TF-Agents or dm_env. A batch of one loses its axis."""

    def __init__(self, original: Any, declared: Declarations) -> None:
        super().__init__(original)
        self._reader = TimeStepReader(original, declared)
        self.observation_space = _space_of(self._reader.observation_spec, "observation")
        self.action_space = _space_of(self._reader.action_spec, "action")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        is_seeded = offer_seed(self.original, self._next_seed(seed))
        outcome = self._reader.begin(restart=is_seeded or seed is not None)
        return self._single(outcome.observation), outcome.infos[0]

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, rewards, terminated, truncated, infos = self._reader.advance(action)
        return self._single(observation), rewards[0], terminated[0], truncated[0], infos[0]

    def _single(self, observation: Any) -> Any:
        return map_arrays(lambda rows: rows[0], observation) if self._reader.batch else observation


class TimeStepBatch(VectorEnv):
    """Adapts a batch of TF-Agents. Once all members have ended it is reset, not stepped, so no outcome is lost."""

    autoreset_mode = AutoresetMode.NEXT_STEP

    def __init__(self, original: Any, declared: Declarations) -> None:
        self.original = original
        self.metadata = {"autoreset_mode": self.autoreset_mode}
        self._reader = TimeStepReader(original, declared)
        self.num_envs = self._reader.size
        self.single_observation_space = _space_of(self._reader.observation_spec, "observation")
        self.single_action_space = _space_of(self._reader.action_spec, "action")
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        if seed is not None:
            offer_seed(self.original, seed)
        outcome = self._reader.begin(restart=seed is not None)
        return outcome.observation, outcome.infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        reader = self._reader
        outcome = reader.begin(restart=False) if all(reader.ended) else reader.advance(actions)
        observation, rewards, terminated, truncated, infos = outcome
        return observation, np.array(rewards), np.array(terminated), np.array(truncated), infos

    def close_extras(self, **_: Any) -> None:
        getattr(self.original, "close", lambda: None)()

    def __del__(self) -> None:
        """Does nothing. In older releases of Gymnasium, this method would close the caller's environment."""


def _space_of(spec: Any, name: str) -> spaces.Space:
    if isinstance(spec, Mapping):
        return spaces.Dict([(key, _space_of(part, f'{name}["{key}"]')) for key, part in spec.items()])
    if isinstance(spec, tuple | list):
        return spaces.Tuple(_space_of(part, f"{name}[{index}]") for index, part in enumerate(spec))
    dtype = getattr(spec, "dtype", None)
    if not isinstance(dtype, np.dtype) or dtype.kind not in "biuf" or any(n is None or n < 0 for n in spec.shape):
        raise BellmaxError(f"The spec of {name} must be an ArraySpec of numbers with a fixed shape, not {spec!r:.80}.")
    if type(spec).__name__ == "DiscreteArray":
        return spaces.Discrete(spec.num_values)
    return box(spec.shape, dtype, *bounds(spec))
