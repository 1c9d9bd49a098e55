"""The processes that load pictures."""

import multiprocessing
import os
import signal
import threading

from lightning_fabric.utilities.data import suggested_max_num_workers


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
