"""An environment for any pair of spaces, for trying things out before the real one is ready."""

import copy
from typing import Any

import gymnasium
import numpy as np

from bellmax.data import masks, spaces
from bellmax.data.actions import ActionLayout


class RandomEnv(gymnasium.Env):
    """Random observations and rewards, in episodes of 1 to `max_episode_steps` steps.

    With `masked`, info holds a random action mask. An action outside the space or the mask raises.
    """

    def __init__(
        self,
        observation_space: gymnasium.Space,
        action_space: gymnasium.Space,
        *,
        masked: bool = False,
        max_episode_steps: int = 20,
    ) -> None:
        self.observation_space, self.action_space = copy.deepcopy(observation_space), action_space
        self._layout = ActionLayout(spaces.from_gymnasium(action_space, "action"))
        self._masked, self._max_episode_steps = masked, max_episode_steps

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self._steps_left = self.np_random.integers(1, self._max_episode_steps + 1)
        return self.observation_space.sample(), self._info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(action):
            raise ValueError(f"{action!r} is outside {self.action_space}")
        if not self._legal[self._layout.offsets + self._layout.encode(action, (), np).discrete].all():
            raise ValueError(f"{action!r} is masked out")
        self._steps_left -= 1
        last, by_time = bool(self._steps_left == 0), bool(self.np_random.integers(2))
        reward = float(self.np_random.normal())
        return self.observation_space.sample(), reward, last and not by_time, last and by_time, self._info()

    def _info(self) -> dict[str, Any]:
        self._legal = self.np_random.random(self._layout.choices) < (0.5 if self._masked else 1)
        self._legal[self._layout.offsets + self.np_random.integers(np.array(self._layout.sizes, int))] = True
        return {"action_mask": masks.unambiguous(self._layout.space, self._legal.copy())} if self._masked else {}
