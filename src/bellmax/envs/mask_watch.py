"""Warns of a second mask that contradicts the one which Bellmax found at an environment's first reset."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bellmax.data.declarations import MASK_KEY
from bellmax.data.masks import Warn
from bellmax.data.specs import EnvSpec
from bellmax.envs import attributes

WATCHED_STEPS = 200
METHOD = "action_masks"
SIMILAR_NAMES = ("action_masks", "action_mask", "valid_action_mask", "legal_actions_mask", "legal_action_mask")


class MaskWatch:
    """Looks at an environment's first steps for a mask that is not the one in use."""

    def __init__(self, env: Any, spec: EnvSpec, key: str, uses_method: bool, warn_once: Warn) -> None:
        self._env = env
        self._spec = spec
        self._key = key
        self._uses_method = uses_method
        self._warn_once = warn_once
        self.steps_left = WATCHED_STEPS if spec.layout.sizes else 0

    def add(self, observation: Any, info: Any, used: np.ndarray | None) -> None:
        """Takes a step that does not end its episode. `used` is the mask in use, with a flag for each action."""
        self.steps_left -= 1
        for source, give in self._unused(observation, info).items():
            with contextlib.suppress(Exception):  # A value that cannot be read is not a mask.
                other = self._spec.legal(self._spec.padded(observation), give(), ())
                if ((True if used is None else used) & ~other).any():
                    self.steps_left = 0
                    self._warn_once(
                        f"{source} forbids actions that Bellmax treats as legal, since it does not read masks from "
                        f'there. Give one mask, from the first reset on: as "{self._key}" in the observation and its '
                        f"space, or else in info, or else from the method {METHOD}(). Env(mask_key=) names another key."
                    )
                    return

    def _unused(self, observation: Any, info: Any) -> dict[str, Callable[[], Any]]:
        spec = self._spec
        is_open = not spec.masked and self._key == MASK_KEY
        keys = SIMILAR_NAMES if is_open else (self._key,)
        declared = getattr(spec.observation, "keys", ())
        uses_info = spec.masked and not spec.mask_key and not self._uses_method
        found: dict[str, Callable[[], Any]] = {}
        for key in keys:
            if isinstance(observation, Mapping) and key in observation and key not in (spec.mask_key, *declared):
                found[f'observation["{key}"]'] = lambda key=key: observation[key]  # type: ignore[misc]
            if not uses_info and key in info:
                found[f'info["{key}"]'] = lambda key=key: info[key]  # type: ignore[misc]
        for name in SIMILAR_NAMES if is_open else () if self._uses_method else (METHOD,):
            if attributes.is_method(self._env, name):
                found[f"{name}()"] = attributes.found_on(self._env, name)
        return found
