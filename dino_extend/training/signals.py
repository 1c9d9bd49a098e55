"""Turns Ctrl-C and SIGTERM into a request that training honours at the end of a step."""

import signal
import threading
from types import FrameType
from typing import Any, Self

from dino_extend.messages import notice

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequest:
    """While entered, the first signal only sets `signal_number`. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._earlier = {number: signal.signal(number, self._receive) for number in SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _receive(self, number: int, _: FrameType | None) -> None:
        if self.signal_number and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = number
        notice("Stopping after this step, once a checkpoint is saved. Press Ctrl-C to stop without one.")


def leave_interrupts_to_parent(_worker: int) -> None:
    """A terminal sends Ctrl-C to the loader's workers too, but they must last until the parent has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
