"""Steps one environment into its row of the buffers, and keeps a journal from which it can resume exactly."""

import abc
import contextlib
import copy
import io
import math
import zlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bellmax.data import readers
from bellmax.data.declarations import Declarations
from bellmax.data.masks import Warn
from bellmax.data.specs import EnvSpec
from bellmax.envs import attributes, layers
from bellmax.envs.adapters.base import Adapter
from bellmax.envs.adapters.suites import WithoutMission
from bellmax.envs.buffers import Slot, StepBuffer
from bellmax.envs.failures import FAILURES, failure
from bellmax.envs.mask_watch import MaskWatch
from bellmax.envs.python.carried import CarriedState, entries_in
from bellmax.envs.python.variables import assign, checksum
from bellmax.envs.rules import View
from bellmax.errors import BellmaxError, EnvError

MAX_JOURNAL_STEPS = 200_000
"""The longest episode that is replayed on resume."""
BEFORE_RESET = -1

DueAttributes = dict[int, list[tuple[str, Any]]]


class Description(NamedTuple):
    """The facts about an environment that are known only once it has been made."""

    specs: tuple[EnvSpec, ...]
    """One spec for each buffer."""
    mask_source: str | None
    first_observation: int | None = None
    """A checksum of the observation after `reset(seed=0)`. Repeatable copies all have the same one."""
    seats: tuple[str, ...] = ()
    batch_class: str | None = None
    """The import path of a feature's `PythonBatch`. A worker does not import it, since it may need JAX."""
    derives_seeds: bool = False
    """Whether an adapter draws the seed that the simulator's own `reset` gets."""
    has_running_statistics: bool = False


class Runner(abc.ABC):
    """Steps one environment. Simulators lose their state when pickled, so a snapshot says how to replay the episode:
    the random state before its reset, the actions and attributes given since, and a running hash of the results.
    """

    description: Description

    def __init__(self, env: Any, index: int, declared: Declarations, warn_once: Warn) -> None:
        self.env = env
        self.index = index
        self.declared = declared
        self.warn_once = warn_once
        self.mask_method: Any = None
        self.slots: list[Slot] = []
        self.steps = self.digest = 0
        self.seed: int | None = None
        self.seed_is_due = False
        self.random_state: Any = None
        self.journal = bytearray()
        self.attributes: dict[int, dict[str, Any]] = {}
        """The attributes that were set, keyed by the step of the episode after which they were set."""
        self.episode_steps = 0
        self.needs_reset = True
        self.episodes_left = math.inf
        self.shown: dict[int, Sequence[Any]] = {}
        """The last results that each seat was given, from the observation to the info."""
        self._helpers: dict[type, Callable[..., Any]] = {}

    @abc.abstractmethod
    def _begin(self, seed: int | None) -> None:
        """Resets the environment, and writes the result to the buffers."""

    @abc.abstractmethod
    def _advance(self) -> None:
        """Steps the environment with the actions in the buffers."""

    @abc.abstractmethod
    def _idle(self) -> None: ...

    @abc.abstractmethod
    def place(self, buffer: int | None) -> str:
        """Names the environment and its current step, for an error message."""

    @contextlib.contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            raise failure(self.place(None), error)  # noqa: B904 (it sets the cause)

    def attach(self, buffers: Sequence[StepBuffer]) -> None:
        self.carried = CarriedState(self.env)
        self.slots = [
            Slot(buffer, self.index, self.declared.mask_key, self.mask_method, self.warn_once) for buffer in buffers
        ]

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
                for slot in self.slots:
                    self.journal += slot.action_row
            self._advance()
        except FAILURES as error:  # A context manager would cost each step a microsecond.
            raise failure(self.place(None), error)  # noqa: B904 (it sets the cause)

    def _reset(self) -> None:
        if self.episodes_left == 0:
            self._idle()
            return
        self.episodes_left -= 1
        seed, self.seed_is_due = self.seed if self.seed_is_due else None, False
        generator = getattr(self.env, "np_random", None) if seed is None else None
        self.random_state = generator.bit_generator.state if isinstance(generator, np.random.Generator) else None
        self.journal.clear()
        self.carried.note_reset()
        if self.attributes:
            self.attributes = {BEFORE_RESET: dict(pair for each in self.attributes.values() for pair in each.items())}
        self.episode_steps = self.digest = 0
        self.needs_reset = False
        self._begin(seed)

    def view(self, seat: int) -> View:
        return View(self.shown[seat][0], self.shown[seat][-1], self.env)

    def set_attr(self, name: str, value: Any) -> None:
        with self._naming_failures():
            attributes.set_on(self.env, name, value)
        self.attributes.setdefault(self.episode_steps, {})[name] = copy.deepcopy(value)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._naming_failures():
            return attributes.call_on(self.env, name, args, kwargs)

    def ask(self, helper: type, *arguments: Any) -> Any:
        with self._naming_failures():
            if helper not in self._helpers:
                self._helpers[helper] = helper(self.env, self.warn_once)
            return self._helpers[helper](*arguments)

    def snapshot(self, shared: Container[int]) -> dict[str, Any]:
        """Returns the runner's state. Objects whose ids are in `shared` belong to the program, and are left out."""
        names = ("seed", "seed_is_due", "random_state", "steps", "episode_steps", "digest")
        journal = np.frombuffer(bytes(self.journal), np.uint8)
        given = [[step, attributes.to_data(each.items())] for step, each in self.attributes.items()]
        episode = {"journal": journal, "attributes": given, "ended": bool(self.needs_reset)}
        return {name: getattr(self, name) for name in names} | episode | {"carried": self.carried.snapshot(shared)}

    def restore(self, snapshot: Mapping[str, Any]) -> str | None:
        """Replays the saved episode. Returns the reason if that did not reach the saved state, and otherwise None."""
        carried = entries_in(snapshot.get("carried"))
        problem = self._return_to(snapshot, before_reset=lambda: None)
        if problem and (moved := self.carried.rewindable(carried)):  # The episode may depend on earlier ones.
            problem = self._return_to(snapshot, before_reset=lambda: self.carried.rewind(moved, carried))
            if problem:  # The values may not fit the rest of the environment.
                for each in moved:
                    assign(each, each.data)
        if not problem and (left := self.carried.restore(carried)):
            self.warn_once(
                f"The environment keeps {', '.join(left[:4])} from one episode to the next, which a resumed run "
                "cannot restore, so the state that belongs with it starts afresh too. If later episodes depend on "
                "it, this run will differ from an uninterrupted one. Keep such state as plain numbers, lists or small "
                "arrays, in the environment itself and not in a wrapper."
            )
        self.steps = snapshot["steps"]
        self.needs_reset = self.needs_reset or snapshot["ended"] or problem is not None
        return problem

    def _return_to(self, snapshot: Mapping[str, Any], before_reset: Callable[[], Any]) -> str | None:
        self.restart(snapshot["seed"], math.inf)
        self.attributes = {}
        due = {step: attributes.from_data(each) for step, each in snapshot["attributes"]}
        problem = None if snapshot["seed_is_due"] else self._replay_journal(snapshot, due, before_reset)
        for step in list(due):
            self._set_due(due, step)
        return problem

    def _set_due(self, due: DueAttributes, step: int) -> None:
        for name, value in due.pop(step, ()):
            self.set_attr(name, value)

    def _replay_journal(
        self, snapshot: Mapping[str, Any], due: DueAttributes, before_reset: Callable[[], Any]
    ) -> str | None:
        journal = io.BytesIO(snapshot["journal"].tobytes())
        try:
            self._set_due(due, BEFORE_RESET)
            before_reset()
            self.step()  # The seeded reset also restores whatever else the environment derives from its seed.
            if snapshot["random_state"] is not None:
                self.env.np_random.bit_generator.state = snapshot["random_state"]
                before_reset()
                self._reset()
            if snapshot["episode_steps"] > MAX_JOURNAL_STEPS:
                return f"its episode is longer than {MAX_JOURNAL_STEPS:,} steps"
            for _ in range(snapshot["episode_steps"]):
                self._set_due(due, self.episode_steps)
                for slot in self.slots:
                    journal.readinto(slot.action_row)
                self.step()
        except EnvError as error:
            return f"replaying its episode failed ({error})"
        return None if self.digest == snapshot["digest"] else "the same seed and actions gave other results"


class EnvRunner(Runner):
    """Runs a Gymnasium environment."""

    def __init__(self, env: Any, index: int, declared: Declarations, warn_once: Warn) -> None:
        mask_key = declared.mask_key
        super().__init__(env, index, declared, warn_once)
        for name in ("observation_space", "action_space", "reset", "step"):
            if not hasattr(env, name):
                raise BellmaxError(f"Expected a Gymnasium environment, but {env!r:.80} has no {name}.")
        with self._naming_failures():
            observation, first_info = readers.unpack(env.reset(seed=0), "reset", readers.RESET)
            method = mask_method_of(env)
            first_info = readers.read_info(first_info, (), warn_once)
        keys = first_info if isinstance(first_info, Mapping) else ()
        in_info = mask_key in keys
        self.declared = declared.given(keys)
        self.mask_method = None if in_info else method
        spec = EnvSpec.of(env.observation_space, env.action_space, in_info or method is not None, self.declared)
        self.description = Description(
            specs=(spec,),
            mask_source=readers.mask_source(spec, mask_key, self.mask_method is not None),
            derives_seeds=any(isinstance(layer, Adapter) for layer in layers.layers(env)),
            has_running_statistics=bool(layers.running_statistics(env)),
        )
        for layer in layers.layers(env):
            if isinstance(layer, WithoutMission) and layer.warning:
                warn_once(layer.warning)
        layers.warn_of_frozen_statistics(env, warn_once)
        with contextlib.suppress(*FAILURES):  # A warning may explain the error, which the first step will raise.
            observation = spec.padded(observation)
            readers.read_mask(spec, mask_key, observation, first_info, self.mask_method, False, warn_once)
            leaves = [np.array(leaf) for leaf in spec.observation.flatten(observation)]
            self.description = self.description._replace(first_observation=checksum(leaves))

    def attach(self, buffers: Sequence[StepBuffer]) -> None:
        super().attach(buffers)
        if self.index == 0:
            spec = self.description.specs[0]
            uses_method = self.mask_method is not None and not spec.mask_key
            self.slots[0].mask_watch = MaskWatch(self.env, spec, self.declared.mask_key, uses_method, self.warn_once)

    def _begin(self, seed: int | None) -> None:
        slot = self.slots[0]
        observation, info = self.shown[0] = readers.unpack(self.env.reset(seed=seed), "reset", readers.RESET)
        slot.write(True, observation, 0.0, False, False, info)
        self.digest = zlib.crc32(slot.row)

    def _advance(self) -> None:
        slot = self.slots[0]
        result = self.env.step(slot.action())
        if type(result) is not tuple or len(result) != 5:
            result = readers.unpack_step(result)
        self.shown[0] = result
        self.needs_reset = slot.write(False, *result)
        self.digest = zlib.crc32(slot.row, self.digest)

    def _idle(self) -> None:
        self.slots[0].write_unseen(first=True, reward=0, terminated=False)

    def place(self, buffer: int | None) -> str:
        return f"Environment {self.index}, step {self.steps}"


def mask_method_of(env: Any) -> Any:
    try:
        return env.get_wrapper_attr("action_masks")
    except AttributeError:
        return getattr(env, "action_masks", None)
