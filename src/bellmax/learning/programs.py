"""A learner's compiled programs. They hold no state and no hyperparameter, so the runs of a process share them."""

import dataclasses
import functools
import uuid
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellmax.compute import platforms
from bellmax.compute.devices import Devices
from bellmax.compute.keys import KeyData, seed_key
from bellmax.compute.packing import Packed, Packing
from bellmax.compute.programs import Reusing
from bellmax.data.experience import Rollout
from bellmax.learning import hyperparameters
from bellmax.learning.hyperparameters import Values
from bellmax.learning.report import Report
from bellmax.learning.setup import Setup
from bellmax.learning.updates import LearnerState, Update, update_for
from bellmax.maths.schedules import Clock
from bellmax.policies.engine import Structure
from bellmax.policies.function import PolicyFunction
from bellmax.replay.store import Inlet

MAX_SETUPS = 8
MAX_PROGRAMS = 16
QUICK_COMPILATION = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}

Program = Callable[..., Any]
"""One that is lent replay maps `(inlet, packed, ...)` to `inlet, (packed, result)`."""


class Programs:
    """They work on a packed state, which has the hyperparameters' values in front."""

    def __init__(self, form: Setup, count: int, devices: Devices, platform: platforms.Platform, private: bool) -> None:
        self._form = form
        self._devices = devices
        self._private = private
        self.code_version = uuid.uuid4() if private else None
        init = jax.jit(lambda values, *start: update_for(self._filled(values)).init(*start), inline=True)
        values = np.ones(count, np.float32)
        self.shapes: LearnerState = init.eval_shape(values, seed_key(0, "shapes"), Clock.at(0))
        self._packing = Packing((values, self.shapes), platform.packed_size)
        self.carry = update_for(self._filled(values)).carry_in(self.shapes)
        self.exploring = Structure(self._exploring, private)
        self.compiled = functools.lru_cache(MAX_PROGRAMS)(self.compile)

        def fresh(values: Values, key: KeyData, clock: Clock) -> Packed:
            return self._packing.pack((values, init(values, key, clock)))

        # It runs once, so compiling it well would cost more than it saves.
        self.fresh = (Reusing if private else jax.jit)(fresh, compiler_options=QUICK_COMPILATION)

    def compile(
        self, work: Callable[..., Any], *static: Any, lent: bool = False, has_users_code: bool = False
    ) -> Program:
        """`work(programs, *static, ...)` as a compiled call. `compiled` keeps it for later runs.

        Only replay that is `lent` is donated. The rest stays, so policies remain valid and a NaN can be turned away.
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
        """The update with this run's hyperparameters, and its state."""
        values, state = self._packing.unpack(packed)
        return update_for(self._filled(values), self.carry), state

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

    def _filled(self, values: Values) -> Setup:
        return hyperparameters.filled(self._form, values)


_shared = functools.lru_cache(MAX_SETUPS)(Programs)


def programs_for(setup: Setup, devices: Devices) -> tuple[Programs, Values]:
    """With the values of its hyperparameters. A user's code may have changed since the last run, and is traced anew."""
    form, values = hyperparameters.split(setup)
    private = setup.has_users_code
    return (Programs if private else _shared)(form, len(values), devices, platforms.current(), private), values
