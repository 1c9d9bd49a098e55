"""Notices, warnings and plain-text tables."""

import io
import logging
import os
import sys
from collections.abc import Iterable, Sequence

logger = logging.getLogger("dino_extend")


class _StandardError(logging.Handler):
    """Looks up `sys.stderr` for each message, since progress bars and notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        if is_main_process():
            print(record.getMessage(), file=sys.stderr)


logger.addHandler(_StandardError())
logger.setLevel(logging.INFO)
logger.propagate = False


def is_main_process() -> bool:
    """False in every process of a distributed run but the first."""
    ranks = (os.environ.get(name, "0") for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))
    return all(rank == "0" for rank in ranks)


def notice(text: str) -> None:
    """Tell the user of a choice that was made for them."""
    logger.info("Note: %s", text)


def warn(text: str) -> None:
    """Tell the user of something that is likely to spoil their result."""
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
