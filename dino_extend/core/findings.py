"""Errors, warnings and notes, collected rather than raised so that all are reported at once."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from dino_extend.core.errors import DinoExtendError

Level = Literal["error", "warning", "note"]
MAX_CASES_KEPT = 1000
MAX_CASES_PRINTED = 10


@dataclass(frozen=True)
class Finding:
    level: Level
    kind: str  # a stable name for programs; the message is for people
    message: str
    cases: tuple[str, ...] = ()  # the first of the images, boxes or classes concerned

    def __str__(self) -> str:
        lines = [self.message, *self.cases[:MAX_CASES_PRINTED]]
        if len(self.cases) > MAX_CASES_PRINTED:
            lines.append("and more, which `validate --json` lists")
        return "\n    ".join(lines)


class Findings:
    """In the order found, without duplicates: a file that two sources use is reported once."""

    def __init__(self) -> None:
        self._found: dict[Finding, None] = {}

    def add(self, level: Level, kind: str, message: str, cases: Iterable[str] = ()) -> None:
        self._found[Finding(level, kind, message, tuple(islice(cases, MAX_CASES_KEPT)))] = None

    def error(self, kind: str, message: str, cases: Iterable[str] = ()) -> None:
        self.add("error", kind, message, cases)

    def warn(self, kind: str, message: str, cases: Iterable[str] = ()) -> None:
        self.add("warning", kind, message, cases)

    def note(self, kind: str, message: str, cases: Iterable[str] = ()) -> None:
        self.add("note", kind, message, cases)

    def discard(self, kind: str) -> None:
        self._found = {finding: None for finding in self._found if finding.kind != kind}

    def at(self, level: Level) -> list[Finding]:
        return [finding for finding in self._found if finding.level == level]

    @contextmanager
    def catching(self, kind: str) -> Iterator[None]:
        """Record a DinoExtendError from the block as an error, and carry on after it."""
        try:
            yield
        except DinoExtendError as error:
            self.error(kind, str(error))


def counted(number: int, noun: str) -> str:
    """`counted(2, "box")` is "2 boxes"."""
    ending = "" if number == 1 else "es" if noun.endswith(("x", "s")) else "s"
    return f"{number:,} {noun}{ending}"
