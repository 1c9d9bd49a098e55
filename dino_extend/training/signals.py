"""Ctrl-C and SIGTERM: they stop work at once, or become a request that training honours once it has saved."""

import signal
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Any, Self

from pytorch_lightning import Callback, Trainer

from dino_extend.core.display import notice

SIGNALS = (signal.SIGINT, signal.SIGTERM)
ECHO_SECONDS = 1.0  # wrappers such as `timeout` deliver one Ctrl-C twice


class Stopped(BaseException):
    """Passes through Lightning untouched, which would turn a KeyboardInterrupt into exit status 1."""


class StopAtOnce:
    """While entered, a signal raises `Stopped` with the message.

    Leaves its block with KeyboardInterrupt after Ctrl-C, and with SystemExit(143) after SIGTERM.
    """

    def __init__(self, message: str) -> None:
        self._message = message
        self._signal: signal.Signals | None = None
        self._received_at = 0.0
        self._earlier: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        self._earlier = self._listen()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)
        if isinstance(error, Stopped):
            with suppress(OSError):
                notice(str(error))
            raise KeyboardInterrupt if self._signal == signal.SIGINT else SystemExit(128 + signal.SIGTERM) from None

    def _listen(self) -> dict[signal.Signals, Any]:
        if threading.current_thread() is not threading.main_thread():
            return {}
        return {number: signal.signal(number, self._receive) for number in SIGNALS}

    def _receive(self, number: int, _: FrameType | None) -> None:
        if self._signal is None:
            self._signal, self._received_at = signal.Signals(number), time.monotonic()
            self._on_first_signal()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > ECHO_SECONDS:
            raise Stopped(self._message)

    def _on_first_signal(self) -> None:
        raise Stopped(self._message)


class StopRequest(StopAtOnce, Callback):
    """While entered, a signal during training waits for a save. A second Ctrl-C, or one at any other time, does not."""

    def __init__(self) -> None:
        super().__init__("Stopped at once. The same command resumes from the last checkpoint, if there is one.")
        self._training = False

    def is_pending(self, trainer: Trainer) -> bool:
        """Whether any rank has had a signal. All must ask at the same point."""
        return trainer.strategy.reduce_boolean_decision(self._signal is not None, all=False)

    def honour(self, trainer: Trainer) -> None:
        """Call where the latest checkpoint is up to date."""
        if self.is_pending(trainer):
            raise Stopped("Stopped on request, with all progress saved. The same command resumes the run.")

    def on_train_start(self, trainer: Trainer, _: Any) -> None:
        # Lightning has just put its own SIGTERM handler first, which ends a run without saving.
        self._listen()
        self._training = True

    def on_train_epoch_start(self, trainer: Trainer, _: Any) -> None:
        self.honour(trainer)

    def on_train_end(self, trainer: Trainer, _: Any) -> None:
        self._training = False
        self.honour(trainer)

    def _on_first_signal(self) -> None:
        if not self._training:
            raise Stopped(self._message)
        # Ctrl-C also ends a `tee` that we write to, and the signal may have come in the middle of a write.
        with suppress(OSError, RuntimeError):
            notice("Stopping once a checkpoint is saved. Ctrl-C now stops without one.")
