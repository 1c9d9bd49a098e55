"""What 94b5905 wrote opens whole in today's code. write_94b5905.py says what each file is.

That release ended a run by tuning the head or refitting an add-on's output layers, which today's code does not do.
"""

import json
from dataclasses import replace

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import dino_extend
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.retention.strategy.distill import Distill
from tests.compatibility.release import CLASSES, LATEST, SECOND_FILES, key_paths, outputs_of, read_json, unpack
from tests.compatibility.test_stored_files import AFTER_TRAINING, ROUNDING, history_of
from tests.videos import make_video

OUTPUTS = load_file(SECOND_FILES / "outputs.safetensors")
CHECKPOINTS = {
    **{name: f"{name}.pth" for name in ("exact_encoder", "exact_backbone", "exact_remap", "two_branches")},
    "dense_backbone": "dense_backbone.pth",
    "stopped_dense": f"stopped_dense/{LATEST}",
    "finished": "finished/train/dino_model_final.pth",
}


@pytest.fixture
def files(tmp_path):
    return unpack(tmp_path / "files", SECOND_FILES)


def assert_outputs(checkpoint, name, tolerance=ROUNDING, **options):
    expected = {part: OUTPUTS[f"{name}.{part}"] for part in ("logits", "boxes")}
    torch.testing.assert_close(outputs_of(checkpoint, **options), expected, rtol=0, atol=tolerance)


def needs_library(name):
    if "dense" in name:
        pytest.importorskip("transformers")


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_gives_its_outputs_also_when_it_is_written_again(name, tmp_path):
    needs_library(name)
    path = SECOND_FILES / CHECKPOINTS[name]
    assert_outputs(path, name)
    assert_outputs(dino_extend.remap(path, rename_class={"triangle": "delta"}, output=tmp_path).output, name)
    assert len(dino_extend.inspect(path).add_ons) == 1 + (name == "two_branches")


def resumed(files, name, warned):
    result = dino_extend.train(files / f"stopped_{name}/train/experiment.yaml")
    assert warned == [] and history_of(result) == [1, 2, 3]
    statuses = [json.loads(line) for line in result.weights.with_name("status.json").read_text().splitlines()]
    assert sum("kpi" in entry for entry in statuses) == 3  # no epoch ran twice
    return result.weights


@pytest.mark.slow
def test_a_stopped_copy_of_the_decoder_ends_as_the_unbroken_one_did(files, warned):
    """There were too few objects for the release's refit to change it."""
    assert_outputs(resumed(files, "decoder", warned), "unbroken_decoder", AFTER_TRAINING)


@pytest.mark.slow
def test_a_stopped_dense_head_ends_with_the_boxes_of_the_unbroken_one(files, warned):
    """The release refitted its class head, which orders the queries. Every other layer shows in their boxes."""
    needs_library("dense")
    found, base = outputs_of(resumed(files, "dense", warned)), slice(12)
    logits, boxes = (OUTPUTS[f"unbroken_dense.{part}"] for part in ("logits", "boxes"))
    torch.testing.assert_close(found["logits"][:, base], logits[:, base], rtol=0, atol=ROUNDING)
    distances = torch.cdist(found["boxes"], boxes, p=torch.inf)
    assert max(distances.amin(1).max(), distances.amin(2).max()) < AFTER_TRAINING


@pytest.mark.slow
def test_a_stopped_distill_run_ends_as_an_unbroken_one_does_today(files, warned, monkeypatch):
    """The release's head tuning moved every output, so its own are no reference. Its first six steps must be ours."""
    found = outputs_of(resumed(files, "distill", warned))
    options = Distill.loss_options  # a released run keeps its IoU targets, so its unbroken twin needs them too
    monkeypatch.setattr(Distill, "loss_options", lambda own, *rest: options(replace(own, is_released_run=True), *rest))
    unbroken = dino_extend.train(files / "train.yaml", ["train.retention.mode=distill"]).weights
    torch.testing.assert_close(found, outputs_of(unbroken), rtol=0, atol=AFTER_TRAINING)


@pytest.mark.slow
def test_a_finished_run_stays_finished_and_gains_its_add_on_file(files, warned):
    result = dino_extend.train(files / "finished/train/experiment.yaml")
    assert warned == [] and history_of(result) == [1, 2]
    assert result.checkpoint.read_bytes() == (SECOND_FILES / "finished" / LATEST).read_bytes()
    assert (
        open_checkpoint(result.weights).fingerprint
        == open_checkpoint(SECOND_FILES / CHECKPOINTS["finished"]).fingerprint
    )
    assert_outputs(files / "remap.pth", "finished", add_ons=result.add_on)
    stored = read_json(SECOND_FILES / "finished/train/report.json")
    assert key_paths(stored) <= key_paths(read_json(result.report.with_suffix(".json")))


@pytest.mark.slow
def test_a_finished_run_can_be_made_longer(files, warned):
    result = dino_extend.train(files / "finished/train/experiment.yaml", ["train.num_epochs=3"])
    assert warned == [] and history_of(result) == [1, 2, 3]
    assert_outputs(result.weights, "longer", AFTER_TRAINING)


@pytest.mark.slow
def test_a_stored_add_on_trains_on(files, warned, capsys):
    start = files / "two_branches.pth"
    result = dino_extend.train(files / "train.yaml", [f"train.pretrained_model_path={start}", "train.num_epochs=1"])
    assert dino_extend.inspect(result.add_on).classes == ("triangle",) and result.comparison.old_outputs_identical
    before, after = (open_checkpoint(path).tensors for path in (start, result.weights))
    assert {key[:11] for key in before if not torch.equal(before[key], after[key])} == {"branches.0."}
    # That release kept no record of its images, so those of the spec beside the file count as the earlier ones.
    assert warned == [] and "AP on the earlier validation data" in capsys.readouterr().err


@pytest.mark.slow
def test_an_onnx_file_verifies_against_its_checkpoint(files):
    pytest.importorskip("onnxruntime")
    result = dino_extend.verify(files / "exact_encoder.pth", files / "exact.onnx", files / "train.yaml")
    assert result.ok and list(result.causes) == []


@pytest.mark.slow
def test_a_label_file_trains(files):
    source = (
        f"dataset.train_data_sources=[{{image_dir: {files / 'data/val/images'}, json_file: {files / 'labels.json'}}}]"
    )
    result = dino_extend.train(files / "train.yaml", [source, "train.num_epochs=1"])
    assert dino_extend.load(result.weights).classes == CLASSES and result.add_on.is_file()


def test_a_videos_lines_keep_their_keys(files):
    frames = [Image.open(path) for path in sorted((files / "data/val/images").iterdir())[:2]]
    video = make_video(files / "in.mp4", frames)
    list(dino_extend.load(files / "distill.pth").predict_video(video, 0.2, output=files / "out.mp4"))
    then, now = ([*map(json.loads, (files / name).read_text().splitlines())] for name in ("video.jsonl", "out.jsonl"))
    assert key_paths(then) <= key_paths(now)
    assert [[line[key] for key in ("frame", "time", "width")] for line in now] == [
        [line[key] for key in ("frame", "time", "width")] for line in then
    ]
    assert [line["detections"][0]["row"] for line in now] == [line["detections"][0]["row"] for line in then]
