"""A process that runs one job after another, so that they share their compiled programs."""

import contextlib
import pickle
import sys

from bellmax.envs.python.process import Channel, connect


def serve(channel: Channel) -> None:
    from bellmax.runs.jobs import outcome_of  # It takes seconds, so it comes after `connect` has silenced Ctrl-C.

    def report(number: int, score: float) -> bool:
        channel.send((number, score))
        return bool(channel.receive())

    while True:
        sys.path[:], pickled = channel.receive()
        channel.send(outcome_of(pickle.loads(pickled), report))


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError, KeyboardInterrupt):  # On Windows, Ctrl-C reaches the jobs too.
        serve(connect())
