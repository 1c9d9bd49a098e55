"""Keeps image loading from ending a long run: the workers' signals, and unreadable images."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Mapping

from lightning_fabric.utilities.data import suggested_max_num_workers

from dino_extend.core.devices import gather, rank_and_count
from dino_extend.core.display import warn
from dino_extend.core.errors import DinoExtendError

ALWAYS_TOLERATED = 10
TOLERATED_SHARE = 0.01


def worker_count(asked: int, local_ranks: int) -> int:
    """TAO's default of 8 would only slow a machine with fewer cores."""
    return min(asked, suggested_max_num_workers(local_ranks))


def leave_signals_to_parent(_worker: int) -> None:
    """Terminals and job schedulers signal the workers too, but they must last until the parent has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):  # only this tells who sent a signal; macOS and Windows lack it
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_exit_when_parent_asks, daemon=True).start()


def _exit_when_parent_asks() -> None:
    """At its own exit the parent sends SIGTERM and waits, so the signal cannot simply be ignored."""
    parent = multiprocessing.parent_process()
    while parent and signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
        pass
    os._exit(0)


class UnreadableImages:
    """Skips a few unreadable images, so that one bad file does not end a long run, and raises if there are many."""

    def __init__(self, images: int) -> None:
        self.limit = max(ALWAYS_TOLERATED, int(TOLERATED_SHARE * images))
        self.reasons: dict[str, str] = {}  # by path

    def count(self, reasons: Mapping[str, str]) -> None:
        for path in sorted(reasons.keys() - self.reasons.keys()):
            self.reasons[path] = reasons[path]
            if len(self.reasons) > self.limit:
                raise DinoExtendError(
                    f"More than {self.limit} images cannot be read, so training has stopped. Once they are "
                    f"repaired, the same command resumes it. The latest: {reasons[path]}"
                )
            warn(f"Skipping unreadable image {len(self.reasons)} of at most {self.limit}. {reasons[path]}")

    def count_other_ranks(self) -> None:
        """Only the first rank prints, so it must learn what the others skipped."""
        for reasons in gather({rank_and_count()[0]: dict(self.reasons)}):
            self.count(reasons)
