"""What all adapters to Gymnasium share: its spaces, seeding and rendering."""

import contextlib
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

from bellmax.tf_agents.py_environment import rendered


class Adapter(gymnasium.Env):
    def __init__(self, original: Any) -> None:
        self.original, self.render_mode = original, "rgb_array"
        if hasattr(original, "action_masks"):
            self.action_masks = original.action_masks

    def _next_seed(self, seed: int | None) -> int:
        """Returns an episode's seed. It comes from `np_random`, so that a resumed run can reproduce the episode."""
        super().reset(seed=seed)
        return int(self.np_random.integers(2**31))

    def render(self) -> Any:
        if not hasattr(self.original, "render"):
            raise NotImplementedError
        return rendered(self.original.render, "rgb_array")

    def close(self) -> None:
        getattr(self.original, "close", lambda: None)()


class ForeignEnv:
    """A feature's adapter for an interface that is not Gymnasium's. Its attributes are Bellmax's own state."""

    runner: ClassVar[str]
    """The import path of the `Runner` that steps it."""


def derived_seed(seed: int) -> int:
    """Returns the seed that an adapter gives its simulator in an episode that begins with `reset(seed=seed)`."""
    return int(np.random.default_rng(seed).integers(2**31))


def offer_seed(env: Any, seed: int) -> bool:
    """Seeds the environment if it supports that, and returns whether it did."""
    with contextlib.suppress(NotImplementedError):
        if callable(method := getattr(env, "seed", None)):
            method(seed)
            return True
    return False


def gymnasium_space(space: Any) -> Any:
    """Converts a space of Gym or gymnax to Gymnasium's. An unknown one is left for the spec to refuse by path."""
    kinds = {cls.__name__ for cls in type(space).__mro__}
    if isinstance(space, spaces.Space):
        return space
    if "Dict" in kinds:
        return spaces.Dict([(key, gymnasium_space(part)) for key, part in space.spaces.items()])
    if "Tuple" in kinds:
        return spaces.Tuple(map(gymnasium_space, space.spaces))
    if "Box" in kinds:
        return box(space.shape, space.dtype, space.low, space.high)
    if "Discrete" in kinds:
        return spaces.Discrete(int(space.n), start=int(getattr(space, "start", 0)))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec)
    return spaces.MultiBinary(space.n) if "MultiBinary" in kinds else space


def box(shape: Any, dtype: Any, low: Any, high: Any) -> spaces.Box:
    shape, dtype = tuple(np.atleast_1d(shape).astype(int).tolist()), np.dtype(dtype)
    low, high = (np.broadcast_to(np.asarray(bound).astype(dtype), shape) for bound in (low, high))
    return spaces.Box(low, high, shape, dtype.type)
