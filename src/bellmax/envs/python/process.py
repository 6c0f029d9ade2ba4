"""A helper process that ends with its parent. It runs a module of its own, and never imports the user's main script."""

import contextlib
import ctypes
import functools
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bellmax.envs.python.channel import Channel
from bellmax.storage import imports

START = """
import importlib.machinery, importlib.util, runpy, sys
home, module = sys.argv.pop(1), sys.argv.pop(1)
sys.path.append(home)
spec = importlib.machinery.PathFinder.find_spec("bellmax", [home])
sys.modules["bellmax"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["bellmax"])
runpy.run_module(module, run_name="__main__")
"""
"""Loads the parent's copy of Bellmax. In PYTHONPATH, its folder would come before the standard library."""
GUARD = "trap '' INT TERM HUP; read line; kill -s KILL 0"
"""A shell command that kills its process group once its input closes."""


@functools.cache
def _launcher(process: int) -> ThreadPoolExecutor:
    """Linux ends a worker with the thread that started it, so they all start from one that lasts."""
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
            pass  # The wait for its reply finds that it is dead.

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
        """Ends a worker that failed to reply, and says what became of it."""
        hung = isinstance(error, TimeoutError)
        self.end(0 if hung else 1)
        what = f"gave no answer in {timeout:g} s" if hung else f"died with exit code {self.process.returncode}"
        return f"{self.name} {what}"


def connect() -> Channel:
    """The new process's side."""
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
    """Windows has no way to kill a process group."""
    import psutil

    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()


def _end_with(parent: int) -> None:
    """Makes sure that this process ends with its parent, even while an environment hangs."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG: works when a hang holds the GIL too

    def watch() -> None:
        import psutil

        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(parent).wait()
        if sys.platform == "win32":
            _kill_descendants(os.getpid())
        os._exit(1)

    if sys.platform != "linux":
        threading.Thread(target=watch, daemon=True).start()
    elif os.getppid() != parent:
        os._exit(1)
