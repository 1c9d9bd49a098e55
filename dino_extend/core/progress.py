"""Progress of long work: a bar on a terminal, and otherwise a line at intervals."""

import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

from dino_extend.core.display import is_main_process, logger

LINE_SECONDS = 20.0  # well under the promised 30, as a call that holds the GIL delays a line

T = TypeVar("T")


@dataclass(eq=False)
class Phase:
    title: str
    total: int | None = None
    done: int = 0
    skipped: int = 0  # of `done`, by an earlier run
    has_bar: bool = False  # a line would break it
    started: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        taken = time.monotonic() - self.started
        count = f": {self.done:,} of {self.total:,}" if self.total else f": {self.done:,}" if self.done else ""
        left = ""
        if self.total and self.skipped < self.done < self.total:
            left = f", about {_clock(taken * (self.total - self.done) / (self.done - self.skipped))} left"
        return f"{self.title}{count} ({_clock(taken)} so far{left})"


# The phases under way inside `working`, outermost first.
_phases: ContextVar[list[Phase] | None] = ContextVar("phases", default=None)


@contextmanager
def working(title: str) -> Iterator[None]:
    """A block, or a decorated function, whose innermost phase is reported at intervals, however slow one step is."""
    if _phases.get() is not None:
        with during(Phase(title)):
            yield
        return
    phases, ended = [Phase(title)], threading.Event()

    def report() -> None:
        while not ended.wait(LINE_SECONDS):
            _log(phases.copy())

    token, thread = _phases.set(phases), threading.Thread(target=report, name="progress", daemon=True)
    try:
        thread.start()
        yield
    finally:
        ended.set()
        _phases.reset(token)
        thread.join()


@contextmanager
def during(phase: Phase) -> Iterator[None]:
    """Starts no thread, so it suits a generator or a callback, which may never reach its end."""
    phases = _phases.get() or []
    phases.append(phase)
    try:
        yield
    finally:
        if phase in phases:
            del phases[phases.index(phase) :]  # with any inner one that was abandoned


def with_progress(items: Iterable[T], title: str | None, total: int | None = None) -> Iterator[T]:
    """`total` is for items that have no length."""
    if title is None:
        yield from items
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    phase = Phase(title, len(items) if isinstance(items, Sized) else total)
    phase.has_bar = console.is_terminal and is_main_process()
    with during(phase):
        if not phase.has_bar:
            yield from _counted(items, phase)
            return
        # What the caller prints meanwhile must still reach the file that standard output is sent to.
        with Progress(console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
            yield from bar.track(items, total, description=escape(title))


def _counted(items: Iterable[T], phase: Phase) -> Iterator[T]:
    """Outside `working`, as under a user's own Trainer, the lines come between items."""
    last_line = phase.started
    for item in items:
        yield item
        phase.done += 1
        if _phases.get() is None and time.monotonic() - last_line >= LINE_SECONDS:
            last_line = time.monotonic()
            _log([phase])


def _log(phases: list[Phase]) -> None:
    if not any(phase.has_bar for phase in phases):
        with suppress(OSError):  # a closed pipe is for the work itself to meet
            logger.getChild("progress").info("%s", phases[-1])


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
