"""A network that has nothing but loopback, and a Ray cluster of two nodes in it. The tests use this too.

`python loopback.py COMMAND...` runs a command there. It needs Linux.
"""

import contextlib
import fcntl
import os
import socket
import struct
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

GET_FLAGS, SET_FLAGS, UP = 0x8913, 0x8914, 1
FENCE = ["unshare", "--map-root-user", "--net", sys.executable, __file__, "--inside"]


def is_fenced() -> bool:
    with socket.socket() as probe:
        flags = {
            name: fcntl.ioctl(probe, GET_FLAGS, struct.pack("16s24x", name.encode()))
            for _, name in socket.if_nameindex()
        }
    return [name for name, answer in flags.items() if answer[16] & UP] == ["lo"]


def move_inside() -> None:
    """Starts this program again behind the fence, unless it is there already."""
    if not is_fenced():
        os.execvp(FENCE[0], [*FENCE, sys.executable, *sys.argv])


@contextlib.contextmanager
def two_nodes(cpus: int = 2) -> Iterator[Any]:
    """Gives a `ray.cluster_utils.Cluster`, which this process has not joined yet."""
    from ray.cluster_utils import Cluster

    from bellmax.distributed.cluster import LOOPBACK, ON_THIS_MACHINE, loopback_settings

    assert is_fenced()
    with tempfile.TemporaryDirectory() as home:
        with loopback_settings(home), contextlib.chdir(Path(home)):
            cluster = Cluster()
            for _ in range(2):
                cluster.add_node(node_ip_address=LOOPBACK, num_cpus=cpus, **ON_THIS_MACHINE)
        try:
            yield cluster
        finally:
            cluster.shutdown()


if __name__ == "__main__":
    if sys.argv[1] != "--inside":
        os.execvp(FENCE[0], [*FENCE, *sys.argv[1:]])
    with socket.socket() as probe:
        fcntl.ioctl(probe, SET_FLAGS, struct.pack("16sh22x", b"lo", UP))
    os.execvp(sys.argv[2], sys.argv[2:])
