"""The check that the authors of TF-Agents environments run on them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bellmax.tf_agents.array_spec import SpecError, add_outer_dims_nest, bounds, map_specs, sample_spec_nest
from bellmax.tf_agents.py_environment import PyEnvironment, batch_shape

__all__ = ["validate_py_environment"]


def validate_py_environment(
    environment: PyEnvironment,
    episodes: int = 5,
    observation_and_action_constraint_splitter: Callable[[Any], tuple[Any, Any]] | None = None,
) -> None:
    """Plays at random until `episodes` episodes have ended, and raises a `ValueError` at an array that breaks its spec.

    It is stricter than training, which converts dtypes and lets values exceed their bounds. The splitter returns an
    observation's features and its mask.
    """
    batch = batch_shape(environment)
    specs = add_outer_dims_nest(environment.time_step_spec(), batch)
    action_spec = environment.action_spec()
    splitter = observation_and_action_constraint_splitter
    rng = np.random.default_rng(0)
    step = environment.reset()
    ended = 0
    while ended < episodes:
        for name in ("observation", "reward", "discount"):
            map_specs(_require_member, getattr(specs, name), getattr(step, name), name=name)
        ended += int(np.sum(step.is_last()))
        if np.all(step.is_last()):
            step = environment.reset()
        elif splitter:
            step = environment.step(_legal_action(action_spec, splitter(step.observation)[1], batch, rng))
        else:
            step = environment.step(sample_spec_nest(action_spec, rng, batch))


def _legal_action(spec: Any, mask: Any, batch: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    scores = np.where(mask, rng.random(np.shape(mask)), -1)
    return np.asarray(scores.argmax(-1).reshape(batch + spec.shape) + spec.minimum, spec.dtype)


def _require_member(name: str, spec: Any, value: Any) -> None:
    array = np.asarray(value)
    if array.shape != spec.shape or array.dtype != spec.dtype:
        raise SpecError(
            f"{name} is {array.dtype} of the shape {array.shape}, and its spec says {spec.dtype} and {spec.shape}."
        )
    low, high = bounds(spec)
    if not np.all((low <= array) & (array <= high)):
        raise SpecError(f"{name} must be from {low} to {high}, but is {array!s:.80}.")
