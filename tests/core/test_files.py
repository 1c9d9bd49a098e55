import json

import pytest

from dino_extend import DinoExtendError
from dino_extend.core.files import StatusLog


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
