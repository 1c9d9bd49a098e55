import sys

import pytest

from tests.training import kill_training


@pytest.mark.slow
def test_a_run_that_is_killed_twice_ends_as_an_unbroken_one(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["kill_training.py", "--kills", "2"])
    kill_training.main()
    printed = capsys.readouterr().out
    assert "killed at a random moment" in printed and "killed while writing" in printed and "Passed" in printed
