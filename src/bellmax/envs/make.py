"""Makes a batch from any form of the environment argument."""

import contextlib
import os
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
from gymnasium.vector import VectorEnv

from bellmax.envs import failures
from bellmax.envs.adapters.interfaces import is_batch
from bellmax.envs.base import Envs
from bellmax.envs.compiled_env import CompiledEnv
from bellmax.envs.failures import NotForWorkers
from bellmax.envs.python.batch import python_batch
from bellmax.envs.python.vector import VectorEnvs
from bellmax.envs.source import NO_GAME, Env
from bellmax.errors import BellmaxError, WarnOnce
from bellmax.settings import checked
from bellmax.settings.schema import at_most

Workers = Annotated[int, at_most(1_024, least=0)] | Literal["auto"]
NumEnvs = Annotated[int, at_most(2**20)]

PROBE_SECONDS = 0.05
WORTH_A_PROCESS = 70e-6
"""The seconds of stepping that a process must take over to outweigh the cost of its messages."""
WORTH_A_SWITCH = 2e-3
"""If each process would need fewer seconds than this for a step, the main process takes the place of one worker.
Otherwise it would share a core with that worker, and switching between them would cost too much."""


def make_envs(env: Any, *, num_envs: int | None = None, workers: int | Literal["auto"] = 0) -> Envs:
    """Makes a batch of environments. Close it, or use it in a `with`.

    Args:
        env: A Gymnasium id, "module:name", a class or function that makes one environment, an `Env`,
            a `CompiledEnv`, or a ready vector environment. Each may also be a game of PettingZoo or pgx.
        num_envs: The number of environments. The default is one, or the size of a ready vector environment.
        workers: 0 steps them in this process, n in n processes, and "auto" measures and picks.
            It never changes the result. Compiled and vector environments need none.
    """
    return _make(env, num_envs, workers, default_count=1, warn_once=WarnOnce())


@contextlib.contextmanager
def opened(
    env: Any, num_envs: int | None, workers: Workers, default_count: int, beside: Envs | None = None
) -> Iterator[Envs]:
    """Provides a batch for a `with` block. A batch that the caller made stays open afterwards.

    A new batch does not repeat the warnings that the batch `beside` has given.
    """
    if isinstance(env, Envs):
        yield _with_count(env, num_envs)
        env.conclude(stays_open=True)
    else:
        with _make(env, num_envs, workers, default_count, beside.warn_once if beside else WarnOnce()) as envs:
            yield envs


def _make(env: Any, num_envs: int | None, workers: Workers, default_count: int, warn_once: WarnOnce) -> Envs:
    envs = _batch(env, num_envs, workers, default_count, warn_once)
    if not envs.seats and (envs.source.seats or envs.source.opponent is not None):
        envs.close()
        raise BellmaxError(NO_GAME)
    return envs


def _batch(env: Any, num_envs: int | None, workers: Workers, default_count: int, warn_once: WarnOnce) -> Envs:
    num_envs = checked(num_envs, NumEnvs | None, "num_envs")
    workers = checked(workers, Workers, "workers")
    source = Env.of(env)
    count = num_envs or default_count
    build = source.builder()
    if not source.is_factory and not is_batch(source.make):
        if (num_envs or 1) > 1 or workers not in (0, "auto"):
            raise BellmaxError(
                f"One environment object, {source.make!r:.80}, cannot serve as several or move to a worker. "
                "Pass its class, or a function that makes a new one on each call."
            )
        return python_batch(source, warn_once, build, 1, 0)
    if workers == "auto" and source.has_own_timeout:  # Only a worker can be ended in the middle of a step.
        workers = cores()
    first: Any = None
    if workers not in (0, "auto") and source.is_factory and not source.is_known_batch:
        try:
            return python_batch(source, warn_once, build, count, min(workers, count))
        except NotForWorkers as refusal:
            first = build()
            if not isinstance(first, CompiledEnv | VectorEnv):
                failures.close(first)
                raise BellmaxError(str(refusal)) from None
    first = build() if first is None else first
    if isinstance(first, CompiledEnv):
        from bellmax.envs.compiled.batch import CompiledEnvs  # only these need JAX

        return first._batch(CompiledEnvs(source, warn_once, first, count))  # noqa: SLF001 (it is not public)
    if isinstance(first, VectorEnv):
        return _with_count(VectorEnvs(source, warn_once, first), num_envs)
    if workers == 0:
        made = [first]
        return python_batch(source, warn_once, lambda: made.pop() if made else build(), count, 0)
    with python_batch(source, warn_once, lambda: first, 1, 0) as probe:
        chosen = useful_workers(probe, count)
    return python_batch(source, warn_once, build, count, *chosen)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _with_count(envs: Envs, num_envs: int | None) -> Envs:
    if num_envs not in (None, envs.num_envs):
        raise BellmaxError(f"num_envs is {num_envs}, but the ready batch has {envs.num_envs}. Leave num_envs out.")
    return envs


def useful_workers(probe: Envs, num_envs: int) -> tuple[int, bool]:
    """Returns the number of workers to start, and whether this process also steps some of the environments."""
    if min(cores(), num_envs) == 1:
        return 0, False
    seconds = seconds_per_step(probe) * num_envs
    processes = max(min(cores(), num_envs, int(seconds / WORTH_A_PROCESS)), 1)
    steps_here = seconds / processes < WORTH_A_SWITCH
    return processes - steps_here, steps_here


def seconds_per_step(envs: Envs) -> float:
    """Returns the median time of a step under random legal actions."""
    play = envs.random_play(seed=0)
    next(play)  # the reset
    times: list[float] = []
    while len(times) < 3 or (sum(times) < PROBE_SECONDS and len(times) < 100):
        times.append(next(play)[1])
    return float(np.median(times))
