"""How much memory a device has free."""

import contextlib
from pathlib import Path
from typing import Any

import psutil


def available_bytes(device: Any) -> float:
    if (memory := device.memory_stats()) and "bytes_limit" in memory:
        return float(memory["bytes_limit"] - memory["bytes_in_use"])
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # a container's limit
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return float(available)
