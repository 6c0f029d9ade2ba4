"""How much memory a device has free, and how much a program needs."""

import contextlib
import ctypes
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import psutil

from bellmax.errors import BellmaxError

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
MALLOC_OPTIONS = {M_TRIM_THRESHOLD: (2**31 - 1, 2**26), M_MMAP_THRESHOLD: (2**25, 2**25), M_MMAP_MAX: (0, 2**16)}
"""Each option's value during learning, and afterwards. glibc reaches the second by itself on freeing a large block."""


class NotEnoughMemory(BellmaxError):
    """A run needs more memory than is free."""


def is_out_of_memory(error: Exception) -> bool:
    """XLA has no type for this error, and one from an environment's worker arrives as text."""
    is_named = re.search("MemoryError|RESOURCE_EXHAUSTED", str(error)) is not None
    return is_named or isinstance(error, MemoryError | NotEnoughMemory)


def available_bytes(device: Any, swapping: bool = False) -> float:
    if (memory := device.memory_stats()) and "bytes_limit" in memory:
        return float(memory["bytes_limit"] - memory["bytes_in_use"])
    available = psutil.virtual_memory().available
    if swapping:
        with contextlib.suppress(OSError, RuntimeError):  # Some systems do not tell.
            available += psutil.swap_memory().free
    with contextlib.suppress(OSError, ValueError):  # a container's limit
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return float(min(available, _address_space_left()))


def _address_space_left() -> float:
    """Returns the bytes that are left under `ulimit -v`, which batch schedulers set too."""
    if not hasattr(psutil, "RLIMIT_AS"):
        return math.inf
    process = psutil.Process()
    limit, _ = process.rlimit(psutil.RLIMIT_AS)
    return math.inf if limit == psutil.RLIM_INFINITY else float(max(limit - process.memory_info().vms, 0))


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Stops glibc from returning freed memory to the system, unless the user has configured it. XLA allocates a call's
    arrays again each time, and faulting them in again takes a fifth of an update on images."""
    is_glibc = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "gnu_get_libc_version")
    if not is_glibc or any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        yield
        return
    libc = ctypes.CDLL(None)
    for option, (value, _) in MALLOC_OPTIONS.items():
        libc.mallopt(option, value)
    try:
        yield
    finally:
        for option, (_, value) in MALLOC_OPTIONS.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)


def bytes_of(shapes: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
