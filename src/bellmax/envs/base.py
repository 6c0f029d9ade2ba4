"""The one batched interface to environments of every kind."""

import abc
import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from bellmax.data import spaces
from bellmax.data.experience import TimeStep
from bellmax.data.specs import EnvSpec
from bellmax.envs import attributes
from bellmax.envs.rules import Question, RuleCopies, View
from bellmax.envs.source import Env
from bellmax.envs.watch import BrokenOffWatch, InfoWatch, TimeLimitWatch
from bellmax.errors import BellmaxError, WarnOnce
from bellmax.settings import checked


class Envs(abc.ABC):
    """`num_envs` environments stepped together. Each resets on the step after its episode ends."""

    spec: EnvSpec
    num_envs: int
    workers: int = 0
    seats: tuple[str, ...] = ()
    """The names of the players, where there are several."""
    mask_source: str | None
    """A description of where the masks come from."""
    shows_simulators = False
    """Whether a rule can be given each environment as `env=`."""
    steps_idle_members = False
    """Whether the simulators of environments that idle are stepped all the same."""
    has_running_statistics = False
    """Whether a wrapper normalizes by statistics that a fresh copy of the environment would lack."""
    _claim: object = None

    def __init__(self, source: Env, num_envs: int, warn_once: WarnOnce) -> None:
        self.source = source
        self.num_envs = num_envs
        self.warn_once = warn_once
        self._time_limits = TimeLimitWatch(warn_once)
        self._kept_info = InfoWatch(source.declarations, self.info_keys, warn_once)
        self._breaks = BrokenOffWatch(warn_once)
        self._is_watched = False

    @abc.abstractmethod
    def step(self, action: Any) -> TimeStep:
        """Takes one action for each environment, `[B, ...]`. Those that reset ignore theirs."""

    def reset(self, seed: int | None = None) -> TimeStep:
        """Starts a new episode everywhere."""
        self.restart(seed)
        return self.step(self.spec.layout.random(np.random.default_rng(0), self.num_envs))

    @property
    def columns(self) -> int:
        """The batch size of the rollouts that these environments produce."""
        return self.num_envs

    def random_play(self, seed: int) -> Iterator[tuple[Any, float]]:
        """Yields a reset and then steps under uniformly random legal actions, each with the seconds that it took."""
        rng = np.random.default_rng(seed)
        step = self.reset(seed)
        yield step, 0.0
        while True:
            action = self.spec.layout.random(rng, self.num_envs, self.spec.unpack(step.mask))
            start = time.perf_counter()
            step = self.step(action)
            yield step, time.perf_counter() - start

    @abc.abstractmethod
    def restart(self, seed: int | None = None, players: int | None = None) -> None:
        """Makes the next step start new episodes.

        With `players`, only that many environments play, for one episode each. One that does not
        play idles, and all its rows are `first`.
        """

    @abc.abstractmethod
    def begin(self, seeds: Sequence[int]) -> list[int]:
        """Makes the next step start one episode for each seed, in the first environments. The others idle.

        It returns the seeds that the simulators' own `reset` gets, which an adapter may derive from the given ones.
        """

    def simulators(self) -> list[Any]:
        """Returns the environments that lie in this process."""
        return []

    def awaits_action(self) -> np.ndarray:
        """Returns which environments may use their next action. `answers` leaves out any other that is asked."""
        return np.ones(self.num_envs, bool)

    def answers(self, rule: RuleCopies, questions: Mapping[int, Question], step: TimeStep, seat: int) -> dict[int, Any]:
        """Returns a rule's answers in the environments at these indices. `step` is the seat's last step."""
        views = {index: self.view(step, index) for index in questions}
        return rule.answers(views, questions, seat, self.warn_once)

    def view(self, step: TimeStep, index: int) -> View:
        """Rebuilds an environment's results from its step, where Python never saw the originals."""
        spec, row = self.spec, step[index, ...]
        stored = spaces.pairs(spec.observation, row.observation)
        observation = spec.observation.unflatten([leaf.member(np.asarray(value, leaf.dtype)) for leaf, value in stored])
        if spec.mask_key:
            observation[spec.mask_key] = spec.unpack(row.mask).astype(np.int8)
        return View(observation, {key: float(value) for key, value in (row.info or {}).items()}, None)

    def set_attr(self, name: str, value: Any) -> None:
        """Gives each environment's attribute a copy of `value`, which outlives a worker's restart and a resume.

        The attribute must exist, on the environment or on a wrapper.
        """
        self._set_attr(checked(name, str, "An attribute's name"), value)
        if not attributes.is_data(value):
            self.warn_once(
                f"The value of {name} is a Python object, which no checkpoint holds. Set it again on resuming."
            )

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Returns each environment's result of a method, or value of an attribute. A resume does not repeat calls."""
        return self._call(checked(name, str, "An attribute's name"), args, kwargs)

    @abc.abstractmethod
    def _set_attr(self, name: str, value: Any) -> None: ...

    @abc.abstractmethod
    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]: ...

    def watch(self, arrivals: TimeStep) -> None:
        """Takes the next `[T, B]` steps of training, and warns of faults that show only over many steps."""
        self._is_watched = True
        self._kept_info.add(arrivals)
        self._breaks.add(arrivals)
        if self.source.truncation_is_terminal is None:
            self._time_limits.add(arrivals)

    def report_missing(self, keys: Sequence[str]) -> None:
        """Warns of keys of info that no step has given, or refuses one that has a limit and looks misspelt."""
        self._kept_info.report(keys, only_misspelt=False)

    def check_repeatability(self) -> None:  # noqa: B027 (a compiled environment is a pure function of its key)
        """From the next seeded reset on, warns if the environments ignore their seed or disturb each other."""

    def conclude(self, stays_open: bool = False) -> None:
        """Warns of kept info keys that no step has given. With `stays_open`, more steps may follow."""
        if self._is_watched:
            self._kept_info.conclude()

    def info_keys(self) -> list[str]:
        """Returns the keys that info has had so far, or nothing if `Env(info=)` keeps none."""
        return []

    def claim(self) -> object:
        """Returns a token for the collector that has just reset or restored the batch. Earlier tokens become void."""
        self._claim = object()
        return self._claim

    def is_claimed_by(self, token: object) -> bool:
        return self._claim is token

    @abc.abstractmethod
    def snapshot(self) -> Any:
        """Returns the state of the environments as data for a file."""

    @abc.abstractmethod
    def restore(self, snapshot: Any) -> None:
        """Returns to a snapshot. An environment that cannot do so warns, and starts a new episode."""

    def close(self) -> None:  # noqa: B027 (some kinds hold nothing)
        """Releases the environments and their processes."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        with contextlib.closing(self):
            if error is None:
                self.conclude()


def member_seed(seed: int, index: int, generation: int = 0) -> int:
    """Returns a seed that depends on the environment's index, and never on which worker holds it."""
    # Some simulators take only 31 bits.
    return int(np.random.SeedSequence(seed, spawn_key=(index, generation)).generate_state(1)[0] >> 1)


def require_fixed_sets(spec: EnvSpec, kind: str) -> None:
    for each in spec.sets:
        if each.form != "arrays":
            raise BellmaxError(f"{kind} needs its set {each.path!r} as padded arrays, with Set(present=).")
