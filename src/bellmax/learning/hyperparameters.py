"""The numbers of a setup that enter compiled programs as an argument, so that runs which differ in them share those."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from bellmax.agents import catalog
from bellmax.compute import trees
from bellmax.learning.pacing import Pace
from bellmax.learning.setup import Setup
from bellmax.maths.schedules import Ramp, Schedule
from bellmax.settings.schema import SomeSettings, alternatives, hints

OF_THE_MODEL = ("min_return", "max_return", "noise_damping")
"""These are part of a model's structure."""
SWITCHES = {"entropy_weight": 0, "initial_kl_weight": 0, "magnet_weight": 0, "target_rate": 1, "weight_averaging": 0}
"""At these values an agent leaves work out."""

Values = Float[Array | np.ndarray, " hyperparameters"]


@dataclasses.dataclass(frozen=True)
class Gap:
    """Where a value was taken out. Arithmetic on it fails, so no program can hold one run's value by mistake."""

    place: int


def split(setup: Setup) -> tuple[Setup, Values]:
    """The setup with gaps, and what fills them. A user's agent may branch on its settings, and so keeps them."""
    values: list[float] = []

    def gap(value: Any) -> Any:
        if isinstance(value, str):
            return value
        values.append(value)
        return Gap(len(values) - 1)

    def taken_out(name: str, hint: Any, value: Any) -> Any:
        if value is None or name in OF_THE_MODEL or value == SWITCHES.get(name):
            return value
        if Schedule in alternatives(hint):
            return Ramp(*map(gap, Ramp.of(value)))
        if name == "updates_per_step":
            return Pace(*map(gap, Pace.of(value)))
        return gap(value) if isinstance(value, float) or name == "fit_gamma" else value

    def emptied(settings: SomeSettings) -> SomeSettings:
        named = hints(type(settings)).items()
        return trees.replaced(
            settings, **{name: taken_out(name, hint, getattr(settings, name)) for name, hint in named}
        )

    if catalog.is_built_in(setup.agent):
        replay = None if setup.replay is None else emptied(setup.replay)
        setup = dataclasses.replace(setup, agent=emptied(setup.agent), replay=replay)
    return setup, np.array(values, np.float32)


def filled(form: Setup, values: Values) -> Setup:
    """The inverse of `split`, for values that may be traced."""

    def value_of(part: Any) -> Any:
        if isinstance(part, Ramp | Pace):
            return type(part)(*map(value_of, part))
        return values[part.place] if isinstance(part, Gap) else part

    def completed(settings: SomeSettings) -> SomeSettings:
        return trees.replaced(settings, **{name: value_of(part) for name, part in vars(settings).items()})

    if not len(values):
        return form
    replay = None if form.replay is None else completed(form.replay)
    return dataclasses.replace(form, agent=completed(form.agent), replay=replay)
