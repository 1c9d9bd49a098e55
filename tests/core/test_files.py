import errno
import json
import os
import signal
import subprocess
import sys
from itertools import count

import pytest

from dino_extend import DinoExtendError
from dino_extend.core.files import StatusLog, write_together


def entries(folder):
    return [json.loads(line) for line in (folder / "status.json").read_text().splitlines()]


def test_a_task_that_ends_well(tmp_path):
    with StatusLog(tmp_path / "train") as log:
        log.write(epoch=1, kpi={"val_mAP": 0.5, "train_loss": float("nan")})
    started, running, success = entries(tmp_path / "train")
    assert [entry["status"] for entry in (started, running, success)] == ["STARTED", "RUNNING", "SUCCESS"]
    assert started.keys() == {"date", "time", "status", "verbosity"}
    assert running["kpi"] == {"val_mAP": 0.5, "train_loss": None}


@pytest.mark.parametrize(
    ("error", "message"), [(ValueError("a\nb"), "a\nb"), (KeyboardInterrupt(), "KeyboardInterrupt")]
)
def test_a_failure_is_recorded_and_raised(tmp_path, error, message):
    with pytest.raises(type(error)), StatusLog(tmp_path):
        raise error
    assert [(entry["status"], entry.get("message")) for entry in entries(tmp_path)] == [
        ("STARTED", None),
        ("FAILURE", message),
    ]


def test_only_the_first_process_writes(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    StatusLog(tmp_path).write()
    assert list(tmp_path.iterdir()) == []


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DinoExtendError, match=r"Cannot write .*status\.json"):
        StatusLog(tmp_path / "file" / "train").write()


NAMES = ("m.onnx", "m.labels.txt", "m.nvinfer.txt")
STEPS = 9  # each file is synced, and it and its earlier version are renamed

# Writes in one child for each step, which gets the signal at that step.
SIGNALLED = """
import os, signal, sys
from itertools import count
from pathlib import Path
from dino_extend.core.files import write_together

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
root, number, *names = sys.argv[1:]
for folder in Path(root).iterdir():
    if os.fork():
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        continue
    steps = count()
    for name in ("fsync", "rename", "replace"):
        def signalled(*arguments, call=getattr(os, name)):
            if next(steps) == int(folder.name):
                os.kill(os.getpid(), int(number))
            return call(*arguments)
        setattr(os, name, signalled)
    write_together({folder / name: b"new" for name in names})
    os._exit(0)
"""


def write_all(folder, data):
    write_together({folder / name: data for name in NAMES})


def contents(folder, pattern="*"):
    return {path.name: path.read_bytes() for path in folder.glob(pattern)}


def signal_at_each_step(root, number):
    for step in range(STEPS):
        write_all(root / str(step), b"old")
    statuses = subprocess.check_output([sys.executable, "-c", SIGNALLED, root, str(number.value), *NAMES], text=True)
    assert statuses.split() == [str(-number)] * STEPS
    return list(root.iterdir())


@pytest.mark.parametrize("earlier", [NAMES, NAMES[:1], ()])
def test_a_failure_at_any_step_leaves_the_earlier_files_and_nothing_else(tmp_path, monkeypatch, earlier):
    def failing(call):
        def run(*arguments):
            if next(steps) == 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            return call(*arguments)

        return run

    write_together({tmp_path / name: b"old" for name in earlier})
    for name in ("fsync", "rename", "replace"):
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    for step in range(2 * len(NAMES) + len(earlier)):
        steps = count(-step)
        with pytest.raises(DinoExtendError, match="No space left"):
            write_all(tmp_path, b"new")
        assert contents(tmp_path) == dict.fromkeys(earlier, b"old")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_stop_waits_for_the_last_file(tmp_path, number):
    for folder in signal_at_each_step(tmp_path, number):
        assert contents(folder) == dict.fromkeys(NAMES, b"new")


def test_a_killed_process_never_mixes_versions_and_the_next_write_clears_up(tmp_path):
    for folder in signal_at_each_step(tmp_path, signal.SIGKILL):
        visible = contents(folder, "m.*")
        assert len(set(visible.values())) <= 1 and ("m.onnx" not in visible or len(visible) == len(NAMES))
        write_all(folder, b"next")
        assert contents(folder) == dict.fromkeys(NAMES, b"next")
