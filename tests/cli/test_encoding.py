import io
import sys

import pytest

import dino_extend
from dino_extend.cli import main


def test_a_name_that_the_terminal_cannot_show_is_escaped(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(dino_extend, "__getattr__", lambda _: lambda *args, **kwargs: "Café")
    with pytest.raises(SystemExit):
        main(["inspect", "a.pth"])
    assert terminal.buffer.getvalue() == b"Caf\\xe9\n"
