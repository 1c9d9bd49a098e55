"""Two runs in one results folder."""

import errno
import subprocess
import sys

import pytest

from dino_extend import DinoExtendError, train
from dino_extend.training import run_folder
from dino_extend.training.run_folder import RunFolder
from tests.training.runs import output

HOLD = "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"


def test_a_second_run_is_refused_and_touches_nothing(spec):
    with RunFolder(output(spec)).locked(), pytest.raises(DinoExtendError, match="Another run is training in"):
        train(spec)
    assert {file.name for file in output(spec).iterdir()} <= {"run.lock"}


def test_a_kill_frees_the_folder(tmp_path):
    command = [sys.executable, "-c", HOLD, tmp_path / "run.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(DinoExtendError, match="Another run"), RunFolder(tmp_path).locked():
            pass
        holder.kill()
    with RunFolder(tmp_path).locked():
        assert holder.returncode < 0


def test_other_ranks_share_the_first_ones_lock(tmp_path, monkeypatch):
    with RunFolder(tmp_path).locked():
        monkeypatch.setenv("LOCAL_RANK", "1")
        with RunFolder(tmp_path).locked():
            assert (tmp_path / "run.lock").exists()


def test_a_file_system_without_locks_still_trains(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(run_folder, "FileLock", refuse)
    with RunFolder(tmp_path / "train").locked():
        assert (tmp_path / "train").is_dir()
