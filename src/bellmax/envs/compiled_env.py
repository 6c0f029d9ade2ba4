"""The protocol for environments written in JAX."""

import abc
from typing import Any

import gymnasium


class CompiledEnv(abc.ABC):
    """One environment as pure JAX functions. Bellmax batches it, resets it and compiles it with the learner.

    The state is any pytree of arrays. A mask goes in `observation["action_mask"]`.
    """

    observation_space: gymnasium.Space
    action_space: gymnasium.Space

    @abc.abstractmethod
    def reset(self, key: Any) -> tuple[Any, Any]:
        """Returns `state, observation`."""

    @abc.abstractmethod
    def step(self, state: Any, action: Any, key: Any) -> tuple[Any, ...]:
        """Returns `state, observation, reward, terminated, truncated`, and optionally a dict `info` after them."""

    def _batch(self, copies: Any) -> Any:
        """Returns the batch for this environment. A feature's adapter may wrap `copies`, the `CompiledEnvs`."""
        return copies
