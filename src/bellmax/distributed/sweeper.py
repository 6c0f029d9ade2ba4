"""Ends a local Ray's processes once the program that started them is gone.

When that program is killed, two of Ray's agents would spend a minute trying to report it.
"""

import contextlib
import subprocess
import sys
from collections.abc import Iterable

import psutil


def watching(processes: Iterable[psutil.Process]) -> subprocess.Popen[bytes]:
    """Its input closes when it is left as a context, or when this process dies."""
    command = [sys.executable, "-P", __file__, *(str(process.pid) for process in processes)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)


def main() -> None:
    processes = []
    for pid in sys.argv[1:]:
        with contextlib.suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))  # It notices if the number is given to another process.
    sys.stdin.read()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    main()
