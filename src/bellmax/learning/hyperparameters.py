"""Traced hyperparameters are arguments of the compiled programs, so runs that differ only in them share those."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from bellmax.agents import catalog
from bellmax.compute import trees
from bellmax.learning.pacing import Pace
from bellmax.learning.setup import Setup
from bellmax.maths.schedules import Ramp, Schedule
from bellmax.settings.schema import SomeSettings, Traced, alternatives, hints, traced_mark

Values = Float[Array | np.ndarray, " hyperparameters"]


@dataclasses.dataclass(frozen=True)
class Placeholder:
    """Stands in for a traced value. Arithmetic on it fails, so no program can hold one run's value by mistake."""

    place: int


def split(setup: Setup) -> tuple[Setup, Values]:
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


def filled(form: Setup, values: Values) -> Setup:
    """The inverse of `split`, for values that may be traced."""

    def value_of(part: Any) -> Any:
        if isinstance(part, Ramp | Pace):
            return type(part)(*map(value_of, part))
        return values[part.place] if isinstance(part, Placeholder) else part

    def completed(settings: SomeSettings) -> SomeSettings:
        return trees.replaced(settings, **{name: value_of(part) for name, part in vars(settings).items()})

    if not len(values):
        return form
    replay = None if form.replay is None else completed(form.replay)
    return dataclasses.replace(form, agent=completed(form.agent), replay=replay)
