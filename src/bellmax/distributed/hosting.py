"""Hosts ordinary objects in Ray processes of their own, and packs policies to send to them."""

import dataclasses
import functools
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import jax
import numpy as np

from bellmax.distributed.cluster import connection, ray
from bellmax.errors import BellmaxError, with_traceback
from bellmax.policies.engine import PolicyEngine


class Surroundings:
    """The working folder, import path and home that a process on a local Ray takes from the program that started it."""

    def __init__(self) -> None:
        self.folder, self.path = Path.cwd(), list(sys.path)
        self.variables = {name: os.environ[name] for name in ("HOME", "USERPROFILE") if name in os.environ}

    def adopt(self) -> None:
        os.chdir(self.folder)
        os.environ.update(self.variables)
        sys.path[:0] = self.path


class Host:
    """Hosts an object in a Ray actor. It returns errors as values, so an exception from Ray means that it died."""

    def __init__(self, surroundings: Surroundings | None, pickled_build: bytes) -> None:
        os.environ["JAX_PLATFORMS"] = "cpu"  # The accelerators are the learner's.
        if surroundings:
            surroundings.adopt()
        self.guest = _attempt(lambda: cloudpickle.loads(pickled_build)())

    def call(self, method: str, *arguments: Any) -> Any:
        if isinstance(self.guest, BellmaxError):
            return self.guest
        return _attempt(lambda: getattr(self.guest, method)(*arguments))


class WaitingHost(Host):
    """Hosts an object whose methods are coroutines that wait for each other."""

    async def call(self, method: str, *arguments: Any) -> Any:
        if isinstance(self.guest, BellmaxError):
            return self.guest
        try:
            return await getattr(self.guest, method)(*arguments)
        except Exception as error:
            return _as_value(error)


def _attempt(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except Exception as error:
        return _as_value(error)


def _as_value(error: Exception) -> BellmaxError:
    if isinstance(error, BellmaxError):
        return type(error)(with_traceback(error))
    if isinstance(error, ImportError):
        return BellmaxError(f"A Ray node cannot import what this run needs: {error}. Install it on every node.")
    return BellmaxError(f"A Ray process raised {error!r}.\n\n{traceback.format_exc()}")


def start(host: type[Host], build: Callable[[], Any], **options: Any) -> Any:
    """Returns the handle of a new Ray actor that holds `build()`."""
    try:
        pickled = cloudpickle.dumps(build)
    except Exception as error:
        raise BellmaxError(
            f"The environment's factory or the network cannot be sent to Ray: {error}. "
            "Create what cannot be pickled inside the factory."
        ) from None
    surroundings = Surroundings() if connection.is_local else None
    return ray().remote(host).options(enable_task_events=False, **options).remote(surroundings, pickled)


def result(reference: Any) -> Any:
    value = ray().get(reference)
    if isinstance(value, BellmaxError):
        raise value
    return value


def crash_errors() -> tuple[type[Exception], ...]:
    """Returns the errors that Ray raises when a process, or its node, is gone."""
    errors = ray().exceptions
    return errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError, errors.NodeDiedError


@functools.lru_cache(maxsize=8)
def _pickled(structure: Any) -> bytes:
    """Pickles a structure as a tree of zeros, since Equinox's structures hold a marker that pickling breaks."""
    return bytes(cloudpickle.dumps(structure.unflatten([0] * structure.num_leaves)))


@functools.lru_cache(maxsize=8)
def _unpickled(pickled: bytes) -> Any:
    """Unpickles a structure only once, or the user's lambdas would be new each time and every version would compile."""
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
