"""The tests wait for lines. None of them times one."""

import logging
import queue
import re
import threading

import pytest

from dino_extend.core import progress
from dino_extend.core.display import logger
from dino_extend.core.progress import Phase, during, with_progress, working


@pytest.fixture
def wait_for(monkeypatch):
    """`wait_for(pattern)` returns once a progress line starts with it, and fails if none comes."""
    lines, handler = queue.Queue(), logging.Handler()
    handler.emit = lambda record: lines.put(record.getMessage())
    monkeypatch.setattr(progress, "LINE_SECONDS", 0.005)
    monkeypatch.setattr(logger, "handlers", [handler])

    def wait(pattern):
        assert any(re.match(pattern, lines.get(timeout=30)) for _ in range(1000))

    return wait


def test_the_innermost_phase_is_reported_while_one_step_lasts(wait_for):
    with working("Preparing"):
        wait_for(r"Preparing \(0:00:\d\d so far\)$")
        for item in with_progress(range(1200), "Reading"):
            if item == 1000:
                wait_for(r"Reading: 1,000 of 1,200 \(.* so far, about .* left\)$")
        with working("Scoring"):
            wait_for("Scoring")
        wait_for("Preparing")


def test_a_loop_that_is_left_early_does_not_outlive_its_phase(wait_for):
    with working("Preparing"):
        with working("Scoring"):
            abandoned = with_progress(iter("abc"), "Reading")
            next(abandoned), next(abandoned)
            wait_for(r"Reading: 1 \(")
        wait_for("Preparing")


def test_no_thread_outlives_a_failure():
    with pytest.raises(KeyError), working("Preparing"):
        raise KeyError
    assert "progress" not in [thread.name for thread in threading.enumerate()]


def test_outside_a_command_the_lines_come_between_items(monkeypatch, capsys):
    assert list(with_progress("ab", "Reading")) == ["a", "b"] and capsys.readouterr() == ("", "")
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    list(with_progress("ab", "100% [red]"))
    printed = capsys.readouterr()
    assert not printed.out and re.findall(r"100% \[red\]: (\d) of 2", printed.err) == ["1", "2"]


def test_no_line_breaks_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LINE_SECONDS", 3600)
    with working("Preparing"), during(Phase("Training", has_bar=True)), working("Saving"):
        progress._log(progress._phases.get())
    assert capsys.readouterr() == ("", "")


def test_the_time_left_does_not_count_the_work_of_an_earlier_run(monkeypatch):
    monkeypatch.setattr(progress.time, "monotonic", lambda: 10)
    phase = Phase("Training", total=100, done=60, skipped=50, started=0)
    assert str(phase) == "Training: 60 of 100 (0:00:10 so far, about 0:00:40 left)"
