"""Delays Ctrl-C and SIGTERM until the end of the round, when there is a consistent state to save."""

import signal
import threading
import time
from typing import Any, Self

ECHO_SECONDS = 0.2
"""A second SIGTERM kills at once, unless it comes this soon. `timeout` signals both the process and its group."""


class Signals:
    def __init__(self) -> None:
        self.received: int | None = None
        self._received_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def _note(self, number: int, _: object) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait.
        if self.received == number and time.monotonic() > self._received_at + ECHO_SECONDS:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if self.received != number:
            self._received_at = time.monotonic()
        self.received = number

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def pass_on(self) -> None:
        """Does what the signal would have done, so that no program takes a stopped run for a finished one."""
        if self.received is not None:
            if callable(handler := self._previous[self.received]):
                handler(self.received, None)
            raise KeyboardInterrupt if self.received == signal.SIGINT else SystemExit(128 + self.received)
