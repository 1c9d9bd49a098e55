"""Results as text for a terminal, and as tables and images for a notebook."""

import io
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from html import escape
from typing import Any

MAX_ROWS = 30  # a longer table of classes is shortened
SHORT_ROWS = 15

logger = logging.getLogger("dino_extend")


class _StandardError(logging.Handler):
    """Looks up `sys.stderr` for each message, since progress bars and notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        if is_main_process():
            print(f"{record.getMessage()}\n", end="", file=sys.stderr)  # one write, as a thread logs progress


logger.addHandler(_StandardError())
logger.setLevel(logging.INFO)
logger.propagate = False


def is_main_process() -> bool:
    """False in every process of a distributed run but the first."""
    ranks = (os.environ.get(name, "0") for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))
    return all(rank == "0" for rank in ranks)


def notice(text: str) -> None:
    """Tell the user about a choice that was made for them."""
    logger.info("Note: %s", text)


def warn(text: str) -> None:
    """Warn about something that is likely to harm the result."""
    logger.warning("Warning: %s", text)


def text_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns. Cells are never read as markup, wrapped or cut."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(Text(header))
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    page = io.StringIO()
    Console(file=page, width=10_000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in page.getvalue().replace("─", "-").splitlines())


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]
    title: str = ""  # the line above
    note: str = ""  # the line below

    def shortened(self, hint: str = "", ranks: Sequence[Any] | None = None, totals: int = 0) -> "Table":
        """If it is long, only its first rows and a count of the rest.

        Args:
            hint: Joins the note of a shortened table, to say which rows are shown and where the rest are.
            ranks: A sort key for each row, the lowest for the one that matters most.
            totals: So many last rows always stay, and have no rank.
        """
        count = len(self.rows) - totals
        if count <= MAX_ROWS:
            return self
        order = range(count) if ranks is None else sorted(range(count), key=ranks.__getitem__)
        rest = [f"{count - SHORT_ROWS:,} more", *[""] * (len(self.headers) - 1)]
        rows = [*(self.rows[index] for index in order[:SHORT_ROWS]), rest, *self.rows[count:]]
        return replace(self, rows=rows, note="\n".join(filter(None, [hint, self.note])))

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.title, text_table(self.headers, self.rows), self.note]))


@dataclass(frozen=True)
class Figure:
    caption: str
    images: Sequence[str]  # data URLs, shown side by side


class Displayed:
    """A result that lists its paragraphs once, for both `str()` and Jupyter."""

    def _paragraphs(self) -> Sequence[object]:
        """Each is a `Table`, another `Displayed`, or text. Empty ones are left out."""
        raise NotImplementedError

    def _figures(self) -> Sequence[Figure]:
        """What only a notebook shows, after the paragraphs."""
        return ()

    def __str__(self) -> str:
        return plain_text(self._paragraphs())

    def _repr_html_(self) -> str:
        body = "".join(_html(paragraph) for paragraph in self._paragraphs() if paragraph)
        if figures := "".join(map(_figure, self._figures())):
            body += f'<div style="display: flex; flex-wrap: wrap; gap: 1em">{figures}</div>'
        return f"<div>{body}</div>"

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        # Not `_repr_pretty_`: IPython would pass over an inherited one for a dataclass's own `__repr__`.
        return {"text/plain": str(self)}


def plain_text(paragraphs: Sequence[object]) -> str:
    return "\n\n".join(str(paragraph) for paragraph in paragraphs if paragraph)


def _html(paragraph: object) -> str:
    if isinstance(paragraph, Displayed):
        return paragraph._repr_html_()
    if not isinstance(paragraph, Table):
        return _text(str(paragraph))
    head, body = _row("th", paragraph.headers), "".join(_row("td", row) for row in paragraph.rows)
    table = f'<table style="margin: 0.5em 0"><thead>{head}</thead><tbody>{body}</tbody></table>'
    return _text(paragraph.title) + table + _text(paragraph.note)


# All text is inside <pre> or <code>. Anywhere else, Jupyter sets `$x$` as mathematics, however it is escaped.
def _text(text: str) -> str:
    return f'<pre style="margin: 0.5em 0; white-space: pre-wrap">{escape(text)}</pre>' if text else ""


def _row(tag: str, cells: Sequence[object]) -> str:
    texts = (f'<code style="all: unset">{escape(str(cell))}</code>' for cell in cells)
    return "<tr>" + "".join(f'<{tag} style="text-align: left">{text}</{tag}>' for text in texts) + "</tr>"


def _figure(figure: Figure) -> str:
    count = len(figure.images)
    style = f"max-width: {100 // count - 1}%; margin: 0 1% 0 0"
    images = "".join(f'<img src="{url}" alt="{escape(figure.caption)}" style="{style}">' for url in figure.images)
    return f'<figure style="margin: 0; width: {26 * count}em">{_text(figure.caption)}{images}</figure>'


@contextmanager
def quiet(level: int = logging.ERROR) -> Iterator[None]:
    """Suppresses the messages below `level`: by default, notices and warnings. Progress has its own logger."""

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno >= level

    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)
