"""A learner's compiled programs, which the runs of a process share.

They hold no state. Traced hyperparameters are among their arguments, so changing one does not recompile.
"""

import dataclasses
import functools
import uuid
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bellmax.agents import catalog
from bellmax.compute import platforms, trees
from bellmax.compute.devices import Devices
from bellmax.compute.keys import KeyData, seed_key
from bellmax.compute.packing import Packed, Packing
from bellmax.compute.programs import Reusing
from bellmax.data.experience import Rollout
from bellmax.learning.pacing import Pace
from bellmax.learning.report import Report
from bellmax.learning.setup import Setup
from bellmax.learning.updates import update_for
from bellmax.learning.updates.base import LearnerState, Update
from bellmax.maths.schedules import Clock, Ramp, Schedule
from bellmax.policies.engine import Structure
from bellmax.policies.function import PolicyFunction
from bellmax.replay.store import Inlet
from bellmax.settings.schema import SomeSettings, Traced, alternatives, hints, traced_mark

MAX_SETUPS = 8
MAX_PROGRAMS = 16
QUICK_COMPILATION = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}

Values = Float[Array | np.ndarray, " hyperparameters"]
Program = Callable[..., Any]
"""A compiled call. One that borrows replay maps `(inlet, packed, ...)` to `inlet, (packed, result)`."""


@dataclasses.dataclass(frozen=True)
class Placeholder:
    """Stands in for a traced value. Arithmetic on it fails, so no program can hold one run's value by mistake."""

    place: int


def split_hyperparameters(setup: Setup) -> tuple[Setup, Values]:
    """Returns the setup with placeholders for its traced values, and those values.

    A user's agent may branch on its settings, so none of them is traced.
    """
    values: list[float] = []

    def placeholder(value: Any) -> Any:
        if isinstance(value, str):
            return value
        values.append(value)
        return Placeholder(len(values) - 1)

    def taken_out(hint: Any, value: Any) -> Any:
        mark = traced_mark(hint) or Traced(when=lambda value: isinstance(value, float | Schedule))
        if value is None or not mark.when(value):
            return value
        if Schedule in alternatives(hint):
            return Ramp(*map(placeholder, Ramp.of(value)))
        return Pace(*map(placeholder, Pace.of(value))) if mark.as_fraction else placeholder(value)

    def emptied(settings: SomeSettings) -> SomeSettings:
        named = {name: taken_out(hint, getattr(settings, name)) for name, hint in hints(type(settings)).items()}
        return trees.replaced(settings, **named, given_names=frozenset())

    if catalog.is_built_in(setup.agent):
        replay = None if setup.replay is None else emptied(setup.replay)
        setup = dataclasses.replace(setup, agent=emptied(setup.agent), replay=replay)
    return setup, np.array(values, np.float32)


def with_hyperparameters(template: Setup, values: Values) -> Setup:
    """The inverse of `split_hyperparameters`, for values that may be traced."""

    def value_of(part: Any) -> Any:
        if isinstance(part, Ramp | Pace):
            return type(part)(*map(value_of, part))
        return values[part.place] if isinstance(part, Placeholder) else part

    def completed(settings: SomeSettings) -> SomeSettings:
        return trees.replaced(settings, **{name: value_of(part) for name, part in vars(settings).items()})

    if not len(values):
        return template
    replay = None if template.replay is None else completed(template.replay)
    return dataclasses.replace(template, agent=completed(template.agent), replay=replay)


class Programs:
    """The compiled programs of one setup. They work on a packed state that begins with the hyperparameters."""

    def __init__(
        self, template: Setup, count: int, devices: Devices, platform: platforms.Platform, private: bool
    ) -> None:
        self._template = template
        self._devices = devices
        self._private = private
        self.code_version = uuid.uuid4() if private else None
        init = jax.jit(
            lambda values, *start: update_for(with_hyperparameters(template, values)).init(*start), inline=True
        )
        values = np.ones(count, np.float32)
        self.shapes: LearnerState = init.eval_shape(values, seed_key(0, "shapes"), Clock.at(0))
        self._packing = Packing((values, self.shapes), platform.packed_size)
        self.carry = update_for(with_hyperparameters(template, values)).carry_in(self.shapes)
        self.exploring = Structure(self._exploring, private)
        self.compiled = functools.lru_cache(MAX_PROGRAMS)(self.compile)

        def fresh(values: Values, key: KeyData, clock: Clock) -> Packed:
            return self._packing.pack((values, init(values, key, clock)))

        # It runs once, so compiling it well would cost more than it saves.
        self.fresh = (Reusing if private else jax.jit)(fresh, compiler_options=QUICK_COMPILATION)

    def compile(
        self, work: Callable[..., Any], *static: Any, lent: bool = False, has_users_code: bool = False
    ) -> Program:
        """Compiles `work(programs, *static, ...)`. `compiled` does the same, and caches the result for later runs.

        Only replay that is `lent` is donated. The rest stays, so policies remain valid and a NaN can be rejected.
        """

        def call(*arguments: Any) -> Any:
            return work(self, *static, *arguments)

        call.__name__ = work.__name__
        if self._private or has_users_code:
            return Reusing(call, self._devices.jit, donate_argnums=(0,) * lent)
        return self._devices.jit(call, donate_argnums=(0,) * lent)

    def state_in(self, packed: Packed) -> LearnerState:
        state: LearnerState = self._packing.unpack(packed)[1]
        return state

    def opened(self, packed: Packed) -> tuple[Any, LearnerState]:
        """Returns the update with this run's hyperparameters, and the unpacked state."""
        values, state = self._packing.unpack(packed)
        return update_for(with_hyperparameters(self._template, values), self.carry), state

    def with_state(self, packed: Packed, state: LearnerState) -> Packed:
        pack = self._packing.pack if isinstance(packed[0], jax.core.Tracer) else self._packing.pack_on_host
        return pack((*self._packing.leaves(packed, 1), state))

    def learn(self, inlet: Inlet | None, packed: Packed, rollout: Rollout) -> tuple[Any, tuple[Packed, Report]]:
        """One round of learning, as a pure function that a driver may build into a larger program."""
        update, state = self.opened(packed)
        state, inlet, report = update.learn(state, inlet, update.joined(rollout, jnp))
        return inlet, (self.with_state(packed, state), report)

    def _exploring(self, packed: Packed) -> PolicyFunction:
        update: Update
        update, state = self.opened(packed)
        return dataclasses.replace(update.exploring(state), code_version=self.code_version)


_shared = functools.lru_cache(MAX_SETUPS)(Programs)


def programs_for(setup: Setup, devices: Devices) -> tuple[Programs, Values]:
    """Returns the programs and hyperparameter values. A user's code may have changed, so it is traced again."""
    template, values = split_hyperparameters(setup)
    private = setup.has_users_code
    return (Programs if private else _shared)(template, len(values), devices, platforms.current(), private), values
