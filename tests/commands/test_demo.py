from importlib import import_module

import numpy as np
import pytest
from PIL import Image, ImageColor

from dino_extend import DinoExtendError, demo, load
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.cli import main
from dino_extend.evaluation.drawing import class_color


@pytest.mark.slow
def test_the_demo_learns_triangles_and_keeps_the_unlabelled_squares(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = demo()
    circle, square, triangle = result.comparison.changes
    assert load(result.checkpoint).classes == ["circle", "square", "triangle"]
    assert "square" not in (tmp_path / "demo-results/scenes/train/annotations.json").read_text()
    assert min(circle.after.ap, square.after.ap) > 0.75
    assert result.comparison.worst_drop == 0 and result.comparison.old_outputs_identical
    assert triangle.after.ap > 0.55

    assert f"{100 * triangle.after.ap:.1f}" in str(result)
    for path in (result.images, result.report, result.weights, result.spec):
        assert path.is_file() and str(path) in str(result)
    with Image.open(result.images) as sheet:
        pixels = np.asarray(sheet)
    before, after = np.split((pixels == ImageColor.getrgb(class_color(triangle.class_id))).all(-1), 2)
    assert before.sum() == 0 < after.sum()


@pytest.mark.slow
def test_the_folder_can_be_used_again_by_hand_and_by_the_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(import_module("dino_extend.commands.demo"), "TRAIN_SCENES", 4)
    monkeypatch.setattr(import_module("dino_extend.commands.demo"), "VAL_SCENES", 4)
    monkeypatch.chdir(tmp_path)
    first = demo(".")

    commands = [line.split()[2:] for line in first.spec.read_text().splitlines() if line.startswith("#   dino-extend")]
    assert [command[0] for command in commands] == ["train"]
    for command in commands:
        with pytest.raises(SystemExit) as stop:
            main(command)
        assert stop.value.code == 0
    mine = tmp_path / "mine/train/dino_model_latest.pth"
    assert open_checkpoint(mine).fingerprint == open_checkpoint(first.checkpoint).fingerprint

    first.checkpoint.write_bytes(b"cut short")
    second = demo(tmp_path)
    assert str(second) == str(first)
    assert "Resuming" not in capsys.readouterr().err
    assert mine.is_file()


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "train.yaml").write_text("mine")
    with pytest.raises(DinoExtendError, match="not a demo's"):
        demo(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("output", ["notes.txt", "notes.txt/demo"])
def test_a_file_in_the_way_is_left_alone(tmp_path, output):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(DinoExtendError, match=r"notes\.txt.*Choose a new or empty folder"):
        demo(tmp_path / output)
    assert (tmp_path / "notes.txt").read_text() == "mine"
