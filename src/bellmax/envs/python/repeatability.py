"""The check that an environment repeats from its seed, and that its copies do not disturb each other.

It records the first episode of the first copy. If that copy's variables look suspicious, it later replays the episode
while the others wait, and warns only if the results differ. So a healthy simulator takes few extra steps or none.
"""

import copy
import math
import time
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from gymnasium.vector import AsyncVectorEnv

from bellmax.data.experience import TimeStep, map_arrays
from bellmax.envs import layers
from bellmax.envs.python import suspects
from bellmax.envs.python.carried import entries_in
from bellmax.envs.python.runner import Runner
from bellmax.envs.python.variables import Reading, Variable, assign, attributes_of, checksum, ids_of, outside_of
from bellmax.errors import EnvError

MAX_RECORDED_STEPS = 1_000
REPLAY_SECONDS = 5.0
"""The time limit of a replay. A slow simulator replays only as much as fits in it."""
BRIEF_STEPS = 16
"""The length of a brief replay, which is used when suspicion is slight or the run is long."""
LONG_RUN = 10_000
"""After this many steps of one copy, a brief replay is cheap enough to do without any suspicion."""


class Event(NamedTuple):
    actions: list[bytes] | None
    """The action for each slot, or None for a reset."""
    digest: int


def _set_back(variables: list[Variable], reading: Reading) -> None:
    for each in variables:
        earlier = reading.own.get(each.name) or reading.shared.get(each.name)
        if earlier and type(earlier.value) is type(each.value) and earlier.data is not None:
            assign(each, earlier.data)


class RepeatabilityCheck:
    """Steps a runner for its group, and checks it. `other_batches` returns the simulators of other open batches."""

    def __init__(self, runner: Runner, factory: Any, other_batches: Callable[[], list[Any]]) -> None:
        self._runner = runner
        self._factory = factory
        self._other_batches = other_batches
        self._is_wanted = self._is_done = self._has_warned = self._awaits_start = False
        self._copies = 1
        self._seconds = REPLAY_SECONDS
        self.forget()

    def begin(self, copies: int, seconds: float) -> None:
        """Turns the check on, starting at the next seeded reset."""
        self._is_wanted = self._awaits_start = True
        self._copies, self._seconds = copies, seconds

    def forget(self) -> None:
        """Drops the recording, since the environment has been changed on purpose."""
        self._start: tuple[int | None, int] | None = None
        """The last seed, and the digest of the reset that got it."""
        self._events: list[Event] = []
        self._readings: list[Reading] = []
        """Taken before and after the seeded reset, at the recording's end, and at the next episode's start and end."""
        self._is_recording = False

    def step(self) -> None:
        runner = self._runner
        if runner.needs_reset and runner.episodes_left and self._is_wanted:
            # An evaluation seeds every episode, and only its first is recorded.
            if runner.seed_is_due and (self._awaits_start or self._is_recording):
                self._seeded_reset()
            else:
                self._later_reset()
        elif self._is_recording and not runner.needs_reset:
            actions = [bytes(slot.action_row) for slot in runner.slots]
            runner.step()
            self._events.append(Event(actions, self._digest()))
            if runner.needs_reset or len(self._events) > MAX_RECORDED_STEPS:
                self._is_recording = False
                self._readings.append(self._read())
        else:
            runner.step()

    def _later_reset(self) -> None:
        if len(self._readings) == 4:  # The second episode has ended.
            self._readings.append(self._read())
            if self._is_suspicious():
                self._replay()
        self._runner.step()
        if self._is_recording:
            self._events.append(Event(None, self._digest()))
        elif len(self._readings) == 3:
            self._readings.append(self._read())

    def _seeded_reset(self) -> None:
        runner, earlier = self._runner, self._start
        self._awaits_start = False
        self.forget()
        before = [] if self._is_done else [self._read()]
        runner.step()
        self._start = runner.seed, self._digest()
        if before:
            self._readings = [*before, self._read()]
            self._events, self._is_recording = [Event(None, self._digest())], True
        if earlier and earlier[0] == runner.seed and earlier != self._start:
            self._warn(suspects.message())

    @property
    def is_pending(self) -> bool:
        return len(self._events) > 1

    def conclude(self, stays_open: bool) -> None:
        """Ends a check that is pending. The first copy may then start a new episode.

        The caller may still look at an environment that `stays_open`, so it is reset only if it looks suspicious.
        """
        now = self._read()
        is_changed = self._is_changed_by_program(now)
        self._readings.append(now)
        # Only a reset shows whether a shared number that has grown is a counter or the state of an episode.
        has_grown = set(suspects.changed(self._readings[1].shared, now.shared)) - now.generators.keys()
        is_opaque = not suspects.is_transparent(now) or (len(self._readings) <= 4 and bool(has_grown))
        is_worth_a_reset = is_opaque and not stays_open
        if not is_changed and (self._is_suspicious() or suspects.has_hidden_sources(now) or is_worth_a_reset):
            self._replay()
        elif is_opaque and not is_changed:
            self._readings.pop()
        else:
            self._end()

    def _is_changed_by_program(self, now: Reading) -> bool:
        """Whether the program has set a shared variable that the first episodes left alone, as a curriculum does."""
        first, *later = self._readings
        in_play = {name for each in later for name in suspects.changed(first.shared, each.shared)}
        set_outside = set(suspects.changed(first.shared, now.shared)) - in_play - now.generators.keys()
        return len(later) > 2 and not suspects.overwritten(self._readings) and bool(set_outside & first.shared.keys())

    def _is_suspicious(self) -> bool:
        return bool(self._shared(self._readings) or suspects.unseeded(self._readings))

    def _replay(self) -> None:
        """Replays the recording, and leaves the runner, the generators and the carried state as it found them."""
        runner, found = self._runner, self._read()
        kept = {name: copy.copy(value) if name == "journal" else value for name, value in vars(runner).items()}
        rows = [bytes(slot.row) for slot in runner.slots]
        carried = entries_in(runner.carried.snapshot(ids_of(list(found.shared.values()))))
        message, counters = self._compare(found)
        runner.carried.restore(carried)
        now = self._read()
        _set_back([*now.generators.values(), *(now.own[name] for name in counters if name in now.own)], found)
        vars(runner).update(kept, needs_reset=True)
        for slot, row in zip(runner.slots, rows, strict=True):
            slot.row[:] = row
        if message:
            self._warn(message)
        self._end()

    def _compare(self, found: Reading) -> tuple[str | None, list[str]]:
        """Returns the warning that is due, if any, and the names of the counters that the replay has moved."""
        is_hidden = suspects.has_hidden_sources(found)
        brief = 1 + BRIEF_STEPS * (is_hidden or self._runner.steps >= LONG_RUN)
        differs_at = self._first_difference(range(1))
        start, restart = self._readings[1], self._read()
        counters = suspects.counters(start, restart)
        if differs_at == 0 and counters:  # The observation may show a count of days, which a new run would repeat.
            _set_back([restart.own[name] for name in counters], self._readings[0])
            differs_at = self._first_difference(range(1))

        readings = [*self._readings, found, restart]
        shared = self._shared(readings)
        if shared and self._copies == 1:
            return suspects.message(shared), counters
        unlike = [name for name in suspects.changed(start.generators, restart.generators) if name in start.own]
        generators = list(dict.fromkeys(suspects.unseeded(readings) + unlike))
        if differs_at is None:
            differs_at = self._first_difference(range(len(self._events))[1 : None if shared or generators else brief])
        if differs_at is None:
            return None, counters

        # A run repeats if the difference comes from state that each copy carries from one episode to the next.
        is_carried = suspects.is_transparent(found) or (
            (counters or self._copies > 1) if differs_at == 0 else (counters and not is_hidden)
        )
        return suspects.message(shared, generators) if shared or generators or not is_carried else None, counters

    def _first_difference(self, indices: range) -> int | None:
        """Replays events up to the first that differs, and returns its index. Later actions may be illegal."""
        runner, deadline = self._runner, time.monotonic() + self._seconds
        for index in indices:
            if time.monotonic() > deadline:
                break
            actions, digest = self._events[index]
            if index == 0 and self._start:
                runner.restart(self._start[0], math.inf)
            runner.needs_reset = actions is None
            for slot, action in zip(runner.slots, actions or (), strict=False):
                slot.action_row[:] = action
            try:
                runner.step()
            except EnvError:
                return index
            if self._digest() != digest:
                return index
        return None

    def _shared(self, readings: list[Reading]) -> list[str]:
        """Returns the names of the variables through which other copies or batches may disturb this copy."""
        if self._copies > 1:
            return suspects.overwritten(readings) + suspects.connections(readings[-1].shared)
        # A lone copy is disturbed only by another batch, at moments that no recording covers.
        at_reset = suspects.overwritten(readings[2:4]) + suspects.overwritten(readings[-2:])
        others = self._other_batches() if at_reset else []
        theirs = [each for env in others for each in (*attributes_of(env), *outside_of(env, None))]
        ids, names = ids_of(theirs), {each.name for each in theirs if each.layer is None}
        shared = (each for name, each in readings[-1].shared.items() if name in at_reset)
        return [each.name for each in shared if each.name in names or id(each.value) in ids or id(each.holder) in ids]

    def _end(self) -> None:
        self._is_done, self._is_recording = True, False
        self._events, self._readings = [], []

    def _warn(self, message: str) -> None:
        """Warns once, unless the user has asked for running statistics, which change the observations too."""
        if not self._has_warned and not layers.running_statistics(self._runner.env):
            self._runner.warn_once(message)
        self._has_warned = True

    def _read(self) -> Reading:
        getattr(self._runner.env, "np_random", None)  # Gymnasium makes it on first use, which is no draw.
        return Reading.of(self._runner.env, self._factory)

    def _digest(self) -> int:
        """Returns a checksum of the last step, without a single player's kept info, which may hold a timestamp."""
        runner = self._runner
        if runner.description.seats:
            return runner.digest
        row = runner.slots[0].row
        return zlib.crc32(row[: len(row) - 4 * len(runner.description.specs[0].info)])


class VectorCheck:
    """Checks a vector environment, by replaying the first steps after a seeded reset, until an episode ends."""

    def __init__(self, vector: Any, seed: int | list[int]) -> None:
        self._vector = vector
        self.seed = seed
        self._readings = [Reading.of(vector, None)]
        self._events: list[tuple[Any, int]] = []
        self._is_recording = True

    def add(self, action: Any, step: TimeStep) -> None:
        """Records a step. The action is None for a reset."""
        if self._is_recording:
            self._events.append((copy.deepcopy(action), _step_digest(step)))
            self._is_recording = len(self._events) <= BRIEF_STEPS and not step.last.any()
            if len(self._events) == 1:
                self._readings.append(Reading.of(self._vector, None))

    def replay(self, play: Callable[[Any], TimeStep], steps: int) -> str | None:
        """Returns the warning that is due, if any. `play` takes an action, or None to reset, first with the seed."""
        found = Reading.of(self._vector, None)
        generators = suspects.unseeded([*self._readings, found]) if len(self._events) > 1 else []
        if len(self._events) < 2 or (not generators and suspects.is_transparent(found)):
            return None
        is_visible = not isinstance(self._vector.unwrapped, AsyncVectorEnv)
        is_suspicious = bool(generators) or (is_visible and suspects.has_hidden_sources(found))
        differs = self._differs(play, self._events[:1])
        carries_state = suspects.counters(self._readings[1], Reading.of(self._vector, None))
        if not differs and (is_suspicious or steps >= LONG_RUN):
            differs = self._differs(play, self._events[1:])
        return suspects.message(generators=generators) if differs and (is_suspicious or not carries_state) else None

    def _differs(self, play: Callable[[Any], TimeStep], events: list[tuple[Any, int]]) -> bool:
        try:
            return any(_step_digest(play(action)) != digest for action, digest in events)
        except EnvError:
            return True


def _step_digest(step: TimeStep) -> int:
    return checksum(map_arrays(lambda array: array.tobytes(), (step.observation, step.reward, step.last)))
