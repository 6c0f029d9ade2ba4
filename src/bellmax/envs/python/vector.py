"""Steps a Gymnasium vector environment or an EnvPool that the user has already made."""

import contextlib
import copy
import functools
import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from bellmax.data import checks, readers
from bellmax.data.experience import TimeStep, map_arrays, where
from bellmax.data.specs import EnvSpec
from bellmax.envs import attributes, failures, layers
from bellmax.envs.adapters.time_step_envs import TimeStepBatch
from bellmax.envs.base import Envs, member_seed, require_fixed_sets
from bellmax.envs.buffers import Slot, StepBuffer
from bellmax.envs.python.repeatability import VectorCheck
from bellmax.envs.python.tenancy import Tenancy
from bellmax.envs.python.variables import checksum
from bellmax.envs.rules import View
from bellmax.envs.source import Env
from bellmax.errors import BellmaxError, BellmaxWarning, EnvError, WarnOnce, warn

FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
"""The keys of info under which libraries put the final observation when they reset in the same step."""
ENOUGH_FALSE_ENDS = 20
"""If this many episodes in a row end on a first observation and then start on another, it is no coincidence."""


class VectorEnvs(Envs):
    """Adapts a vector environment, which always steps all of its members. Unless it resets on the next step itself,
    a member that has ended takes a throwaway step in a throwaway episode, and is then reset alone.
    """

    steps_idle_members = True

    def __init__(self, source: Env, warn_once: WarnOnce, vector: Any) -> None:
        super().__init__(source, vector.num_envs, warn_once)
        self.vector = vector
        self.declared_mode = _declared_mode(vector)
        self.mode = self.declared_mode or AutoresetMode.NEXT_STEP
        self.is_from_gymnasium = isinstance(getattr(vector, "unwrapped", None), SyncVectorEnv | AsyncVectorEnv)
        if self.mode != AutoresetMode.NEXT_STEP and not self.is_from_gymnasium:
            raise BellmaxError(
                f"This vector environment has the autoreset mode {self.mode.name} and cannot reset one member alone. "
                "Make it with autoreset_mode=AutoresetMode.NEXT_STEP, or pass a function that makes one environment."
            )
        self.steps, self.last_seed, self.rng = 0, 0, np.random.default_rng(0)
        self.seed: int | list[int] | None = None
        self.shows_simulators = isinstance(getattr(vector, "unwrapped", None), SyncVectorEnv)
        self._shown: dict[int, tuple[Any, Any]] = {}
        self._wants_check = self._is_checked = False
        self._check: VectorCheck | None = None
        self._starts: set[int] = set()
        self._false_ends = 0
        self._tenancy = Tenancy([vector], self._reseed)
        self.restart()
        self._attributes: dict[str, Any] = {}
        with self._naming_failures():
            _, info = readers.unpack(vector.reset(), "reset", readers.RESET)
            keys = {*self._member_info(info, 0, kept=()), *_keys(info)}
            in_info = source.mask_key in keys
            self.has_mask_method = not in_info and self._members_have("action_masks")
            statistics = layers.running_statistics(vector)
            if isinstance(vector.unwrapped, AsyncVectorEnv):
                statistics += self._members_statistics()
        masked = in_info or self.has_mask_method
        declared = source.declarations.given(keys)
        self.spec = EnvSpec.of(vector.single_observation_space, vector.single_action_space, masked, declared)
        self._buffer = StepBuffer(self.spec, self.num_envs)
        self._masks: list[Any] = [None] * self.num_envs
        methods = [functools.partial(self._masks.__getitem__, index) for index in range(self.num_envs)]
        self._slots = [
            Slot(self._buffer, index, source.mask_key, method if self.has_mask_method else None, warn_once)
            for index, method in enumerate(methods)
        ]
        require_fixed_sets(self.spec, "A ready vector environment")
        self.mask_source = readers.mask_source(self.spec, source.mask_key, self.has_mask_method)
        layers.warn_of_frozen_statistics(vector, warn_once)
        layers.warn_of_statistics(() if source.running_statistics else statistics, warn_once)
        self.has_running_statistics = bool(statistics)

    def _members_have(self, name: str) -> bool:
        return self.is_from_gymnasium and all(self.vector.unwrapped.call("has_wrapper_attr", name))

    def _members_statistics(self) -> list[str]:
        """Asks the members which running statistics they keep, since those in other processes cannot be inspected."""
        is_frozen = self._members_have(layers.SWITCH) and not any(self.vector.unwrapped.call(layers.SWITCH))
        return [] if is_frozen else list(filter(self._members_have, layers.RUNNING_STATISTICS))

    @contextlib.contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except (EnvError, BellmaxWarning):  # A filter may turn a warning into an error.
            raise
        except failures.FAILURES as error:
            raise failures.failure(f"The vector environment, step {self.steps}", error)  # noqa: B904 (it sets the cause)

    def _reseed(self) -> None:
        self.seed = member_seed(self.last_seed, 0, generation=self.steps + 1)
        self.current: TimeStep | None = None

    def restart(self, seed: int | None = None, players: int | None = None) -> None:
        self._tenancy.take()
        if seed is not None:
            self.seed, self.last_seed = member_seed(seed, 0), seed
        self.current = None
        self.players = players
        self.idle = np.arange(self.num_envs) >= (self.num_envs if players is None else players)

    def begin(self, seeds: Sequence[int]) -> list[int]:
        """Only Gymnasium's own vectors take a seed for each member. Any other gets the first seed for them all."""
        self.restart(players=len(seeds))
        self.seed = [*seeds, *[0] * (self.num_envs - len(seeds))] if self.is_from_gymnasium else seeds[0]
        return list(seeds) if self.is_from_gymnasium else [seeds[0]] * len(seeds)

    def simulators(self) -> list[Any]:
        return [self.vector]

    def awaits_action(self) -> np.ndarray:
        return ~self.idle & (self.current is not None)

    def view(self, step: TimeStep, index: int) -> View:
        return View(*self._shown[index], self.vector.unwrapped.envs[index] if self.shows_simulators else None)

    def step(self, action: Any) -> TimeStep:
        self._tenancy.take()
        action = None if self.current is None else self._legal_while_idle(action, self.current)
        if self._wants_check and action is None and self.seed is not None:
            self._wants_check, self._check = False, VectorCheck(self.vector, self.seed)
        step = self._play(action)
        if self._check:
            self._check.add(action, step)
        shown = map_arrays(np.copy, step)
        shown.first |= self.idle
        for column in (shown.reward, shown.terminated, shown.truncated):
            column[shown.first] = 0
        self.idle |= step.last & (self.players is not None)
        if self.source.truncation_is_terminal:
            checks.make_terminal(shown)
        return shown

    def _legal_while_idle(self, action: Any, before: TimeStep) -> Any:
        """Members that idle are stepped too, and a rule gives them no action."""
        if not self.idle.any() or before.mask is None:
            return action
        return where(self.idle, self.spec.layout.random(self.rng, self.num_envs, self.spec.unpack(before.mask)), action)

    def _play(self, action: Any) -> TimeStep:
        """Steps all members, or resets them if the action is None."""
        with self._naming_failures():
            if action is None or self.current is None:
                self.current = self._reset(None)
                self._starts = {_checksum_of(self.current, index) for index in range(min(self.num_envs, 64))}
            else:
                self.current = self._step(action, self.current)
        return self.current

    def check_repeatability(self) -> None:
        """Starts the check if a reset can seed the vector. EnvPool and others are seeded only when they are made."""
        is_seedable = self.is_from_gymnasium or isinstance(self.vector, TimeStepBatch)
        self._wants_check = is_seedable and not self._is_checked and not self.has_running_statistics

    def conclude(self, stays_open: bool = False) -> None:
        super().conclude()
        check, self._check = self._check, None
        if check:
            self._tenancy.take()
            self._is_checked, self.seed = True, check.seed
            message = check.replay(self._play, self.steps)
            self._reseed()
            if message:
                self.warn_once(message)

    def _reset(self, members: np.ndarray | None) -> TimeStep:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "EnvPool seeds")
            options = {} if members is None else {"options": {"reset_mask": members.copy()}}
            observation, info = readers.unpack(self.vector.reset(seed=self.seed, **options), "reset", readers.RESET)
        self.seed = None
        first = np.ones(self.num_envs, bool)
        results = (first, observation, np.zeros(self.num_envs), ~first, ~first, info)
        return self._read(results, wanted=first if members is None else members)

    def _step(self, action: Any, before: TimeStep) -> TimeStep:
        self.steps += 1
        ended, resets_here = before.last, self.mode != AutoresetMode.NEXT_STEP and before.last.any()
        if resets_here:
            legal = self.spec.unpack(self._reset(ended).mask)
            action = where(ended, self.spec.layout.random(self.rng, self.num_envs, legal), action)
        result = self.vector.step(map_arrays(np.array, action))
        observation, reward, terminated, truncated, info = readers.unpack_step(result)
        reward = self._column(reward, "the reward")
        terminated = self._flags(terminated, "terminated")
        truncated = self._flags(truncated, "truncated")
        results = (ended, observation, reward, ~ended & terminated, ~ended & truncated, info)
        step = self._read(results, wanted=~ended | (not resets_here))
        if self.mode == AutoresetMode.NEXT_STEP and not self.is_from_gymnasium:
            self._check_autoreset_mode(before, step, ended & (terminated | truncated), info)
        return where(ended, self._reset(ended), step) if resets_here else step

    def _column(self, values: Any, name: str) -> Any:
        if isinstance(values, Mapping) and self.spec.reward_weights:
            return [_info_row(values, index) for index in range(self.num_envs)]
        if isinstance(values, Mapping | str) or np.ndim(values) == 0 or len(values) != self.num_envs:
            raise BellmaxError(f"{name} must have one value for each of {self.num_envs} members, not {values!r:.80}.")
        return values

    def _flags(self, values: Any, name: str) -> np.ndarray:
        if isinstance(values, bool | np.bool_):  # one for all
            return np.full(self.num_envs, values)
        if type(values) is np.ndarray and values.dtype == bool and values.shape == (self.num_envs,):
            return values
        return np.array([readers.read_flag(value, name, self.warn_once) for value in self._column(values, name)])

    def _check_autoreset_mode(self, before: TimeStep, step: TimeStep, ended_again: np.ndarray, info: Any) -> None:
        """Warns of signs of a same-step reset. A step that only resets gives no reward and ends no episode."""
        may_shift_rewards = self.declared_mode and self.vector is not self.vector.unwrapped
        rewarded = not may_shift_rewards and step.reward[step.first].any()
        gave_final = not self.declared_mode and step.last.any() and any(key in _keys(info) for key in FINAL_KEYS)
        for index in np.flatnonzero(step.first[:64]).tolist() if not self.declared_mode else ():
            is_false = _checksum_of(before, index) in self._starts and _checksum_of(step, index) not in self._starts
            self._false_ends = (self._false_ends + 1) * is_false
        if rewarded or gave_final or ended_again.any() or self._false_ends >= ENOUGH_FALSE_ENDS:
            self.warn_once(
                "The vector environment seems to reset in the same step in which an episode ends, and does not say "
                "so. Each episode then loses its first step and reward, and has the wrong final observation. "
                "Make it reset on the next step (AutoresetMode.NEXT_STEP), or pass a function that makes one "
                "environment."
            )

    def _member_info(self, info: Any, index: int, kept: tuple[str, ...]) -> Any:
        if isinstance(info, list | tuple) and len(info) == self.num_envs:
            return readers.read_info(info[index], kept, self.warn_once)
        return _info_row(readers.read_info(info, kept, self.warn_once), index)

    def _read(self, results: tuple[Any, ...], wanted: np.ndarray) -> TimeStep:
        """Checks and converts the wanted members' results. The other rows are meaningless."""
        first, observation, reward, terminated, truncated, info = results
        if self.has_mask_method:
            self._masks[:] = self.vector.unwrapped.call("action_masks")
        for index in np.flatnonzero(wanted).tolist():
            was_reset = self.mode == AutoresetMode.SAME_STEP and (terminated[index] or truncated[index])
            row = info["final_obs"][index] if was_reset else map_arrays(operator.itemgetter(index), observation)
            if was_reset:
                self._masks[index] = None  # The mask belongs to the next episode.
            try:
                row_info = self._member_info(info.get("final_info", {}) if was_reset else info, index, self.spec.info)
                self._shown[index] = row, row_info
                self._slots[index].write(
                    first[index], row, reward[index], terminated[index], truncated[index], row_info
                )
            except BellmaxError as error:
                raise EnvError(f"{self._place(index)}: {error}") from None
        return self._buffer.read(self._place)

    def _place(self, index: int) -> str:
        return f"Environment {index}, step {self.steps}"

    def info_keys(self) -> list[str]:
        return list({str(key) for slot in self._slots for key in slot.info_keys})

    def _set_attr(self, name: str, value: Any) -> None:
        self._check = None
        with self._naming_failures():
            if self._members_have(name):
                self.vector.unwrapped.set_attr(name, [copy.deepcopy(value) for _ in range(self.num_envs)])
            else:
                attributes.set_on(self.vector, name, value)
        self._attributes[name] = copy.deepcopy(value)

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        self._check = None
        with self._naming_failures():
            if self._members_have(name):
                return list(self.vector.unwrapped.call(name, *args, **kwargs))
            return [attributes.call_on(self.vector, name, args, kwargs)] * self.num_envs

    def snapshot(self) -> Any:
        return {"steps": self.steps, "attributes": attributes.to_data(self._attributes.items())}

    def restore(self, snapshot: Any) -> None:
        self._check = None
        for name, value in attributes.from_data(snapshot["attributes"]):
            self._set_attr(name, value)
        warn(
            "A ready vector environment cannot be restored. It starts new episodes, and loses any state "
            "that it kept from one episode to the next, so this run will differ from an uninterrupted one."
        )
        self.steps = snapshot["steps"]
        self.restart(seed=member_seed(self.last_seed, 0, generation=self.steps))

    def close(self) -> None:
        if self._tenancy.leave() and self.source.is_factory:
            failures.close(self.vector)


def _declared_mode(vector: Any) -> AutoresetMode | None:
    """Prefers the object's attribute to `metadata`, which a class's vectors may share and the newest overwrites."""
    declared = [getattr(layer, "autoreset_mode", None) for layer in (vector, vector.unwrapped)]
    declared.append(vector.metadata.get("autoreset_mode"))
    value = next(filter(None, declared), None)
    for mode in AutoresetMode:
        if str(value).lower().replace("_", "").endswith(mode.value.lower()):  # also as text
            return mode
    return None


def _checksum_of(step: TimeStep, index: int) -> int:
    return checksum(map_arrays(lambda column: column[index].tobytes(), step.observation))


def _keys(info: Any) -> Any:
    return info if isinstance(info, Mapping) else ()


def _info_row(info: Mapping[str, Any], index: int) -> dict[str, Any]:
    """Returns one member's info. Gymnasium marks under `_key` which members gave `key`."""
    given = (key for key in info if f"_{key}" not in info or info[f"_{key}"][index])
    return {key: _info_cell(info[key], index) for key in given if not str(key).startswith("_")}


def _info_cell(part: Any, index: int) -> Any:
    if isinstance(part, Mapping):
        return _info_row(part, index)
    return part if part is None or np.isscalar(part) else part[index]
