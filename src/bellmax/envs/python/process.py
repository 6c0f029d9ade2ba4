"""Starts and stops worker processes, and gives each a message channel and shared memory."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import pickle
import selectors
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cloudpickle

from bellmax.storage import imports

SPIN_SECONDS = 0.001
"""Waking a sleeping process costs more than a cheap step, so a wait begins by polling."""
WAKE_SECONDS = 0.2
"""On Windows, Ctrl-C does not interrupt a wait on a socket, so a long wait is made of short ones."""

_LENGTH = struct.Struct("<Q")
_yield_cpu = getattr(os, "sched_yield", lambda: time.sleep(0))


class Channel:
    """Sends pickled messages over a socket. None, which requests and acknowledges a step, needs no pickling."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.selector = selectors.DefaultSelector()
        self.selector.register(connection, selectors.EVENT_READ)

    def send(self, message: Any) -> None:
        payload = b"" if message is None else cloudpickle.dumps(message)
        self.connection.sendall(_LENGTH.pack(len(payload)) + payload)

    def receive(self, timeout: float | None = None) -> Any:
        """Raises `TimeoutError` when nothing comes, and another `OSError` when the other side is gone."""
        deadline = time.perf_counter() + SPIN_SECONDS
        while not self.selector.select(0):
            if time.perf_counter() > deadline:
                self._sleep(math.inf if timeout is None else timeout)
                break
            _yield_cpu()
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length)) if length else None

    def _sleep(self, seconds: float) -> None:
        """Waits for a message. It counts short waits, so time in which the program was suspended is left out."""
        while not self.selector.select(min(seconds, WAKE_SECONDS)):
            seconds -= WAKE_SECONDS
            if seconds <= 0:
                raise TimeoutError

    def _read(self, length: int) -> bytearray:
        data = bytearray()  # It grows in place. Bytes would be copied whole for every part that arrives.
        while len(data) < length:
            if not (part := self.connection.recv(min(length - len(data), 2**20))):
                raise ConnectionError
            data += part
        return data

    def close(self) -> None:
        self.selector.close()
        self.connection.close()


def new_memory() -> int | str:
    """Returns a handle to anonymous shared memory, which leaves nothing behind however its processes end."""
    if sys.platform == "win32":
        return f"bellmax-{uuid.uuid4().hex}"
    if hasattr(os, "memfd_create"):
        return os.memfd_create("bellmax")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def map_memory(handle: int | str, size: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size, tagname=str(handle))
    os.ftruncate(int(handle), size)
    return mmap.mmap(int(handle), size)


START = """
import importlib.machinery, importlib.util, runpy, sys
home, module = sys.argv.pop(1), sys.argv.pop(1)
sys.path.append(home)
spec = importlib.machinery.PathFinder.find_spec("bellmax", [home])
sys.modules["bellmax"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["bellmax"])
runpy.run_module(module, run_name="__main__")
"""
"""A script that loads the parent's Bellmax. PYTHONPATH would put that folder ahead of the standard library."""
GUARD = "trap '' INT TERM HUP; read line; kill -s KILL 0"
"""A shell command that kills its process group once its input closes."""


@functools.cache
def _launcher(process: int) -> ThreadPoolExecutor:
    """Returns the long-lived thread that starts workers. Linux kills a worker when the thread that started it ends."""
    return ThreadPoolExecutor(1, f"bellmax-launcher-{process}")


class Process:
    """Runs a module that calls `connect`, and inherits the `handles` of shared memory."""

    def __init__(self, module: str, name: str, *handles: int | str) -> None:
        self.name = name
        ours, theirs = socket.socketpair()
        # The workers are the parallelism; a thread pool in each would only fight the others.
        variables = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **os.environ}
        package_home = str(Path(__file__).parents[3])
        python = sys.executable
        if sys.platform == "win32" and sys.prefix != sys.base_prefix:
            # A venv's python.exe only launches the real one, which must get the socket. So does multiprocessing.
            variables["__PYVENV_LAUNCHER__"] = python
            python = getattr(sys, "_base_executable", python)
        command = [python, "-P", "-c", START, package_home, module, str(os.getpid()), str(theirs.fileno())]
        # In a process group of its own, it does not get the terminal's Ctrl-C.
        options: Any = {"stdin": subprocess.PIPE, "env": variables}
        if sys.platform == "win32":
            options |= {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
        else:
            options |= {"process_group": 0, "pass_fds": (theirs.fileno(), *map(int, handles))}
        with theirs:
            self.process = _launcher(os.getpid()).submit(lambda: subprocess.Popen(command, **options)).result()
            assert self.process.stdin
            if sys.platform == "win32":
                with self.process.stdin:
                    self.process.stdin.write(theirs.share(self.process.pid))
        self.channel = Channel(ours)

    def send(self, request: Any) -> None:
        try:  # noqa: SIM105 (this runs on every step)
            self.channel.send(request)
        except OSError:
            pass  # Waiting for the reply will show that the worker is dead.

    def end(self, patience: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        if sys.platform != "win32":
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)  # with whatever its simulators started
        elif self.process.poll() is None:
            _kill_descendants(self.process.pid)
        self.process.kill()
        self.process.wait()
        assert self.process.stdin
        self.process.stdin.close()
        self.channel.close()

    def fate(self, error: OSError, timeout: float | None) -> str:
        """Ends a worker that failed to reply, and returns a description of what happened to it."""
        hung = isinstance(error, TimeoutError)
        self.end(0 if hung else 1)
        what = f"gave no answer in {timeout:g} s" if hung else f"died with exit code {self.process.returncode}"
        return f"{self.name} {what}"


def connect() -> Channel:
    """Sets up a newly started worker, and returns its channel to the parent."""
    # The parent saves before it stops, and needs its environments for that.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # SIG_IGN would pass on to a simulator's own processes.
    _end_with(int(sys.argv[1]))
    imports.inherit()
    if sys.platform == "win32":
        connection = socket.fromshare(sys.stdin.buffer.read())
    else:
        connection = socket.socket(fileno=int(sys.argv[2]))
    connection.set_inheritable(False)  # or a simulator's own child would hide this process's death
    if sys.platform != "win32":
        _start_guard()
    return Channel(connection)


def _start_guard() -> None:
    """Makes sure that the processes which simulators start end with the parent, even if that is killed.

    This process dies at once in that case, and cannot end them. The guard reads a pipe that the parent holds open.
    """
    os.posix_spawn("/bin/sh", ["sh", "-c", GUARD], {})
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)


def _kill_descendants(pid: int) -> None:
    """Kills the descendants one by one, since Windows cannot kill a process group."""
    import psutil

    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()


def _end_with(parent: int) -> None:
    """Makes sure that this process ends with its parent, even while an environment hangs."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG: works when a hang holds the GIL too
        if os.getppid() != parent:
            os._exit(1)
    else:
        threading.Thread(target=_exit_after, args=(parent,), daemon=True).start()


def _exit_after(parent: int) -> None:
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(parent).wait()
    if sys.platform == "win32":
        _kill_descendants(os.getpid())
    os._exit(1)
