"""A ready Gymnasium vector environment, or EnvPool."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from bellmax.data import checks, spaces
from bellmax.data.experience import TimeStep, map_arrays
from bellmax.data.specs import EnvSpec
from bellmax.envs.base import Envs, member_seed
from bellmax.envs.source import Env
from bellmax.errors import BellmaxError, EnvError, warn


class VectorEnvs(Envs):
    """A vector environment steps all its members, always. Where it does not reset on the next step itself,
    a member that has ended takes a throwaway step in a throwaway episode, and is then reset alone.
    """

    def __init__(self, source: Env, vector: Any) -> None:
        self.source, self.vector, self.num_envs = source, vector, vector.num_envs
        self.mode = AutoresetMode(vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self.is_gymnasiums = isinstance(getattr(vector, "unwrapped", None), SyncVectorEnv | AsyncVectorEnv)
        if self.mode != AutoresetMode.NEXT_STEP and not self.is_gymnasiums:
            raise BellmaxError(
                f"This vector environment has the autoreset mode {self.mode.name} and cannot reset one member alone. "
                "Make it with autoreset_mode=AutoresetMode.NEXT_STEP, or pass a function that makes one environment."
            )
        self.steps, self.last_seed, self.rng = 0, 0, np.random.default_rng(0)
        self.seed: int | None = None
        self.restart()
        in_info = source.mask_key in vector.reset()[1]
        asked = self.is_gymnasiums and not in_info
        self.has_mask_method = asked and all(vector.unwrapped.call("has_wrapper_attr", "action_masks"))
        masked = in_info or self.has_mask_method
        self.spec = EnvSpec.of(
            vector.single_observation_space, vector.single_action_space, source.mask_key, masked, source.info
        )

    def restart(self, seed: int | None = None, players: int | None = None) -> None:
        if seed is not None:
            self.seed, self.last_seed = member_seed(seed, 0), seed
        self.current: TimeStep | None = None
        self.players = players
        self.idle = np.arange(self.num_envs) >= (self.num_envs if players is None else players)

    def step(self, action: Any) -> TimeStep:
        try:
            step = self._reset(None) if self.current is None else self._step(action, self.current)
        except BellmaxError:
            raise
        except Exception as error:
            raise EnvError(f"Step {self.steps}: the vector environment raised {error!r}.") from error
        self.current = step
        shown = map_arrays(np.copy, step)
        shown.first |= self.idle
        for column in (shown.reward, shown.terminated, shown.truncated):
            column[shown.first] = 0
        self.idle |= step.last & (self.players is not None)
        return shown

    def _reset(self, members: np.ndarray | None) -> TimeStep:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "EnvPool seeds")
            options = {} if members is None else {"options": {"reset_mask": members.copy()}}
            observation, info = self.vector.reset(seed=self.seed, **options)
        self.seed = None
        step = self.spec.blank_step((self.num_envs,))
        return self._fill(step, observation, step.reward, info, wanted=step.first if members is None else members)

    def _step(self, action: Any, before: TimeStep) -> TimeStep:
        self.steps += 1
        ended, by_hand = before.last, self.mode != AutoresetMode.NEXT_STEP and before.last.any()
        if by_hand:
            legal = self.spec.unpack(self._reset(ended).mask)
            action = _merge(ended, self.spec.layout.random(self.rng, self.num_envs, legal), action)
        observation, reward, terminated, truncated, info = self.vector.step(map_arrays(np.array, action))
        step = self.spec.blank_step((self.num_envs,))
        step.first, step.terminated, step.truncated = ended, ~ended & terminated, ~ended & truncated
        step = self._fill(step, observation, reward, info, wanted=~ended | (not by_hand))
        return _merge(ended, self._reset(ended), step) if by_hand else step

    def _fill(self, step: TimeStep, observation: Any, reward: Any, info: Any, wanted: np.ndarray) -> TimeStep:
        """Checks the wanted members' results, and copies them into a step that has its flags."""
        masks = self.vector.unwrapped.call("action_masks") if self.has_mask_method else None
        columns, last = self.spec.observation.flatten(step.observation), step.last
        for index in np.flatnonzero(wanted).tolist():
            was_reset = last[index] and self.mode == AutoresetMode.SAME_STEP
            row = info["final_obs"][index] if was_reset else _row(observation, index)
            row_info = _info_row(info.get("final_info", {}) if was_reset else info, index)
            try:
                step.reward[index] = checks.read_reward(reward[index])
                for column, (leaf, value) in zip(columns, spaces.pairs(self.spec.observation, row), strict=True):
                    column[index] = leaf.to_storage(value)
                method = functools.partial(masks.__getitem__, index) if masks and not was_reset else None
                mask = checks.read_mask(self.spec, self.source.mask_key, row, row_info, method, last[index])
                if mask is not None:
                    step.mask[index] = mask
                for key in self.spec.info:
                    step.info[key][index] = checks.read_info(row_info, key)
            except BellmaxError as error:
                raise EnvError(f"Environment {index}, step {self.steps}: {error}") from None
        return step

    def snapshot(self) -> Any:
        return {"steps": self.steps}

    def restore(self, snapshot: Any) -> None:
        warn(
            "A ready vector environment cannot return to its place. It starts new episodes, "
            "so this run will differ from an uninterrupted one."
        )
        self.steps = snapshot["steps"]
        self.restart(seed=member_seed(self.last_seed, 0, generation=self.steps))

    def close(self) -> None:
        if self.source.is_factory:
            self.vector.close()


def _row(batch: Any, index: int) -> Any:
    return map_arrays(lambda column: column[index], batch)


def _info_row(info: Mapping[str, Any], index: int) -> dict[str, Any]:
    """Gymnasium marks under `_key` which members gave `key`."""
    given = (key for key in info if f"_{key}" not in info or info[f"_{key}"][index])
    columns = {key: info[key] for key in given if not str(key).startswith("_")}
    return {key: _info_row(part, index) if isinstance(part, Mapping) else part[index] for key, part in columns.items()}


def _merge(members: np.ndarray, chosen: Any, other: Any) -> Any:
    return map_arrays(lambda a, b: np.where(members.reshape(-1, *(1,) * (np.ndim(b) - 1)), a, b), chosen, other)
