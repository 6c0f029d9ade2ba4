"""A worker process. It runs as `python -m`, so it imports neither the user's main script nor JAX."""

import contextlib
import ctypes
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

from gymnasium.vector import VectorEnv

from bellmax.envs import failures
from bellmax.envs.compiled.protocol import CompiledEnv
from bellmax.envs.failures import FAILURES, NotForWorkers, what_it_did
from bellmax.envs.python.channel import Channel, map_memory
from bellmax.envs.python.group import Group
from bellmax.envs.python.step_buffer import StepBuffer
from bellmax.errors import BellmaxError, EnvError, with_traceback


def end_with(parent: int) -> None:
    """Makes sure that this process ends with its parent, even while an environment hangs."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG: works when a hang holds the GIL too

    def watch() -> None:
        import psutil

        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(parent).wait()
        os._exit(1)

    if sys.platform != "linux":
        threading.Thread(target=watch, daemon=True).start()
    elif os.getppid() != parent:
        os._exit(1)


def _made(build: Callable[[], Any], count: int) -> list[Any]:
    first = build()
    if isinstance(first, CompiledEnv | VectorEnv):
        failures.close(first)
        raise NotForWorkers("The factory makes a batch in a worker, and a single environment outside one.")
    return [first, *(build() for _ in range(count - 1))]


def serve(channel: Channel) -> None:
    group: Group
    made: list[Any] = []
    while True:
        request = channel.receive()
        reply: object = None
        try:
            match request:
                case None:
                    reply = group.step()
                case ("make", path, pickled_build, count):
                    sys.path[:] = path
                    made = _made(pickle.loads(pickled_build), count)
                case ("open", *arguments):
                    group = Group(iter(made).__next__, *arguments)
                case ("attach", handle, spec, num_envs):
                    group.attach(StepBuffer(spec, num_envs, map_memory(handle, StepBuffer.size(spec, num_envs))))
                case ("close",):
                    for env in made:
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
        channel.send(reply)


def main() -> None:
    # The parent saves before it stops, and needs its environments for that.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # SIG_IGN would pass on to a simulator's own processes.
    end_with(int(sys.argv[1]))
    if sys.platform == "win32":
        connection = socket.fromshare(sys.stdin.buffer.read())
    else:
        connection = socket.socket(fileno=int(sys.argv[2]))
    connection.set_inheritable(False)  # or a simulator's own child would hide this process's death
    with contextlib.suppress(OSError):
        serve(Channel(connection))


if __name__ == "__main__":
    main()
