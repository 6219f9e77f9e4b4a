"""Turns the signals that ask a run to stop into a flag, so that it can save first."""

import signal
import threading
from collections.abc import Iterable
from typing import Any, Self


class StopRequest:
    """Within its `with` block, `signal_number` is that of the first signal received, or 0.

    Python lets only the main thread handle signals, so in any other this does nothing.
    """

    def __init__(self, signals: Iterable[int]) -> None:
        self.signal_number, self._signals = 0, signals
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._receive) for number in self._signals}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _receive(self, number: int, _: object) -> None:
        self.signal_number = self.signal_number or number
