"""What a parent and its worker share: a socket for messages, and memory for the buffer."""

import math
import mmap
import os
import pickle
import selectors
import socket
import struct
import sys
import tempfile
import time
import uuid
from typing import Any

import cloudpickle

SPIN_SECONDS = 0.001
"""Waking a sleeping process costs more than a cheap step, so a wait begins by polling."""
WAKE_SECONDS = 0.2
"""On Windows, Ctrl-C does not interrupt a wait on a socket, so a long wait is made of short ones."""

_LENGTH = struct.Struct("<Q")
_give_way = getattr(os, "sched_yield", lambda: time.sleep(0))


class Channel:
    """Carries messages. None, which asks for a step and reports one done, is not even pickled."""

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
            _give_way()
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length)) if length else None

    def _sleep(self, seconds: float) -> None:
        """Waits for a message. It counts its waits, so that time for which the program was suspended is not counted."""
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
    """A handle to memory that has no file name, so that nothing is left of it however its users end."""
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
