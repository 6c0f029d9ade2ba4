"""A policy on its way to another process."""

import dataclasses
import functools
from typing import Any, NamedTuple

import cloudpickle
import jax
import numpy as np

from bellmax.policies.engine import PolicyEngine


@functools.lru_cache(maxsize=8)
def _pickled(structure: Any) -> bytes:
    """As a tree of zeros: Equinox's structures hold a marker that does not survive pickling."""
    return bytes(cloudpickle.dumps(structure.unflatten([0] * structure.num_leaves)))


@functools.lru_cache(maxsize=8)
def _unpickled(pickled: bytes) -> Any:
    """Once, or the user's lambdas would be new functions each time, and each version would compile again."""
    return jax.tree.structure(cloudpickle.loads(pickled))


class SentPolicy(NamedTuple):
    structure: bytes
    leaves: list[np.ndarray]

    @classmethod
    def of(cls, policy: PolicyEngine) -> "SentPolicy":
        leaves, structure = jax.tree.flatten(policy.function)
        return cls(_pickled(structure), jax.device_get(leaves))

    def policy(self, epsilon: float | None = None) -> PolicyEngine:
        # Copies, since JAX would go on using the object store's memory after Ray has taken it back.
        function: Any = _unpickled(self.structure).unflatten([np.array(leaf) for leaf in self.leaves])
        if epsilon is not None:
            exploration = function.exploration._replace(epsilon=np.float32(epsilon))
            function = dataclasses.replace(function, exploration=exploration)
        return PolicyEngine.of(function)
