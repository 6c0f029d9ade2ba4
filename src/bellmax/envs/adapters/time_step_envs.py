"""Environments of TF-Agents and dm_env as Gymnasium's, single or in a batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from bellmax.data.declarations import Declarations
from bellmax.data.experience import map_arrays
from bellmax.envs.adapters.base import Adapter, box, offer_seed
from bellmax.envs.adapters.time_steps import TimeStepReader
from bellmax.errors import BellmaxError
from bellmax.tf_agents.array_spec import bounds


class TimeStepEnv(Adapter):
    """TF-Agents and dm_env: specs, and steps that have a type and a discount. A batch of one loses its axis."""

    def __init__(self, original: Any, declared: Declarations) -> None:
        super().__init__(original)
        self._reader = TimeStepReader(original, declared)
        self.observation_space = _space_of(self._reader.observation_spec, "observation")
        self.action_space = _space_of(self._reader.action_spec, "action")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        is_seeded = offer_seed(self.original, self._next_seed(seed))
        outcome = self._reader.begin(anew=is_seeded or seed is not None)
        return self._single(outcome.observation), outcome.infos[0]

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, rewards, terminated, truncated, infos = self._reader.advance(action)
        return self._single(observation), rewards[0], terminated[0], truncated[0], infos[0]

    def _single(self, observation: Any) -> Any:
        return map_arrays(lambda rows: rows[0], observation) if self._reader.batch else observation


class TimeStepBatch(VectorEnv):
    """A batched environment of TF-Agents. When all members have ended it is not stepped, so no outcome is lost."""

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
        outcome = self._reader.begin(anew=seed is not None)
        return outcome.observation, outcome.infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        reader = self._reader
        outcome = reader.begin(anew=False) if all(reader.ended) else reader.advance(actions)
        observation, rewards, terminated, truncated, infos = outcome
        return observation, np.array(rewards), np.array(terminated), np.array(truncated), infos

    def close_extras(self, **_: Any) -> None:
        getattr(self.original, "close", lambda: None)()

    def __del__(self) -> None:
        """In older releases of Gymnasium this would close an environment that is the caller's."""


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
