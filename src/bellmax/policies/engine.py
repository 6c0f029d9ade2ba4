"""A policy function as bare arrays, with the compiled programs that all policies of its structure share."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bellmax.compute import platforms
from bellmax.compute.packing import Packed
from bellmax.compute.programs import Reusing
from bellmax.errors import BellmaxError
from bellmax.policies.function import PolicyFunction
from bellmax.policies.ranges import TrainingRanges, warn_of

MAX_STRUCTURES = MAX_PROGRAMS = 16


class Structure:
    """Rebuilds a policy function from its arrays. A `private` one has a user's code, and serves a single learner."""

    def __init__(self, rebuild: Callable[[Packed], PolicyFunction], private: bool = False) -> None:
        @functools.lru_cache(MAX_PROGRAMS)
        def program(work: Callable[..., Any], *static: Any, has_users_code: bool = private) -> Any:
            """Compiles `work(function, *static, ...)` as a call on `(arrays, ...)`."""

            def call(arrays: Packed, *arguments: Any) -> Any:
                return work(rebuild(arrays), *static, *arguments)

            call.__name__ = work.__name__
            return Reusing(call) if has_users_code else jax.jit(call)

        self.rebuild = rebuild
        self.program = program


class PolicyEngine:
    """Holds a policy as bare arrays, since flattening modules on each call costs more than a small forward pass."""

    def __init__(self, arrays: Packed, structure: Structure) -> None:
        self.arrays = arrays
        self.structure = structure
        self.program = structure.program
        self._reported: set[str] = set()

    @classmethod
    def of(cls, function: PolicyFunction, device: Any = None) -> "PolicyEngine":
        leaves, definition = jax.tree.flatten(function)
        return cls(jax.device_put(leaves, device), _structure(definition, function.code_version is not None))

    @functools.cached_property
    def function(self) -> PolicyFunction:
        return self.structure.rebuild(self.arrays)

    @functools.cached_property
    def ranges(self) -> TrainingRanges:
        return TrainingRanges(self.function)

    @functools.cached_property
    def read(self) -> Callable[[Any, bool], Any]:
        return self.function.model.spec.task.reader()

    @functools.cached_property
    def objection(self) -> str | None:
        """The reason why the policy cannot act on an observation alone, or None if it can."""
        return self.function.model.spec.task.objection_to_acting(self)

    def require_ready(self) -> None:
        if self.objection:
            raise BellmaxError(self.objection)

    def warn_if_out_of_range(self, observations: Any, count: int) -> None:
        """Warns only once about each input."""
        far = self.ranges.far_inputs(observations, np.ones(count, bool))
        new = {name: sentence for name, sentence in far.items() if name not in self._reported}
        self._reported.update(new)
        warn_of(new, stacklevel=6)

    def for_python_environments(self) -> "PolicyEngine":
        """Returns the same policy on the device that Python environments reach fastest."""
        limit = platforms.of(self.arrays[0].device).host_acts_up_to
        if not limit or sum(leaf.size for leaf in jax.tree.leaves(self.function.without_critic())) > limit:
            return self
        host = platforms.host()
        return self if host is None else PolicyEngine.of(self.function, host)

    def __reduce__(self) -> tuple[Any, ...]:
        return PolicyEngine.of, (self.function,)


@functools.lru_cache(MAX_STRUCTURES)
def _structure(definition: Any, private: bool) -> Structure:
    return Structure(definition.unflatten, private)
