import errno
import signal
import subprocess
import sys

import pytest

from dino_extend.core.files import atomic_write, write_text, write_together
from dino_extend.core.partial_files import partial_path

# A command that stops half-way through a file and a folder, until its input is closed.
WRITING = """
import signal, sys
from pathlib import Path
import dino_extend
from dino_extend.cli import main
from dino_extend.core.files import atomic_write
from dino_extend.core.partial_files import partial_path

def inspect(path, *_, **__):
    with atomic_write(path) as file, partial_path(path.with_name("folder"), is_folder=True) as folder:
        (folder / "inner").touch()
        file.write(b"theirs")
        print(flush=True)
        sys.stdin.read()

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup would have it ignored
dino_extend.inspect = inspect
main(["inspect", sys.argv[1]])
"""


@pytest.fixture
def writer(tmp_path):
    line = [sys.executable, "-c", WRITING, tmp_path / "a.txt"]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert len(names(tmp_path)) == 2
        yield process


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_next_write_to_a_folder_removes_what_a_killed_process_left(tmp_path, writer):
    writer.kill()
    writer.wait()
    (tmp_path / ".mine.partial").touch()
    write_text(tmp_path / "b.txt", "")
    assert names(tmp_path) == [".mine.partial", "b.txt"]


def test_a_live_process_keeps_its_partial_files(tmp_path, writer):
    write_text(tmp_path / "a.txt", "ours")
    write_together({tmp_path / "a.txt": b"ours"})
    assert len(names(tmp_path)) == 3
    writer.communicate()
    assert (names(tmp_path), (tmp_path / "a.txt").read_text()) == (["a.txt"], "theirs")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_command_that_is_told_to_stop_leaves_nothing(tmp_path, writer, number):
    writer.send_signal(number)
    assert (writer.wait(), names(tmp_path)) == (128 + number, [])


def test_two_writers_with_one_process_id_do_not_share_a_file(tmp_path):
    with atomic_write(tmp_path / "a.txt") as file:
        file.write(b"outer")
        write_text(tmp_path / "a.txt", "a longer text")
    assert (names(tmp_path), (tmp_path / "a.txt").read_text()) == (["a.txt"], "outer")


def test_without_locks_files_are_written_and_no_partial_one_is_removed(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    with partial_path(tmp_path / "b.txt") as partial:
        write_text(tmp_path / "a.txt", "")
        assert names(tmp_path) == [partial.name, "a.txt"]
