"""A process that runs one trial after another, so that they share their compiled programs."""

import contextlib
import os
import pickle
import sys

from bellmax.envs.python.channel import Channel
from bellmax.envs.python.process import connect
from bellmax.tuning.trial import run_trial


def serve(channel: Channel) -> None:
    def report(number: int, score: float) -> bool:
        channel.send((number, score))
        return bool(channel.receive())

    while True:
        sys.path[:], pickled = channel.receive()
        channel.send(run_trial(pickle.loads(pickled), report))


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or the first would take the whole accelerator.
    with contextlib.suppress(ConnectionError):
        serve(connect())
