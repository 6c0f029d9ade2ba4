"""The main loop of an environment worker. It never loads JAX."""

import contextlib
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

from gymnasium.vector import VectorEnv

from bellmax.envs import failures
from bellmax.envs.buffers import size_of, step_buffers
from bellmax.envs.compiled_env import CompiledEnv
from bellmax.envs.failures import FAILURES, NotForWorkers, what_it_did
from bellmax.envs.python.group import Group
from bellmax.envs.python.process import Channel, connect, map_memory
from bellmax.errors import BellmaxError, EnvError, with_traceback


def _make_envs(build: Callable[[], Any], count: int) -> list[Any]:
    first = build()
    if isinstance(first, CompiledEnv | VectorEnv):
        failures.close(first)
        raise NotForWorkers("The factory makes a batch in a worker, and a single environment outside one.")
    return [first, *(build() for _ in range(count - 1))]


def serve(channel: Channel) -> None:
    group: Group
    envs: list[Any] = []
    while True:
        request = channel.receive()
        reply: object = None
        try:
            match request:
                case None:
                    reply = group.step()
                case ("make", path, pickled_build, count):
                    sys.path[:] = path
                    build = pickle.loads(pickled_build)
                    envs = _make_envs(build, count)
                case ("open", *arguments):
                    group = Group(iter(envs).__next__, build, *arguments)
                case ("attach", handle, specs, num_envs):
                    group.attach(step_buffers(specs, num_envs, map_memory(handle, size_of(specs, num_envs))))
                case ("close",):
                    for env in envs:
                        failures.close(env)
                    return
                case (method, *arguments):
                    reply = getattr(group, method)(*arguments)
        except BellmaxError as error:
            reply = type(error)(with_traceback(error))
        except FAILURES as error:
            failure = EnvError(f"An environment worker {what_it_did(error)}.")
            failure.__cause__ = error
            reply = EnvError(with_traceback(failure))
        try:
            channel.send(reply)
        except OSError:
            raise
        except Exception as error:  # Pickling can raise any exception.
            channel.send(EnvError(f"A result cannot leave its worker: {error}. Return plain data."))


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"  # An environment may use JAX itself, and the accelerator is the learner's.
    with contextlib.suppress(OSError):
        serve(connect())
