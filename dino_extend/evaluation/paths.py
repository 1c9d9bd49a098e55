"""Paths as text for the files that we write."""

import os
from pathlib import Path


def printable(path: str | Path) -> str:
    """A file name need not be UTF-8, but JSON and HTML must be."""
    return os.fsencode(path).decode(errors="replace")
