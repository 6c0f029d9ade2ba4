"""One Gymnasium environment at its row of the buffer: stepped, checked, and journalled for exact resume."""

import contextlib
import copy
import functools
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bellmax.data import checks
from bellmax.data.declarations import Declarations
from bellmax.data.masks import Doubt
from bellmax.data.spaces import ArraySpec
from bellmax.data.specs import EnvSpec
from bellmax.envs import attributes
from bellmax.envs.failures import FAILURES, failure
from bellmax.envs.python import layers
from bellmax.envs.python.step_buffer import HEAD, StepBuffer, row_bytes
from bellmax.errors import BellmaxError, EnvError

MAX_JOURNAL_STEPS = 200_000
"""A longer episode is not stepped again on resume."""
BEFORE_RESET = -1
FLAG_TYPES = frozenset({bool, np.bool_})


class EnvRunner:
    """Simulators lose their state when pickled, so a snapshot is the way back instead: the random state
    before the episode's reset, the actions and attributes given since, and a running hash of what they led to.
    """

    def __init__(self, env: Any, index: int, declared: Declarations, doubt: Doubt) -> None:
        mask_key = declared.mask_key
        self.env, self.index, self.mask_key = env, index, mask_key
        self.doubt = doubt
        self.info_keys: set[Any] = set()
        self.steps = self.digest = 0
        self.seed: int | None = None
        self.seed_is_due = False
        self.random_state: Any = None
        self.journal = bytearray()
        self.attributes: dict[int, dict[str, Any]] = {}
        """What was set after so many of the episode's steps."""
        self.episode_steps = 0
        self.needs_reset = True
        self.episodes_left = math.inf
        for name in ("observation_space", "action_space", "reset", "step"):
            if not hasattr(env, name):
                raise BellmaxError(f"Expected a Gymnasium environment, but {env!r:.80} has no {name}.")
        try:
            method = _find(env, "action_masks")
            observation, first_info = checks.unpack(env.reset(seed=0), "reset", checks.RESET)
            first_info = checks.read_info(first_info, (), doubt)
        except FAILURES as error:
            raise self._failure(error)  # noqa: B904 (it sets the cause)
        in_info = isinstance(first_info, Mapping) and mask_key in first_info
        self.mask_method, masked = None if in_info else method, in_info or method is not None
        self.spec = EnvSpec.of(env.observation_space, env.action_space, masked, declared)
        self.mask_source = checks.mask_source(self.spec, mask_key, self.mask_method is not None)
        layers.doubt_statistics(layers.running_statistics(env), doubt)
        with contextlib.suppress(*FAILURES):  # A doubt may explain the error, which the first step will raise.
            checks.read_mask(
                self.spec, mask_key, self.spec.padded(observation), first_info, self.mask_method, False, doubt
            )

    def attach(self, buffer: StepBuffer) -> None:
        index, spec = self.index, self.spec
        self.row, self.action_row = row_bytes(buffer.steps, index), row_bytes(buffer.actions, index)
        self.mask, self.info = buffer.steps["mask"][index], buffer.steps["info"][index]
        columns = zip(spec.observation.leaves, buffer.observation, strict=True)
        self.writers = [_writer(leaf, column[index, ...]) for leaf, column in columns]
        self.written = spec.observation.unflatten([column[index, ...] for column in buffer.observation])
        self.is_bare = isinstance(spec.observation, ArraySpec)
        inputs = [(leaf, column[index, ...]) for leaf, column in zip(spec.action.leaves, buffer.action, strict=True)]
        self.action: Callable[[], Any] = lambda: spec.action.unflatten([leaf.member(cell) for leaf, cell in inputs])
        if isinstance(spec.action, ArraySpec):
            leaf, cell = inputs[0]
            is_label = leaf.categorical and not leaf.shape  # as in `member`, but with no Python call on each step
            self.action = functools.partial(cell.__getitem__, ()) if is_label else cell.copy

    def restart(self, seed: int | None, episodes: float) -> None:
        self.needs_reset, self.episodes_left = True, episodes
        if seed is not None:
            self.seed, self.seed_is_due = seed, True

    def step(self) -> None:
        try:
            if self.needs_reset:
                self._reset()
                return
            self.steps += 1
            self.episode_steps += 1
            if self.episode_steps <= MAX_JOURNAL_STEPS:
                self.journal += self.action_row
            result = self.env.step(self.action())
            if type(result) is not tuple or len(result) != 5:
                result = checks.unpack(result, "step", checks.STEP)
            observation, reward, terminated, truncated, info = result
            if not (isinstance(reward, float) and -1e38 < reward < 1e38):
                reward = checks.read_reward(reward)
            if type(terminated) not in FLAG_TYPES:
                terminated = checks.read_flag(terminated, "terminated", self.doubt)
            if type(truncated) not in FLAG_TYPES:
                truncated = checks.read_flag(truncated, "truncated", self.doubt)
            HEAD.pack_into(self.row, 0, reward, False, terminated, truncated)
            self.needs_reset = terminated or truncated
            self._write(observation, info)
        except FAILURES as error:
            raise self._failure(error)  # noqa: B904 (it sets the cause)

    def _reset(self) -> None:
        HEAD.pack_into(self.row, 0, 0.0, True, False, False)
        if self.episodes_left == 0:
            return
        self.episodes_left -= 1
        seed, self.seed_is_due = self.seed if self.seed_is_due else None, False
        generator = getattr(self.env, "np_random", None) if seed is None else None
        self.random_state = generator.bit_generator.state if isinstance(generator, np.random.Generator) else None
        self.journal.clear()
        if self.attributes:
            self.attributes = {BEFORE_RESET: dict(pair for each in self.attributes.values() for pair in each.items())}
        self.episode_steps = self.digest = 0
        self.needs_reset = False
        self._write(*checks.unpack(self.env.reset(seed=seed), "reset", checks.RESET))

    def _write(self, observation: Any, info: Any) -> None:
        spec = self.spec
        if spec.sets:
            observation = spec.padded(observation)
        if self.is_bare:
            self.writers[0](observation)
        else:
            for write, value in zip(self.writers, spec.observation.flatten(observation), strict=True):
                write(value)
        if spec.sets:
            checks.require_links(spec, self.written)
        if type(info) is not dict:
            info = checks.read_info(info, spec.info, self.doubt)
        mask = checks.read_mask(spec, self.mask_key, observation, info, self.mask_method, self.needs_reset, self.doubt)
        if mask is not None:
            self.mask[:] = mask
        if spec.info:
            self.info[:] = [checks.read_kept(info, key) for key in spec.info]
            self.info_keys.update(info)
        self.digest = zlib.crc32(self.row, self.digest)

    def set_attr(self, name: str, value: Any) -> None:
        try:
            attributes.set_on(self.env, name, value)
        except FAILURES as error:
            raise self._failure(error)  # noqa: B904 (it sets the cause)
        self.attributes.setdefault(self.episode_steps, {})[name] = copy.deepcopy(value)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return attributes.call_on(self.env, name, args, kwargs)
        except FAILURES as error:
            raise self._failure(error)  # noqa: B904 (it sets the cause)

    def _failure(self, error: BaseException) -> EnvError:
        return failure(f"Environment {self.index}, step {self.steps}", error)

    def snapshot(self) -> dict[str, Any]:
        names = ("seed", "seed_is_due", "random_state", "steps", "episode_steps", "digest")
        journal = np.frombuffer(bytes(self.journal), np.uint8)
        given = [[step, attributes.to_data(each.items())] for step, each in self.attributes.items()]
        episode = {"journal": journal, "attributes": given, "ended": bool(self.needs_reset)}
        return {name: getattr(self, name) for name in names} | episode

    def restore(self, snapshot: Mapping[str, Any]) -> str | None:
        """Steps the episode again. Returns why that did not lead to the same place, if it did not."""
        self.restart(snapshot["seed"], math.inf)
        self.attributes = {}
        due = {step: attributes.from_data(each) for step, each in snapshot["attributes"]}
        problem = None if snapshot["seed_is_due"] else self._retrace(snapshot, due)
        for step in list(due):
            self._set_due(due, step)
        self.steps = snapshot["steps"]
        self.needs_reset = self.needs_reset or snapshot["ended"] or problem is not None
        return problem

    def _set_due(self, due: dict[int, list[tuple[str, Any]]], step: int) -> None:
        for name, value in due.pop(step, ()):
            self.set_attr(name, value)

    def _retrace(self, snapshot: Mapping[str, Any], due: dict[int, list[tuple[str, Any]]]) -> str | None:
        journal, width = snapshot["journal"].tobytes(), len(self.action_row)
        try:
            self._set_due(due, BEFORE_RESET)
            self.step()  # The seeded reset also restores whatever else the environment derives from its seed.
            if snapshot["random_state"] is not None:
                self.env.np_random.bit_generator.state = snapshot["random_state"]
                self._reset()
            if snapshot["episode_steps"] > MAX_JOURNAL_STEPS:
                return f"its episode is longer than {MAX_JOURNAL_STEPS:,} steps"
            for start in range(0, len(journal), width):
                self._set_due(due, self.episode_steps)
                self.action_row[:] = journal[start : start + width]
                self.step()
        except EnvError as error:
            return f"stepping it again failed ({error})"
        return None if self.digest == snapshot["digest"] else "the same seed and actions gave other results"


def _writer(leaf: ArraySpec, cell: np.ndarray) -> Callable[[Any], None]:
    """Copies a value into its cell. The batch checks floats for NaN all at once, so here their form suffices."""
    shape = leaf.shape
    harmless = {leaf.dtype} if leaf.dtype == leaf.storage and not leaf.categorical else set()
    if leaf.storage.kind == "f":
        harmless |= {leaf.dtype, np.dtype(np.float32), np.dtype(np.float64)}
    if max(leaf.low, default=0) <= 0 and min(leaf.high, default=1) >= 1:
        harmless.add(np.dtype(bool))
    labels = range(int(leaf.low[0]), int(leaf.high[0]) + 1) if leaf.categorical and not shape else ()

    def write(value: Any) -> None:
        if type(value) is np.ndarray:
            cell[...] = value if value.shape == shape and value.dtype in harmless else leaf.to_storage(value)
        else:
            cell[...] = (
                value if isinstance(value, int | np.integer) and int(value) in labels else leaf.to_storage(value)
            )

    return write


def _find(env: Any, name: str) -> Any:
    try:
        return env.get_wrapper_attr(name)
    except AttributeError:
        return getattr(env, name, None)
